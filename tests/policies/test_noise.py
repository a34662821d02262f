"""No two copies of a policy draw the same random numbers."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import ray
import torch
from gymnasium.spaces import Box

import headrace
from headrace import MLPPolicy, RandomPolicy, RolloutWorker, env_spaces
from headrace.policies import cloning
from headrace.policies.calling import seed_policy

SPACES = env_spaces("Pendulum-v1")


class Drawing:
    def __init__(self, draw):
        self.draw = draw

    def compute_actions(self, obs, state, **options):
        return np.float32([[self.draw()] for _ in obs]), (), {}

    def get_weights(self):
        return {}

    def set_weights(self, weights):
        pass


class Sampling(Drawing):
    def __init__(self):
        self.space = Box(-1, 1, seed=0)

    def draw(self):
        return self.space.sample()[0]


class Inheriting(RandomPolicy):
    """The `seed` that it inherits does not know its generator."""

    def __init__(self):
        super().__init__(*SPACES)
        self.parts = {"noise": [SimpleNamespace(rng=np.random.default_rng(0))]}

    def compute_actions(self, obs, state, **options):
        return self.parts["noise"][0].rng.random((len(obs), 1)), (), {}


def through_torch():
    generator = torch.Generator()
    return Drawing(lambda: torch.rand((), generator=generator).item())


def through_a_policy():
    inner = MLPPolicy(*SPACES, {"seed": 0})
    return Drawing(lambda: inner.compute_actions(np.zeros((1, 3))).actions.item())


def through_children():
    parent = np.random.default_rng(0)
    return Drawing(lambda: parent.spawn(1)[0].random())


MAKERS = [
    lambda: Drawing(np.random.default_rng(0).random),
    lambda: Drawing(np.random.Generator(np.random.Philox(0)).random),
    lambda: Drawing(np.random.RandomState(0).rand),
    lambda: Drawing(np.random.RandomState(np.random.PCG64(0)).rand),
    lambda: Drawing(random.Random(0).random),
    through_torch,
    through_a_policy,
    pytest.param(
        through_children, marks=pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="NumPy 1.25")
    ),
    Sampling,
    Inheriting,
]


def actions(policy, worker_index):
    with RolloutWorker("Pendulum-v1", policy, 1, 4, seed=0, worker_index=worker_index) as worker:
        return worker.sample()["actions"].ravel().tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["instance", "factory"])
@pytest.mark.parametrize("make", MAKERS)
def test_each_copy_has_its_own_stream_which_a_seed_repeats(make, form):
    policy = make() if form == "instance" else lambda *_: make()
    first, second, again = (actions(policy, index) for index in (1, 2, 1))
    assert first == again and not set(first) & set(second)


def test_copies_of_a_policy_whose_generator_came_from_its_config_part_ways():
    config = {"rng": np.random.default_rng(0)}
    policy = headrace.create_policy_for_framework("p", lambda *given: Drawing(given[2]["rng"].random), config, *SPACES)
    assert not set(actions(policy, 1)) & set(actions(policy, 2))


def test_the_users_own_generators_are_left_as_they_were():
    rng = np.random.default_rng(0)
    before, of_process = rng.bit_generator.state, random.getstate()
    cloning.clone(Drawing(rng.random), 1)
    for factory, config in [
        (lambda *_: Drawing(rng.random), {}),
        (lambda *given: Drawing(given[2]["rng"].random), {"rng": rng}),
        (lambda *_: Drawing(random.random), {}),
    ]:
        seed_policy(headrace.create_policy_for_framework("p", factory, config, *SPACES, seed=1), 2)
    assert (rng.bit_generator.state, random.getstate()) == (before, of_process)


SHARED = np.random.default_rng(0)


class Global(Drawing):
    def __init__(self, *spaces_and_config):
        pass

    def draw(self):
        return SHARED.random()


@pytest.mark.slow
def test_workers_in_their_own_processes_share_no_noise_through_a_global(ray_cluster):
    with headrace.WorkerSet("Pendulum-v1", Global, num_workers=2) as workers:
        batches = ray.get([worker.sample.remote() for worker in workers.remote_workers()], timeout=120)
    assert not set(batches[0]["actions"].ravel()) & set(batches[1]["actions"].ravel())
    assert SHARED.bit_generator.state == np.random.default_rng(0).bit_generator.state
