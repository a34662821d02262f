"""A replay buffer's steps, each linked to the next of its episode."""

from typing import NamedTuple

import numpy as np

from headrace.core.batch.columns import END_FLAGS
from headrace.core.nest import Array, DType
from headrace.replay.buffer.last_masks import LastMasks
from headrace.replay.buffer.loose_ends import LooseEnds, Moment
from headrace.replay.buffer.new_steps import OPTIONAL
from headrace.replay.buffer.packing import NONE, Forms, PackedSteps
from headrace.replay.buffer.row_form import RowForm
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


class Limits(NamedTuple):
    capacity: int
    max_bytes: int | None


class StepStore:
    """A step is a row of `steps`, its *slot*. docs/replay-buffer-format.md describes the fields.

    It names its observation and its successor as rows of `observations`. Linked steps share the row between them,
    so any step can go without harming another.
    """

    def __init__(self, forms: Forms, limits: Limits) -> None:
        self._limits = limits
        self.key_stride = min(limits.capacity, _MOST_SLOTS)
        """A slot's first step has the slot as its key, and each later one this much more."""
        self.steps = RowStore(forms.steps, _STEP_FIELDS, *limits)
        uses: Fields = {"uses": (np.dtype(np.int8), ())}
        self.observations = RowStore(forms.observations, uses, 2 * limits.capacity, limits.max_bytes)
        self.states: RowStore | None = None
        self.hold_states(forms.states)
        self.loose_ends = LooseEnds()
        self.has_masks = forms.steps.has("action_mask")
        self.last_masks = LastMasks()

    def hold_states(self, form: RowForm | None) -> None:
        if form:
            self.states = RowStore(form, {}, *self._limits)

    @property
    def forms(self) -> Forms:
        return Forms(self.steps.form, self.observations.form, None if self.states is None else self.states.form)

    @property
    def tables(self) -> dict[str, RowStore]:
        tables = {"steps": self.steps, "observations": self.observations}
        return tables if self.states is None else tables | {"states": self.states}

    def put(self, packed: PackedSteps, now: Moment) -> tuple[Array, Array]:
        """Returns the steps' slots, and those of the tails and heads that were joined or cut."""
        steps, slots, obs = self.steps, self.steps.put(packed.steps), self.observations.put(packed.observations)
        steps["key"][slots] = np.maximum(steps["key"][slots], slots)
        steps["obs"][slots], steps["new_obs"][slots] = obs[: len(slots)], obs[packed.new_obs]
        for name in ("next", "previous", "state"):
            steps[name][slots] = NONE
        if packed.states and self.states is not None:
            steps["state"][slots[packed.state != NONE]] = self.states.put(packed.states)
        self.last_masks.hold({slots.item(step): mask for step, mask in packed.last_masks.items()})
        linked = packed.next != NONE
        self._link(slots[linked], slots[packed.next[linked]])
        ends = [end._replace(slot=slots.item(end.slot)) for end in packed.loose_ends]
        steps["next"][[end.slot for end in ends if end.is_tail]] = WAITING
        pairs, cut = self.loose_ends.join(ends, now)
        steps["next"][cut] = NONE
        tails, heads = np.array(pairs, INDEX).reshape(-1, 2).T
        self._link(tails, heads)
        self._release_observations(steps["new_obs"][tails])
        steps["new_obs"][tails] = shared = steps["obs"][heads]
        self.observations["uses"][shared] += 1
        return slots, np.concatenate([tails, heads, np.array(cut, INDEX)])

    def _link(self, earlier: Array, later: Array) -> None:
        self.steps["next"][earlier], self.steps["previous"][later] = later, earlier

    def give_up(self, until: Moment) -> Array:
        """Stops waiting for the successors of steps that came by then, and returns their slots."""
        tails = np.array(self.loose_ends.give_up(until), INDEX)
        self.steps["next"][tails] = NONE
        return tails

    def remove(self, slots: Array) -> Array:
        """Returns the slots of the remaining steps that have lost their next or their previous."""
        steps = self.steps
        before, after = steps["previous"][slots], steps["next"][slots]
        self.loose_ends.forget(slots[before < 0].tolist(), are_tails=False)
        self.loose_ends.forget(slots[after < 0].tolist(), are_tails=True)
        steps["previous"][after[after >= 0]] = NONE
        cut = np.setdiff1d(before[before >= 0], slots, assume_unique=True)
        steps["next"][cut] = NONE
        self._release_observations(steps["obs"][slots])
        self._release_observations(steps["new_obs"][slots])
        if self.states is not None:
            self.states.release((states := steps["state"][slots])[states != NONE])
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
        """As `walk`, but each path stops before a step that lacks its successor's mask. Its first must have it."""
        path, real = self.walk(slots, length)
        if self.has_masks and (lacking := self.lack_masks(path)).any():
            real &= ~np.logical_or.accumulate(lacking, axis=0)
            lasts = path[real.sum(axis=0) - 1, np.arange(len(slots))]
            path = np.where(real, path, lasts)
        return path, real

    def walk(self, slots: Array, length: int, link: str = "next") -> tuple[Array, Array]:
        """`[length, len(slots)]` slots along the links, the last repeated where they end, and which are no repeats."""
        links, path = self.steps[link], np.empty((length, len(slots)), INDEX)
        real = np.ones(path.shape, bool)
        path[0] = slots
        for step in range(1, length):
            found = links[path[step - 1]]
            real[step] = found >= 0
            if not step % _STEPS_PER_CHECK and not real[step].any():
                path[step:], real[step:] = path[step - 1], False
                break
            path[step] = np.where(real[step], found, path[step - 1])
        return path, real
