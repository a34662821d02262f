"""Columns that a tool moved out of the files, into folders named `key=value`."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

_FOLDER = re.compile(r"[^=?&]+=[^=]*")  # A URL's query is not a partition.
_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")
_FLAGS = {"true": True, "false": False}
_WHOLE = re.compile(r"0|-?[1-9]\d{0,18}")
_REAL = re.compile(r"-?((0|[1-9]\d*)(\.\d+)?(e[-+]\d+)?|inf)|nan", re.IGNORECASE)


class Partition(NamedTuple):
    text: str
    value: object
    """The text as the type that fits this column in all the files."""


def partition_texts(path: str, below: str) -> dict[str, str]:
    """A file's columns. `below` is the end of its `path`, from the folder that the caller named.

    Folders further up count only if nothing but partitions stands between them and the file.
    """
    nearest = list(takewhile(_FOLDER.fullmatch, reversed(path.split("/")[:-1])))
    folders = [*reversed(nearest), *filter(_FOLDER.fullmatch, below.split("/")[:-1])]
    pairs = (folder.split("=") for folder in folders)
    return {unquote(name): unquote(text) for name, text in pairs if text not in _NULLS}


def typed_partitions(by_file: Sequence[Mapping[str, str]]) -> list[dict[str, Partition]]:
    texts: dict[str, set[str]] = defaultdict(set)
    for columns in by_file:
        for name, text in columns.items():
            texts[name].add(text)
    values = {name: _values(found) for name, found in texts.items()}
    return [{name: Partition(text, values[name][text]) for name, text in columns.items()} for columns in by_file]


def _values(texts: Collection[str]) -> Mapping[str, object]:
    """Text stays text wherever a number would lose something, as with "007", or "1.1" beside "1.10"."""
    if all(text.lower() in _FLAGS for text in texts):
        return {text: _FLAGS[text.lower()] for text in texts}
    if all(map(_WHOLE.fullmatch, texts)):
        return {text: int(text) for text in texts}
    if all(map(_REAL.fullmatch, texts)) and len(set(map(float, texts))) == len(texts):
        return {text: float(text) for text in texts}
    return {text: text for text in texts}
