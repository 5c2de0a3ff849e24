"""Edits to a tokenizer.json, and the comparison of a migration with a fresh run."""

import json

import pyarrow.parquet as pq

import shardsmith
from tests.support import added_token, manifest, rejects, shard_paths


def next_id(spec):
    vocabulary = spec["model"]["vocab"]
    ids = vocabulary.values() if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
    return max(*ids, *(token["id"] for token in spec["added_tokens"])) + 1


def adding(text, special=False, **rules):
    return lambda spec: spec["added_tokens"].append(added_token(text, next_id(spec), special) | rules)


def merging(left, right, at=None):
    def edit(spec):
        model = spec["model"]
        # List the added tokens in the vocabulary, or the library would renumber them.
        model["vocab"] |= {token["content"]: token["id"] for token in spec["added_tokens"]}
        model["vocab"].setdefault(left + right, next_id(spec))
        merge = f"{left} {right}" if isinstance(model["merges"][0], str) else [left, right]
        model["merges"].insert(len(model["merges"]) if at is None else at, merge)

    return edit


def unmerging(at):
    return lambda spec: spec["model"]["merges"].pop(at)


def reordering(first, second):
    def edit(spec):
        merges = spec["model"]["merges"]
        merges[first], merges[second] = merges[second], merges[first]

    return edit


def swapping(first, second):
    def edit(spec):
        vocabulary = spec["model"]["vocab"]
        vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]

    return edit


def splitting_digits(spec):
    rules = [{"type": "Digits", "individual_digits": True}, spec["pre_tokenizer"]]
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": rules}


def stored(output):
    """Return the data and provenance of an output in any format, for comparison with another output."""
    found = []
    for path in shard_paths(output):
        if path.suffix == ".parquet":
            found += pq.read_table(path).to_pylist()
        else:
            found += pq.read_table(path.with_suffix(".provenance.parquet")).to_pylist()
            found.append(path.read_bytes())
            found += [side.read_bytes() for end in (".mask", ".ds.loss") if (side := path.with_suffix(end)).exists()]
    return found


def assert_equals_a_fresh_run(migrated, source, tokenizer, **options):
    fresh = migrated.with_name(f"{migrated.name}-fresh")
    shardsmith.run(source, fresh, tokenizer, **options)
    assert stored(migrated) == stored(fresh)
    assert sorted(map(json.dumps, rejects(migrated))) == sorted(map(json.dumps, rejects(fresh)))
    for key in "recipe", "inputs", "chat":
        assert manifest(migrated)[key] == manifest(fresh)[key]
    for key in "rows", "kept", "tokens", "trained_tokens", "normalized", "rejects":
        assert manifest(migrated)["counts"][key] == manifest(fresh)["counts"][key]
    return fresh
