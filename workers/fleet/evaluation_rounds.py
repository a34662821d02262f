"""Shares an evaluation's episodes among the envs of all workers, so that every task that `set_attr` gave is played."""

import pickle
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from headrace.workers.envs.access import Setting


class Round(NamedTuple):
    """One turn of the evaluation's envs, in which they stand in for workers that have the same settings."""

    worker_indices: list[int]
    episodes: list[int]
    """How many episodes each env plays."""


def tasks_of(settings: Sequence[Setting], num_workers: int, num_envs: int) -> dict[int, tuple[Hashable, ...]]:
    """By worker index, each env's task. Two envs have equal tasks if all their values have equal pickles."""
    lists = [setting for setting in settings if setting.values_per_worker]
    tasks: dict[int, tuple[Hashable, ...]] = {}
    for index in range(1, num_workers + 1):
        shares = [[_key(value) for value in setting.share(index, setting.values_per_worker)] for setting in lists]
        # A native vector env has one value for all of its envs.
        tasks[index] = tuple(tuple(share[env % len(share)] for share in shares) for env in range(num_envs))
    return tasks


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
    for index, own in tasks.items():
        rounds.setdefault(own, Round([], [0] * len(own))).worker_indices.append(index)

    sizes = Counter(task for own in tasks.values() for task in own)
    seen = Counter[Hashable]()
    places: list[tuple[float, Round, int]] = []
    for own in tasks.values():
        alike = rounds[own]
        for env, task in enumerate(own):
            places.append((seen[task] / sizes[task], alike, env))
            seen[task] += 1
    places.sort(key=lambda place: place[0])

    if num_episodes < len(sizes):
        first = num_played % len(sizes)
        places = places[first : len(sizes)] + places[:first]
    for _, alike, env in islice(cycle(places), num_episodes):
        alike.episodes[env] += 1
    return [one for one in rounds.values() if any(one.episodes)]


def one_episode_each(rounds: Sequence[Round]) -> list[Round]:
    """Splits the rounds, so that no env plays more than one episode in any."""
    return [
        Round(worker_indices, [int(count > turn) for count in episodes])
        for worker_indices, episodes in rounds
        for turn in range(max(episodes))
    ]
