"""What a driver knows of an output's files and records. There may be millions, so they wait in a scratch database."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import msgspec

from shardsmith.core.errors import StorageError
from shardsmith.core.ledger import Loss
from shardsmith.core.recipe import ChatRecipe
from shardsmith.core.results import Counts, add_to
from shardsmith.dataset.budget import Account
from shardsmith.dataset.schema import Member, Record

# A database stays in memory up to this size.
_CACHE_KIB = 64 << 10


class _Scratch:
    def __init__(self, table: str) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(f"PRAGMA journal_mode=OFF; PRAGMA cache_size=-{_CACHE_KIB}; CREATE TABLE {table}")

    def __del__(self) -> None:
        self._database.close()


@contextmanager
def explain_scratch_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StorageError(
            f"Cannot write to the temporary folder: {error}. Free some space or set TMPDIR, then run again; "
            "finished work is kept."
        ) from None


class Listing(_Scratch):
    """The size of each file, by its path in the output."""

    def __init__(self, sizes: Iterable[tuple[str, int]]) -> None:
        super().__init__("files (path PRIMARY KEY, size, wanted DEFAULT 0) WITHOUT ROWID")
        self._database.executemany("INSERT OR REPLACE INTO files (path, size) VALUES (?, ?)", sizes)

    def size(self, path: str) -> int | None:
        found = self._database.execute("SELECT size FROM files WHERE path = ?", [path]).fetchone()
        return found[0] if found else None

    def holds(self, prefix: str) -> bool:
        query = "SELECT 1 FROM files WHERE path >= ?1 AND path < ?1 || char(1114111) LIMIT 1"
        return self._database.execute(query, [prefix]).fetchone() is not None

    def want(self, path: str) -> None:
        self._database.execute("UPDATE files SET wanted = 1 WHERE path = ?", [path])

    def unwanted(self, prefix: str = "") -> Iterator[str]:
        query = "SELECT path FROM files WHERE NOT wanted AND path >= ?1 AND path < ?1 || char(1114111)"
        return (path for (path,) in self._database.execute(query, [prefix]))

    def forget_wants(self) -> None:
        self._database.execute("UPDATE files SET wanted = 0 WHERE wanted")


class Records(_Scratch):
    """Finished units. They come back in input order, and their totals are kept up as they are added."""

    def __init__(self, order: Mapping[str, int]) -> None:
        super().__init__("records (file, part, json, UNIQUE (file, part))")
        self._order = order
        self.by_source: dict[str, Counts] = defaultdict(Counts)
        self.versions: dict[str, tuple[str, str]] = {}
        """Source -> its fingerprint and tail."""
        self.sketches: dict[str, str] = {}
        self._losses: dict[str, Loss] = {}
        self.libraries: dict[str, set[str]] = defaultdict(set)
        self.read: set[tuple[str, str | None]] = set()
        """Each input format with its text column."""
        self.chats: set[ChatRecipe] = set()
        self.ignored_keys: set[str] = set()
        self.passed_over: list[str] = []
        """The members of archives that were not read."""
        self.masked: set[bool] = set()
        self.units = self.shards = self.tokens = self.retokenized = 0

    def add(self, record: Record) -> None:
        row = self._order[record.source], record.part, msgspec.json.encode(record)
        self._database.execute("INSERT INTO records VALUES (?, ?, ?)", row)
        for member in record.members:
            self.add_member(member)
        for library, version in record.libraries.items():
            self.libraries[library].add(version)
        self.add_masking(record)
        self.ignored_keys.update(record.ignored_keys or ())
        self.units += 1
        self.shards += len(record.shards)
        self.tokens += record.counts.tokens
        self.retokenized += record.retokenized

    def add_masking(self, record: Record) -> None:
        self.masked.add(record.masked)
        if record.chat:
            self.chats.add(record.chat)

    def add_member(self, member: Member) -> None:
        if member.source in self.by_source:
            add_to(self.by_source[member.source], member.counts)
        else:
            own = member.counts
            self.by_source[member.source] = msgspec.structs.replace(
                own, rejects={**own.rejects}, repairs={**own.repairs}
            )
        self.versions[member.source] = member.fingerprint, member.tail
        self.read.add((member.input_format, member.text_column))
        self.passed_over += [f"{member.source}/{name}" for name in member.passed_over or ()]
        if member.sketch:
            self.sketches[member.source] = member.sketch
        if member.loss:
            self._losses[member.source] = self._losses.get(member.source, Loss()) + member.loss

    def account(self, source: str) -> Account:
        return Account(self.by_source[source], self._losses.get(source, Loss()), self.versions[source][1])

    def __len__(self) -> int:
        return self.units

    def __iter__(self) -> Iterator[Record]:
        decode = msgspec.json.Decoder(Record).decode
        return (decode(json) for (json,) in self._database.execute("SELECT json FROM records ORDER BY file, part"))


def accounts_of(members: Iterable[Member]) -> dict[str, Account]:
    """Add up what became of the parts of each source."""
    records = Records({})
    for member in members:
        records.add_member(member)
    return {source: records.account(source) for source in records.by_source}
