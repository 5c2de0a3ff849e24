"""What counts as a hit, and what does not."""

import json
import random
import re
import unicodedata

import pytest

import shardsmith
from tests.support import MATERIAL
from tests.support.contamination import FILLER, OTTERS, TRAIN, check, entries, questions, words, write_lines

INSTRUCTION = (
    "You are a careful tutor. Read the following problem closely, think about it step by step, show all of your "
    "working in full sentences, check each intermediate result twice, and put the final answer on a line of its own."
)
DISGUISES = [
    str,
    str.upper,
    lambda text: re.sub(r"[^\w\s]", "", text),
    lambda text: re.sub(r"\W", " ", text),
    lambda text: text.replace(" ", " \n\t"),
    lambda text: text.replace(" ", ""),
    lambda text: text.replace("’", "'").replace("“", '"').replace("-", "–"),
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: text.replace("ë", "e").replace("á", "a"),
    lambda text: " ".join(f"**{word}**," for word in text.split()),
]


@pytest.mark.parametrize("name", ["gpt2", "mistral", "xlm-r", "bert"])
def test_an_item_is_found_despite_case_spacing_punctuation_and_accents(tmp_path, name):
    texts = [f"{FILLER} {disguise(item)} {FILLER}" for disguise in DISGUISES for item in (OTTERS, TRAIN)]
    _, found = check(tmp_path, [*texts, FILLER], questions([OTTERS, TRAIN, words(20, 0)]), MATERIAL / name)
    assert found == [(row, row % 2) for row in range(20)]


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_other_scripts_are_found_and_their_evidence_has_whole_characters(tmp_path, name):
    items = [
        "鲲鹏有五个苹果，他给了小红两个，请问他还剩下几个苹果",
        "太郎はりんごを５個持っています。花子に２個あげると、残りは何個ですか",
        "Сколько яблок осталось у Пети, если он отдал два из пяти Маше",
        "철수는 사과를 다섯 개 가지고 있었는데 영희에게 두 개를 주면 몇 개가 남습니까",
        "राम के पास पाँच सेब थे और उसने दो सेब सीता को दे दिए तो अब उसके पास कितने सेब बचे हुए रहे",
    ]
    copies = [items[0].replace("，", " , "), items[1].replace("５", "5"), items[2].upper(), *items[3:]]
    near_miss = f"{items[0][:-1]}枣"
    _, found = check(tmp_path, [*(f"前\n{copy}\n後" for copy in copies), near_miss], questions(items), MATERIAL / name)
    assert found == [(row, row) for row in range(5)]
    assert [entry["span_text"].strip() for entry in entries(tmp_path / "drops.parquet")][:4] == copies[:4]


def test_an_item_of_the_least_length_is_found_at_any_place_and_only_whole(tmp_path):
    seeded = random.Random(0)
    items = [words(10, seed) for seed in range(64)]
    texts = [f"{'x' * number} {item} {'y' * seeded.randrange(3)}" for number, item in enumerate(items)]
    halves = [item[:35] for item in items], [item[35:] for item in items]
    cut = [*(item[1:] for item in items), *(item[:-1] for item in items), *sum(zip(*halves, strict=True), ())]
    assert check(tmp_path, texts + cut, questions(items))[1] == [(row, row) for row in range(64)]


def test_short_answers_links_and_rows_of_digits_are_no_items(tmp_path):
    others = [
        "None of the above",
        "Which of the following statements is not true?",
        "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13",
        "zero " * 30,
        "https://example.org/wiki/List_of_the_longest_rivers_of_the_world_by_length",
    ]
    result, found = check(
        tmp_path, [*others, OTTERS], [{"question": OTTERS, "others": others}, {"question": others[1]}]
    )
    assert found == [(5, 0)]
    [leak] = result.benchmarks
    assert (leak.rows, leak.checked_rows, leak.items, leak.share) == (2, 1, 1, 0.5)


def test_min_words_admits_shorter_items(tmp_path):
    item = "Who directed the original Metropolis in Germany?"
    assert check(tmp_path, [FILLER, item], questions([item]), min_words=7)[1] == [(1, 0)]


@pytest.mark.parametrize("rows", [2, 3, 40])
def test_an_instruction_in_every_item_does_not_count_and_is_not_needed(tmp_path, rows):
    own = [words(12, seed) for seed in range(rows)]
    texts = [INSTRUCTION, f"{INSTRUCTION} {words(12, 'other')} Answer:", own[0], f"{INSTRUCTION} {own[1]}"]
    assert check(tmp_path, texts, questions(f"{INSTRUCTION}\n{each}" for each in own))[1] == [(2, 0), (3, 1)]


@pytest.mark.parametrize("rows", [2, 30])
def test_an_instruction_in_a_field_of_its_own_is_no_item(tmp_path, rows):
    benchmark = [{"system": INSTRUCTION, "question": words(12, seed)} for seed in range(rows)]
    result, found = check(tmp_path, [INSTRUCTION, words(12, 1)], benchmark)
    assert found == [(1, 1)]
    assert result.notes == [
        "1 text(s) recur in too many rows to be items, such as "
        "'You are a careful tutor. Read the following problem closely,…'."
    ]


@pytest.mark.parametrize(
    "others",
    [
        [{"try": number, "id": f"run-{number}"} for number in range(64)],
        [{"choice": f"It is {name}."} for name in ("red", "green", "blue", "black", "white")],
    ],
)
def test_a_question_may_have_a_row_for_each_try_or_choice(tmp_path, others):
    rows = [{"question": words(12, seed)} | other for seed in range(5) for other in others]
    result, found = check(tmp_path, [words(12, 1)], rows)
    assert (found, result.benchmarks[0].share) == ([(0, len(others))], 0.2)


@pytest.mark.parametrize(
    "others",
    [
        [{"question": words(3, seed)} for seed in range(12)],
        [{"question": f"{number}+7"} for number in range(12)],
        [{"choices": [f"wrd{number}", f"word{number}"]} for number in range(6)],
    ],
)
def test_an_instruction_beside_short_texts_is_no_item(tmp_path, others):
    rows = [{"system": INSTRUCTION} | other for other in others]
    assert check(tmp_path, [INSTRUCTION, OTTERS], [{"question": OTTERS}, *rows])[1] == [(1, 0)]


def test_a_passage_with_several_questions_is_an_item_of_each_of_its_rows(tmp_path):
    rows = [{"passage": words(60, f"passage {row // 6}"), "question": words(12, row)} for row in range(120)]
    result, found = check(tmp_path, [words(60, "passage 2")], rows)
    assert (found, result.benchmarks[0].leaked_rows) == ([(0, 12)], 6)


def test_items_of_one_template_are_told_apart_by_their_numbers(tmp_path):
    def ask(first, second):
        return f"{first} crates arrived at the harbour on Monday, so how many are left after we have shipped {second}"

    items = [ask(first, second) for first in range(10, 30) for second in range(1, 15)]
    texts = [ask(11, 12), f"Question 7. {ask(29, 1).upper()}. 5 points", ask(110, 3), ask(12, 15), ask(31, 2)]
    assert check(tmp_path, texts, questions(items))[1] == [(0, 25), (1, 266)]


def test_a_long_item_counts_if_it_is_lightly_edited_or_quoted_at_length(tmp_path):
    medium, long = words(24, "medium").split(), words(200, "long").split()
    texts = [
        [*medium[:12], "changed", *medium[13:]],
        [*medium[:12], "<p class='note'>an aside</p>", *medium[12:]],
        long[70:96],
        # These hold too little, or too much that is changed, or parts that lie far apart.
        medium[:14],
        long[70:90],
        ["7" if number % 7 == 6 else word for number, word in enumerate(medium)],
        [*medium[:12], words(100, "between"), *medium[12:]],
    ]
    _, found = check(tmp_path, [f"12 {' '.join(each)} 34" for each in texts], questions(map(" ".join, [medium, long])))
    assert found == [(0, 0), (1, 0), (2, 1)]
    assert [entry["similarity"] for entry in entries(tmp_path / "drops.parquet")] == [23 / 24, 1.0, 26 / 200]


def test_a_passage_that_many_documents_hold_without_its_item_is_passed_over(tmp_path):
    licence, own = words(50, "licence"), words(80, "own")
    texts = [f"{licence} 1 {words(5, seed)}" for seed in range(11)] + [f"{licence} 2 {own[:200]}"]
    result, found = check(tmp_path, texts + [f"{licence} {own}"] * 20, questions([f"{licence} {own}"]))
    assert found == [(row, 0) for row in range(11, 32)]
    assert result.notes[0].startswith("12 excerpt(s) were passed over, because many documents hold the same passage")


def test_a_problem_with_other_numbers_near_its_ends_is_another_problem(tmp_path):
    def ask(vehicle, first, second):
        return (
            f"A {vehicle} sails {first} leagues in 3 days. If the wind stays just as it has been so far, "
            f"how many further days would it take to sail another {second} leagues?"
        )

    texts = [ask("barge", 27, 18), ask("ship", 120, 200)]
    assert check(tmp_path, texts, questions(texts[1:]))[1] == [(1, 0)]


def test_an_item_is_found_inside_json_and_html(tmp_path):
    item = 'def área(a, b):\n\t"""Multiply."""\n\tif a < 0:\n\t\treturn None\n\tarea = a * b\n\treturn area\n'
    as_html = (
        "<p>def área(a, b):<br/>&quot;&quot;&quot;Multiply.&quot;&quot;&quot;<br/>if a &lt; 0:<br/>return None<br/>"
    )
    as_html += "area = a * b<br/>return area<br/></p>"
    texts = [
        json.dumps({"prompt": item}),
        json.dumps([item], ensure_ascii=False),
        as_html,
        f"{item} {json.dumps(item)}",
    ]
    result, found = check(tmp_path, texts, questions([OTTERS, item, TRAIN]))
    assert found == [(row, 1) for row in range(4)]
    assert (result.benchmarks[0].items, result.benchmarks[0].leaked_items) == (3, 1)


def test_a_run_of_one_character_in_an_item_tells_nothing(tmp_path):
    item = f"{words(15, 0)} {'0 ' * 2000} {words(15, 1)}"
    assert check(tmp_path, ["0 " * 50_000, item], questions([item]))[1] == [(1, 0)]


def test_a_document_has_one_entry_for_each_of_very_many_items(tmp_path):
    items = [words(10, seed) for seed in range(4200)]
    result, found = check(tmp_path, [". ".join(items + items[:5])], questions(items))
    assert found == [(0, row) for row in range(4200)]
    assert (result.dropped, result.entries, result.benchmarks[0].share) == (1, 4200, 1.0)


def test_an_item_is_found_in_a_conversation(tmp_path):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in (FILLER, OTTERS)]
    source = write_lines(tmp_path / "chat.jsonl", [{"messages": chat} for chat in chats])
    shardsmith.run(source, tmp_path / "tokens", MATERIAL / "smollm-instruct")
    benchmark = write_lines(tmp_path / "eval.jsonl", [{"messages": chats[1]}])
    shardsmith.decontaminate(tmp_path / "tokens", tmp_path / "drops.parquet", against=benchmark)
    [entry] = entries(tmp_path / "drops.parquet")
    assert (entry["row"], entry["match_field"], entry["span_text"]) == (1, "messages.content", OTTERS[:-2])
