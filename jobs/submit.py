"""Run shardsmith on a Ray cluster through the Jobs API: print its log, and exit with its exit code.

    python jobs/submit.py --address http://HEAD:8265 run s3://text -o s3://tokens -t TOKENIZER

This machine needs only ray[default]. The cluster's nodes need shardsmith, and hold the credentials.
`ray job submit` would exit 1 for every failure and 0 for a stopped job, so a scheduler could not tell what to retry.
"""

import argparse
import asyncio
import json
import logging
import os
import re
import shlex
import signal
import sys
import tempfile
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

_SECRET_NAME = re.compile(
    r"(^|_)(key|key_id|secret|token|password|credential|connection_string|authorization)$", re.IGNORECASE
)
# A reference to a variable of the head, or one of gcsfs's ways to find a token.
_NO_SECRET = re.compile(r"\$\{\w+\}|anon|cache|cloud|google_default|")
_SECRET_URL = re.compile(r"://[^/\s:@]*:(?!\d+/|\$\{\w+\}@)[^\s@]+@|[?&](X-\w+-Signature|Signature|sig)=")
_STOP_SECONDS = 20


class Refusal(Exception):
    """The call is at fault."""


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    address = os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or "http://127.0.0.1:8265"
    parser.add_argument("--address", default=address, help="the Jobs API (default: RAY_API_SERVER_ADDRESS)")
    parser.add_argument("--name", help="if a job of this name is still running, follow it and submit nothing")
    parser.add_argument(
        "--runtime-env", type=Path, default=Path(__file__).with_name("runtime-env.yaml"), metavar="FILE"
    )
    parser.add_argument("command", help="a shardsmith command, or a Python script to upload and run")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="its arguments; a --config file is uploaded")
    return parser.parse_args(arguments)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise Refusal(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from None


def _read_mapping(path: Path) -> dict[str, Any]:
    # YAML's own message quotes the line, which may hold a secret.
    with suppress(yaml.YAMLError, ValueError):
        if isinstance(values := yaml.safe_load(_read(path)) or {}, dict):
            return values
    raise Refusal(f"{path} is not a YAML mapping. Write one `name: value` on each line.")


def _secrets_in(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _secrets_in(str(inner), item)
    elif _SECRET_NAME.search(name) and value is not None and not _NO_SECRET.fullmatch(str(value)):
        yield name


def _refuse_secrets(settings: list[tuple[str, Any]], text: str) -> None:
    """Ray keeps a job's command, runtime env and files, and shows them to every user of the cluster."""
    found = [secret for name, value in settings for secret in _secrets_in(name, value)]
    # A short value may be in the text by chance.
    found += [
        f"the value of {name}"
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and len(value) >= 16 and value in text
    ]
    found += ["a URL's password or signature"] if _SECRET_URL.search(text) else []
    if found:
        raise Refusal(
            f"The job would show a credential to every user of the cluster: {', '.join(found)}. "
            "Set it as a variable on the nodes; a config file can refer to it as ${NAME}."
        )


def prepare(given: argparse.Namespace, folder: Path) -> tuple[str, dict[str, Any]]:
    """The job's command and runtime env. The files that it needs are put into the folder."""
    parser = argparse.ArgumentParser(prog="shardsmith", add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path)
    parser.add_argument("-o", "--output")
    parser.add_argument(
        "--input-storage-options", "--output-storage-options", dest="pairs", action="append", default=[]
    )
    flags = parser.parse_known_args(given.arguments)[0]
    runtime_env = _read_mapping(given.runtime_env)
    words, files, config = ["shardsmith", given.command, *given.arguments], {}, {}
    if given.command.endswith(".py"):
        # Under its own name, a script could hide a module from the workers.
        files["shardsmith_job.py"] = _read(Path(given.command))
        words[:2] = "python", "shardsmith_job.py"
    if flags.config:
        files["job.yaml"], config = _read(flags.config), _read_mapping(flags.config)
        for index, word in enumerate(words):
            if word == "--config":
                words[index + 1] = "job.yaml"
            elif word.startswith("--config="):
                words[index] = "--config=job.yaml"

    settings = [pair.partition("=")[::2] for pair in flags.pairs]
    settings += [(name, config.get(name)) for name in ("input_storage_options", "output_storage_options")]
    settings += [("env_vars", runtime_env.get("env_vars"))]
    _refuse_secrets(settings, "\n".join([*words, *files.values(), json.dumps(runtime_env, default=str)]))
    output = str(flags.output or config.get("output") or "/")
    if "://" not in output and not output.startswith(("/", "${")):
        raise Refusal(f"The output {output} would be in a folder that Ray deletes. Give a URL or an absolute path.")
    if files:
        if "working_dir" in runtime_env:
            raise Refusal(f"The config or script is uploaded as the working_dir. Drop it from {given.runtime_env}.")
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
        runtime_env["working_dir"] = str(folder)
    return f"exec {shlex.join(words)}", runtime_env


def _say(message: str) -> None:
    print(f"submit: {message}", file=sys.stderr, flush=True)


async def _print_log(client: Any, job: str) -> None:
    async for text in client.tail_job_logs(job):
        print(text, end="", flush=True)


def _exit_code(info: Any) -> int:
    if info.status == "STOPPED":
        return 128 + signal.SIGTERM
    if (code := info.driver_exit_code) is not None:
        return code if code >= 0 else 128 - code
    _say(info.message or "The job ended without an exit code.")
    return 2 if info.error_type == "RUNTIME_ENV_SETUP_FAILURE" else 3


def _stop(client: Any, job: str) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    client.stop_job(job)
    while not client.get_job_status(job).is_terminal():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{job} has not stopped yet")
        time.sleep(0.2)


def run(given: argparse.Namespace, entrypoint: str, runtime_env: dict[str, Any]) -> int:
    # Ray lets this variable win over an argument.
    os.environ["RAY_API_SERVER_ADDRESS"] = given.address
    from ray.job_submission import JobSubmissionClient

    client = JobSubmissionClient(given.address)
    metadata = {"shardsmith_name": given.name} if given.name else {}
    running = [
        other.submission_id
        for other in (client.list_jobs() if metadata else [])
        if metadata.items() <= (other.metadata or {}).items() and other.submission_id and not other.status.is_terminal()
    ]
    job = running[0] if running else f"shardsmith-{uuid.uuid4().hex[:12]}"
    try:
        if not running:
            try:
                client.submit_job(entrypoint=entrypoint, submission_id=job, runtime_env=runtime_env, metadata=metadata)
            except (TypeError, ValueError) as error:
                raise Refusal(f"Ray does not accept {given.runtime_env}: {error}") from None
        _say(f"{'Following the running job' if running else 'Submitted'} {job}")
        asyncio.run(_print_log(client, job))
        while not (info := client.get_job_info(job)).status.is_terminal():
            time.sleep(1)
    except KeyboardInterrupt:
        try:
            _stop(client, job)
            _say(f"Stopped {job}. Finished work is kept.")
        except (OSError, RuntimeError):
            _say(f"{job} may still be running. See `ray job status {job}`.")
        raise
    code = _exit_code(info)
    _say(f"{job} {info.status.lower()}, exit code {code}")
    return code


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


def _is_bug(error: Exception) -> bool:
    """Return whether this script raised the exception itself, and not the network or Ray's client."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return not isinstance(error, OSError) and not any(module.startswith("ray.") for module in modules)


def _redact(text: str) -> str:
    """Remove the user info and the query from every URL."""
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"(?<=://)\S*@", "", text))


def main() -> int:
    given = parse(sys.argv[1:])
    signal.signal(signal.SIGTERM, _interrupt)
    # Ray's client narrates its uploads and sockets.
    logging.disable(logging.INFO)
    try:
        # With any other kind of address, Ray would join the cluster, or search this machine for one.
        if not given.address.startswith(("http://", "https://")):
            raise Refusal("The address must be that of the Jobs API, such as --address http://HEAD:8265.")
        with tempfile.TemporaryDirectory() as folder:
            return run(given, *prepare(given, Path(folder)))
    except Refusal as error:
        _say(f"error: {error}")
        return 2
    except KeyboardInterrupt as stop:
        return 128 + (stop.args[0] if stop.args else signal.SIGINT)
    except Exception as error:
        # A traceback would exit 1, which blames the data.
        if isinstance(error, ImportError) or "ray[default]" in str(error):
            _say("error: The Jobs client is missing. Run `pip install 'ray[default]'`.")
            return 2
        if type(error).__name__ == "AuthenticationError":
            _say("error: The cluster refuses this client. Set RAY_AUTH_MODE=token and the cluster's RAY_AUTH_TOKEN.")
            return 2
        if _is_bug(error):
            print(_redact(traceback.format_exc()), end="", file=sys.stderr)
            _say("error: This is a bug in submit.py. Please report it with the traceback.")
            return 4
        cause = _redact(" ".join(str(error).split()))[:500].rstrip(".")
        _say(f"error: {type(error).__name__}: {cause}. Check the cluster, then run again; finished work is kept.")
        return 3


if __name__ == "__main__":
    sys.exit(main())
