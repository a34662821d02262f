"""A replay buffer's steps, each linked to the next of its episode."""

from typing import NamedTuple

import numpy as np

from headrace.core.batch.columns import END_FLAGS
from headrace.core.nest import Array, DType
from headrace.replay.buffer.last_masks import LastMasks
from headrace.replay.buffer.linking import AddCounts, Linker
from headrace.replay.buffer.new_steps import OPTIONAL
from headrace.replay.buffer.packing import NONE, Codecs, PackedSteps
from headrace.replay.buffer.row_codec import RowCodec
from headrace.replay.buffer.row_store import RowStore
from headrace.replay.buffer.table import INDEX, Fields

WAITING = -2
"""In place of a next step that may still come. `NONE` stands for one that is not expected."""
_MOST_SLOTS = 1 << 36
_STEPS_PER_CHECK = 32
"""How often a walk looks whether all its paths have ended, as they do early in a window far longer than an episode."""
_DTYPES: dict[str, DType] = {
    "rewards": np.dtype(np.float32),
    "mass": np.dtype(np.float64),
    **dict.fromkeys((*END_FLAGS, "stateless", "drawable"), np.dtype(bool)),
    **dict.fromkeys((*OPTIONAL, "key", "next", "previous", "obs", "new_obs", "state"), INDEX),
}
_STEP_FIELDS: Fields = {name: (dtype, ()) for name, dtype in _DTYPES.items()}


class StoreLimits(NamedTuple):
    capacity: int
    max_bytes: int | None


class StepStore:
    """A step is a row of `steps`, its *slot*. docs/replay-buffer-format.md describes the fields.

    A step names its observation and its successor as rows of `observations`. Linked steps share the row between them,
    so any step can be evicted without harming another.
    """

    def __init__(self, codecs: Codecs, limits: StoreLimits) -> None:
        self._huge_pages = limits.max_bytes is None
        self.key_stride = min(limits.capacity, _MOST_SLOTS)
        """The first step in a slot has the slot's number as its key. Each later step's key is this much higher."""
        self.steps = RowStore(codecs.steps, _STEP_FIELDS, self._huge_pages)
        uses: Fields = {"uses": (np.dtype(np.int8), ())}
        self.observations = RowStore(codecs.observations, uses, self._huge_pages)
        self.states: RowStore | None = None
        self.hold_states(codecs.states)
        self.linker = Linker()
        self.has_masks = codecs.steps.has("action_mask")
        self.last_masks = LastMasks()

    def hold_states(self, codec: RowCodec | None) -> None:
        if codec:
            self.states = RowStore(codec, {}, self._huge_pages)

    @property
    def codecs(self) -> Codecs:
        return Codecs(self.steps.codec, self.observations.codec, None if self.states is None else self.states.codec)

    @property
    def tables(self) -> dict[str, RowStore]:
        tables = {"steps": self.steps, "observations": self.observations}
        return tables if self.states is None else tables | {"states": self.states}

    def put(self, packed: PackedSteps, now: AddCounts) -> tuple[Array, Array]:
        """Returns the steps' slots, and the slots of the tails and heads that were linked or now stand before a gap."""
        steps = self.steps
        slots = steps.put(packed.steps)
        obs = self.observations.put(packed.observations)
        steps["key"][slots] = np.maximum(steps["key"][slots], slots)
        steps["obs"][slots] = obs[: len(slots)]
        steps["new_obs"][slots] = obs[packed.new_obs]
        for name in ("next", "previous", "state"):
            steps[name][slots] = NONE
        if packed.states and self.states is not None:
            steps["state"][slots[packed.state != NONE]] = self.states.put(packed.states)
        self.last_masks.hold({slots.item(step): mask for step, mask in packed.last_masks.items()})
        linked = packed.next != NONE
        self._link(slots[linked], slots[packed.next[linked]])
        unlinked = [step._replace(slot=slots.item(step.slot)) for step in packed.unlinked]
        steps["next"][[step.slot for step in unlinked if step.is_tail]] = WAITING
        pairs, before_gap = self.linker.join(unlinked, now)
        steps["next"][before_gap] = NONE
        tails, heads = np.array(pairs, INDEX).reshape(-1, 2).T
        self._link(tails, heads)
        self._release_observations(steps["new_obs"][tails])
        shared = steps["obs"][heads]
        steps["new_obs"][tails] = shared
        self.observations["uses"][shared] += 1
        return slots, np.concatenate([tails, heads, np.array(before_gap, INDEX)])

    def _link(self, earlier: Array, later: Array) -> None:
        self.steps["next"][earlier] = later
        self.steps["previous"][later] = earlier

    def give_up(self, until: AddCounts) -> Array:
        """Stops waiting for the successors of steps that came by then, and returns their slots."""
        tails = np.array(self.linker.give_up(until), INDEX)
        self.steps["next"][tails] = NONE
        return tails

    def remove(self, slots: Array) -> Array:
        """Returns the slots of the remaining steps that have lost their next or their previous."""
        steps = self.steps
        before = steps["previous"][slots]
        after = steps["next"][slots]
        self.linker.forget(slots[before < 0].tolist(), are_tails=False)
        self.linker.forget(slots[after < 0].tolist(), are_tails=True)
        steps["previous"][after[after >= 0]] = NONE
        cut = np.setdiff1d(before[before >= 0], slots, assume_unique=True)
        steps["next"][cut] = NONE
        self._release_observations(steps["obs"][slots])
        self._release_observations(steps["new_obs"][slots])
        if self.states is not None:
            states = steps["state"][slots]
            self.states.release(states[states != NONE])
        self.last_masks.release(slots)
        steps["key"][slots] += self.key_stride
        steps.release(slots)
        return np.concatenate([cut, np.setdiff1d(after[after >= 0], slots, assume_unique=True)])

    def _release_observations(self, rows: Array) -> None:
        uses = self.observations["uses"]
        uses[rows] -= 1
        self.observations.release(rows[uses[rows] == 0])

    def are_last(self, slots: Array) -> Array:
        """Marks the steps that no held step follows in their episode."""
        steps = self.steps
        marks: Array = (steps["next"][slots] < 0) | steps["terminateds"][slots] | steps["truncateds"][slots]
        return marks

    def lack_masks(self, slots: Array) -> Array:
        """Marks the steps whose targets need a successor's action mask that is not known."""
        if not self.has_masks:
            return np.zeros(slots.shape, bool)
        marks: Array = self.are_last(slots) & ~self.steps["terminateds"][slots]
        marks[marks] = ~self.last_masks.holds(slots[marks])
        return marks

    def windows(self, slots: Array, length: int) -> tuple[Array, Array]:
        """As `walk`, but each path stops before a step that lacks its successor's mask. None of `slots` may lack it."""
        path, real = self.walk(slots, length)
        if not self.has_masks:
            return path, real
        lacking = self.lack_masks(path)
        if lacking.any():
            real &= ~np.logical_or.accumulate(lacking, axis=0)
            lasts = path[real.sum(axis=0) - 1, np.arange(len(slots))]
            path = np.where(real, path, lasts)
        return path, real

    def walk(self, slots: Array, length: int, link: str = "next") -> tuple[Array, Array]:
        """Follows the links from each slot. Returns `[length, len(slots)]` slots, and marks for the real ones.

        A path whose links end early is filled up with its last slot, which is not marked again.
        """
        links = self.steps[link]
        path = np.empty((length, len(slots)), INDEX)
        real = np.ones(path.shape, bool)
        path[0] = slots
        for step in range(1, length):
            found = links[path[step - 1]]
            real[step] = found >= 0
            if not step % _STEPS_PER_CHECK and not real[step].any():
                path[step:] = path[step - 1]
                real[step:] = False
                break
            path[step] = np.where(real[step], found, path[step - 1])
        return path, real
