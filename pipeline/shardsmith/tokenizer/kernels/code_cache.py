"""Keep the compiled loops on disk, so that only a user's first large job compiles them.

Loading machine code runs it. So a file is read only from a folder that nobody but this user can write to, and only
if its checksum shows that it is whole and was made from this source for this processor. Nothing is unpickled.
"""

import fcntl
import functools
import hashlib
import logging
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import msgspec

WORD_CACHE = f"{__package__}.compiled.compiler"
"""Each module that lists `LOOPS` has a file of its own in the cache. This one lists the loops that encode text."""

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = 32
_READ, _CREATE = os.O_RDONLY | os.O_NOFOLLOW, os.O_WRONLY | os.O_CREAT | os.O_EXCL


class MachineCode(msgspec.Struct):
    parameters: dict[str, list[str | None]]
    """For each function, the dtype of each parameter that is an array, and None for each integer."""
    object_file: bytes


def _processor() -> tuple[str, str, str]:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = _processor()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)


@functools.cache
def _key(module: str) -> bytes:
    """Return a digest of all that the machine code depends on. Nodes of several kinds may share a home folder."""
    folders = sorted({f"{__package__}.compiled", module.rpartition(".")[0]})
    files = [file for each in folders for file in sorted(resources.files(each).iterdir(), key=lambda file: file.name)]
    sources = [file.read_bytes() for file in files if file.is_file()]
    return hashlib.sha256(msgspec.msgpack.encode([module, sources, llvmlite.__version__, _processor()])).digest()


def _file_name(module: str) -> str:
    return f"kernels-{_key(module).hex()[:32]}.bin"


def serialize(code: MachineCode, module: str) -> bytes:
    body = msgspec.msgpack.encode(code)
    return hashlib.sha256(_key(module) + body).digest() + body


def deserialize(data: bytes, module: str) -> MachineCode | None:
    """Return None if the data is damaged, or was made from other source or for another processor."""
    checksum, body = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    if hashlib.sha256(_key(module) + body).digest() != checksum:
        return None
    return msgspec.msgpack.decode(body, type=MachineCode)


def _is_private(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _folder_paths() -> Iterator[Path]:
    if chosen := os.environ.get("SHARDSMITH_CACHE_DIR"):
        yield Path(chosen)
        return
    # A process may have no home folder, or no folder for temporary files.
    with suppress(RuntimeError):
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardsmith")
    with suppress(FileNotFoundError):
        yield Path(tempfile.gettempdir(), f"shardsmith-kernels-{os.geteuid()}")


def _private_folders(stack: ExitStack, *, for_writing: bool) -> Iterator[int]:
    """Open each usable folder. Files are reached through its descriptor, so it cannot be swapped after the check."""
    for path in _folder_paths():
        try:
            if for_writing:
                path.mkdir(0o700, parents=True, exist_ok=True)
            folder = os.open(path, _READ | os.O_DIRECTORY)
        except OSError:
            continue
        stack.callback(os.close, folder)
        if not _is_private(folder):
            _log.debug("%s is not used for compiled code, because another user can write to it.", path)
        elif not for_writing or os.access(path, os.W_OK):
            yield folder


def read(module: str = WORD_CACHE) -> MachineCode | None:
    with ExitStack() as stack:
        for folder in _private_folders(stack, for_writing=False):
            with suppress(OSError), os.fdopen(os.open(_file_name(module), _READ, dir_fd=folder), "rb") as file:
                if _is_private(file.fileno()) and (code := deserialize(file.read(), module)):
                    return code
    return None


def write(code: MachineCode, module: str = WORD_CACHE) -> None:
    """Save the code in the first folder that takes it. If none does, every large job compiles it again."""
    partial = f"{_file_name(module)}.{os.getpid()}.tmp"
    with ExitStack() as stack:
        for folder in _private_folders(stack, for_writing=True):
            try:
                with os.fdopen(os.open(partial, _CREATE, 0o600, dir_fd=folder), "wb") as file:
                    file.write(serialize(code, module))
                os.replace(partial, _file_name(module), src_dir_fd=folder, dst_dir_fd=folder)
                return
            except OSError:
                with suppress(OSError):
                    os.unlink(partial, dir_fd=folder)


@contextmanager
def locked() -> Iterator[None]:
    """Wait for any other process that is compiling. Where no lock can be had, both compile, which does no harm."""
    with ExitStack() as stack:
        folder = next(_private_folders(stack, for_writing=True), None)
        if folder is not None:
            with suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_EX)
        yield
