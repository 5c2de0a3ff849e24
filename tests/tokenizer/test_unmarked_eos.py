"""An EOS that is an added token, but is not marked special, and that only a model's config names."""

import json

import pytest

import shardsmith
from tests.support import added_token, ids


def tokenizer_with(folder, spelling, file):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}
    folder.mkdir()
    content = {"version": "1.0", "added_tokens": [added_token(spelling, 2, special=False)], "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    (folder / file).write_text('{"eos_token_id": 2}')
    return folder


@pytest.mark.parametrize(("spelling", "file"), [("<end>", "config.json"), ("END", "generation_config.json")])
def test_the_message_names_the_candidate_and_its_remedy_works(spelling, file, tmp_path, run_on, out):
    folder = tokenizer_with(tmp_path / "tokenizer", spelling, file)
    remedy = f"Choose one with --eos: '{spelling}' (named by {file}, but not marked as special)."
    with pytest.raises(shardsmith.ConfigError) as caught:
        run_on(["a"], folder)
    assert str(caught.value).endswith(remedy.replace("--eos", "`eos`"))
    assert remedy in [finding.fix for finding in shardsmith.doctor(folder).findings]
    run_on(["a", "b"], folder, eos=spelling)
    assert ids(out) == [[0, 2], [1, 2]]
