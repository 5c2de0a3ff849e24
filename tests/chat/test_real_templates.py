"""Every chat template that TRL ships, against transformers' generation prompt and TRL's own masks."""

import re

import pytest

import shardsmith
from tests.support import write_rows
from tests.support.templates import (
    BOS,
    CONVERSATIONS,
    EOS,
    TRL_TEMPLATES,
    added_ids,
    forms_of,
    run_all,
    stand_in,
    tools_of,
    try_template,
)

pytestmark = pytest.mark.oracle

NAMES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja"))
# It ends an answer with `<\s>`, which is no token.
WITHOUT_STOP_TOKEN = ("llava_next", "llava_next_training")
# These rows render, but the template leaves a turn in them without a stop token.
UNCLOSED = {
    "deepseek_r1_distill": {"tool loop", "string arguments"},
    "deepseek_r1_distill_v2": {"tool loop", "string arguments"},
    "deepseekv3_v3": {"tool loop", "string arguments"},
    "diffusion_gemma": {"text and call"},
}


def text_of(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text()


@pytest.mark.parametrize("name", [name for name in NAMES if "_training" not in name and name not in WITHOUT_STOP_TOKEN])
def test_each_span_runs_from_the_generation_prompt_through_the_stop_token(trainers, tmp_path, name):
    faults, rejected, kept = try_template(trainers, text_of(name), tmp_path)
    assert faults == []
    assert {kind for kind, detail in rejected.items() if detail} == UNCLOSED.get(name, set())
    assert {"plain", "multi-turn"} <= kept.keys()


def test_a_template_without_a_stop_token_is_refused(trainers, tmp_path):
    with pytest.raises(shardsmith.ConfigError, match="no special token after the assistant's last message"):
        try_template(trainers, text_of("llava_next"), tmp_path)


def labelled(text, spans, added):
    ids, labels, at = [], [], 0
    for number, part in enumerate(re.split(f"({'|'.join(map(re.escape, added))})", text)):
        for piece in [part] if number % 2 else part:
            tokens = [added[piece]] if number % 2 else list(piece.encode())
            ids += tokens
            labels += tokens if any(start <= at < end for start, end in spans) else [-100] * len(tokens)
            at += len(piece)
    return ids, labels


def trls_rendering(trainers, template, messages, wanted):
    for form in forms_of(messages):
        options = {"tools": tools_of(messages), "with_spans": True, "bos_token": BOS, "eos_token": EOS}
        found = trainers.render_chat(template=template, messages=form, **options)
        if found and found[0] == wanted:
            return found
    return None


# Where TRL's markers and the generation prompt disagree, it is about reasoning tags, whitespace or a second stop token.
DISPUTED = re.compile(r"</?think>|<\|channel>thought|<\|eos\|>|THK\d let me see\.|<\|turn>model|\s")
# A later revision of a template differs little, so one of each family is enough here.
TRAINING = [name for name in NAMES if "_training" in name and not re.search(r"_v[2-9]_", name)]


@pytest.mark.parametrize("name", [name for name in TRAINING if name not in WITHOUT_STOP_TOKEN])
def test_trls_masks_agree_with_ours_and_pass_verify(trainers, tmp_path, name):
    template = text_of(name)
    stand_in(template, tmp_path / "tokenizer")
    added, theirs = added_ids(tmp_path / "tokenizer"), []
    for kind, (text, spans) in run_all(tmp_path).items():
        if found := trls_rendering(trainers, template, CONVERSATIONS[kind], text):
            trained = ["".join(text[start:end] for start, end in each) for each in (spans, found[1])]
            assert DISPUTED.sub("", trained[0]) == DISPUTED.sub("", trained[1]), kind
            theirs.append(labelled(*found, added))
    source = write_rows(tmp_path / "trl.parquet", [ids for ids, _ in theirs], labels=[each for _, each in theirs])
    assert shardsmith.verify(source, tmp_path / "tokenizer", workers=1).conversations == len(theirs) >= 2
