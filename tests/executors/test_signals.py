"""A signal from outside is never a document's fault."""

import pytest

from tests.support import GPT2, cli_json, ids, rejects, write
from tests.support.injection import injected

# Running out of memory is what sends a unit to helper processes.
IN_HELPERS = """
            if "isolation" not in sys.argv[0] and "victim" in arguments[1].rows["text"].to_pylist():
                raise MemoryError
            if "victim" in arguments[1].rows["text"].to_pylist():
                with open({log!r}, "a") as log:
                    log.write(".")
                if os.path.getsize({log!r}) <= {times}:
                    {action}
"""


def run_with(action, times, code, tmp_path, out):
    statement = IN_HELPERS.format(log=str(tmp_path / "log"), times=times, action=action).strip()
    env = injected(tmp_path, "tokenizer.encoder:Encoder.encode", statement)
    arguments = write(tmp_path / "in.parquet", ["a", "victim", "b"]), "-o", out, "-t", GPT2
    return cli_json(*arguments, env=env, code=code), arguments


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"])
def test_a_signal_that_reaches_every_helper_rejects_nothing(name, tmp_path, out):
    # Under nohup, every process of the test would inherit an ignored SIGHUP.
    action = f"signal.signal(signal.SIGHUP, signal.SIG_DFL); os.kill(os.getpid(), signal.{name})"
    result, arguments = run_with(action, 100, 3, tmp_path, out)
    assert "A signal from outside" in result["error"]
    assert rejects(out) == []
    assert cli_json(*arguments)["kept"] == 3


def test_one_signal_is_outlasted(tmp_path, out):
    run_with("os.kill(os.getpid(), signal.SIGTERM)", 1, 0, tmp_path, out)
    assert ids(out) == [[64, 50256], [32433, 320, 50256], [65, 50256]]


@pytest.mark.slow
def test_sigkill_for_four_helpers_in_turn_rejects_nothing(tmp_path, out):
    result, _ = run_with("os.kill(os.getpid(), signal.SIGKILL)", 4, 3, tmp_path, out)
    assert "(killed), and no single document does so" in result["error"]
    assert rejects(out) == []


@pytest.mark.slow
def test_sigkill_that_also_ends_an_idle_helper_rejects_nothing(tmp_path, out):
    # The run's own helpers are its only children. This one ends the others, and then itself.
    helpers = "__import__('psutil').Process().parent().children()"
    action = f"[helper.kill() for helper in sorted({helpers}, key=lambda helper: helper.pid == os.getpid())]"
    run_with(action, 100, 3, tmp_path, out)
    assert rejects(out) == []
