"""Items: what travels from a worker to the learner.

An item is one or more sequences that are delivered, dropped, replayed and saved as one: an unroll, a team, an episode
or a group. The items of a fragment refer to rows of its packed payloads, so choosing among them copies nothing.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from headrace.core.batch.episodes import NO_EPISODES, Episodes
from headrace.core.codec import codec
from headrace.core.nest import Array

NEVER_STALE = 2**62
"""Stands for the version of rows to which the lag bound does not apply."""


class PolicyRows(NamedTuple):
    """One policy's share of a fragment, with all that the aggregator must know without decoding it."""

    packed: codec.Packed
    item_offsets: Sequence[int]
    """Item i has the sequences from `item_offsets[i]` up to `item_offsets[i + 1]`, which may be none."""
    versions: Array
    """Each row's weights version, in a narrow dtype."""
    has_lag: Array | None = None
    """Marks the rows whose version counts: not padding, a frozen policy's, or exempted. None stands for all."""
    policy_id: str | None = None
    """None unless multi-agent."""
    serial: int = 0
    """The policy's number in its league, which tells these rows from those of a later policy with the same id."""

    def packed_range(self, start: int, stop: int) -> codec.PackedRange:
        """The sequences of these items."""
        return self.packed, self.item_offsets[start], self.item_offsets[stop]

    def rows(self, start: int, stop: int) -> slice:
        """The rows of these items."""
        offsets = self.packed.offsets
        return slice(offsets[self.item_offsets[start]], offsets[self.item_offsets[stop]])


class Items(NamedTuple):
    """The items from `start` up to `stop` of one fragment. All the other fields describe the whole fragment."""

    start: int
    stop: int
    policies: Sequence[PolicyRows]
    step_offsets: Sequence[int]
    """The running total, from 0, of each item's rows that are not padding."""
    oldest: Sequence[int]
    """Each item's lowest version."""
    episodes: Episodes = NO_EPISODES
    source: str = ""
    was_cut: bool = False
    """Whether the worker gave plain rows, of which Headrace made unrolls."""
    replayed: bool = False

    @property
    def steps(self) -> int:
        return self.step_offsets[self.stop] - self.step_offsets[self.start]

    @property
    def rows(self) -> int:
        """The rows of these items, padding included."""
        return self._rows_up_to(self.stop)

    def _rows_up_to(self, stop: int) -> int:
        slices = [policy.rows(self.start, stop) for policy in self.policies]
        return sum([rows.stop - rows.start for rows in slices])

    @property
    def has_unrolls(self) -> bool:
        """False if its sequences may have any length."""
        return all(policy.packed.unroll_length for policy in self.policies)

    @property
    def nbytes(self) -> int:
        """The size of the whole fragment, as it was sent."""
        return sum([policy.packed.nbytes for policy in self.policies])

    @property
    def raw_bytes(self) -> int:
        return sum([policy.packed.raw_bytes for policy in self.policies])

    def between(self, start: int, stop: int) -> "Items":
        return tuple.__new__(Items, (start, stop) + self[2:])  # noqa: RUF005 - Twice as quick as the constructor.

    def singly(self) -> Iterator["Items"]:
        return (self.between(index, index + 1) for index in range(self.start, self.stop))

    def stop_reaching(self, steps: int) -> int:
        """Where the fewest leading items end that hold so many steps; `stop` if all of them hold fewer."""
        return bisect_left(self.step_offsets, self.step_offsets[self.start] + steps, self.start + 1, self.stop)

    def stop_within(self, rows: int) -> int:
        """Where the most leading items end that fit into so many rows; `start` if not even one does."""
        return self.start + bisect_right(range(self.start + 1, self.stop + 1), rows, key=self._rows_up_to)

    def oldest_version(self) -> int:
        return NEVER_STALE if self.replayed else min(self.oldest[self.start : self.stop])

    def older_than(self, version: int) -> list[bool] | None:
        """Marks the items that have a row from before `version`. None if there is none."""
        if version <= 0 or self.oldest_version() >= version:
            return None
        return [oldest < version for oldest in self.oldest[self.start : self.stop]]

    def retired(self, last_serials: Mapping[str | None, int]) -> list[bool] | None:
        """Marks the items with rows of a policy up to its serial in `last_serials`. None if there is none."""
        gone = [rows.item_offsets for rows in self.policies if rows.serial <= last_serials.get(rows.policy_id, -1)]
        if not any(offsets[self.start] < offsets[self.stop] for offsets in gone):
            return None
        return [any(offsets[item] < offsets[item + 1] for offsets in gone) for item in range(self.start, self.stop)]

    def runs(self, marks: Iterable[bool]) -> list[tuple[bool, "Items"]]:
        """Cuts the items wherever the marks change, and gives each run with its mark."""
        runs = []
        start = self.start
        for mark, run in groupby(marks):
            stop = start + len(list(run))
            runs.append((mark, self.between(start, stop)))
            start = stop
        return runs

    def versions_with_lag(self) -> list[Array]:
        """By policy, the versions of the rows that count toward the policy lag."""
        found = []
        for policy in self.policies:
            rows = policy.rows(self.start, self.stop)
            versions = policy.versions[rows]
            found.append(versions if policy.has_lag is None else versions[policy.has_lag[rows]])
        return found

    def ended_episodes(self) -> Episodes:
        episodes = self.episodes
        if self.stop - self.start == len(self.oldest) or not len(episodes.table):
            return episodes
        return episodes.between(*episodes.table["place"].searchsorted((self.start, self.stop)).tolist())

    def for_replay(self, left_out: Iterable[bool] = ()) -> "Items | None":
        """A whole fragment as a ring keeps it, without the marked items; None if that leaves nothing.

        It has no `episodes` or `oldest`, which replay never reads, and no bytes of the items that are left out.
        """
        policies = [rows if rows.has_lag is None else rows._replace(has_lag=None) for rows in self.policies]
        step_offsets = self.step_offsets
        was_cut = self.was_cut
        runs = self.runs(left_out)
        if any(is_left_out for is_left_out, _ in runs):
            ranges = [(run.start, run.stop) for is_left_out, run in runs if not is_left_out]
            if not ranges:
                return None
            policies = [rest for policy in policies if (rest := _rows_of_items(policy, ranges))]
            step_offsets = codec.take_offsets(step_offsets, ranges)
            was_cut = False  # What is left has holes, and must never be joined into one sequence.
        return Items(0, len(step_offsets) - 1, policies, step_offsets, (), NO_EPISODES, "", was_cut, True)

    def uncut(self) -> "Items":
        """A whole fragment that `was_cut`, as one item of one sequence."""
        (policy,) = self.policies
        packed = policy.packed
        offsets = [0, packed.offsets[-1]]
        final_offsets = packed.final_offsets and [0, packed.final_offsets[-1]]
        repacked = codec.pack(codec.unpack([packed.whole]), offsets, final_offsets, packed.nbytes < packed.raw_bytes)
        return self._replace(
            stop=1,
            policies=[policy._replace(packed=repacked, item_offsets=range(2))],
            step_offsets=offsets,
            oldest=[self.oldest_version()],
            episodes=self.episodes.placed_at(0),
            was_cut=False,
        )


def _rows_of_items(policy: PolicyRows, ranges: Sequence[tuple[int, int]]) -> PolicyRows | None:
    sequences = [policy.packed_range(start, stop)[1:] for start, stop in ranges]
    if all(first == end for first, end in sequences):
        return None
    return policy._replace(
        packed=codec.take(policy.packed, sequences),
        item_offsets=codec.take_offsets(policy.item_offsets, ranges),
        versions=np.concatenate([policy.versions[policy.rows(start, stop)] for start, stop in ranges]),
    )


def narrowed(versions: Array) -> Array:
    """The versions in the smallest dtype that holds them. They must not be negative."""
    return versions.astype(np.min_scalar_type(versions.item(versions.argmax())))  # Quicker than max().


def fresh_steps(items: Iterable[Items]) -> int:
    return sum([piece.steps for piece in items if not piece.replayed])
