"""The reject budget: how much of its input a run may lose and still complete."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from humanize import naturalsize

from shardsmith.core.errors import DataError, some_of, tally
from shardsmith.core.ledger import TOKEN_BYTES, TYPICAL_ROW_BYTES, Loss
from shardsmith.core.results import Counts, total

# A file that keeps less than this has lost nearly everything, even if its rows were only empty.
_NEARLY_NOTHING = 0.05
_FEWEST_ROWS = 10


@dataclass(frozen=True)
class Account:
    """What became of the rows of one input file, or of several."""

    counts: Counts = field(default_factory=Counts)
    loss: Loss = field(default_factory=Loss)
    tail: str = ""
    """The digest that tells this version of the file from another."""
    lost_empty_rows: int = 0
    """In a sum: the empty rows of the files that have lost nearly everything."""

    @property
    def _judged_rows(self) -> int:
        return self.counts.kept + self.counts.rejected

    @property
    def empty_rows(self) -> int:
        return self.counts.rejects.get("empty", 0)

    @property
    def empty_rows_that_count(self) -> int:
        is_nearly_all_lost = self.is_large_enough and self.counts.kept < _NEARLY_NOTHING * self._judged_rows
        return self.empty_rows if is_nearly_all_lost else self.lost_empty_rows

    @property
    def lost_rows(self) -> int:
        return self.counts.rejected - self.empty_rows + self.empty_rows_that_count + self.loss.hidden_rows

    @property
    def kept_bytes(self) -> int:
        return self.counts.text_bytes or TOKEN_BYTES * self.counts.tokens

    @property
    def is_large_enough(self) -> bool:
        """Whether the share that it has lost says something about it, and is not mere chance."""
        return self._judged_rows + self.loss.hidden_rows >= _FEWEST_ROWS


def _add_up(accounts: Iterable[Account]) -> Account:
    accounts = list(accounts)
    counts, loss = total(each.counts for each in accounts), sum((each.loss for each in accounts), Loss())
    return Account(counts, loss, lost_empty_rows=sum(each.empty_rows_that_count for each in accounts))


@dataclass(frozen=True)
class Budget:
    """The limit on rejected rows, beyond which a run fails."""

    rows: int
    share: float
    advice: str
    """A sentence that says where to find the cause of each reject."""

    def enforce(self, files: Mapping[str, Account], accepted: Mapping[str, Account], whole: str) -> None:
        """Raise a `DataError` if the files lose too much.

        `accepted` has the earlier versions of some files, and `whole` is the name of all the files in a message.
        """
        added, rewritten = {}, {}
        for source, account in files.items():
            if source not in accepted:
                added[source] = account
            elif _has_only_grown(account, accepted[source]):
                added[source] = _difference(account, accepted[source])
            else:
                rewritten[source] = account
        judged = added | rewritten
        for source, account in judged.items():
            self._check(account, source if account is files[source] else f"the new rows of {source}")
        self._check(_add_up(judged.values()), whole)
        # Neither a large file that was rewritten nor a large good one may hide many small bad ones.
        self._check(_add_up(added.values()), f"the new rows of {whole}")
        ruined = {
            name: each for name, each in judged.items() if each.is_large_enough and each.lost_rows > each.counts.kept
        }
        self._check(_add_up(ruined.values()), some_of(ruined, 3))

    def _check(self, account: Account, name: str) -> None:
        rows, all_rows = account.lost_rows, account.lost_rows + account.counts.kept
        # However large it is, one bad row does not stop a job.
        size, most_bytes = account.loss.bytes - account.loss.largest, self.rows * TYPICAL_ROW_BYTES
        if rows > self.rows and rows > self.share * all_rows:
            lost, floor = f"{rows:,} of {all_rows:,} rows", f"{self.rows:,} rows"
        elif size > most_bytes and size > self.share * (size + account.kept_bytes):
            all_bytes = account.loss.bytes + account.kept_bytes
            lost, floor = f"{naturalsize(account.loss.bytes)} of {naturalsize(all_bytes)}", naturalsize(most_bytes)
        else:
            return
        causes = tally(dict(sorted(account.counts.rejects.items())))
        if account.loss.hidden_rows:
            causes += f"; broken lines of {naturalsize(account.loss.bytes)} hold many rows each"
        remedy = "Mend the data or the tokenizer"
        if 2 * (account.empty_rows_that_count + account.counts.rejects.get("missing_text", 0)) > rows:
            remedy = "Check that the text is in the column that was read (--text-column)"
        raise DataError(
            f"Too many rejects in {name}: {lost} ({causes}), over both {floor} and {self.share * 100:g}%. "
            f"{self.advice} {remedy}; or, to accept the loss, run again with a higher --max-reject-share."
        )


def _has_only_grown(now: Account, then: Account) -> bool:
    """Return whether a file may still hold all of its earlier rows, because it was only touched or appended to."""
    if now.counts.rows == then.counts.rows and now.tail != then.tail:
        return False
    return now.counts.kept >= then.counts.kept and now.counts.rejected >= then.counts.rejected


def _difference(now: Account, then: Account) -> Account:
    def more(name: str) -> int:
        return max(int(getattr(now.counts, name) - getattr(then.counts, name)), 0)

    rejects = {name: count - then.counts.rejects.get(name, 0) for name, count in now.counts.rejects.items()}
    counts = Counts(
        rows=more("rows"),
        kept=more("kept"),
        rejected=more("rejected"),
        tokens=more("tokens"),
        text_bytes=more("text_bytes"),
        rejects={name: count for name, count in rejects.items() if count > 0},
    )
    if not counts.rejected:
        return Account(counts)
    size, hidden_rows = now.loss.bytes - then.loss.bytes, now.loss.hidden_rows - then.loss.hidden_rows
    return Account(counts, Loss(max(size, 0), min(now.loss.largest, max(size, 0)), max(hidden_rows, 0)))
