"""`show` prints each entry of a drop list beside what it matched."""

import shutil

import pytest

import shardsmith
from shardsmith.viewing.drop_views import Difference, Drop, DropReason, Passage, drop_lines
from tests.support import GPT2, cli, write
from tests.support.drop_lists import entry, save

FIRST = ["The mill stands by the old river.", "Something else."]
SECOND = ["The mill stands by the new river.", "Something else.", "Quiz: what is two and two?\n\x1b[2J▶"]
ENTRIES = [
    entry(1, 0, kept=(0, 0), reason="near_duplicate", similarity=0.875, id="x", match_id="y"),
    entry(1, 1, kept=(0, 1)),
    entry(1, 2, None, "contaminated", span_start=3, span_end=9, match_source="quiz.jsonl", match_row=4,
          match_field="question", match_text="What is two and two?"),
]  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drop_entries")
    for name, texts in {"first": FIRST, "second": SECOND}.items():
        shardsmith.run(write(folder / "in.parquet", texts), folder / name, GPT2, format="megatron")
    save(folder / "drops", [folder / "first", folder / "second"], ENTRIES)
    return folder


def test_entries_stand_beside_their_matches(folder):
    assert cli("show", folder / "drops").stdout.replace(f"{folder}/", "").splitlines() == [
        "The drop list of `dedup` has 3 entries, for first, second.",
        "",
        "near_duplicate: 1 entry",
        "",
        "  left out   in.parquet, row 0, id x, in second",
        "             The mill stands by the new river.<|endoftext|>",
        "  kept       in.parquet, row 0, id y, in first",
        "             The mill stands by the old river.<|endoftext|>",
        "  similarity 0.875",
        "  differs    'new' where the kept copy has 'old'",
        "",
        "exact_duplicate: 1 entry",
        "",
        "  left out   in.parquet, row 1, in second",
        "             Something else.<|endoftext|>",
        "  kept       in.parquet, row 1, in first",
        "             Something else.<|endoftext|>",
        "",
        "contaminated: 1 entry",
        "",
        "  left out   in.parquet, row 2, in second",
        "             Quiz:▶ what is two and two?◀↵\\x1b[2J\\u25b6<|endoftext|>",
        "  benchmark  quiz.jsonl, row 4, field question",
        "             What is two and two?",
    ]


def test_options_choose_entries(folder):
    def rows(**options):
        found = shardsmith.show(folder / "drops", **options).drops
        return [drop.document.row for reason in found for drop in reason.examples]

    assert rows(reason="contaminated") == [2]
    assert rows(id="x") == [0]
    assert rows(source="in.parquet", row=1) == [1]
    assert rows(random=True, reason="exact_duplicate") == [1]
    for options, cause in [
        ({"reason": "exact_duplicates"}, "Did you mean 'exact_duplicate'"),
        ({"id": "nobody"}, "No entry of"),
        ({"offset": 0}, "does not apply to a drop list"),
    ]:
        with pytest.raises(shardsmith.ConfigError, match=cause):
            rows(**options)


def test_a_moved_output_is_named_and_a_changed_one_is_not_read(folder, tmp_path):
    place = shutil.copytree(folder / "first", tmp_path / "place")
    drops = save(tmp_path / "drops", [place], [entry(0, 1, kept=(0, 0))])
    moved = place.rename(tmp_path / "moved")
    assert "cannot be read, so its documents are not shown" in shardsmith.show(drops).notes[1]
    shutil.copytree(folder / "second", place)
    showing = shardsmith.show(drops)
    assert (showing.drops[0].examples[0].document.text, "has changed" in showing.notes[1]) == (None, True)
    assert shardsmith.show([drops, moved]).drops[0].examples[0].match.text == f"{FIRST[0]}<|endoftext|>"
    with pytest.raises(shardsmith.ConfigError, match="made for other data"):
        shardsmith.show([drops, place])


def test_a_repeated_span_is_shown_across_pieces(tmp_path, out, run_on):
    run_on(["Plain.", "So" + " buy it" * 40 + " today"], max_length=16)
    shardsmith.verify(out, deep=True, output=tmp_path / "drops")
    (drop,) = shardsmith.show(tmp_path / "drops", max_tokens=8).drops[0].examples
    assert (drop.repeated_text, drop.repeats, drop.match) == (" buy it", 40, None)
    assert drop.document.text == "So buy it buy it buy it …  buy it today<|endoftext|>"
    assert drop.document.marked == (2, 33)


def test_words_that_only_one_copy_has_are_said_to_be_so():
    passage = Passage(output="web", source="a", row=0, id=None)
    differences = [Difference("new", ""), Difference("", "old")]
    drop = Drop(document=passage, match=passage, similarity=None, differences=differences)
    assert list(drop_lines([DropReason("near_duplicate", 1, [drop])], str, str))[-2:] == [
        "  differs    'new' is not in the kept copy",
        "  differs    'old' is only in the kept copy",
    ]
