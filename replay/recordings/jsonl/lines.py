"""The lines of a JSON Lines file, checked against the seal in the first."""

import codecs
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, TextIO, TypeAlias, cast

from headrace.core import json_seal
from headrace.core.errors import StorageError
from headrace.replay.recordings.jsonl.builder import HEADER_KEY

Opener: TypeAlias = Callable[[], AbstractContextManager[BinaryIO]]

_MOST_LINE_CHARACTERS = 512 << 20
_MOST_BLANK_CHARACTERS = 1 << 20

FORMATS = "A recording is Parquet, or JSON Lines in UTF-8 with one object on each line, not CSV, Feather or the like"
FIRST_HAND = f',"{HEADER_KEY}":{{"version": '
"""How a header starts as Headrace spells it. A program that parses the file and writes it again spells it otherwise."""


def checked_lines(open_file: Opener, packed: bool) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number. If the first has a seal, none comes before all pass."""
    for _, _, sealed in _lines(open_file, packed):
        if not sealed:
            break
    return ((number, line) for number, line, _ in _lines(open_file, packed))


def _lines(open_file: Opener, packed: bool) -> Iterator[tuple[int, str, bool]]:
    """Files may have been joined end to end, so a seal holds up to the next header."""
    seal, crc = None, 0
    with open_file() as source:
        buffered = io.BufferedReader(cast(Any, source))
        wide = buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = io.TextIOWrapper(buffered, "utf-16" if wide else "utf-8")
        for number, line in _within_limits(text) if packed else enumerate(text, 1):
            if not (line := line.lstrip("\ufeff").strip()):
                continue
            data = line.encode()
            if (found := json_seal.split(data)) or FIRST_HAND in line:
                _check(seal, crc)
                (data, seal), crc = found or (data, None), 0
            if seal:
                crc = zlib.crc32(b"\n", zlib.crc32(data, crc))
            yield number, line, bool(seal)
    _check(seal, crc)


def _within_limits(text: TextIO) -> Iterator[tuple[int, str]]:
    """The numbered lines of a packed file, which may unfold to endless blanks or to one endless line."""
    number = blanks = 0
    while line := text.readline(_MOST_BLANK_CHARACTERS + 1):
        number, blanks = number + 1, blanks + len(line) if line.isspace() else 0
        if blanks > _MOST_BLANK_CHARACTERS:
            raise StorageError(f"it unpacks to over {_MOST_BLANK_CHARACTERS:,} blank characters in a row")
        yield number, line if len(line) <= _MOST_BLANK_CHARACTERS else _long_line(text, line, number)


def _long_line(text: TextIO, start: str, number: int) -> str:
    if not start.lstrip("\ufeff").lstrip().startswith("{"):
        raise StorageError(f"line {number} is not one JSON object")
    parts, size = [start], len(start)
    while parts[-1] and not parts[-1].endswith("\n"):
        parts.append(text.readline(_MOST_BLANK_CHARACTERS))
        if (size := size + len(parts[-1])) > _MOST_LINE_CHARACTERS:
            raise StorageError(f"line {number} unpacks to over {_MOST_LINE_CHARACTERS:,} characters. Unzip it first")
    return "".join(parts)


def _check(seal: bytes | None, crc: int) -> None:
    if seal and seal != json_seal.seal(crc):
        raise StorageError(
            'it is cut short or damaged: its checksum fails. If you edited it, take "crc32" out of its first line'
        )
