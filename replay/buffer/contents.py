"""What a replay buffer holds once it has steps: the store, the order of eviction, and each step's chance."""

from collections import Counter

import numpy as np

from headrace.core.batch.columns import COLUMNS
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.errors import OptionError
from headrace.core.nest import Array
from headrace.replay.buffer.draws import Draw
from headrace.replay.buffer.last_masks import bytes_of_masks
from headrace.replay.buffer.linking import UNLINKED_BYTES, AddCounts
from headrace.replay.buffer.packing import Codecs, PackedSteps
from headrace.replay.buffer.row_store import bytes_to_hold
from headrace.replay.buffer.step_store import WAITING, StepStore, StoreLimits
from headrace.replay.buffer.sum_tree import SumTree
from headrace.replay.buffer.table import QUEUE_BYTES, IndexQueue

# A step waits for its successor until half the buffer's room has been added, and at least this many batches. Without
# the minimum, a buffer of a few batches would give up while a healthy worker is still sampling the next fragment.
_LEAST_BATCHES_WAITED = 8
_MOST_WALKED = 1 << 18
_MOST_EVICTED_AHEAD = 1024
# For each slot. The tree has up to twice as many keys as there are slots.
_SUM_TREE_BYTES = 17
# Tables never shrink, so some of the limit stays free for what varies: chunks, masks and unlinked steps.
_TABLES_SHARE = 7 / 8
_VARYING = "varying_bytes"


def demand(packed: PackedSteps) -> Counter[str]:
    """The rows that the steps need of each table, and the most bytes that they need besides."""
    parts = {"steps": packed.steps, "observations": packed.observations, "states": packed.states}
    varying = sum(bytes_to_hold(part.chunks) for part in parts.values() if part)
    varying += UNLINKED_BYTES * len(packed.unlinked)
    varying += bytes_of_masks(packed.last_masks.values())
    return Counter({name: part.num_rows for name, part in parts.items() if part} | {_VARYING: varying})


class Occupancy:
    """Knows which steps go first, and whether there is room for more."""

    def __init__(self, store: StepStore, limits: StoreLimits) -> None:
        self._store = store
        self._limits = limits
        self.oldest_first = IndexQueue()
        """The slots of the steps that are not kept."""
        self.kept: Counter[str] = Counter()
        """The `demand` of the kept steps."""
        self.full = False

    def _in_use(self) -> Counter[str]:
        tables = self._store.tables
        varying = sum(table.pool.nbytes for table in tables.values())
        varying += UNLINKED_BYTES * len(self._store.linker.unlinked)
        varying += self._store.last_masks.nbytes
        return Counter({name: len(table) for name, table in tables.items()} | {_VARYING: varying})

    def _table_bytes(self, rows: Counter[str]) -> int:
        return sum(
            max(table.size, rows[name]) * (table.row_bytes + _SUM_TREE_BYTES * (name == "steps"))
            for name, table in self._store.tables.items()
        )

    def _fits(self, wanted: Counter[str]) -> bool:
        capacity, max_bytes = self._limits
        if wanted["steps"] > capacity or max_bytes is None:
            return wanted["steps"] <= capacity
        return self._table_bytes(wanted) <= min(max_bytes * _TABLES_SHARE, max_bytes - wanted[_VARYING])

    @property
    def nbytes(self) -> int:
        in_use = self._in_use()
        return self._table_bytes(in_use) + in_use[_VARYING]

    @property
    def room(self) -> int:
        """How many steps come between a step's arrival and its eviction, as far as is known."""
        return len(self.oldest_first) if self.full else self._limits.capacity - self.kept["steps"]

    def can_ever_fit(self, packed: PackedSteps) -> bool:
        """Whether there would be room with only the kept steps left."""
        wanted = self.kept + demand(packed)
        if packed.states and self._store.states is None:  # The table of states is yet to be made.
            wanted[_VARYING] += sum(field.nbytes for field in packed.states.fields.values())
            wanted[_VARYING] += QUEUE_BYTES * packed.states.num_rows
        return self._fits(wanted)

    def excess(self, wanted: Counter[str]) -> int:
        """How many of the oldest steps to evict next. Ask again until it is 0."""
        total = self._in_use() + wanted
        if self._fits(total):
            return 0
        count = total["steps"] - self._limits.capacity
        if count <= 0:
            # The bytes are the limit, and what an eviction frees is known only afterwards. So evict a few at a time.
            few = min(total["steps"] // 256, _MOST_EVICTED_AHEAD)
            count = max(wanted["steps"] // 4, few, 1)
        return min(count, len(self.oldest_first))


class Contents:
    """Keeps the store, its occupancy and the sum tree consistent. `ReplayBuffer` checks options and holds the lock."""

    def __init__(self, codecs: Codecs, limits: StoreLimits, draw: Draw, generator: np.random.Generator) -> None:
        self.store = StepStore(codecs, limits)
        self.occupancy = Occupancy(self.store, limits)
        self.sum_tree = SumTree(generator)
        self.added = AddCounts(0, 0)
        self.optional: list[str] = []
        """The optional columns that any batch had."""
        self._draw = draw
        self._reach = draw.window - draw.burn_in
        """The steps that a draw needs from the chosen one on."""

    def add(self, packed: PackedSteps, masses: Array | None, keep: bool) -> None:
        """Call it only if `occupancy.can_ever_fit(packed)`."""
        store = self.store
        occupancy = self.occupancy
        wanted = demand(packed)
        if packed.codecs.states and store.states is None:
            store.hold_states(packed.codecs.states)
            self.refresh_drawable(store.steps.rows_in_use())
        while count := occupancy.excess(wanted):
            self._evict(occupancy.oldest_first.pop(count))
        if masses is None:
            masses = np.full(wanted["steps"], self._greatest_mass())
        self.added = AddCounts(self.added.steps + wanted["steps"], self.added.batches + 1)
        slots, changed = store.put(packed, self.added)
        if keep:
            occupancy.kept += wanted
        else:
            occupancy.oldest_first.push(slots)
        self.sum_tree.reserve(store.steps.size)
        store.steps["mass"][slots] = masses
        overdue = AddCounts(self.added.steps - occupancy.room // 2, self.added.batches - _LEAST_BATCHES_WAITED)
        changed = np.concatenate([changed, store.give_up(overdue)])
        self.refresh_drawable(np.union1d(slots, self._reaching(changed)))

    @property
    def step_bytes(self) -> int:
        """About what a drawn step takes, with its successor."""
        steps = self.store.steps
        return steps.row_bytes + steps.codec.row_bytes + 2 * self.store.observations.codec.row_bytes

    def _greatest_mass(self) -> float:
        """The greatest mass among the steps that can be drawn, or among all steps if none can.

        The learner never updates a step that it cannot draw, so an old high priority would be passed on for ever.
        """
        steps = self.store.steps
        return self.sum_tree.greatest_mass() or float(steps["mass"][steps.rows_in_use()].max(initial=0)) or 1.0

    def _evict(self, slots: Array) -> None:
        self.occupancy.full = True
        self.store.steps["drawable"][slots] = False
        self.sum_tree.update(slots, np.zeros(len(slots)))
        self.refresh_drawable(self._reaching(self.store.remove(slots)))

    def _reaching(self, slots: Array) -> Array:
        """The steps whose windows may hold any of these slots."""
        if not len(slots):
            return slots
        earlier, _ = self.store.walk(slots, self._reach, "previous")
        later, _ = self.store.walk(slots, self._draw.burn_in + 1)
        return np.union1d(earlier, later)

    def refresh_drawable(self, slots: Array) -> None:
        """Decides anew which of the steps can be drawn: those that may be chosen, and wait for none of their window."""
        steps = self.store.steps
        at_once = max(_MOST_WALKED // self._draw.window, 1)
        for start in range(0, len(slots), at_once):
            some = slots[start : start + at_once]
            path, real = self.store.walk(some, self._reach)
            following = steps["next"][path[-1]]
            waits = (following == WAITING) & (~real[-1] | self.store.lack_masks(path[-1]))
            drawable = ~waits & ~self.store.lack_masks(some) & self._draw.may_choose(self.store, some)
            steps["drawable"][some] = drawable
            self.sum_tree.update(some, steps["mass"][some] * drawable)

    def sample(self, size: int, beta: float) -> SampleBatch:
        slots, ratios = self.sum_tree.sample(size)
        batch = self._draw.gather(self.store, slots, self.optional)
        keys = self.store.steps["key"][slots]
        rows = batch.count // size
        weights = (ratios**beta).astype(np.float32)
        batch.parts[COLUMNS].update(replay_key=keys.repeat(rows), replay_weight=weights.repeat(rows))
        return batch

    def update(self, keys: Array, masses: Array) -> None:
        """Of equal keys the last counts. Raises, before any change, if a key was never given out."""
        steps = self.store.steps
        slots = keys % self.store.key_stride
        current = steps["key"][np.minimum(slots, steps.size - 1)]
        held = current == keys
        if np.count_nonzero(held) < len(keys):
            unknown = (keys < 0) | (slots >= steps.size) | (keys > current)
            if unknown.any():
                raise OptionError(f"keys holds {keys[unknown][0]}, which is no replay_key of this buffer.")
            slots = slots[held]
            masses = masses[held]
        steps["mass"][slots] = masses
        self.sum_tree.update(slots, steps["mass"][slots] * steps["drawable"][slots])
