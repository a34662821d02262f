"""Reads several streams of rows by turns, so that a small shuffle buffer sees all of them at once."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import NamedTuple, TypeAlias

import numpy as np

from headrace.replay.recordings.rows import Rows, pieces_of

RowStream: TypeAlias = Generator[Rows, None, None]


class Mixing(NamedTuple):
    random: np.random.Generator
    width: int
    """The streams that are open at once."""
    rows_a_turn: int


def interleaved(streams: Iterable[RowStream], mixing: Mixing) -> RowStream:
    """Every row once. A stream is begun only when there is room for it."""
    waiting, lanes = iter(streams), list[RowStream]()
    try:
        while True:
            while len(lanes) < mixing.width and (stream := next(waiting, None)) is not None:
                lanes.append(_in_turns(stream, mixing.rows_a_turn))
            if not lanes:
                return
            turn = int(mixing.random.integers(len(lanes)))
            if (rows := next(lanes[turn], None)) is None:
                del lanes[turn]
            else:
                yield rows
    finally:
        for lane in lanes:
            lane.close()


def _in_turns(stream: RowStream, size: int) -> RowStream:
    with closing(stream):
        for rows in stream:
            yield from pieces_of(rows, size)
