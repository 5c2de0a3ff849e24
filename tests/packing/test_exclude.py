"""`pack --exclude` leaves out exactly the documents that a drop list or a file of ids names."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardsmith
from tests.support import GPT2, cli, contents, manifest, write
from tests.support.drop_lists import entry, save

# Both outputs have the source `in.parquet` and the same ids. The second repeats most of the first.
FIRST = ["one", "two", "three", "one", "four"]
SECOND = ["one", "two", "three", "five", "six"]
IDS = ["a", "b", "c", "d", "e"]
COPIES = [entry(0, 3, kept=(0, 0)), *(entry(1, row, kept=(0, row)) for row in range(3))]


def tokenize(folder, texts, ids=IDS, **options):
    source = write(folder.with_name(f"{folder.name}-text") / "in.parquet", texts, **({"id": ids} if ids else {}))
    shardsmith.run(source, folder, GPT2, **options)
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exclude")
    outputs = tokenize(folder / "first", FIRST), tokenize(folder / "second", SECOND, format="megatron")
    return *outputs, save(folder / "drops", outputs, COPIES)


def packed(inputs, out, *exclude, **options):
    """Pack, and return the result with the origin and row of each document. The pack must pass `verify`."""
    result = shardsmith.pack(inputs, out, exclude=exclude, **options)
    assert shardsmith.verify(out).ok
    counts = manifest(out)["counts"]
    assert (counts["rows"], counts["kept"], counts.get("filtered", 0)) == (result.rows, result.kept, result.filtered)
    assert result.rows == result.kept + result.filtered
    data = shardsmith.open_dataset(out)
    return result, sorted((data[at]["origin"], data[at]["row"]) for at in range(len(data)))


def refusal(inputs, out, *exclude, **options):
    with pytest.raises(shardsmith.ConfigError) as caught:
        shardsmith.pack(inputs, out, exclude=exclude, **options)
    assert not out.exists()
    return str(caught.value)


def test_the_kept_copy_stays_though_it_has_the_same_source_row_and_id(made, out):
    first, second, drops = made
    result, documents = packed([first, second], out, drops)
    assert documents == [(0, 0), (0, 1), (0, 2), (0, 4), (1, 3), (1, 4)]
    assert (result.filtered, result.tokens, result.notes) == (4, 12, [])


def test_outputs_may_be_moved_and_reordered(made, tmp_path, out):
    first, second, drops = made
    moved = [shutil.copytree(second, tmp_path / "x"), shutil.copytree(first, tmp_path / "y")]
    assert packed(moved, out, drops)[1] == [(0, 3), (0, 4), (1, 0), (1, 1), (1, 2), (1, 4)]


def test_a_kept_copy_outside_the_pack_is_noted(made, out):
    first, second, drops = made
    result, documents = packed([second], out, drops)
    assert documents == [(0, 3), (0, 4)]
    assert (
        f"3 document(s) were left out as copies of documents in {first}, which is not in this pack" in result.notes[0]
    )


def test_of_two_equal_outputs_one_stays_whole(made, tmp_path):
    first = made[0]
    twin, moved = shutil.copytree(first, tmp_path / "twin"), shutil.copytree(first, tmp_path / "moved")
    drops = save(tmp_path / "drops", [first, twin], [entry(1, row, kept=(0, row)) for row in range(5)])
    for number, (inputs, kept) in enumerate([([first, twin], 0), ([twin, first], 1), ([twin, moved], 1), ([moved], 0)]):
        assert packed(inputs, tmp_path / f"out{number}", drops)[1] == [(kept, row) for row in range(5)]


def test_a_list_for_other_data_is_refused(made, tmp_path, out):
    first, second, _ = made
    place = shutil.copytree(second, tmp_path / "place")
    drops = save(tmp_path / "drops", [first, place], COPIES)
    shutil.rmtree(place)
    tokenize(place, SECOND[::-1], format="megatron")
    assert f"the documents of {place} have changed" in refusal([first, place], out, drops)
    moved = place.rename(tmp_path / "moved")
    assert "was made for other data" in refusal([first, moved], out, drops)
    assert "was made for other data" in refusal([moved], out, drops)
    empty = save(tmp_path / "empty", [first], [])
    assert "was made for other data" in refusal([moved], out, empty)


def test_an_input_that_a_list_does_not_cover_is_packed_whole(made, tmp_path, out):
    other = tokenize(tmp_path / "other", ["seven", "eight"], ids=None)
    result, documents = packed([*made[:2], other], out, made[2])
    assert (documents[-2:], result.filtered) == ([(2, 0), (2, 1)], 4)
    assert result.notes == [f"The drop list {made[2]} does not cover {other}."]


def test_lists_that_could_leave_out_every_copy_are_refused(made, tmp_path, out):
    first, second, drops = made
    opposite = save(tmp_path / "opposite", [second, first], [entry(1, 0, kept=(0, 0))])
    assert "disagree on which" in refusal([first, second], out, drops, opposite)
    pq.write_table(pa.concat_tables(map(pq.read_table, [drops, opposite])), tmp_path / "joined")
    assert "joins drop lists" in refusal([first, second], out, tmp_path / "joined")


def test_a_list_that_another_tool_filtered_still_applies(made, tmp_path, out):
    first, second, drops = made
    pq.write_table(pq.read_table(drops).slice(1).replace_schema_metadata(None), tmp_path / "some.parquet")
    assert packed([first, second], out, tmp_path / "some.parquet")[1] == [*((0, n) for n in range(5)), (1, 3), (1, 4)]


def test_what_is_left_out_is_part_of_the_recipe(made, tmp_path, out):
    first, _, drops = made
    (tmp_path / "same.txt").write_text("d\n")
    (tmp_path / "other.txt").write_text("a\n")
    packed([first], out, drops)
    before = contents(out)
    result, _ = packed([first], out, drops, tmp_path / "same.txt")
    assert (result.shards_written, result.filtered) == (0, 1)
    for exclude in [], [tmp_path / "other.txt"]:
        with pytest.raises(shardsmith.ConfigError, match="another recipe"):
            shardsmith.pack(first, out, exclude=exclude)
    assert contents(out) == before


@pytest.mark.parametrize("format", ["parquet", "megatron"])
def test_a_takedown_removes_every_piece_of_every_document_with_the_id(tmp_path, out, format):
    texts = [f"word {number} " * 20 for number in range(6)]
    tokens = tokenize(
        tmp_path / "tokens", texts, [10, 11, 12, 11, 14, 15], max_length=8, format=format, shard_bytes=200
    )
    (tmp_path / "ids.txt").write_bytes("\ufeff11\r\n\r\n 15 \r\n99\r\n014".encode())
    done = cli(
        "pack", tokens, "-o", out, "--seq-len", 16, "--format", "parquet", "--exclude", tmp_path / "ids.txt", "--json"
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["kept"], result["filtered"], result["missing_ids"]) == (0, 3, 3, ["99", "014"])
    assert "2 id(s) to exclude were not found in any input: '99', '014'." in result["notes"]
    data = shardsmith.open_dataset(out)
    assert {id for at in range(len(data)) for id in data[at]["id"]} == {"10", "12", "14"}
    assert (result["tokens"], shardsmith.verify(out, deep=True).tokens) == (126, 126)


def test_invisible_characters_around_an_id_are_ignored(tmp_path, out):
    tokens = tokenize(tmp_path / "tokens", SECOND, ["a", "b", "c", "d", "e"])
    (tmp_path / "ids.txt").write_bytes("\ufeffa\n\ufeffb\n\u200ec\u200b\n\xa0d\t\n".encode())
    assert packed([tokens], out, tmp_path / "ids.txt")[1] == [(0, 4)]


def test_a_title_is_not_refused_for_a_word_that_is_an_id(tmp_path, out):
    tokens = tokenize(tmp_path / "tokens", SECOND, ["York", "New Haven", "b", "c", "d"])
    (tmp_path / "ids.txt").write_text("New York\nb\n")
    assert shardsmith.pack(tokens, out, exclude=tmp_path / "ids.txt").missing_ids == ["New York"]


def test_ids_with_spaces_elsewhere_do_not_excuse_a_line_of_two_ids(tmp_path, out):
    titles = tokenize(tmp_path / "titles", SECOND, ["York", "New Haven", "b", "c", "d"])
    paths = tokenize(tmp_path / "paths", list("abcdefghijkl"), ["read me.py", *(f"{row}.py" for row in range(11))])
    (tmp_path / "ids.txt").write_text("New York\n1.py 2.py\n")
    with pytest.raises(shardsmith.ConfigError, match=r"Line 2 of .* holds the id '1\.py'"):
        shardsmith.pack([titles, paths], out, exclude=tmp_path / "ids.txt")


def test_spaces_count_where_an_id_has_them(tmp_path, out):
    tokens = tokenize(tmp_path / "tokens", SECOND, ["a", "a ", "b", "c,d", "c"])
    (tmp_path / "ids.txt").write_text("a \nb \nc,d\n")
    assert packed([tokens], out, tmp_path / "ids.txt")[1] == [(0, 0), (0, 4)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'a\n"b"\n', "Line 2 of .* holds the id 'b'"),
        (b"a b\n", "Line 1 of .* holds the id 'a'"),
        (b"- b\n", "Line 1 of .* holds the id 'b'"),
        (b"a,b\n", "Line 1 of .* holds the id 'a'"),
        (b"a  # asked for by its author\n", "holds the id 'a'"),
        (b"a\ncaf\xe9\n", "Line 2 of .* is not UTF-8"),
        ("a\n".encode("utf-16-le"), "holds NUL bytes"),
        (b"PAR1 and then nothing", "is damaged"),
        (None, "There is no drop list or file of ids"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(made, tmp_path, out, data, cause):
    if data:
        (tmp_path / "ids.txt").write_bytes(data)
    with pytest.raises(shardsmith.ConfigError, match=cause):
        shardsmith.pack(made[0], out, exclude=tmp_path / "ids.txt")
    assert not out.exists()


def test_a_takedown_needs_ids_and_a_drop_list_its_columns(made, tmp_path, out):
    (tmp_path / "ids.txt").write_text("a\n")
    assert "--id-column" in refusal(tokenize(tmp_path / "tokens", FIRST, ids=None), out, tmp_path / "ids.txt")
    assert "is not a drop list" in refusal(made[0], out, write(tmp_path / "ids.parquet", ["a"]))


def test_nothing_is_written_if_no_document_is_left(made, tmp_path, out):
    (tmp_path / "ids.txt").write_text("\n".join(IDS))
    assert "No document is left" in refusal(made[0], out, tmp_path / "ids.txt")


def test_the_list_of_dedup_leaves_one_copy_of_each_document(tmp_path, out):
    texts = [f"Text number {number % 7}. " * 5 for number in range(12)]
    first = tokenize(tmp_path / "first", texts[:5], max_length=8, shard_bytes=100)
    second = tokenize(tmp_path / "second", texts, ids=["same"] * 12, max_length=8, shard_bytes=100)
    shardsmith.dedup([first, second], tmp_path / "drops")
    assert packed([first, second], out, tmp_path / "drops")[1] == [*((0, row) for row in range(5)), (1, 5), (1, 6)]


def test_a_list_is_written_and_applied_on_s3(s3, tmp_path):
    bucket = f"s3://{s3.bucket()}"
    options = {"endpoint_url": s3.endpoint}
    reading, writing = {"input_storage_options": options}, {"output_storage_options": options}
    s3.fs.put(str(tokenize(tmp_path / "tokens", ["Plain.", " no" * 40], ids=None)), f"{bucket}/tokens", recursive=True)
    shardsmith.verify(f"{bucket}/tokens", deep=True, output=f"{bucket}/drops", **reading, **writing)
    assert shardsmith.show(f"{bucket}/drops", **reading).drops[0].examples[0].document.text.startswith(" no no")
    result = shardsmith.pack(f"{bucket}/tokens", tmp_path / "packed", exclude=f"{bucket}/drops", **reading)
    assert (result.kept, result.filtered) == (1, 1)


def test_a_folder_of_several_lists_is_not_taken_for_one_of_them(tmp_path, out):
    tokens = tokenize(tmp_path / "tokens", SECOND, ["a", "b", "c", "d", "e"])
    shardsmith.dedup(tokens, f"{tmp_path}/lists/")
    (tmp_path / "lists/ids.txt").write_text("a\n")
    with pytest.raises(shardsmith.ConfigError, match=r"holds ids\.txt beside drops\.parquet\. Name each file"):
        shardsmith.pack(tokens, out, exclude=tmp_path / "lists")
