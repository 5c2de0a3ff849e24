"""`report`: what its page says, as Chromium shows it."""

import json
import os
import random
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardsmith
from tests.support import GPT2, MATERIAL, cli, contents, ids, manifest, prose, rows, shard_paths, write, write_rows
from tests.support.chat import SMOL, talk, write_chat

OFFLINE = [
    *["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"],
    *["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"],
]
SECTIONS = ["verdict", "recipe", "sources", "lengths", "shards", "rejects", "repairs"]


@pytest.fixture(scope="module")
def opened():
    """Open a page. Leaving it checks that it raised no error, logged nothing and asked for nothing else."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        assert not os.environ.get("CI"), "CI must test the report in Chromium"
        pytest.skip("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=OFFLINE)

        @contextmanager
        def open_page(path, width=1100):
            page, events = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
            page.on("request", lambda request: events.append(request.url))
            for name in "pageerror", "console", "dialog":
                page.on(name, lambda event: events.append(str(event)))
            page.goto(path.as_uri())
            yield page
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            page.close()
            assert events == [path.as_uri()]

        yield open_page
        browser.close()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Five files of prose, one of hex digits, two empty rows and one that is too large."""
    folder = tmp_path_factory.mktemp("mixed")
    for number in range(5):
        write(folder / f"in/prose-{number}.parquet", prose(40 + 10 * number, seed=number))
    seeded = random.Random(0)
    write(folder / "in/hex.parquet", [seeded.randbytes(40).hex(" ") for _ in range(10)])
    write(folder / "in/prose-5.parquet", [*prose(90), "", None, "far too long " * 100], id=list(map(str, range(93))))
    shardsmith.run(folder / "in", folder / "out", GPT2, max_document_bytes=1000, shard_bytes=1)
    return folder / "out"


def test_an_odd_file_stands_out_in_a_shard_of_several(mixed, out, html):
    assert shardsmith.run(mixed.parent / "in", out, GPT2).shards_written == 2
    [outlier] = shardsmith.report(out, html).outliers
    assert (outlier.source, outlier.place, outlier.shard) == ("hex.parquet", 0, manifest(out)["shards"][0]["path"])


@pytest.fixture
def copy(mixed, out):
    return shutil.copytree(mixed, out)


@pytest.fixture
def html(tmp_path):
    return tmp_path / "page.html"


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def table(page, selector):
    rows = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.eval_on_selector_all(f"{selector} tr:has(td)", rows)


def dots(page):
    return page.get_attribute("#usual-shards path", "d").count("L"), page.locator("#outliers use").count()


def test_the_page_has_the_verdict_first_and_the_figures_of_the_shards(mixed, html, opened):
    done = cli("report", mixed, "-o", html)
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.startswith(f"Complete: {mixed}\n  page       {html}\n  note ")
    lengths = list(map(len, ids(mixed)))
    with opened(html) as page:
        assert page.eval_on_selector_all("section", "all => all.map(each => each.id)") == SECTIONS
        assert texts(page, "h1") == ["Complete, with 2 things worth a look"]
        assert "403 rows read = 400 kept + 3 rejected." in texts(page, "#verdict p")
        assert texts(page, ".tiles b")[:4] == [f"{sum(lengths):,}", "400", "0.74%", "7"]
        recipe = dict(zip(texts(page, "dt"), texts(page, "dd"), strict=True))
        assert recipe["EOS"].startswith("<|endoftext|> = 50256")
        assert (recipe["BOS"], recipe["format"]) == ("none", "parquet, int32")
        assert "max_document_bytes=1000" in recipe["settings"]
        assert ["hex.parquet", "10", "10", "0", f"{sum(lengths[:10]):,}"] in table(page, "#sources")
        assert table(page, "#sources")[0][:4] == ["prose-5.parquet", "93", "90", "3"]
        assert texts(page, "#sources svg text")[0] == "prose-5.parquet"
        bins = Counter(length.bit_length() for length in lengths)
        bars = [str(bins[bits]) for bits in range(min(bins), max(bins) + 1)]
        assert texts(page, "#lengths svg text")[-len(bars) :] == bars
        assert dots(page) == (6, 1)
        [outlier] = table(page, "#shards")
        assert outlier[:4] == [
            "0",
            manifest(mixed)["shards"][0]["path"],
            "hex.parquet",
            f"{1190 / sum(lengths[:10]):.2f}",
        ]
        assert [heading.partition(",")[0] for heading in texts(page, "#rejects h3")] == [
            "empty · 2 rows",
            "too_large · 1 row",
        ]
        where, _, excerpt = table(page, "#rejects")[-1]
        assert (where, excerpt) == ("prose-5.parquet, row 92, id 92", ("far too long " * 100)[:200])
        assert table(page, "#repairs") == [["eos_appended", "400", "100%"]]
    with opened(html, width=380) as page:
        assert page.locator("h1").is_visible()


@pytest.mark.slow
def test_the_page_stands_alone_repeats_and_needs_no_shard(copy, html):
    result = json.loads(cli("report", copy, "-o", html, "--json").stdout)
    assert (result["verdict"], result["page"], result["counts"]["kept"]) == ("complete", str(html), 400)
    assert [outlier["source"] for outlier in result["outliers"]] == ["hex.parquet"]
    first = html.read_text()
    assert not re.search(r"https?:|<script|@import|\bsrc=", first)
    for path in shard_paths(copy):
        path.write_bytes(bytes(path.stat().st_size))
    before = contents(copy)
    shardsmith.report(copy, html)
    assert (html.read_text(), contents(copy)) == (first, before)
    (copy / "records.json").write_text("{")
    shardsmith.report(copy, html)
    assert html.read_text() == first


def test_users_text_stays_text(tmp_path, out, html, opened):
    markup = "</td></svg><script>alert(1)</script><img src=x onerror=alert(2)>{{ 7*7 }}&amp;"
    names = ["<img src=x onerror=alert(3)>", "$\\frac{a$ & \"b\" 'c'", "日本語 \u202egpj\x1b[2J", "<b>" + "long" * 50]
    for name in names:
        write(tmp_path / f"<i>in/{name}.parquet", ["kept", markup + "\u202e\x00" + "x" * 999], id=["a", markup])
    shardsmith.run(tmp_path / "<i>in", folder := out / "<u>", GPT2, max_document_bytes=500, allow_duplicates=True)
    done = cli("report", folder, "-o", html)
    assert "Warning" not in done.stderr
    assert not re.search("[\u202e\x1b\x00]", html.read_text() + done.stderr)
    with opened(html) as page:
        assert page.locator("script, img, i, u, td b, svg b, li b").count() == 0
        labels = texts(page, "#sources svg text")
        assert {f"{names[0]}.parquet", f"{names[1]}.parquet", "日本語 \\u202egpj\\x1b[2J.parquet"} <= set(labels)
        assert any(re.fullmatch(r"<b>long\w+…\w+long\.parquet", label) for label in labels)
        where, _, excerpt = table(page, "#rejects")[0]
        assert where == f"{names[1]}.parquet, row 1, id {markup}"
        assert excerpt.startswith(markup + "\\u202e\\x00xx")
        assert page.title() == f"Complete: {folder}"


def multiplied(output, folder, shards):
    """An output's first unit over and over, with a source of its own. `shards` has each one's tokens and text bytes."""
    shutil.copytree(output, folder, ignore=shutil.ignore_patterns("shards", "records", "rejects", "tokenizer"))
    whole, record = manifest(output), json.loads((output / "records.json").read_text())["records"][0]
    records, inputs = [], []
    (folder / "shards").mkdir()
    for number, (source, tokens, text_bytes) in enumerate(shards):
        shard = record["shards"][0] | {"path": f"shards/{number}.parquet", "tokens": tokens, "bytes": 0}
        (folder / shard["path"]).touch()
        counts = record["counts"] | {"tokens": tokens, "text_bytes": text_bytes}
        records.append(record | {"source": source, "shards": [shard], "counts": counts})
        inputs.append(whole["inputs"][0] | {"source": source, "tokens": tokens})
    counts = {name: sum(each["counts"][name] for each in records) for name in ("rows", "kept", "tokens", "text_bytes")}
    whole["counts"] = record["counts"] | counts | {"trained_tokens": counts["tokens"]}
    whole |= {"inputs": inputs, "shards": [each["shards"][0] for each in records], "rejects": []}
    (folder / "manifest.json").write_text(json.dumps(whole))
    (folder / "records.json").write_text(json.dumps({"format_version": 1, "records": records}))
    return folder


def test_ten_thousand_shards_and_sources_stay_readable(mixed, out, html, opened):
    seeded = random.Random(0)
    # A tenth is code, which is no outlier for being unlike prose.
    ratios = [seeded.gauss(2.9 if number < 1000 else 4.3, 0.05) for number in range(10_000)]
    odd = {number: seeded.uniform(1, 2) for number in seeded.sample(range(10_000), 40)} | {9_999: 30.0}
    shards = [
        (f"{'code' if number < 1000 else 'web'}/{number // 100}/{number}", 10**6, int(odd.get(number, ratio) * 10**6))
        for number, ratio in enumerate(ratios)
    ]
    result = shardsmith.report(multiplied(mixed, out, shards), html)
    assert {outlier.place for outlier in result.outliers} == odd.keys()
    assert html.stat().st_size < 1_000_000
    with opened(html) as page:
        assert dots(page) == (10_000 - len(odd), len(odd))
        assert table(page, "#shards")[0][:4] == ["9999", "shards/9999.parquet", "web/99/9999", "30.00"]
        assert texts(page, "#sources > figure text") == ["web/", "9B (90.0%)", "code/", "1B (10.0%)"]
        assert page.evaluate("document.body.scrollHeight") < 2500


def test_many_sources_in_one_folder_become_a_curve(mixed, out, html, opened):
    shardsmith.report(multiplied(mixed, out, [(str(number), 1000 + number, 4000) for number in range(200)]), html)
    with opened(html) as page:
        assert texts(page, "h1") == ["Complete"]
        assert page.get_attribute("#sources > figure svg", "aria-label") == "Tokens of every source"
        assert len(table(page, "#sources")) == 200
        assert "184 other sources" in texts(page, "#sources details svg text")


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(1, 10**10), st.floats(0.3, 60)), min_size=1, max_size=30))
def test_any_shards_can_be_drawn_and_those_far_off_are_marked(mixed, sizes):
    shards = [
        (f"{number % 3}/{number}", tokens, int(tokens * ratio) + 1) for number, (tokens, ratio) in enumerate(sizes)
    ]
    with tempfile.TemporaryDirectory() as name:
        result = shardsmith.report(multiplied(mixed, Path(name, "out"), shards), html := Path(name, "page.html"))
        assert not re.search(r"\b(nan|inf)\b", html.read_text())
    ratios = {place: size / tokens for place, (_, tokens, size) in enumerate(shards) if tokens >= 200}
    marked = {outlier.place for outlier in result.outliers}
    assert marked <= ratios.keys()
    if len(ratios) >= 3:
        median = statistics.median(ratios.values())
        assert {place for place, ratio in ratios.items() if not 0.49 < ratio / median < 2.01} <= marked
        assert not any(0.81 < ratios[place] / median < 1.24 for place in marked)


def test_missing_and_stray_files_come_first(copy, html, opened):
    lost, cut, *_ = shard_paths(copy)
    lost.rename(copy / "shards/stray.parquet")
    cut.write_bytes(b"PAR1")
    shutil.rmtree(copy / "rejects")
    result = shardsmith.report(copy, html)
    assert result.verdict == "damaged"
    assert f"3 files (shards/{lost.name}, shards/{cut.name} and 1 more)" in result.notes[0]
    assert "1 file (shards/stray.parquet)" in result.notes[1]
    with opened(html) as page:
        assert (texts(page, "h1"), texts(page, "#verdict li")) == (["Damaged"], result.notes)
        assert len(texts(page, "#rejects h3")) == 2


def test_conversations_show_their_trained_share_and_their_padding(tmp_path, out, html, opened):
    write_chat(tmp_path / "in.jsonl", [talk("Hi", "Hello")])
    shardsmith.run(tmp_path / "in.jsonl", out, SMOL, pad_to=64)
    shardsmith.report(out, html)
    [row] = rows(out)
    tokens, trained = sum(row["attention_mask"]), sum(label != -100 for label in row["labels"])
    with opened(html) as page:
        tiles = texts(page, ".tiles div")
        assert {f"{trained / tokens:.1%}of tokens trained", f"{1 - tokens / 64:.1%}padding"} <= set(tiles)
        assert "train_on=assistant" in page.inner_text("#recipe")
        assert "too few shards" in page.inner_text("#shards")


def test_repaired_token_rows_have_no_bytes_and_are_compared_by_length(tmp_path, out, html, opened):
    for number, length in enumerate([9, 10, 11, 300]):
        write_rows(tmp_path / f"in/{number}.parquet", [[257] * length] * 30 + [[257] * length + [50256] * 2])
    shardsmith.repair(tmp_path / "in", out, GPT2, format="megatron", windows=False)
    assert [(each.source, each.value) for each in shardsmith.report(out, html).outliers] == [("3.parquet", 301)]
    with opened(html) as page:
        assert texts(page, "#shards h2") == ["Tokens per document"]
        assert table(page, "#repairs") == [["eos_appended", "120", "96.8%"], ["double_eos_collapsed", "4", "3.2%"]]


def test_a_packed_output_shows_its_splits_its_padding_and_the_original_sources(mixed, copy, tmp_path, html, opened):
    shardsmith.run(write(tmp_path / "hex.parquet", ["other text"]), tmp_path / "more", GPT2)
    shardsmith.pack([copy, tmp_path / "more"], packed := tmp_path / "packed", seq_len=512, val_fraction=0.2)
    (packed / "shards/val/stray.parquet").touch()
    assert "(shards/val/stray.parquet)" in shardsmith.report(packed, html).notes[0]
    held_out = [pq.read_table(path) for path in packed.glob("shards/val/val*")]
    documents = sum(pieces.count(0) for part in held_out for pieces in part["piece"].to_pylist())
    tokens, stored = sum(map(len, ids(mixed))) + 3, sum(map(len, ids(packed)))
    with opened(html) as page:
        assert f"val: {documents} documents" in page.inner_text("#verdict")
        assert f"train: {401 - documents} documents" in page.inner_text("#verdict")
        [share] = [tile.removesuffix("%padding") for tile in texts(page, ".tiles div") if "padding" in tile]
        assert float(share) == pytest.approx(100 * (1 - tokens / stored), abs=0.05)
        assert {"out/hex.parquet", "more/hex.parquet"} <= set(texts(page, "#sources svg text"))
        assert "seq_len=512" in page.inner_text("#recipe")
        assert sum(dots(page)) == len(shard_paths(packed))


def test_unknown_tokens_and_a_source_that_lost_its_rows_are_noted(tmp_path, out, html):
    write(tmp_path / "in/a.parquet", ["a long enough sentence with one 日 in it"])
    write(tmp_path / "in/b.parquet", ["", " "])
    shardsmith.run(tmp_path / "in", out, MATERIAL / "t5")
    lossy, unknown = shardsmith.report(out, html).notes
    assert "1 source (b.parquet kept 0 of 2)" in lossy
    assert unknown.startswith("Text lost to the unknown token: 1 token")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("out/manifest.json", "ends in .html"),
        ("out/README.md", "ends in .html"),
        ("out", "ends in .html"),
        ("folder.html", "ends in .html"),
        ("out/shards/page.html", "among the output's own files"),
        ("link/page.html", "among the output's own files"),
    ],
)
def test_no_file_of_the_output_is_replaced(copy, tmp_path, name, words):
    (tmp_path / "folder.html").mkdir()
    (tmp_path / "link").symlink_to(copy / "tokenizer")
    before = contents(copy)
    with pytest.raises(shardsmith.ConfigError, match=words):
        shardsmith.report(copy, tmp_path / name)
    assert contents(copy) == before


def test_a_page_beside_the_manifest_leaves_the_output_sound(copy):
    shardsmith.report(copy, copy / "report.html")
    assert shardsmith.verify(copy).ok


@pytest.mark.slow
def test_bad_input_gets_a_clear_error_and_the_old_page_stays(copy, tmp_path, html):
    html.write_text("old")

    def refused(code, words, *outputs):
        done = cli("report", *outputs, "-o", html)
        assert (done.returncode, html.read_text()) == (code, "old")
        assert words in done.stderr

    refused(2, "is not an output of shardsmith", tmp_path / "nothing")
    refused(2, "Give one", copy, copy)
    next(copy.glob("rejects/*")).write_bytes(bytes(next(copy.glob("rejects/*")).stat().st_size))
    refused(1, ".parquet is damaged", copy)
    (copy / "records.json").unlink()
    next(copy.glob("records/*")).unlink()
    refused(1, "do not add up to its manifest", copy)
    (copy / "manifest.json").unlink()
    refused(1, "is not complete", copy)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "page.html"]


def test_a_full_disk_leaves_the_old_page(mixed, tmp_path, html):
    html.write_text("old")
    # Matplotlib writes its font cache on its first use, which the limit must not cut short.
    shardsmith.report(mixed, tmp_path / "first.html")
    done = cli("report", mixed, "-o", html, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)))
    assert (done.returncode, html.read_text()) == (3, "old")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first.html", "page.html"]


def test_s3_to_s3_and_no_credential_is_in_the_page(s3, tmp_path):
    bucket = s3.bucket()
    s3.fs.put_file(write(tmp_path / "in.parquet", ["Hello", "", "world"]), f"{bucket}/in.parquet")
    access = {"endpoint_url": s3.endpoint, "key": "test-access-key", "secret": "test-secret-key"}
    options = {"input_storage_options": access, "output_storage_options": access}
    shardsmith.run(f"s3://{bucket}/in.parquet", f"s3://{bucket}/out", GPT2, **options)
    assert shardsmith.report(f"s3://{bucket}/out", f"s3://{bucket}/page.html", **options).verdict == "complete"
    page = s3.fs.cat_file(f"{bucket}/page.html").decode()
    assert f"s3://{bucket}/out" in page and "in.parquet</bdi>, row 1" in page
    assert not any(value in page for value in access.values())


def test_a_callers_matplotlib_style_is_neither_used_nor_changed(mixed, html):
    import matplotlib

    shardsmith.report(mixed, html)
    plain = html.read_text()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        shardsmith.report(mixed, html)
        assert (html.read_text(), matplotlib.rcParams["font.size"]) == (plain, 30)


def test_starting_the_command_line_loads_nothing_heavy():
    code = "import sys, shardsmith.cli; print({'matplotlib', 'numpy', 'pyarrow', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
