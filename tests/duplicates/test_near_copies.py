"""With a similarity, `dedup` lists a document only if its text is that similar to a document that stays."""

import random

import pytest

import shardsmith
from shardsmith.duplicates import verification
from tests.support import MATERIAL
from tests.support.chat import talk, write_chat
from tests.support.copies import changed, entries, jaccard, matches, text, tokenized, words

BASE = text(204, "base")
LICENCE = text(400, "licence")


@pytest.mark.parametrize("least", [0.5, 0.8, 0.95])
def test_every_entry_has_its_true_similarity_and_clear_copies_are_found(tmp_path, least):
    seeded = random.Random(least)
    texts = [text(seeded.randint(40, 400), seed) for seed in range(120)]
    for seed, original in enumerate(texts[:]):
        texts.append(changed(original, seeded.sample(range(original.count(" ")), seed % 12), seed))
    assert matches(tmp_path, texts, least)
    found = {entry["row"]: entry for entry in entries(tmp_path / "drops")}
    for row, entry in found.items():
        assert entry["match_row"] == row - 120
        assert entry["similarity"] == jaccard(texts[row], texts[row - 120]) >= least
        assert entry["reason"] == ("exact_duplicate" if texts[row] == texts[row - 120] else "near_duplicate")
    assert {row for row in range(120, 240) if jaccard(texts[row], texts[row - 120]) >= (1 + least) / 2} <= set(found)


def test_there_is_no_chain_of_look_alikes(tmp_path):
    # Each step changes three words, which leaves 185 of 215 n-grams. Two steps leave 170 of 230.
    chain = [BASE]
    for step in range(5):
        chain.append(changed(chain[-1], [10 + 30 * step, 20 + 30 * step, 30 + 30 * step], step))
    assert matches(tmp_path, chain) == {1: 0, 3: 2, 5: 4}
    assert {entry["similarity"] for entry in entries(tmp_path / "drops")} == {185 / 215}


def test_a_copy_of_a_dropped_document_names_the_one_that_stays(tmp_path):
    near = changed(BASE, [100])
    assert matches(tmp_path, [BASE, near, near, BASE]) == {1: 0, 2: 0, 3: 0}
    assert [(entry["reason"], entry["similarity"]) for entry in entries(tmp_path / "drops")] == [
        ("near_duplicate", 195 / 205),
        ("near_duplicate", 195 / 205),
        ("exact_duplicate", 1.0),
    ]


def test_copies_of_a_cluster_member_go_with_it(tmp_path):
    cluster = [changed(BASE, [5 * seed + 2], seed) for seed in range(40)]
    assert matches(tmp_path, cluster * 3) == dict.fromkeys(range(1, 120), 0)


def test_case_and_spacing_do_not_count_but_punctuation_does(tmp_path):
    sums, differences = ("\n".join(f"x{n} = a{n} {sign} b{n};" for n in range(50)) for sign in "+-")
    assert matches(tmp_path, [BASE, BASE.upper().replace(" ", "\n  "), sums, differences]) == {1: 0}


def test_short_documents_match_only_the_same_words(tmp_path):
    texts = ["Good morning", "Good evening", "morning Good", "good  MORNING", "Good morning!", "?!", "!?", "?!"]
    assert matches(tmp_path, texts) == {3: 0, 7: 5}


def test_each_chinese_character_is_a_word_under_any_tokenizer(tmp_path):
    original = "".join(map(chr, random.Random(0).sample(range(0x4E00, 0x9000), 204)))
    first = tokenized(tmp_path / "gpt2", [original, BASE])
    texts = [f"{original[:100]}龍{original[101:]}", original[::-1], changed(BASE, [100])]
    second = tokenized(tmp_path / "mistral", texts, MATERIAL / "mistral", max_length=64)
    shardsmith.dedup([first, second], tmp_path / "drops", similarity=0.8)
    found = [(entry["row"], entry["match_row"], entry["similarity"]) for entry in entries(tmp_path / "drops")]
    assert found == [(0, 0, 195 / 205), (2, 1, 195 / 205)]


def test_another_answer_to_one_long_prompt_stays(tmp_path):
    chats = [talk(BASE, "Yes."), talk(BASE, "No."), talk(changed(BASE, [100]), "Yes.")]
    shardsmith.run(write_chat(tmp_path / "chat.jsonl", chats), tmp_path / "tokens", MATERIAL / "smollm-instruct")
    shardsmith.dedup(tmp_path / "tokens", tmp_path / "drops", similarity=0.8)
    assert [(entry["row"], entry["match_row"]) for entry in entries(tmp_path / "drops")] == [(2, 0)]


@pytest.mark.parametrize("layout", ["{licence} {body}", "{body} {licence}", "{licence} {body} {licence}"])
def test_short_texts_with_one_long_licence_all_stay(tmp_path, layout):
    texts = [layout.format(licence=LICENCE, body=text(4 + seed % 30, seed)) for seed in range(100)]
    assert jaccard(texts[0], texts[29]) > 0.8
    assert matches(tmp_path, [*texts, texts[59].upper()]) == {100: 59}


@pytest.mark.parametrize(
    "form", ["def {}(x):\n return x * {} + {}", "Name: {} {}. Lives in the town of {}. Works as a {}. Has a {}."]
)
@pytest.mark.parametrize("count", [25, 100])
def test_forms_below_one_long_licence_all_stay(tmp_path, form, count):
    assert matches(tmp_path, [f"{LICENCE} {form.format(*words(5, seed))}" for seed in range(count)]) == {}


def test_a_licence_of_unlike_documents_is_no_likeness(tmp_path):
    texts = [f"{LICENCE} {text(900, seed)}" for seed in range(60)]
    texts += [f"{LICENCE} int width;", f"{LICENCE} int height;", changed(texts[7], [800])]
    assert matches(tmp_path, texts) == {62: 7}


def test_a_thousand_exact_copies_are_one_document(tmp_path):
    texts = [*[BASE] * 1000, f"{BASE} {text(15, 0)}"]
    assert matches(tmp_path, texts) == dict.fromkeys(range(1, 1001), 0)


def test_copies_that_differ_in_one_number_are_found(tmp_path):
    texts = [f"{BASE} Copy {number} of 200." for number in range(200)]
    assert matches(tmp_path, texts) == dict.fromkeys(range(1, 200), 0)


def test_a_thousand_near_copies_are_found_in_linear_time(tmp_path, monkeypatch):
    compared, are_equal = [], verification.are_equal

    def count(own, match):
        compared.append(len(own.numbers))
        return are_equal(own, match)

    monkeypatch.setattr(verification, "are_equal", count)
    seeded = random.Random(0)
    # Edits that fall side by side at an end of the text would be a passage, which makes a document stay.
    texts = [BASE, *(changed(BASE, seeded.sample(range(2, 202), 2), seed) for seed in range(1000))]
    assert matches(tmp_path, texts).keys() == set(range(1, 1001))
    # All pairs would be 500 for each document.
    assert sum(compared) < 10 * 1000
