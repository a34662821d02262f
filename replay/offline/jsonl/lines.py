"""The lines of a JSON Lines file, checked against the seal in the first."""

import codecs
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, TextIO, TypeAlias, cast

from headrace.core import json_seal
from headrace.core.errors import StorageError
from headrace.replay.offline.jsonl.builder import HEADER_KEY

Opener: TypeAlias = Callable[[], AbstractContextManager[BinaryIO]]

_MOST_LINE_CHARACTERS = 512 << 20
_MOST_BLANK_CHARACTERS = 1 << 20

FIRST_HAND = f',"{HEADER_KEY}":{{"version": '
"""How a header starts as Headrace spells it. A program that parses the file and writes it again spells it otherwise."""


def checked_lines(open_file: Opener) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number. If the first has a seal, none comes before all pass."""
    for _, _, sealed in _lines(open_file):
        if not sealed:
            break
    return ((number, line) for number, line, _ in _lines(open_file))


def _lines(open_file: Opener) -> Iterator[tuple[int, str, bool]]:
    """Files may have been joined end to end, so a seal holds up to the next header."""
    seal, crc = None, 0
    with open_file() as source:
        buffered = io.BufferedReader(cast(Any, source))
        wide = buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        for number, line in _not_blank(io.TextIOWrapper(buffered, "utf-16" if wide else "utf-8")):
            data = line.encode()
            if (found := json_seal.split(data)) or FIRST_HAND in line:
                _check(seal, crc)
                (data, seal), crc = found or (data, None), 0
            if seal:
                crc = zlib.crc32(b"\n", zlib.crc32(data, crc))
            yield number, line, bool(seal)
    _check(seal, crc)


def _not_blank(text: TextIO) -> Iterator[tuple[int, str]]:
    """A small packed file may unfold to endless blanks, or to one endless line, so both have a limit."""
    number = blanks = 0
    while raw := text.readline(_MOST_BLANK_CHARACTERS + 1):
        number, line = number + 1, raw.lstrip("\ufeff").strip()
        if (blanks := 0 if line else blanks + len(raw)) > _MOST_BLANK_CHARACTERS:
            raise StorageError(f"it has over {_MOST_BLANK_CHARACTERS:,} blank characters in a row, at line {number}")
        if len(raw) > _MOST_BLANK_CHARACTERS and not raw.endswith("\n"):
            line = _long_line(text, raw, number)
        if line:
            yield number, line


def _long_line(text: TextIO, start: str, number: int) -> str:
    if not (start := start.lstrip("\ufeff").lstrip()).startswith("{"):
        raise StorageError(f"line {number} is not one JSON object. In pandas, save with orient='records', lines=True")
    parts, size = [start], len(start)
    while parts[-1] and not parts[-1].endswith("\n"):
        parts.append(text.readline(_MOST_BLANK_CHARACTERS))
        if (size := size + len(parts[-1])) > _MOST_LINE_CHARACTERS:
            raise StorageError(f"line {number} has over {_MOST_LINE_CHARACTERS:,} characters")
    return "".join(parts).rstrip()


def _check(seal: bytes | None, crc: int) -> None:
    if seal and seal != json_seal.seal(crc):
        raise StorageError(
            'it is cut short or damaged: its checksum fails. If you edited it, take "crc32" out of its first line'
        )
