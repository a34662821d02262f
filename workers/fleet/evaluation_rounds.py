"""Shares an evaluation's episodes among the envs of all workers, so that every task that `set_attr` gave is played."""

import pickle
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from headrace.workers.envs.access import Setting


class Round(NamedTuple):
    """Episodes that the evaluation's envs play with the `set_attr` values that these workers all have."""

    worker_indices: list[int]
    episodes: list[int]
    """How many episodes each env plays."""


def tasks_of(settings: Sequence[Setting], num_workers: int, num_envs: int) -> dict[int, tuple[Hashable, ...]]:
    """By worker index, each env's *task*: its values of the settings that differ by env, in a comparable form."""
    lists = [setting for setting in settings if setting.values_per_worker]
    tasks: dict[int, tuple[Hashable, ...]] = {}
    for index in range(1, num_workers + 1):
        shares = [[_key(value) for value in setting.share(index, setting.values_per_worker)] for setting in lists]
        tasks[index] = tuple(_task(shares, env) for env in range(num_envs))
    return tasks


def _task(shares: Sequence[Sequence[Hashable]], env: int) -> Hashable:
    """`shares` has a worker's values of each setting. A native vector env has one value for all of its envs."""
    return tuple(share[env % len(share)] for share in shares)


def _key(value: object) -> Hashable:
    """Stands for the value in comparisons, since `==` would not do for arrays.

    Equal values that get different keys only cost one more round.
    """
    try:
        return pickle.dumps(value)
    except Exception:  # Such as a lambda, which only Ray's pickler takes.
        return id(value)


def plan_rounds(tasks: dict[int, tuple[Hashable, ...]], num_episodes: int, num_played: int) -> list[Round]:
    """Each task gets an episode before any gets a second, and then a share in proportion to its envs.

    With fewer episodes than tasks, it goes on from where the `num_played` episodes of earlier evaluations ended.
    """
    rounds: dict[tuple[Hashable, ...], Round] = {}
    for index, worker_tasks in tasks.items():
        if worker_tasks not in rounds:
            rounds[worker_tasks] = Round([], [0] * len(worker_tasks))
        rounds[worker_tasks].worker_indices.append(index)

    # Each env of each worker takes a turn. The k-th of a task's n envs comes at k / n, so the first envs of all tasks
    # come first, and the other envs of each task are spread evenly.
    num_envs_by_task = Counter(task for worker_tasks in tasks.values() for task in worker_tasks)
    seen = Counter[Hashable]()
    turns: list[tuple[float, Round, int]] = []
    for worker_tasks in tasks.values():
        for env, task in enumerate(worker_tasks):
            turns.append((seen[task] / num_envs_by_task[task], rounds[worker_tasks], env))
            seen[task] += 1
    turns.sort(key=lambda turn: turn[0])

    num_tasks = len(num_envs_by_task)
    if num_episodes < num_tasks:
        first = num_played % num_tasks
        turns = turns[first:num_tasks] + turns[:first]
    for _, in_round, env in islice(cycle(turns), num_episodes):
        in_round.episodes[env] += 1
    return [one for one in rounds.values() if any(one.episodes)]


def one_episode_each(rounds: Sequence[Round]) -> list[Round]:
    """Splits the rounds, so that no env plays more than one episode in any."""
    return [
        Round(worker_indices, [int(count > turn) for count in episodes])
        for worker_indices, episodes in rounds
        for turn in range(max(episodes))
    ]
