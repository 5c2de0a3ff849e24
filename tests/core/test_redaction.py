"""The queries and user info of URLs are never printed or stored."""

import json
import traceback

import pytest

import shardsmith
from shardsmith.core.redaction import redact
from tests.support import GPT2, cli, contents, manifest, rows, write, write_rows
from tests.support.web import Web

TEMPLATE = b"""{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}
{%- if add_generation_prompt %}assistant:{% endif %}"""


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("at http://me:SECRET@h/t.jsonl?sig=SECRET: denied", "at http://h/t.jsonl: denied"),
        ("HTTPS://h/t?SECRET.", "HTTPS://h/t."),
        ("s3://b/t.jsonl?X-Amz-Signature=SECRET/SECRET&a=b is gone", "s3://b/t.jsonl is gone"),
        ("url='az://c/t?sv=1&sig=SECRET'", "url='az://c/t'"),
        ("(gs://b/t.jsonl?SECRET)", "(gs://b/t.jsonl)"),
        ("ftp://me:top/SECRET@h/t?mail=a@b&sig=SECRET", "ftp://h/t"),
        ("http://h:80?mail=a@SECRET", "http://h:80"),
        (
            "zip://a?.jsonl::simplecache::https://me:SECRET@h/t.zip?SECRET",
            "zip://a?.jsonl::simplecache::https://h/t.zip",
        ),
        ("http://h/b/t.jsonl%3Fsig%3DSECRET failed", "http://h/b/t.jsonl failed"),
        ("to https%3A%2F%2Fme%3ASECRET%40h%2Ft%3Fsig%3DSECRET", "to https%3A%2F%2Fh%2Ft"),
        ("http://h/t?name=my file&sig=SECRET", "http://h/t file"),
        ("file http:/me:SECRET@h/t?sig=SECRET", "file http:/h/t"),
    ],
)
def test_credentials_are_removed(text, public):
    assert redact(text) == public


@pytest.mark.parametrize(
    "text",
    [
        "s3://b/part-?.jsonl",
        "s3://b/part-0000?",
        "s3://b/part-?-of-8.parquet",
        "s3://b/year=202?/lang=en/*.json?",
        "hf://datasets/org/name@main/t.parquet",
        "http://[::1]:80/a@b",
        "/data/page?id=1. Did you mean 'a=b'?",
        "100% of s3://b/t",
    ],
)
def test_globs_and_plain_text_stay_as_they_are(text):
    assert redact(text) == text


@pytest.mark.parametrize("refusal", [403, 404, 500])
@pytest.mark.parametrize("setting", ["inputs", "tokenizer", "model_config", "chat_template"])
def test_no_error_quotes_a_query_even_if_the_server_does(setting, refusal, out):
    with Web({}, refusal=refusal) as web, pytest.raises(shardsmith.ShardsmithError) as caught:
        url = f"http://me:SECRET@{web.host}/t.json?sig=SECRET%2F1"
        if setting == "inputs":
            shardsmith.run(url, out, GPT2)
        else:
            shardsmith.doctor(**{"tokenizer": GPT2, setting: url})
    assert f"{web.url}/t.json" in str(caught.value)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "url",
    [
        "s3://b/t.jsonl?sig=SECRET",
        "s3://SECRET@b/t.jsonl",
        "unknown://c/t.jsonl?sv=1&sig=SECRET",
        "memory://t.jsonl?sig=SECRET",
        "file:///t.jsonl?sig=SECRET",
        "zip://t.jsonl::{web}/t.zip?sig=SECRET",
        "simplecache::{web}/t.jsonl?sig=SECRET",
    ],
)
@pytest.mark.parametrize("command", ["run", "verify", "show", "pack"])
def test_no_scheme_shows_its_query(url, command, out):
    others = {"run": [out, GPT2], "verify": [GPT2], "show": [], "pack": [out]}[command]
    with Web({}, refusal=403) as web, pytest.raises(shardsmith.ShardsmithError) as caught:
        options = {"endpoint_url": web.url} if url.startswith("s3") else {}
        getattr(shardsmith, command)(url.format(web=web.url), *others, input_storage_options=options)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value)) + repr(caught.value.result)


@pytest.mark.parametrize("flag", ["--config", "--ray-address", "--workers", "--format", "-t"])
def test_a_url_in_the_wrong_place_is_not_echoed(flag, tmp_path, out):
    source = write(tmp_path / "in.parquet", ["a"])
    url = "unknown://me:SECRET@h/t?sig=SECRET"
    done = cli("run", source, "-o", out, "-t", GPT2, flag, url, "--json", "--log-format", "json")
    assert done.returncode == 2
    assert "SECRET" not in done.stdout + done.stderr


def test_a_signed_url_is_read_and_never_stored(out):
    with Web({"/t.jsonl?sig=SECRET": b'{"text": "a"}\nbroken\n'}) as web:
        done = cli("run", f"http://me:SECRET@{web.host}/t.jsonl?sig=SECRET", "-o", out, "-t", GPT2, "--json")
    assert json.loads(done.stdout)["kept"] == 1
    assert [row["source"] for row in rows(out)] == ["t.jsonl"]
    assert "SECRET" not in done.stdout + done.stderr
    assert [name for name, data in contents(out).items() if b"SECRET" in data + name.encode()] == []


def test_a_typed_query_on_an_object_store_is_not_part_of_the_source_name(s3, out):
    s3.fs.pipe_file(path := f"{s3.bucket()}/t.jsonl?sig=SECRET", b'{"text": "a"}\n')
    shardsmith.run(f"s3://{path}", out, GPT2, input_storage_options={"endpoint_url": s3.endpoint})
    assert [row["source"] for row in rows(out)] == ["t.jsonl"]
    assert "SECRET" not in json.dumps(manifest(out))


@pytest.mark.parametrize("is_listed", [False, True])
def test_inputs_that_differ_only_in_their_queries_are_both_read(is_listed, out):
    files = {"/d/t.jsonl?id=SECRET1": b'{"text": "a"}\n', "/d/t.jsonl?id=SECRET2": b'{"text": "b"}\n'}
    page = "".join(f'<a href="{path}">file</a>' for path in files).encode()
    with Web(files | {"/d": page}) as web:
        shardsmith.run(f"{web.url}/d" if is_listed else [web.url + path for path in files], out, GPT2)
    assert sorted(row["input_ids"] for row in rows(out)) == [[64, 50256], [65, 50256]]
    assert len({row["source"] for row in rows(out)}) == 2
    assert "SECRET" not in json.dumps(manifest(out))


def test_question_marks_in_the_names_of_local_files_are_kept(tmp_path, out):
    names = ["page%3Fid%3D1.parquet", "page?id=1.parquet", "page?id=2.parquet"]
    for name in names:
        write(tmp_path / "in" / name, [name])
    shardsmith.run(tmp_path / "in", out, GPT2)
    assert sorted(row["source"] for row in rows(out)) == names


def test_a_remedy_holds_no_query(tmp_path):
    shard = write_rows(tmp_path / "t.parquet", [[64, 50256, 50256]]).read_bytes()
    with Web({"/t.parquet?sig=SECRET": shard, "/t.jinja?sig=SECRET": TEMPLATE}) as web:
        template = "--chat-template", f"{web.url}/t.jinja?sig=SECRET"
        done = cli("verify", f"{web.url}/t.parquet?sig=SECRET", "-t", GPT2, *template, "--json")
    assert f"shardsmith repair {web.url}/t.parquet -o" in done.stdout
    assert "SECRET" not in done.stdout + done.stderr
