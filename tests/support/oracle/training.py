"""Use `Loader` with torch, transformers and Grain, and write what happened as JSON. Runs in the oracle environment.

    python training.py PACKED SCRATCH SITE_PACKAGES

The code of docs/guides/loader.md is run as it is printed. Ranks are forked, so that torch is imported only once.
"""

import functools
import json
import multiprocessing
import os
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
PACKED, SCRATCH, SITE_PACKAGES = map(Path, sys.argv[1:])
GLOBAL_BATCH, STEPS, STOP = 8, 6, 3
# shardsmith and those of its dependencies that this environment lacks.
sys.path += [str(ROOT / "pipeline"), str(SITE_PACKAGES)]
os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false"}

import torch  # noqa: E402
import transformers  # noqa: E402
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments  # noqa: E402
from transformers.modeling_flash_attention_utils import _is_packed_sequence  # noqa: E402

import shardsmith  # noqa: E402


def run_guide(heading, **names):
    """Run the first code of a section of the guide, and return its variables."""
    section = (ROOT / "docs/guides/loader.md").read_text().partition(f"## {heading}\n")[2]
    names = {"shardsmith": shardsmith, "torch": torch, "transformers": transformers} | names
    exec(re.search("```python\n(.*?)```", section, re.DOTALL)[1].replace("packed/", str(PACKED)), names)
    return names


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    # With large weights, attention across documents changes the loss by much more than rounding does.
    return LlamaForCausalLM(LlamaConfig(vocab_size=50257, initializer_range=0.5, **sizes))


def on_ranks(world_size, work, *arguments):
    """Run a function on real ranks, and return what each returned."""
    folder = SCRATCH / f"ranks-{len(list(SCRATCH.iterdir()))}"
    folder.mkdir()

    def main(rank):
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
        (folder / str(rank)).write_text(json.dumps(work(rank, world_size, *arguments)))
        torch.distributed.barrier()

    ranks = [multiprocessing.get_context("fork").Process(target=main, args=[r], daemon=True) for r in range(world_size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(240)
        assert process.exitcode == 0
    return [json.loads((folder / str(rank)).read_text()) for rank in range(world_size)]


def train(rank, world_size, stop, resumes=False):
    model, first_step, losses = new_model(), 0, []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if resumes:
        weights, momentum, first_step = torch.load(SCRATCH / "checkpoint")
        model.load_state_dict(weights)
        optimizer.load_state_dict(momentum)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    loader = shardsmith.Loader(PACKED, GLOBAL_BATCH, rank, world_size)
    for step in range(first_step, stop):
        batch = {name: torch.from_numpy(values) for name, values in loader[step].items()}
        loss = run_guide("Resume", model=parallel, batch=batch, world_size=world_size)["loss"].detach()
        optimizer.step()
        optimizer.zero_grad()
        torch.distributed.all_reduce(loss)
        losses.append(loss.item())
    if rank == 0:
        torch.save([model.state_dict(), optimizer.state_dict(), stop], SCRATCH / "checkpoint")
    return losses


def use_trainer(rank, world_size, accumulated, resumes=False):
    """Return the ids that the model saw, and the loss of each step."""
    os.chdir(SCRATCH)
    short = {"max_steps": 3, "save_steps": 2, "logging_steps": 1, "gradient_accumulation_steps": accumulated}
    transformers.TrainingArguments = functools.partial(TrainingArguments, use_cpu=True, disable_tqdm=True, **short)
    model, seen = new_model(), []
    model.register_forward_pre_hook(lambda _, __, given: seen.append(given["input_ids"].tolist()), with_kwargs=True)
    trainer = run_guide("With transformers' Trainer", model=model)["trainer"]
    assert isinstance(trainer, Trainer)
    trainer.train(resume_from_checkpoint="model/checkpoint-2" if resumes else None)
    return {"seen": seen, "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]}


def loss_of_pieces_alone(sequences):
    """Give the model each piece of the first sequences as an input of its own."""
    loader, model, total, count = shardsmith.Loader(PACKED, sequences), new_model(), 0.0, 0
    rows = torch.from_numpy(loader[0]["input_ids"])
    for piece in loader.documents(0):
        ids = rows[piece["sequence"], piece["offset"] : piece["offset"] + piece["tokens"]]
        total += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum").item()
        count += len(ids) - 1
    return total / count


def join_rows():
    """Return the loss of a batch and whether FlashAttention would see its boundaries, as it is and as one row."""
    batch = {name: torch.from_numpy(values) for name, values in shardsmith.Loader(PACKED, 2)[0].items()}
    both, model = [batch, run_guide("Keep documents apart", batch=batch)["batch"]], new_model()
    return {
        "losses": [model(**each, use_cache=False).loss.item() for each in both],
        "seen": [bool(_is_packed_sequence(each["position_ids"], len(each["labels"]))) for each in both],
    }


def use_data_loader():
    loader = shardsmith.Loader(PACKED, GLOBAL_BATCH)
    # The workers are forked while this process reads ahead.
    loader[0], loader[1]
    batches = run_guide("With a PyTorch DataLoader", loader=loader, first_step=2)["batches"]
    return [{name: values.tolist() for name, values in batch.items() if torch.is_tensor(values)} for batch in batches]


def use_grain():
    """Read two batches, and the rest from a checkpoint with a new loader."""
    import grain

    def open_batches():
        return iter(run_guide("With Grain", grain=grain, loader=shardsmith.Loader(PACKED, GLOBAL_BATCH))["batches"])

    first, second = open_batches(), open_batches()
    batches = [next(first), next(first)]
    second.set_state(first.get_state())
    return [{name: values.tolist() for name, values in batch.items()} for batch in [*batches, *second]]


results = {
    "unbroken": on_ranks(2, train, STEPS)[0],
    "resumed": on_ranks(2, train, STOP)[0] + on_ranks(1, train, STEPS, True)[0],
    "trainer": on_ranks(2, use_trainer, 1),
    "trainer_resumed": on_ranks(1, use_trainer, 2, True)[0],
    "pieces_alone": loss_of_pieces_alone(16),
    "joined": join_rows(),
    "data_loader": use_data_loader(),
    "grain": use_grain(),
}
(SCRATCH / "results.json").write_text(json.dumps(results))
