"""The lines of a JSON Lines file, checked against the seal in the first."""

import codecs
import io
import zlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from headrace.core import json_seal
from headrace.core.errors import StorageError
from headrace.replay.offline.extras import pa
from headrace.replay.offline.jsonl.builder import HEADER_KEY

Opener: TypeAlias = Callable[[], "pa.NativeFile"]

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
        buffered = io.BufferedReader(source)
        wide = buffered.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        for number, line in enumerate(io.TextIOWrapper(buffered, "utf-16" if wide else "utf-8"), 1):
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


def _check(seal: bytes | None, crc: int) -> None:
    if seal and seal != json_seal.seal(crc):
        raise StorageError(
            'it is cut short or damaged: its checksum fails. If you edited it, take "crc32" out of its first line'
        )
