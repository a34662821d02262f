"""Chooses the unrolls of each train batch, and decodes them. No Ray, no threads."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from headrace.aggregator.config import AggregatorConfig
from headrace.core import codec, nest
from headrace.core.batch import SampleBatch
from headrace.core.columns import COLUMNS, FINAL_OBS, REPLAYED, WEIGHTS_VERSION
from headrace.core.errors import WorkerError
from headrace.core.fragment import Fragment, Selection, any_retired, fresh_steps
from headrace.core.interfaces import Batch
from headrace.core.layout import Layout
from headrace.core.multi_agent import MultiAgentBatch
from headrace.replay.mixer import ReplayMixer
from headrace.replay.ring import ReplayRing


class Plan(NamedTuple):
    """The unrolls of one train batch."""

    selections: list[Selection]
    owed_before: float

    def has_older_than(self, version: int) -> bool:
        return version > 0 and any(selection.older_than(version) is not None for selection in self.selections)


class Assembler:
    """Fragments in, plans out, in order of arrival.

    With a mixer it draws replay itself. Without one it passes on the replayed unrolls that arrive among the fresh
    ones, as they do at the root of a tree. A team is taken or dropped whole. `on_drop` gets the fresh unrolls that are
    too old, and `on_retired` those that leave with a retired policy.
    """

    def __init__(
        self,
        train_batch_size: int,
        mixer: ReplayMixer | None = None,
        on_drop: Callable[[Selection], None] = lambda selection: None,
        on_retired: Callable[[Selection], None] = lambda selection: None,
    ) -> None:
        self.mixer = mixer
        self.example: Selection | None = None
        self.layouts: dict[str | None, Layout] = {}
        """Each policy's first fresh one. All batches get its order of keys, which a stored fragment may lack."""
        self._size = train_batch_size
        self._on_drop, self._on_retired = on_drop, on_retired
        self._retired: dict[str | None, int] = {}
        # A fragment stands behind its last unroll, to mark when all of it has been planned.
        self._waiting: deque[Selection | Fragment] = deque()
        self._open = Plan([], 0.0)
        self._open_steps = 0
        self._dropping = False
        self._first: dict[str | None, tuple[Layout, str]] = {}

    @property
    def fresh_steps(self) -> int:
        return fresh_steps([*self._open.selections, *(item for item in self._waiting if isinstance(item, Selection))])

    @property
    def fresh_steps_needed(self) -> int:
        """About as many as the open plan lacks."""
        return math.ceil((self._size - self._open_steps) / (1 + self.mixer.proportion if self.mixer else 1))

    def holds_older_than(self, version: int) -> bool:
        return self._open.has_older_than(version)

    def add(self, fragment: Fragment) -> None:
        self.check(fragment)
        if fragment.selections:
            self.example = fragment.selections[0]
            self._waiting.extend(fragment.selections)
            if self.mixer:
                self.mixer.admission.note_arrival(fragment)
                self._waiting.append(fragment)

    def check(self, fragment: Fragment, stored: bool = False) -> None:
        """Refuses a fragment whose columns differ from those seen before."""
        for unrolls, _, _, _, source, _, _, _, _ in fragment.selections:
            layout, first = unrolls.packed.layout, self._first.get(unrolls.policy_id)
            if (first and layout is first[0]) or unrolls.serial <= self._retired.get(unrolls.policy_id, -1):
                continue
            if self._first and (unrolls.policy_id is None) != (None in self._first):
                raise WorkerError(f"{source} mixes single-agent and multi-agent fragments into one stream.")
            first = self._first.setdefault(unrolls.policy_id, (layout, source))
            if problem := layout.difference(first[0]):
                raise WorkerError(f"A fragment from {source} does not match one from {first[1]}: {problem}.")
            if not stored and self.layouts.setdefault(unrolls.policy_id, layout) is layout:
                self._first[unrolls.policy_id] = layout, source

    def plan(self, oldest_allowed: int = 0) -> Plan | None:
        """The next batch, or None until more has arrived. Drops the fresh unrolls that are too old."""
        while self._open_steps < self._size:
            taken = (self.mixer and self.mixer.draw()) or self._next(oldest_allowed)
            if not taken:
                return None
            for selection in taken:
                self._open.selections.append(selection)
                self._open_steps += selection.steps
        return self.flush()

    def _next(self, oldest_allowed: int) -> Sequence[Selection]:
        mixer, room = self.mixer, self._size - self._open_steps
        while self._waiting:
            item = self._waiting.popleft()
            if isinstance(item, Fragment):
                if mixer:
                    mixer.admission.note_planned(item)
                continue
            if item.team_left or (self._retired and any_retired([item], self._retired)):
                mates = [self._waiting.popleft() for _ in range(item.team_left - 1)]
                if self._admits(
                    team := [item, *(mate for mate in mates if isinstance(mate, Selection))], oldest_allowed
                ):
                    return team
                continue
            head, rest = item.split(min(room, mixer.fresh_steps_until_owed()) if mixer else room)
            if rest:
                self._waiting.appendleft(rest)
            if head.replayed:
                # It was owed for the fresh unroll before it, and shares that one's fate.
                if not self._dropping:
                    return (head,)
            elif (stale := head.older_than(oldest_allowed)) is None:
                self._dropping = False
                if mixer:
                    mixer.note_fresh(head.steps)
                return (head,)
            elif stale.all():
                self._dropping = True
                self._on_drop(head)
            else:
                self._waiting.extendleft(reversed(head.split_where_changes(stale)))
        return ()

    def _admits(self, team: Sequence[Selection], oldest_allowed: int) -> bool:
        """Judges selections that share one fate."""
        retired = any_retired(team, self._retired)
        if team[0].replayed:
            return not (retired or self._dropping)
        self._dropping = retired or any(selection.older_than(oldest_allowed) is not None for selection in team)
        if self._dropping:
            for selection in team:
                (self._on_retired if retired else self._on_drop)(selection)
        elif self.mixer:
            self.mixer.note_fresh(fresh_steps(team))
        return not self._dropping

    def retire(self, policy_id: str, serial: int) -> None:
        """Plans no more rows of the policy up to that serial, nor their teams. Put back any finished plans first."""
        self.put_back([])
        self._retired[policy_id] = serial
        # The next policy of that id may have other columns.
        self._first.pop(policy_id, None)
        self.layouts.pop(policy_id, None)
        if self.mixer:
            self.mixer.retire(policy_id, serial)

    def flush(self) -> Plan:
        """Ends the open plan, however short."""
        plan, self._open, self._open_steps = self._open, Plan([], self.mixer.owed if self.mixer else 0.0), 0
        return plan

    def put_back(self, plans: Iterable[Plan]) -> None:
        """Undoes the newest plans, given oldest first, so that their unrolls are judged again."""
        undone = [*plans, self.flush()]
        for plan in reversed(undone):
            self._waiting.extendleft(s for s in reversed(plan.selections) if not (s.replayed and self.mixer))
        if self.mixer:
            self.mixer.owed = undone[0].owed_before
        self._dropping = False
        self.flush()


def make_mixer(config: AggregatorConfig, ring_index: int = 0, num_rings: int = 1) -> ReplayMixer | None:
    """The mixer for one of `num_rings` equal parts of the replay buffer; None if nothing is replayed."""
    if not config.replay_proportion:
        return None
    limit = config.replay_buffer_max_bytes
    ring = ReplayRing(
        len(range(ring_index, config.replay_buffer_num_slots, num_rings)),
        None if limit is None else limit // num_rings,
        None if config.seed is None else f"{config.seed}/{ring_index}",
    )
    return ReplayMixer(ring, config.replay_proportion, config.train_batch_size, config.max_policy_lag is not None)


def decode(
    selections: Sequence[Selection], empty: codec.Allocator = np.empty, like: Mapping[str | None, Layout] | None = None
) -> Batch:
    """The train batch that these unrolls make. Each policy's part has the order of keys of its layout in `like`."""
    like = like or {}
    if selections[0].unrolls.policy_id is None:
        return _decode_one(selections, empty, like.get(None))
    by_policy: dict[str, list[Selection]] = {}
    for selection in selections:
        by_policy.setdefault(str(selection.unrolls.policy_id), []).append(selection)
    return MultiAgentBatch({key: _decode_one(group, empty, like.get(key)) for key, group in by_policy.items()})


def _decode_one(selections: Sequence[Selection], empty: codec.Allocator, like: Layout | None) -> SampleBatch:
    parts = codec.unpack([selection.stretch for selection in selections], empty)
    if like and like is not selections[0].unrolls.packed.layout:
        parts = nest.in_order(parts, like.structure)
    versions = [selection.versions.ravel() for selection in selections]
    columns, rows = parts[COLUMNS], list(map(len, versions))
    columns[WEIGHTS_VERSION] = np.concatenate(versions, dtype=np.int64)
    columns[REPLAYED] = np.array([selection.replayed for selection in selections]).repeat(rows)
    lengths = {None if s.unrolls.flat else s.unrolls.packed.layout.length for s in selections}
    if len(lengths) == 1 and None not in lengths:
        return SampleBatch.from_parts(parts, sum(rows), lengths.pop())
    return SampleBatch.from_parts({k: v for k, v in parts.items() if k in (COLUMNS, FINAL_OBS)}, sum(rows), None)
