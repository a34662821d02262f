"""The rows that a slot collector holds: what every slot saw and what came of it, whichever policy it plays."""

import numpy as np

from headrace.core.nest import Array
from headrace.workers.collect.slots.columns import NO_ROW, Columns, RowPool, grown

FREE, OBSERVED, ACTED, FINISHED, CUT, FINAL = range(6)
"""A row's status. It begins as an observation, gets an action, is finished by the slot's next news, and is then cut for
a fragment. A FINAL row holds only an agent's last observation, and goes with the row before it."""


class Trajectories:
    """Each attribute that is an array has an entry for each row. A slot's rows are linked by `successor`.

    What has a different shape or dtype for each policy, such as observations and actions, is in its `PolicyColumns`.
    """

    def __init__(self) -> None:
        self._pool = RowPool()
        self.status: Array = np.zeros(1, np.int8)
        self.slot: Array = np.zeros(1, np.int64)
        self.eps_id: Array = np.zeros(1, np.int64)
        self.t: Array = np.zeros(1, np.int64)
        self.t[NO_ROW] = -1  # A row's `t` is its predecessor's plus one, so a first row gets 0.
        self.policy: Array = np.zeros(1, np.int64)
        """The key of the row's `PolicyColumns` in `Seating.policies`."""
        self.policy_row: Array = np.zeros(1, np.int64)
        """The row's number within those `PolicyColumns`."""
        self.version: Array = np.zeros(1, np.int64)
        self.open_order: Array = np.zeros(1, np.int64)
        """How many rows were opened before this one. Row numbers are reused, so they say nothing of order."""
        self.successor: Array = np.zeros(1, np.int64)
        self.reward: Array = np.zeros(1, np.float32)
        self.terminated: Array = np.zeros(1, bool)
        self.truncated: Array = np.zeros(1, bool)
        self.round: Array = np.zeros(1, np.int64)
        """Only for teams."""
        self.stretch: Array = np.zeros(1, np.int64)
        """Set when the row is cut. A stretch is the rows of one env that are cut together, and this numbers it."""
        self.optional = Columns({})
        """The columns that an option asks for, such as `info_keys` and `include_state`."""
        self._num_opened = 0

    @property
    def capacity(self) -> int:
        return self._pool.capacity

    @property
    def nbytes(self) -> int:
        """The size of the rows in use."""
        row_bytes = sum(array.itemsize for array in self._arrays().values()) + self.optional.row_bytes
        return self._pool.num_used * row_bytes

    def _arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def open(self, slots: Array, previous: Array, eps_ids: Array) -> Array:
        """Returns a row for each slot's new observation. `previous` is NO_ROW for one that enters."""
        rows = self._pool.allocate(len(slots))
        if len(self.status) < self._pool.capacity:
            vars(self).update({name: grown(array, self.capacity) for name, array in self._arrays().items()})
        self.status[rows] = OBSERVED
        self.slot[rows] = slots
        self.eps_id[rows] = eps_ids
        self.t[rows] = self.t[previous] + 1
        self.open_order[rows] = np.arange(self._num_opened, self._num_opened + len(rows))
        self._num_opened += len(rows)
        return rows

    def note_actions(self, rows: Array, versions: Array | int) -> None:
        self.status[rows] = ACTED
        self.version[rows] = versions

    def finish(self, rows: Array, successors: Array, rewards: Array) -> None:
        self.status[rows] = FINISHED
        self.successor[rows] = successors
        self.reward[rows] = rewards.astype(np.float32)

    def mark_ends(self, rows: Array, terminateds: Array | bool, truncateds: Array | bool) -> None:
        """Marks finished rows as the last of their agent's life, and their successors as final observations."""
        self.terminated[rows] = terminateds
        self.truncated[rows] = truncateds
        self.status[self.successor[rows]] = FINAL

    def ends(self, rows: Array) -> Array:
        """Whether each of these finished rows is the last of its agent's life."""
        flags: Array = self.terminated[rows] | self.truncated[rows]
        return flags

    def with_status(self, first: int, last: int) -> Array:
        return ((self.status >= first) & (self.status <= last)).nonzero()[0]

    def with_finals(self, rows: Array) -> Array:
        """These finished rows, and the final observations that go with them."""
        return np.concatenate([rows, self.successor[rows[self.ends(rows)]]])

    def free(self, rows: Array) -> None:
        self.status[rows] = FREE
        self.terminated[rows] = False
        self.truncated[rows] = False
        self._pool.free(rows)
