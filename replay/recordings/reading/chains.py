"""Decides which segments of rows make up one episode. It looks only at their first and last steps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias


class Segment(NamedTuple):
    """Consecutive steps of one agent's episode."""

    number: int
    """Counts up in the order in which segments came."""
    scope: str
    """The run and the life, within which the ids and `t` name one step."""
    start: int
    stop: int
    """The first step's `t`, and the last one's plus 1."""
    ended: bool
    first_obs: int | None
    last_obs: int | None
    """Checksums of its first `obs` and its last `new_obs`, if it has those columns."""
    raw_bytes: int


Chain: TypeAlias = list[Segment]
"""Segments that follow one another."""


class Ordering(NamedTuple):
    """What the rows say about their order."""

    has_eps_id: bool
    has_t: bool
    counts_env_steps: bool
    """Whether `t` counts the steps of the env, as RLlib's does. An agent's may then start late and skip turns."""

    @property
    def can_sort(self) -> bool:
        return self.has_eps_id and self.has_t

    def follows(self, before: Segment, after: Segment, trust_t: bool = False) -> bool:
        """Whether `after` goes on where `before` stops. With `trust_t`, their observations need not agree."""
        if before.ended:
            return False
        has_obs = before.last_obs is not None and after.first_obs is not None
        same_obs = has_obs and before.last_obs == after.first_obs
        if not self.has_t:
            return same_obs if has_obs else before.scope == after.scope
        if before.stop == after.start:
            return same_obs or trust_t or not has_obs
        return self.counts_env_steps and same_obs and before.stop < after.start


class AmbiguousError(Exception):
    """Steps with the same ids and `t` came out of order."""


def chains_of(segments: Sequence[Segment], ordering: Ordering, may_guess: bool) -> Iterator[tuple[Chain, bool]]:
    """The episodes among segments with one id, each with whether steps are missing before it."""
    if ordering.can_sort:
        by_scope = defaultdict(list)
        for segment in segments:
            by_scope[segment.scope].append(segment)
        # Where one Recorder took over from another, an episode goes on under a new run_id or life.
        found = _joined([chain for own in by_scope.values() for chain in _of_one_scope(own, ordering, may_guess)])
    else:
        found = _linked(segments, ordering)
    for before, chain in zip([None, *(chain[-1] for chain in found)], found, strict=False):
        first = chain[0]
        if before is None or before.scope != first.scope:
            lacking = ordering.has_t and first.start > 0 and not ordering.counts_env_steps
        elif ordering.has_t:
            lacking = first.start > 0 and not (before.ended and before.stop == first.start)
        else:
            lacking = not before.ended
        yield chain, lacking


def _of_one_scope(segments: Sequence[Segment], ordering: Ordering, may_guess: bool) -> list[Chain]:
    by_t = sorted(segments, key=lambda segment: segment.start)
    if all(before.stop <= after.start for before, after in pairwise(by_t)):
        return _linked(by_t, ordering, trust_t=True)
    # The id was used twice, so only the order of the rows tells the episodes apart.
    found = _linked(segments, ordering)
    if not may_guess and len(_joined(found)) < len(found):
        raise AmbiguousError
    return found


def _linked(segments: Iterable[Segment], ordering: Ordering, trust_t: bool = False) -> list[Chain]:
    found: list[Chain] = []
    for segment in segments:
        if found and ordering.follows(found[-1][-1], segment, trust_t):
            found[-1].append(segment)
        else:
            found.append([segment])
    return found


def _joined(chains: Sequence[Chain]) -> list[Chain]:
    """Adds each chain to one that stops just before it, with the same observation. The order is kept."""
    joined: dict[int, Chain] = {}
    unfinished: dict[tuple[int, int | None], list[Chain]] = defaultdict(list)
    for place, chain in sorted(enumerate(chains), key=lambda item: item[1][0].start):
        earlier = unfinished[chain[0].start, chain[0].first_obs]
        whole = earlier.pop() if earlier else joined.setdefault(place, [])
        whole += chain
        if not chain[-1].ended:
            unfinished[chain[-1].stop, chain[-1].last_obs].append(whole)
    return [joined[place] for place in sorted(joined)]
