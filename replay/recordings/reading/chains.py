"""Decides which pieces of rows make up one episode. It looks only at their ends."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias


class Piece(NamedTuple):
    """Consecutive steps of one agent's episode."""

    number: int
    """Counts up in the order in which pieces came."""
    run: str
    """The run and the life, within which the ids and `t` name one step."""
    start: int
    stop: int
    """The first step's `t`, and the last one's plus 1."""
    ended: bool
    head: int | None
    tail: int | None
    """Checksums of its first `obs` and its last `new_obs`, if it has those columns."""
    raw_bytes: int


Chain: TypeAlias = list[Piece]


class Clock(NamedTuple):
    """What the rows say about their order."""

    has_eps_id: bool
    has_t: bool
    counts_env_steps: bool
    """RLlib's `t` does, so an agent's may start late and skip the other agents' turns."""

    @property
    def can_sort(self) -> bool:
        return self.has_eps_id and self.has_t

    def follows(self, before: Piece, after: Piece, trust_t: bool = False) -> bool:
        seen = before.tail is not None and after.head is not None
        fits = before.tail == after.head if seen else before.run == after.run or self.has_t
        if before.ended or not self.has_t:
            return fits and not before.ended
        if before.stop == after.start:
            return fits or trust_t
        return self.counts_env_steps and seen and fits and before.stop < after.start


class AmbiguousError(Exception):
    """Steps with the same ids and `t` came out of order."""


def chains_of(pieces: Sequence[Piece], clock: Clock, may_guess: bool) -> Iterator[tuple[Chain, bool]]:
    """The episodes among pieces with one id, each with whether steps are missing before it."""
    if clock.can_sort:
        by_run = defaultdict(list)
        for piece in pieces:
            by_run[piece.run].append(piece)
        # Where one Recorder took over from another, an episode goes on under a new run_id or life.
        found = _joined([chain for own in by_run.values() for chain in _of_one_run(own, clock, may_guess)])
    else:
        found = _linked(pieces, clock)
    for before, chain in zip([None, *(chain[-1] for chain in found)], found, strict=False):
        first = chain[0]
        if before is None or before.run != first.run:
            lacking = clock.has_t and first.start > 0 and not clock.counts_env_steps
        elif clock.has_t:
            lacking = first.start > 0 and not (before.ended and before.stop == first.start)
        else:
            lacking = not before.ended
        yield chain, lacking


def _of_one_run(pieces: Sequence[Piece], clock: Clock, may_guess: bool) -> list[Chain]:
    by_t = sorted(pieces, key=lambda piece: piece.start)
    if all(before.stop <= after.start for before, after in pairwise(by_t)):
        return _linked(by_t, clock, trust_t=True)
    # The id was used twice, so only the order of the rows tells the episodes apart.
    found = _linked(pieces, clock)
    if not may_guess and len(_joined(found)) < len(found):
        raise AmbiguousError
    return found


def _linked(pieces: Iterable[Piece], clock: Clock, trust_t: bool = False) -> list[Chain]:
    found: list[Chain] = []
    for piece in pieces:
        if found and clock.follows(found[-1][-1], piece, trust_t):
            found[-1].append(piece)
        else:
            found.append([piece])
    return found


def _joined(chains: Sequence[Chain]) -> list[Chain]:
    """Adds each chain to one that stops just before it, with the same observation. The order is kept."""
    joined: dict[int, Chain] = {}
    unfinished: dict[tuple[int, int | None], list[Chain]] = defaultdict(list)
    for place, chain in sorted(enumerate(chains), key=lambda item: item[1][0].start):
        earlier = unfinished[chain[0].start, chain[0].head]
        whole = earlier.pop() if earlier else joined.setdefault(place, [])
        whole += chain
        if not chain[-1].ended:
            unfinished[chain[-1].stop, chain[-1].tail].append(whole)
    return [joined[place] for place in sorted(joined)]
