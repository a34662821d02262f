"""Chooses the unrolls of each train batch, and decodes them. No Ray, no threads."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from headrace.aggregator.config import Options
from headrace.core import codec
from headrace.core.batch import SampleBatch
from headrace.core.errors import WorkerError
from headrace.core.layout import COLUMNS, FINAL_OBS, Layout
from headrace.core.multi_agent import MultiAgentBatch
from headrace.core.unroll import Fragment, Unroll, fresh_steps
from headrace.replay.mixer import ReplayMixer
from headrace.replay.ring import ReplayBuffer


class Plan(NamedTuple):
    """The unrolls of one train batch."""

    unrolls: list[Unroll]
    owed_before: float


class Assembler:
    """Fragments in, plans out, in order of arrival.

    With a mixer it draws replay itself. Without one it passes on the replayed unrolls that arrive among the fresh
    ones, as they do at the root of a tree.
    """

    def __init__(
        self,
        train_batch_size: int,
        mixer: ReplayMixer | None = None,
        on_drop: Callable[[Unroll], None] = lambda unroll: None,
    ) -> None:
        self.mixer = mixer
        self.example: Unroll | None = None
        self._size = train_batch_size
        self._on_drop = on_drop
        # A fragment enters the ring behind its last unroll, so that no step is replayed before it was fresh.
        self._waiting: deque[Unroll | Fragment] = deque()
        self._open = Plan([], 0.0)
        self._open_steps = 0
        self._dropping = False
        self._first: dict[str | None, tuple[Layout, str]] = {}

    @property
    def fresh_steps(self) -> int:
        return fresh_steps([*self._open.unrolls, *(item for item in self._waiting if isinstance(item, Unroll))])

    def add(self, fragment: Fragment) -> None:
        self.check(fragment)
        if fragment.unrolls:
            self.example = fragment.unrolls[0]
            self._waiting.extend(fragment.unrolls)
            if self.mixer:
                self._waiting.append(fragment)

    def check(self, fragment: Fragment) -> None:
        """Refuses a fragment whose columns differ from those seen before."""
        for unroll in fragment.unrolls:
            first = self._first.get(unroll.policy_id)
            if first and unroll.packed.layout is first[0]:
                continue
            if self._first and (unroll.policy_id is None) != (None in self._first):
                raise WorkerError(f"{unroll.source} mixes single-agent and multi-agent fragments into one stream.")
            layout, source = self._first.setdefault(unroll.policy_id, (unroll.packed.layout, unroll.source))
            if problem := unroll.packed.layout.difference(layout):
                raise WorkerError(f"A fragment from {unroll.source} does not match one from {source}: {problem}.")

    def plan(self, oldest_allowed: int = 0) -> Plan | None:
        """The next batch, or None until more has arrived. Drops the fresh unrolls that are too old."""
        mixer = self.mixer
        while self._open_steps < self._size:
            unroll = mixer.draw() if mixer else None
            if unroll is None and (unroll := self._next(oldest_allowed)) is None:
                return None
            self._open.unrolls.append(unroll)
            self._open_steps += unroll.steps
        return self.flush()

    def _next(self, oldest_allowed: int) -> Unroll | None:
        while self._waiting:
            item = self._waiting.popleft()
            if isinstance(item, Fragment):
                if self.mixer:
                    self.mixer.buffer.add(item)
            elif item.replayed:
                # It was owed for the fresh unroll before it, and shares that one's fate.
                if not self._dropping:
                    return item
            elif item.oldest < oldest_allowed:
                self._dropping = True
                self._on_drop(item)
            else:
                self._dropping = False
                if self.mixer:
                    self.mixer.note_fresh(item)
                return item
        return None

    def flush(self) -> Plan:
        """Ends the open plan, however short."""
        plan, self._open, self._open_steps = self._open, Plan([], self.mixer.owed if self.mixer else 0.0), 0
        return plan

    def put_back(self, plans: Iterable[Plan]) -> None:
        """Undoes the newest plans, given oldest first, so that their unrolls are judged again."""
        undone = [*plans, self.flush()]
        for plan in reversed(undone):
            self._waiting.extendleft(u for u in reversed(plan.unrolls) if not (u.replayed and self.mixer))
        if self.mixer:
            self.mixer.owed = undone[0].owed_before
        self._dropping = False
        self.flush()


def make_mixer(options: Options, share: int = 0, num_shares: int = 1) -> ReplayMixer | None:
    """The mixer for one of `num_shares` equal parts of the ring; None if nothing is replayed."""
    if not options.replay_proportion:
        return None
    limit = options.replay_buffer_max_bytes
    buffer = ReplayBuffer(
        len(range(share, options.replay_buffer_num_slots, num_shares)),
        None if limit is None else limit // num_shares,
        None if options.seed is None else f"{options.seed}/{share}",
    )
    return ReplayMixer(buffer, options.replay_proportion, options.train_batch_size)


def decode(unrolls: Sequence[Unroll], empty: codec.Allocator = np.empty) -> SampleBatch | MultiAgentBatch:
    """The train batch that these unrolls make."""
    if unrolls[0].policy_id is None:
        return _decode_one(unrolls, empty)
    by_policy: dict[str, list[Unroll]] = {}
    for unroll in unrolls:
        by_policy.setdefault(str(unroll.policy_id), []).append(unroll)
    return MultiAgentBatch({key: _decode_one(group, empty) for key, group in by_policy.items()})


def _decode_one(unrolls: Sequence[Unroll], empty: codec.Allocator) -> SampleBatch:
    parts = codec.unpack([unroll.packed for unroll in unrolls], empty)
    lengths = [unroll.packed.layout.length for unroll in unrolls]
    parts[COLUMNS]["weights_version"] = np.frombuffer(bytearray().join([u.versions for u in unrolls]), "<i8")
    parts[COLUMNS]["replayed"] = np.array([unroll.replayed for unroll in unrolls]).repeat(lengths)
    if min(lengths) == max(lengths) and not any(unroll.flat for unroll in unrolls):
        return SampleBatch._from_parts(parts, sum(lengths), lengths[0])
    return SampleBatch._from_parts({k: v for k, v in parts.items() if k in (COLUMNS, FINAL_OBS)}, sum(lengths), None)
