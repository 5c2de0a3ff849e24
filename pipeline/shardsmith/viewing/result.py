"""What `show` and `report` return."""

from msgspec import Struct


class Showing(Struct):
    path: str


class Report(Struct):
    path: str
