"""How an evaluation's episodes are shared among the tasks."""

from collections import Counter

import numpy as np
import pytest

from headrace.workers.envs.access import Setting
from headrace.workers.fleet.evaluation_rounds import Round, plan_rounds, tasks_of


def played(values, num_workers, num_episodes, num_played=0):
    num_envs = len(values) // num_workers
    tasks = tasks_of([Setting("task", values, num_workers, 0)], num_workers, num_envs)
    counts = Counter()
    for worker_indices, episodes in plan_rounds(tasks, num_episodes, num_played):
        for env, count in enumerate(episodes):
            counts[values[(worker_indices[0] - 1) * num_envs + env]] += count
    return +counts


@pytest.mark.parametrize("values", ["aaaabbbb", "abababab"])
def test_tasks_get_shares_in_proportion_to_their_envs_however_they_are_laid_out(values):
    assert played(list(values), 2, 4) == {"a": 2, "b": 2}
    assert played(list(values), 2, 80) == {"a": 40, "b": 40}


def test_a_rare_task_is_played_before_any_is_played_twice():
    assert played(list("aaaaaaab"), 4, 2) == {"a": 1, "b": 1}
    assert played(list("aaaaaaab"), 4, 8) == {"a": 7, "b": 1}


def test_evaluations_with_fewer_episodes_than_tasks_take_the_tasks_in_turn():
    assert [set(played(list("abc"), 3, 2, before)) for before in (0, 2, 4)] == [{"a", "b"}, {"c", "a"}, {"b", "c"}]


def test_workers_with_equal_settings_share_one_round():
    settings = [Setting("gravity", 1.6, 3, 0), Setting("goal", [np.ones(2) for _ in range(6)], 3, 1)]
    assert plan_rounds(tasks_of(settings, 3, 2), 5, 0) == [Round([1, 2, 3], [3, 2])]


def test_a_native_vector_envs_one_value_is_the_task_of_all_its_envs():
    tasks = tasks_of([Setting("gravity", [1.0, 2.0], 2, 0)], 2, 3)
    assert plan_rounds(tasks, 4, 0) == [Round([1], [1, 1, 0]), Round([2], [1, 1, 0])]
