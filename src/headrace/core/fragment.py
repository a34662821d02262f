"""What travels from a worker to the learner: arrays with an entry for each unroll, and selections from them."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from headrace.core import codec
from headrace.core.episodes import NO_EPISODES, Episodes
from headrace.core.nest import Array

NEVER_STALE = 2**62


class Unrolls(NamedTuple):
    """One policy's packed unrolls, with all that the aggregator must know without decoding them."""

    packed: codec.Packed
    step_offsets: Array
    """The running total of the rows that are not padding, from 0."""
    versions: Array
    """`[unrolls, length]`: each row's weights version, in a narrow dtype."""
    oldest: int
    """The lowest of them; NEVER_STALE if the lag bound does not apply."""
    episodes: Episodes = NO_EPISODES
    policy_id: str | None = None
    """None unless multi-agent."""
    flat: bool = False
    """Whether this is a whole fragment that could not be cut."""
    serial: int = 0
    """The policy's, in its league. It tells these rows from those of a later policy with the same id."""


class Selection(NamedTuple):
    """The unrolls from `start` up to `stop`. A fragment, and the plan of a train batch, are lists of these."""

    unrolls: Unrolls
    start: int
    stop: int
    steps: int
    source: str
    number: int
    """Of the fragment, among those of `source`."""
    replayed: bool = False
    shift: int = 0
    """Added to `start` and `stop`, it gives their places in the worker's own fragment."""
    team_left: int = 0
    """In a team, how many selections from this one on belong to it. They stand together, and are never cut."""

    def between(self, start: int, stop: int) -> "Selection":
        offsets = self.unrolls.step_offsets
        steps = offsets.item(stop) - offsets.item(start)
        return Selection(self.unrolls, start, stop, steps, *self[4:])

    def split(self, steps: int) -> "tuple[Selection, Selection | None]":
        """The fewest leading unrolls that hold `steps`, and the rest if there is any."""
        if self.steps <= steps or self.stop - self.start == 1:
            return self, None
        offsets = self.unrolls.step_offsets
        cut = int(offsets.searchsorted(offsets.item(self.start) + steps))
        return (self, None) if cut == self.stop else (self.between(self.start, cut), self.between(cut, self.stop))

    def split_where_changes(self, mask: Array) -> list["Selection"]:
        """Cuts it wherever the mask, with an entry for each unroll, changes."""
        cuts = self.start + 1 + np.flatnonzero(mask[1:] != mask[:-1])
        return [self.between(start, stop) for start, stop in pairwise([self.start, *cuts.tolist(), self.stop])]

    def older_than(self, version: int) -> Array | None:
        """Marks the unrolls that have a row from before `version`. None if there is none."""
        if self.replayed or self.unrolls.oldest >= version:
            return None
        mask: Array = self.versions.min(axis=1).astype(np.int64) < version
        return mask if mask.any() else None

    @property
    def stretch(self) -> codec.Stretch:
        return self.unrolls.packed, self.start, self.stop

    @property
    def versions(self) -> Array:
        return self.unrolls.versions[self.start : self.stop]

    def valid_versions(self) -> Array:
        """Those of the rows that are not padding, flat."""
        versions = self.versions
        if versions.size == self.steps:
            return versions.ravel()
        steps = np.diff(self.unrolls.step_offsets[self.start : self.stop + 1])
        valid: Array = versions[np.arange(versions.shape[1]) < steps[:, None]]
        return valid

    def episodes(self) -> Episodes:
        episodes = self.unrolls.episodes
        if self.stop - self.start == len(self.unrolls.versions) or not len(episodes.table):
            return episodes
        return episodes.between(*episodes.table["unroll"].searchsorted((self.start, self.stop)).tolist())


class Fragment(NamedTuple):
    """What one call of a worker's `sample()` gave, or one batch from an aggregation actor."""

    selections: Sequence[Selection]
    nbytes: int
    raw_bytes: int

    @classmethod
    def of(cls, selections: Sequence[Selection]) -> "Fragment":
        if len(selections) == 1:
            only = selections[0].unrolls.packed
            return cls(selections, only.nbytes, only.raw_bytes)
        packed = {id(selection.unrolls): selection.unrolls.packed for selection in selections}.values()
        return cls(selections, sum([one.nbytes for one in packed]), sum([one.raw_bytes for one in packed]))

    @classmethod
    def copied_from(cls, selections: Sequence[Selection]) -> "Fragment":
        """A fragment that holds these unrolls, and nothing else of the fragments that they came in."""
        groups: dict[Hashable, list[Selection]] = {}
        places = []
        for selection in selections:
            unrolls = selection.unrolls
            key = unrolls.packed.layout, unrolls.policy_id, unrolls.serial, unrolls.flat, unrolls.oldest == NEVER_STALE
            groups.setdefault(key, []).append(selection)
            places.append(key)
        joined = {key: _join(group) for key, group in groups.items()}
        filled, moved = dict.fromkeys(groups, 0), []
        for key, selection in zip(places, selections, strict=True):
            start, filled[key] = filled[key], filled[key] + selection.stop - selection.start
            shift = selection.start - start
            moved.append(Selection(joined[key], start, filled[key], *selection[3:7], shift, selection.team_left))
        return cls.of(moved)


def _join(selections: Sequence[Selection]) -> Unrolls:
    episodes, start = [], 0
    for selection in selections:
        if not selection.replayed and len((ended := selection.episodes()).table):
            episodes.append(ended.in_unrolls(ended.table["unroll"] + (start - selection.start)))
        start += selection.stop - selection.start
    return selections[0].unrolls._replace(
        packed=codec.join([selection.stretch for selection in selections]),
        step_offsets=codec.join_offsets([s.unrolls.step_offsets[s.start : s.stop + 1] for s in selections]),
        versions=np.concatenate([selection.versions for selection in selections]),
        oldest=min([selection.unrolls.oldest for selection in selections]),
        episodes=Episodes.concatenate(episodes),
    )


def as_team(selections: Sequence[Selection]) -> list[Selection]:
    return [selection._replace(team_left=len(selections) - place) for place, selection in enumerate(selections)]


def by_team(selections: Sequence[Selection]) -> Iterator[Sequence[Selection]]:
    """The selections of each team together, and any other by itself."""
    start = 0
    while start < len(selections):
        stop = start + (selections[start].team_left or 1)
        yield selections[start:stop]
        start = stop


def any_retired(selections: Sequence[Selection], retired: Mapping[str | None, int]) -> bool:
    """`retired` gives, by policy, the last serial whose rows are no longer wanted."""
    return any(selection.unrolls.serial <= retired.get(selection.unrolls.policy_id, -1) for selection in selections)


def without_retired(fragment: Fragment, retired: Mapping[str | None, int]) -> Fragment | None:
    """Their teams leave with them. None if nothing is left."""
    if not (retired and any_retired(fragment.selections, retired)):
        return fragment
    rest = [one for team in by_team(fragment.selections) if not any_retired(team, retired) for one in team]
    # A copy, since the teams that leave share their bytes with those that stay.
    return Fragment.copied_from(rest) if rest else None


def narrowed(versions: Array) -> Array:
    return versions.astype(np.min_scalar_type(versions.item(versions.argmax())))  # Quicker than max().


def fresh_steps(selections: Sequence[Selection]) -> int:
    return sum([selection.steps for selection in selections if not selection.replayed])
