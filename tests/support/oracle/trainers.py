"""Answer `[function, arguments]` on stdin with the trainers' own readers and writers. Runs in the oracle environment.

Each function imports its own library, because every one of them takes seconds to load.
"""

import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np

MATERIAL, SCRATCH = map(Path, sys.argv[1:])


def tokenizer_file(tokenizer):
    path = MATERIAL / tokenizer
    # Strict, because the tools look on the Hub for whatever is not a file.
    return str((path / "tokenizer.json" if path.is_dir() else path).resolve(strict=True))


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def items(dataset):
    return [dataset[number] for number in range(len(dataset))]


def read_megatron(prefix, multimodal=False):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(prefix, multimodal=multimodal)
    found = {
        "sequences": [(item[0] if multimodal else item).tolist() for item in items(dataset)],
        "document_indices": dataset.document_indices.tolist(),
        "dtype": np.dtype(dataset.index.dtype).name,
    }
    return found | ({"modes": dataset.index.sequence_modes.tolist()} if multimodal else {})


def sample_megatron_blend(blend_file, seq_len, eos, samples):
    """Draw samples from a blend. Each sample has seq_len + 1 ids: the inputs and the last label."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list
    from torch import distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=seq_len,
        blend=get_blend_from_list(Path(blend_file).read_text().split()),
        split="100,0,0",
        # The default cache lies beside the data, and goes stale when a test rewrites that.
        path_to_cache=tempfile.mkdtemp(dir=SCRATCH),
        tokenizer=SimpleNamespace(eod=eos, vocab_size=None, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    # A blend asks for its rank. The fake backend answers without opening a port.
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        train, _, _ = BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()
    finally:
        distributed.destroy_process_group()
    return [[*item["tokens"].tolist(), item["labels"][-1].item()] for item in items(train)[:samples]]


def build_megatron(folder, arguments, seq_len, open_files):
    """Build the splits as Megatron's command line would, within this limit on open files. Count their tokens."""
    import resource

    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list
    from torch import distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if "--split" in arguments:
        words = Path(folder, arguments["--data-args-path"]).read_text().split()
        blends = {"blend": get_blend_from_list(words), "split": arguments["--split"]}
    else:
        lists = json.loads(Path(folder, arguments["--per-split-data-args-path"]).read_text())
        blends = {"blend_per_split": [get_blend_from_list(lists[name]) for name in ("train", "valid", "test")]}
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=seq_len,
        path_to_cache=tempfile.mkdtemp(dir=SCRATCH),
        tokenizer=SimpleNamespace(eod=0, vocab_size=None, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        **blends,
    )
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, limits[1]))
        # The second build maps the cached indices, as a restarted job does, and so needs the most files.
        for _ in range(2):
            splits = None
            splits = BlendedMegatronDatasetBuilder(GPTDataset, [200, 10, 10], lambda: True, config).build()
        assert len(splits[0][0]["tokens"]) == seq_len
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        distributed.destroy_process_group()
    parts = [[] if split is None else getattr(split, "datasets", [split]) for split in splits]
    return [sum(int(part.dataset.sequence_lengths[part.indices].sum()) for part in split) for split in parts]


def count_olmo_tokens(paths, seq_len, dtype):
    """Count the tokens that are trained, with the label masks if there are any."""
    from olmo_core.data import NumpyFSLDataset

    masks = [str(mask) for path in paths if (mask := Path(path).with_suffix(".mask")).exists()]
    options = {"pad_token_id": 0, "eos_token_id": 0, "vocab_size": 50257, "label_mask_paths": masks or None}
    dataset = NumpyFSLDataset(*paths, sequence_length=seq_len, dtype=np.dtype(dtype).type, **options)
    return sum(int(item["label_mask"].sum()) if masks else len(item["input_ids"]) for item in items(dataset))


def write_megatron(prefix, documents, dtype, modes=None):
    """Write documents with Megatron's builder. `modes` holds one mode for each sequence.

    `[]` is a document without sequences, and `[[]]` is a document with one empty sequence.
    """
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.dtype(dtype).type, multimodal=modes is not None)
    for document in documents:
        for sequence in [document] if document and isinstance(document[0], int) else document:
            builder.add_item(torch.tensor(sequence, dtype=torch.int64), 0 if modes is None else modes.pop(0))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return listing(Path(prefix).parent)


def read_datatrove(folder, seq_len, token_size, filename_pattern="*.ds", positions=True):
    from datatrove.utils.dataset import DatatroveFolderDataset

    found = items(
        DatatroveFolderDataset(folder, seq_len, filename_pattern, token_size=token_size, return_positions=positions)
    )
    return {
        "windows": [item["input_ids"] for item in found],
        "positions": [item["positions"] for item in found] if positions else None,
    }


def read_datatrove_documents(path, token_size):
    from datatrove.pipeline.tokens.merger import get_data_reader, load_doc_ends

    with Path(path).open("rb") as tokens, Path(f"{path}.index").open("rb") as index:
        documents = get_data_reader(tokens, load_doc_ends(index), token_size)
        return [np.frombuffer(document, f"<u{token_size}") for document in documents]


def check_datatrove(folder, tokenizer_json, eos, chunk_size=None):
    """Run datatrove's checker, which assumes 16-bit ids. `eos` is the token's text."""
    from datatrove.io import get_datafolder
    from datatrove.tools.check_dataset import check_dataset

    assert list(Path(folder).rglob("*.ds")), "check_dataset would pass a folder without data"
    check_dataset(get_datafolder(folder), tokenizer_file(tokenizer_json), eos, chunk_size)
    return True


def merge_datatrove(folder, target, save_filename="merged", shuffle=False, seed=0, **options):
    from datatrove.pipeline.tokens.merger import DocumentTokenizerMerger

    DocumentTokenizerMerger(folder, target, save_filename, shuffle=shuffle, seed=seed, progress=False, **options).run()
    return listing(target)


def datatrove_documents(texts, no_loss_ranges=None):
    from datatrove.data import Document

    pairs = enumerate(zip(texts, no_loss_ranges or [None] * len(texts), strict=True))
    return [Document(text, f"doc-{number}", metadata={"no_loss_ranges": ranges}) for number, (text, ranges) in pairs]


def write_datatrove(folder, texts, tokenizer, eos_token, rank=0, no_loss_ranges=None, **options):
    from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer

    options = {"shuffle_documents": False, "seed": 0} | options
    step = DocumentTokenizer(folder, tokenizer_file(tokenizer), eos_token=eos_token, **options)
    step.run(datatrove_documents(texts, no_loss_ranges), rank)
    return listing(folder)


def write_datatrove_megatron(folder, texts, tokenizer, eos_token, rank=0):
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronDocumentTokenizer

    step = MegatronDocumentTokenizer(folder, tokenizer_name_or_path=tokenizer_file(tokenizer), eos_token=eos_token)
    step.run(datatrove_documents(texts), rank)
    return listing(folder)


def read_olmo(paths, seq_len, dtype, eos, pad, vocab_size, label_mask_paths=None):
    from olmo_core.data import NumpyFSLDataset

    dataset = NumpyFSLDataset(
        *paths,
        sequence_length=seq_len,
        pad_token_id=pad,
        eos_token_id=eos,
        vocab_size=vocab_size,
        dtype=np.dtype(dtype).type,
        label_mask_paths=label_mask_paths,
    )
    found = items(dataset)
    return {
        "windows": [item["input_ids"] for item in found],
        "label_masks": [item["label_mask"] for item in found] if label_mask_paths else None,
    }


def olmo_documents(path, dtype, eos, bos=None):
    # get_document_indices wraps this, but can neither scan nor check the sidecar against the file's size.
    from olmo_core.data.utils import iter_document_indices

    options = {"dtype": np.dtype(dtype).type, "eos_token_id": eos, "bos_token_id": bos}
    return {
        "sidecar": list(iter_document_indices(path, use_array_if_local=False, **options)),
        "scanned": list(iter_document_indices(path, use_array_if_local=True, **options)),
    }


def python_version():
    return sys.version_info[:2]


def write_dolma(folder, texts, tokenizer, eos, bos=None, dtype="uint16", max_size=100_000, shuffle=False, **options):
    from dolma.tokenizer import Tokenizer, tokenize_in_parallel

    file = tokenizer_file(tokenizer)
    options |= {"eos_token_id": eos, "bos_token_id": bos, "pad_token_id": eos}
    split = options.get("encode_special_tokens", False)
    encoder = Tokenizer.from_file(file, eos_token_id=eos, bos_token_id=bos, encode_special_tokens=split)
    # Dolma would open new files until the disk is full.
    assert all(len(encoder.encode(text.strip())) < max_size for text in texts), "a document does not fit in max_size"
    work = Path(tempfile.mkdtemp(dir=SCRATCH))
    source = work / "documents.jsonl"
    source.write_text("".join(json.dumps({"id": f"doc-{n}", "text": text}) + "\n" for n, text in enumerate(texts)))
    tokenize_in_parallel(
        [str(source)],
        folder,
        tokenizer_name_or_path=file,
        dtype=dtype,
        max_size=max_size,
        # Dolma always shuffles, but within groups of this many documents.
        local_shuffle=10_000 if shuffle else 1,
        metadata_dir=str(work / "done"),
        debug=True,
        **options,
    )
    return listing(folder)


def apply_chat_template(tokenizer, conversations, template=None, tools=None, sanitize=False, **variables):
    """Return the ids, and the assistant's mask if the template has markers. `sanitize` keeps special tokens as text."""
    from transformers import PreTrainedTokenizerFast

    loaded = PreTrainedTokenizerFast.from_pretrained(MATERIAL / tokenizer, local_files_only=True)
    marked = bool(template) and "endgeneration" in template and not sanitize
    options = {"return_assistant_tokens_mask": marked, "sanitize_control_tokens": sanitize, **variables}
    rows = [loaded.apply_chat_template(each, tools, chat_template=template, **options) for each in conversations]
    return [{"ids": row["input_ids"], "mask": row.get("assistant_masks")} for row in rows]


def render_chat(template, messages, tools=None, with_spans=False, **variables):
    """Return the text, or None if the template fails. `with_spans` adds the ranges of its `generation` markers."""
    from datetime import datetime
    from unittest import mock

    from transformers.utils import chat_template_utils

    options = {"chat_template": template, "return_assistant_tokens_mask": with_spans, **variables}
    try:
        with mock.patch.object(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2024, 7, 26))):
            texts, spans = chat_template_utils.render_jinja_template([messages], tools, **options)
    except Exception:
        return None
    return [texts[0], spans[0]] if with_spans else texts[0]


def decode(tokenizer, sequences):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(tokenizer_file(tokenizer)).decode_batch(sequences, skip_special_tokens=False)


def collate_with_trl(folder, pad):
    from datasets import load_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    return DataCollatorForLanguageModeling(pad)(list(load_dataset(folder, split="train", cache_dir=SCRATCH / "cache")))


def train_with_trl(folder, steps):
    """Train a tiny model. Return each step's loss, the validation loss, and the inputs that the model got."""
    import torch
    from datasets import load_dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    torch.manual_seed(0)
    torch.set_num_threads(1)
    data = load_dataset(folder, cache_dir=SCRATCH / "cache")
    tokenizer = AutoTokenizer.from_pretrained(f"{folder}/tokenizer")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    rows = []

    def watch(module, _, inputs):
        if module.training:
            rows.extend(zip(*(inputs[name].tolist() for name in ("input_ids", "labels", "position_ids")), strict=True))

    model.register_forward_pre_hook(watch, with_kwargs=True)
    config = SFTConfig(
        SCRATCH / "trained",
        max_length=None,
        max_steps=steps,
        per_device_train_batch_size=2,
        learning_rate=0.02,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        model, config, train_dataset=data["train"], eval_dataset=data["validation"], processing_class=tokenizer
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"losses": losses, "val_loss": trainer.evaluate()["eval_loss"], "rows": rows}


def main():
    # The libraries print, from compiled code too, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Importing dolma downloads punkt unless nltk finds a folder of that name.
    (SCRATCH / "tokenizers/punkt").mkdir(parents=True)
    os.environ.update(NLTK_DATA=str(SCRATCH), HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = json.dumps({"result": globals()[name](**arguments)}, default=lambda array: array.tolist())
        except Exception:
            answer = json.dumps({"error": traceback.format_exc()})
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    main()
