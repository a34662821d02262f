"""What a replay buffer holds once it has steps: the store, the order of eviction, and each step's chance."""

import numpy as np

from headrace.core.batch.columns import COLUMNS
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.errors import OptionError
from headrace.core.nest import Array
from headrace.replay.buffer.draws import Draw
from headrace.replay.buffer.loose_ends import Moment
from headrace.replay.buffer.occupancy import Occupancy, demand
from headrace.replay.buffer.packing import Forms, PackedSteps
from headrace.replay.buffer.step_store import WAITING, Limits, StepStore
from headrace.replay.buffer.sum_tree import SumTree

# In a buffer of a few batches, half its room passes while a healthy worker samples one fragment.
_LEAST_BATCHES_WAITED = 8
_MOST_WALKED = 1 << 18


class Contents:
    """Keeps the store, its occupancy and the chances in step. `ReplayBuffer` checks the options and holds the lock."""

    def __init__(self, forms: Forms, limits: Limits, draw: Draw, generator: np.random.Generator) -> None:
        self.store = StepStore(forms, limits)
        self.occupancy = Occupancy(self.store, limits)
        self.selector = SumTree(generator)
        self.added = Moment(0, 0)
        self.optional: list[str] = []
        """The optional columns that any batch had."""
        self._draw = draw
        self._reach = draw.window - draw.burn_in
        """The steps that a draw needs from the chosen one on."""

    def add(self, packed: PackedSteps, masses: Array | None, keep: bool) -> None:
        """The steps must be able to fit."""
        store, occupancy, wanted = self.store, self.occupancy, demand(packed)
        if packed.forms.states and store.states is None:
            store.hold_states(packed.forms.states)
            self.review(store.steps.rows_in_use())
        while count := occupancy.excess(wanted):
            self._evict(occupancy.oldest_first.pop(count))
        if masses is None:
            masses = np.full(wanted["steps"], self._greatest_mass())
        self.added = Moment(self.added.steps + wanted["steps"], self.added.batches + 1)
        slots, changed = store.put(packed, self.added)
        if keep:
            occupancy.kept += wanted
        else:
            occupancy.oldest_first.push(slots)
        self.selector.reserve(store.steps.size)
        store.steps["mass"][slots] = masses
        overdue = Moment(self.added.steps - occupancy.room // 2, self.added.batches - _LEAST_BATCHES_WAITED)
        changed = np.concatenate([changed, store.give_up(overdue)])
        self.review(np.union1d(slots, self._reaching(changed)))

    @property
    def step_bytes(self) -> int:
        """About what a drawn step takes, with its successor."""
        steps = self.store.steps
        return steps.row_bytes + steps.form.decoded_bytes + 2 * self.store.observations.form.decoded_bytes

    def _greatest_mass(self) -> float:
        """Of the steps that can be drawn, if any can. Nobody updates the others, so theirs would go on for ever."""
        steps = self.store.steps
        return self.selector.greatest_mass() or float(steps["mass"][steps.rows_in_use()].max(initial=0)) or 1.0

    def _evict(self, slots: Array) -> None:
        self.occupancy.full = True
        self.store.steps["drawable"][slots] = False
        self.selector.update(slots, np.zeros(len(slots)))
        self.review(self._reaching(self.store.remove(slots)))

    def _reaching(self, slots: Array) -> Array:
        """The steps whose windows may hold any of these."""
        if not len(slots):
            return slots
        earlier, _ = self.store.walk(slots, self._reach, "previous")
        later, _ = self.store.walk(slots, self._draw.burn_in + 1)
        return np.union1d(earlier, later)

    def review(self, slots: Array) -> None:
        """Decides anew which of the steps can be drawn: those that may be chosen, and wait for none of their window."""
        steps, at_once = self.store.steps, max(_MOST_WALKED // self._draw.window, 1)
        for start in range(0, len(slots), at_once):
            some = slots[start : start + at_once]
            path, real = self.store.walk(some, self._reach)
            following = steps["next"][path[-1]]
            waits = (following == WAITING) & (~real[-1] | self.store.lack_masks(path[-1]))
            drawable = ~waits & ~self.store.lack_masks(some) & self._draw.may_choose(self.store, some)
            steps["drawable"][some] = drawable
            self.selector.update(some, steps["mass"][some] * drawable)

    def sample(self, size: int, beta: float) -> SampleBatch:
        slots, ratios = self.selector.sample(size)
        batch = self._draw.gather(self.store, slots, self.optional)
        keys, rows = self.store.steps["key"][slots], batch.count // size
        weights = (ratios**beta).astype(np.float32)
        batch.parts[COLUMNS].update(replay_key=keys.repeat(rows), replay_weight=weights.repeat(rows))
        return batch

    def update(self, keys: Array, masses: Array) -> None:
        """Of equal keys the last counts. Raises, before any change, if a key was never given out."""
        steps = self.store.steps
        slots = keys % self.store.key_stride
        current = steps["key"][np.minimum(slots, steps.size - 1)]
        if np.count_nonzero(held := current == keys) < len(keys):
            if (unknown := (keys < 0) | (slots >= steps.size) | (keys > current)).any():
                raise OptionError(f"keys holds {keys[unknown][0]}, which is no replay_key of this buffer.")
            slots, masses = slots[held], masses[held]
        steps["mass"][slots] = masses
        self.selector.update(slots, steps["mass"][slots] * steps["drawable"][slots])
