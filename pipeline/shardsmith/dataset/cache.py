"""A cache of limited size for the open shards and the blocks of a reader."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class Cache:
    """Keeps the values that were used last. Threads may share it, but a forked process needs one of its own."""

    def __init__(self, most_bytes: int, least_values: int) -> None:
        """The last `least_values` values always stay, however large they are."""
        self._most_bytes, self._least_values = most_bytes, least_values
        self._lock = threading.Lock()
        self._values: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._loading: dict[Hashable, Future[Any]] = {}
        self._bytes = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values or key in self._loading

    def get(self, key: Hashable, load: Callable[[], _Value], count_bytes: Callable[[_Value], int]) -> _Value:
        """Return a value, and load it if it is missing. Threads that want it at the same time share one load."""
        value: _Value
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                value, _ = self._values[key]
                return value
            is_loading = key in self._loading
            loading = self._loading.setdefault(key, Future())
        if is_loading:
            value = loading.result()
            return value
        try:
            value = load()
            self._add(key, value, count_bytes(value))
            loading.set_result(value)
            return value
        except BaseException as error:
            loading.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._loading[key]

    def _add(self, key: Hashable, value: object, size: int) -> None:
        with self._lock:
            self._values[key] = value, size
            self._bytes += size
            while self._bytes > self._most_bytes and len(self._values) > self._least_values:
                _, (_, freed) = self._values.popitem(last=False)
                self._bytes -= freed
