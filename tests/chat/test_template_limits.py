"""A chat template that never finishes is refused at a limit, and a bug of ours is never blamed on a template."""

import tracemalloc

import pytest

import shardsmith
from shardsmith.chat import sandbox
from shardsmith.chat.fast import tracing
from shardsmith.chat.messages import Conversation, Rejected
from shardsmith.chat.template import Template, TemplateSource
from tests.support import cli
from tests.support.chat import CHATML, SMOL, talk, write_chat

GROW = "{%% set ns = namespace(x=%s) %%}{%% for i in range(200) %%}{%% set ns.x = %s %%}{%% endfor %%}{{ ns.x }}"
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
ENDLESS = [
    LOOPS,
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% for a in [1] recursive %}{{ loop(range(99999)) if loop.depth < 9 }}{% endfor %}",
    GROW % ("'x'", "ns.x + ns.x"),
    GROW % ("'x'", "ns.x ~ ns.x"),
    GROW % ("'x'", "[ns.x, ns.x]"),
    GROW % ("'x'", "namespace(a=ns.x, b=ns.x)"),
    GROW % ("[1]", "ns.x + ns.x"),
    GROW % ("'xx'", "ns.x.replace('x', ns.x)"),
    GROW % ("'xx'", "ns.x | replace('x', ns.x)"),
    GROW % ("'xxx'", "ns.x.join(ns.x)"),
    GROW % ("'\"'", "ns.x | tojson"),
    GROW % ("3", "ns.x * ns.x"),
    "{{ 'x' * 10**10 }}",
    "{{ [0] * 10**10 }}",
    "{{ 9 ** (9 ** 12) }}",
    "{{ 'x' | center(10**10) }}",
    "{{ 'x\ny' | indent(width=10**10) }}",
    "{{ ['x'] | map('center', 10**10) | list }}",
    "{{ [1] | tojson(indent=10**10) }}",
    "{{ [1] | batch(10**10, 0) | list }}",
    "{{ 'x'.ljust(10**10) }}",
    "{{ '%9999999999s' % 'x' }}",
    "{{ '%*s' | format(10**10, 'x') }}",
    "{{ '{:>9999999999}'.format('x') }}",
    "{% set big = 'x' * 10**6 %}{% for i in range(99999) %}{{ big }}{% endfor %}",
]


@pytest.mark.slow
@pytest.mark.parametrize("endless", ENDLESS)
def test_an_endless_template_reaches_a_limit_in_little_memory(endless):
    tracemalloc.start()
    try:
        with pytest.raises((sandbox.LimitExceeded, Rejected), match=r"the limit of \d"):
            Template(TemplateSource({"default": endless}, {}, "2024-07-26")).render(Conversation(talk("a", "b")))
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_an_endless_template_stops_the_run_before_any_work(tmp_path, out):
    source = write_chat(tmp_path / "in.jsonl", [talk("a", "b")])
    with pytest.raises(shardsmith.ConfigError, match=r"more than the limit of [\d,]+ steps"):
        shardsmith.run(source, out, SMOL, chat_template=LOOPS + CHATML)
    assert not out.exists()


@pytest.mark.slow
@pytest.mark.parametrize("condition", ["'loop' in messages[0].content", "messages | length > 8"])
def test_a_template_that_is_endless_on_some_rows_stops_at_the_first(tmp_path, out, condition):
    source = write_chat(tmp_path / "in.jsonl", [talk("a", "b"), *[talk("loop", *"bcdefghij")] * 5000])
    done = cli(
        "run", source, "-o", out, "-t", SMOL, "--chat-template", f"{{% if {condition} %}}{LOOPS}{{% endif %}}{CHATML}"
    )
    assert (done.returncode, "does not finish row 1 of" in done.stderr) == (2, True)


def test_a_large_row_gets_a_larger_limit(tmp_path, out):
    pairs = "{% for a in messages %}{% for b in messages %}{% endfor %}{% endfor %}"
    source = write_chat(tmp_path / "in.jsonl", [talk(*["word"] * 600)])
    assert shardsmith.run(source, out, SMOL, chat_template=pairs + CHATML).kept == 1


def test_a_templates_own_error_is_a_reject(tmp_path, out):
    source = write_chat(tmp_path / "in.jsonl", [talk("a", "b"), talk(*"abcdefghij")])
    failing = "{{ messages[0].content.strip(1, 2) + 1 if messages | length > 8 }}"
    assert shardsmith.run(source, out, SMOL, chat_template=failing + CHATML).rejects == {"template_error": 1}


@pytest.mark.parametrize(("owner", "name"), [(sandbox, "_check_bits"), (tracing, "has_hole")])
def test_our_own_bug_is_not_blamed_on_the_template(tmp_path, out, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: [][0])
    source = write_chat(tmp_path / "in.jsonl", [talk("a", "b")])
    with pytest.raises(IndexError):
        shardsmith.run(source, out, SMOL, chat_template="{{ messages | length + 1 }}" + CHATML)
