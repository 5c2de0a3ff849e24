"""The recipes of docs/guides/loader.md, with real torch, transformers and Grain."""

import json
import subprocess
import sysconfig

import pytest

from tests.support import ORACLE_PYTHON, ROOT
from tests.support.loading import NAMES, expected_sequences

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def output(packed):
    return packed("text", seq_len=32, shard_tokens=3000)


@pytest.fixture(scope="module")
def results(output, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("training")
    script = ROOT / "tests/support/oracle/training.py"
    subprocess.run([ORACLE_PYTHON, "-P", script, output, scratch, sysconfig.get_path("purelib")], check=True)
    return json.loads((scratch / "results.json").read_text())


@pytest.fixture(scope="module")
def batches(output):
    """The stored sequences, eight at a time."""
    sequences = expected_sequences(output)
    steps = (sequences[start : start + 8] for start in range(0, len(sequences) - 7, 8))
    return [{name: [sequence[name] for sequence in step] for name in NAMES} for step in steps]


def test_training_that_stops_on_two_ranks_and_resumes_on_one_has_the_same_losses(results):
    assert len(set(results["unbroken"])) == 6
    assert results["resumed"] == pytest.approx(results["unbroken"], rel=1e-5)


def test_trainer_keeps_documents_apart(results):
    assert results["trainer"][0]["losses"][0] == pytest.approx(results["pieces_alone"], rel=1e-5)


def test_joined_rows_have_the_same_loss_and_show_their_boundaries_to_flash_attention(results):
    apart, joined = results["joined"]["losses"]
    assert joined == pytest.approx(apart, rel=1e-5)
    assert results["joined"]["seen"] == [False, True]


def test_trainer_deals_the_batches_in_order_and_resumes_on_fewer_devices(results, batches):
    ids = [batch["input_ids"] for batch in batches]
    assert [rank["seen"] for rank in results["trainer"]] == [ids[0:6:2], ids[1:6:2]]
    assert results["trainer_resumed"]["seen"] == ids[4:6]
    assert results["trainer_resumed"]["losses"] == pytest.approx(results["trainer"][0]["losses"], rel=1e-5)


def test_a_data_loader_with_workers_gives_the_steps_as_tensors(results, batches):
    assert results["data_loader"] == batches[2:]


def test_grain_reads_a_loader_and_restores_its_place(results, batches):
    assert results["grain"] == batches
