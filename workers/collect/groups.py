"""For `batch_mode="episodes"`: which episodes may begin, with which ids and seeds, and when their group is whole."""

from collections.abc import Iterable

from headrace.core import limits
from headrace.core.codec.items import NEVER_STALE
from headrace.core.errors import WorkerError
from headrace.core.interfaces import UnderWay
from headrace.core.nest import Array
from headrace.core.size_forecast import SizeForecast
from headrace.workers.collect.counters import WorkerCounters

_NUM_SEEDS = 1 << 31
_CURE = (
    "batch_mode='episodes' holds each episode until it ends. Give the env a limit, as gymnasium.wrappers.TimeLimit "
    "does, or use batch_mode='unrolls'."
)


class Groups:
    """Keeps track of the groups under way. A collector calls `begin` when an env is free, and `finish` at each end.

    A group's episodes have consecutive ids, and the first is its value in the column `group`. They begin one after
    another, on whichever env is free, so a group may be larger than the number of envs.
    """

    def __init__(self, counters: WorkerCounters, size: int) -> None:
        self.size = size
        self._counters = counters
        self._forecast = SizeForecast()
        self._num_begun = 0
        self._permits: int | None = None
        self.abandon()

    def abandon(self) -> None:
        """Forgets the groups under way."""
        self._first_id: int | None = None
        self._first_seed = 0
        self._seed_stride = 0
        self._num_waiting = 0
        """The episodes of the newest group that have yet to begin."""
        # For each group under way: its episodes that have not ended, and the steps and oldest version of the others.
        self._num_unfinished: dict[int, int] = {}
        self._steps: dict[int, int] = {}
        self._oldest: dict[int, int] = {}
        self._sizes_to_note: list[int] = []

    def allow(self, may_begin: int | None) -> None:
        """From now on so many more groups may begin. None is any number."""
        self._permits = may_begin
        self._update_forecast()

    @property
    def can_begin(self) -> bool:
        """Whether there is an episode for a free env."""
        return self._num_waiting > 0 or self._permits != 0

    def begin(self) -> int:
        """Returns the id of the next episode. Call it only if one `can_begin`."""
        counters = self._counters
        eps_id = counters.next_episode_id
        counters.next_episode_id += 1
        if self._num_waiting:
            self._num_waiting -= 1
            return eps_id
        if self._first_id is None:
            self._first_id = eps_id
            self._first_seed = counters.next_seed()
            self._seed_stride = 2 * counters.next_seed() + 1
        if self._permits:
            self._permits -= 1
        self._num_begun += 1
        self._num_waiting = self.size - 1
        self._num_unfinished[eps_id] = self.size
        return eps_id

    def group_of(self, eps_id: int) -> int:
        assert self._first_id is not None
        return eps_id - (eps_id - self._first_id) % self.size

    def groups_of(self, eps_ids: Array) -> Array:
        """As `group_of`, for many."""
        if self.size == 1:
            return eps_ids
        groups: Array = eps_ids - (eps_ids - (self._first_id or 0)) % self.size
        return groups

    def is_open(self, group: int) -> bool:
        return group in self._num_unfinished

    def seed_of(self, eps_id: int) -> int:
        """The seed of the episode's group. An odd stride, unlike random draws, repeats no seed before all are used."""
        assert self._first_id is not None
        number = (eps_id - self._first_id) // self.size
        return (self._first_seed + number * self._seed_stride) % _NUM_SEEDS

    def finish(self, eps_id: int, steps: int, oldest: int) -> bool:
        """Notes an episode's end, and returns whether its group is now whole.

        `steps` are those that the episode will deliver, and `oldest` is the lowest version among them that counts
        toward the policy lag, or NEVER_STALE.
        """
        group = self.group_of(eps_id) if self.size > 1 else eps_id
        steps += self._steps.pop(group, 0)
        self._num_unfinished[group] -= 1
        if self._num_unfinished[group]:
            self._steps[group] = steps
            self._oldest[group] = min(self._oldest.get(group, NEVER_STALE), oldest)
            return False
        del self._num_unfinished[group]
        self._oldest.pop(group, None)
        if steps:
            self._sizes_to_note.append(steps)
        return True

    def under_way(self, running: Iterable[tuple[int, int, int]], stalled: Iterable[int] = ()) -> UnderWay:
        """`running` has `eps_id`, `steps` and `oldest` so far of each episode that has begun and not finished.

        The groups of the `stalled` episodes are left out, so that nothing waits for them.
        """
        self._update_forecast()
        ages = {group: self._steps.get(group, 0) for group in self._num_unfinished}
        for eps_id in stalled:
            ages.pop(self.group_of(eps_id), None)
        oldest = min([version for group, version in self._oldest.items() if group in ages], default=NEVER_STALE)
        for eps_id, steps, version in running:
            group = self.group_of(eps_id)
            if group in ages:
                ages[group] += steps
                oldest = min(oldest, version)
        expected = self._forecast.expected(list(ages.values()))
        return UnderWay(self._num_begun, len(ages), expected, self._forecast.mean(), oldest)

    def _update_forecast(self) -> None:
        self._forecast.note(zip(self._sizes_to_note, self._sizes_to_note, strict=True))
        self._sizes_to_note = []


def check_pending(longest: int, pending_bytes: int) -> None:
    """Takes the steps of the longest episode under way, and the bytes of all the rows that wait for their group.

    It raises a WorkerError, since a new worker would fare no better.
    """
    if longest > limits.EPISODE_STEPS:
        raise WorkerError(f"An episode has not ended within the limit of {limits.EPISODE_STEPS:,} steps. {_CURE}")
    if pending_bytes > limits.HELD_BYTES:
        raise WorkerError(
            f"A worker's unfinished episodes take more than the limit of {limits.HELD_BYTES / 2**30:g} GiB, and the "
            f"longest has {longest:,} steps so far. {_CURE} Or lower num_envs_per_worker or group_size."
        )
