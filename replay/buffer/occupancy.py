"""Keeps a replay buffer within its capacity and its bytes."""

from collections import Counter

from headrace.replay.buffer.chunk_pool import bytes_to_hold
from headrace.replay.buffer.last_masks import bytes_of_masks
from headrace.replay.buffer.loose_ends import END_BYTES
from headrace.replay.buffer.packing import PackedSteps
from headrace.replay.buffer.step_store import Limits, StepStore
from headrace.replay.buffer.table import QUEUE_BYTES, IndexQueue

# The selector's mass for a slot, and as much again while it grows.
_SELECTOR_BYTES = 17
# A table's memory never comes back, so some of the limit stays free for what varies: chunks, masks and loose ends.
_TABLES_SHARE = 7 / 8
_VARYING = "varying_bytes"


def demand(packed: PackedSteps) -> Counter[str]:
    """The rows that the steps need of each table, and the most bytes that they need besides."""
    parts = {"steps": packed.steps, "observations": packed.observations, "states": packed.states}
    varying = sum(bytes_to_hold(part.chunks) for part in parts.values() if part) + END_BYTES * len(packed.loose_ends)
    varying += bytes_of_masks(packed.last_masks.values())
    return Counter({name: part.num_rows for name, part in parts.items() if part} | {_VARYING: varying})


class Occupancy:
    """Knows which steps go first, and whether there is room for more."""

    def __init__(self, store: StepStore, limits: Limits) -> None:
        self._store, self._limits = store, limits
        self.oldest_first = IndexQueue()
        """The slots of the steps that are not kept."""
        self.kept: Counter[str] = Counter()
        """The `demand` of those that are."""
        self.full = False

    def _held(self) -> Counter[str]:
        tables = self._store.tables
        varying = sum(table.pool.nbytes for table in tables.values()) + END_BYTES * len(self._store.loose_ends.ends)
        varying += self._store.last_masks.nbytes
        return Counter({name: len(table) for name, table in tables.items()} | {_VARYING: varying})

    def _table_bytes(self, rows: Counter[str]) -> int:
        return sum(
            max(table.size, rows[name]) * (table.row_bytes + _SELECTOR_BYTES * (name == "steps"))
            for name, table in self._store.tables.items()
        )

    def _fits(self, wanted: Counter[str]) -> bool:
        capacity, max_bytes = self._limits
        if wanted["steps"] > capacity or max_bytes is None:
            return wanted["steps"] <= capacity
        return self._table_bytes(wanted) <= min(max_bytes * _TABLES_SHARE, max_bytes - wanted[_VARYING])

    @property
    def nbytes(self) -> int:
        return self._table_bytes(held := self._held()) + held[_VARYING]

    @property
    def room(self) -> int:
        """How many steps come between one's arrival and its eviction, as far as is known."""
        return len(self.oldest_first) if self.full else self._limits.capacity - self.kept["steps"]

    def can_ever_fit(self, packed: PackedSteps) -> bool:
        """Whether there would be room with only the kept steps left."""
        wanted = self.kept + demand(packed)
        if packed.states and self._store.states is None:  # Their table is yet to be made.
            wanted[_VARYING] += sum(field.nbytes for field in packed.states.fields.values())
            wanted[_VARYING] += QUEUE_BYTES * packed.states.num_rows
        return self._fits(wanted)

    def excess(self, wanted: Counter[str]) -> int:
        """How many of the oldest steps to evict next. Ask again until it is 0."""
        if self._fits(total := self._held() + wanted):
            return 0
        over = total["steps"] - self._limits.capacity
        return min(over if over > 0 else max(wanted["steps"] // 4, total["steps"] // 256, 1), len(self.oldest_first))
