import os
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import headrace
from headrace.policies import cloning
from tests.policies.test_masks import Masked, Pair, sample

ACTIONS = Discrete(2)
pytestmark = pytest.mark.filterwarnings("ignore:The policy ignores action_mask")


class Bare:
    def __init__(self, observation_space=None, action_space=None, config=None, **attributes):
        vars(self).update(attributes)

    def compute_actions(self, obs, state, **options):
        return np.zeros(len(obs), int), (), {}

    def get_weights(self):
        return {}

    def set_weights(self, weights):
        pass


def stream(env, policy, **options):
    return headrace.sample_stream(partial(env, ACTIONS, ...), policy, **{"num_workers": 0} | options)


@pytest.mark.parametrize("env", [Masked, Pair])
def test_neither_a_copy_nor_a_broadcast_rewrites_the_users_classes(env):
    class Weights:
        def norm(self):
            return 0

    class Mine(Bare):
        def get_weights(self):
            return Weights()

    methods = Mine.get_weights, Weights.norm
    with stream(env, Mine()) as batches:
        batches.next_batch()
        batches.workers.local_worker().sample()
    assert (Mine.get_weights, Weights.norm) == methods


def test_a_copy_is_writable_and_its_closures_are_its_own():
    policy = Bare(w=np.frombuffer(bytes(8000)))
    policy.first = lambda: policy.w[0]
    twin = cloning.clone(policy, 0)
    twin.w[0] = 1
    assert (twin.first(), policy.first()) == (1, 0)


FOREIGN = [
    lambda rows: torch.ones(rows, 1, requires_grad=True),
    lambda rows: torch.ones(rows, 1, dtype=torch.bfloat16),
]


@pytest.mark.parametrize("ones", FOREIGN)
@pytest.mark.parametrize("nested", [False, True])
def test_actions_and_extras_of_torch_are_converted(ones, nested):
    class Foreign(Bare):
        def compute_actions(self, obs, state, **options):
            return {"a": ones(len(obs))} if nested else ones(len(obs)), (), {"value": ones(len(obs))}

    space = Dict(a=Box(0, 2)) if nested else Box(0, 2)
    [(action, _, extras)] = headrace.local_policy_inference(Foreign(), 0, 0, [0])
    for got in (sample(Masked, space, ..., policy=Foreign), sample(Pair, space, ..., policy=Foreign), None):
        actions, value = (action, extras["value"]) if got is None else (got["actions"], got["value"])
        for array in (actions["a"] if nested else actions, value):
            assert (type(array), array.dtype, set(array.flat)) == (np.ndarray, np.float32, {1})


class Placed(Bare):
    def __init__(self, observation_space, action_space, config):
        self.device = config["device"]

    def compute_actions(self, obs, state, **options):
        return np.zeros(len(obs), int), (), {"on_gpu": np.full(len(obs), self.device != "cpu")}


@pytest.mark.parametrize("env", [Masked, Pair])
@pytest.mark.parametrize("num_gpus", [0, 1])
@pytest.mark.parametrize("in_spec", [False, True])
def test_a_device_reaches_only_workers_that_asked_for_a_gpu(env, num_gpus, in_spec):
    config = {"device": "cuda"}
    policy, options = (
        (headrace.PolicySpec(Placed, config=config), {}) if in_spec else (Placed, {"policy_config": config})
    )
    with stream(env, policy, num_gpus=num_gpus, **options) as batches:
        batch = batches.next_batch()
        assert batches.workers.local_worker().policy.device == "cuda"
    assert set((batch["default_policy"] if env is Pair else batch)["on_gpu"]) == {bool(num_gpus)}


class Stacking(headrace.MLPPolicy):
    def __init__(self, observation_space, action_space, config):
        super().__init__(observation_space, action_space, config | {"connectors": [headrace.connectors.StackFrames(2)]})
        assert config["device"] == ("cuda" if os.getpid() == config["learner"] else "cpu")


@pytest.mark.parametrize("env", [Masked, Pair])
@pytest.mark.slow
def test_a_server_without_a_gpu_builds_a_subclass_with_its_own_connectors_on_the_cpu(ray_cluster, env):
    config = {"device": "cuda", "learner": os.getpid()}
    with stream(env, Stacking, num_workers=1, inference="central", policy_config=config) as batches:
        batch = batches.next_batch(timeout=120)
    assert (batch["default_policy"] if env is Pair else batch)["obs"].shape[1:] == (2, 1)


@pytest.mark.parametrize("env", [Masked, Pair])
def test_a_worker_in_this_process_never_writes_to_a_module_that_a_factory_shares(env):
    module = torch.nn.Linear(1, 2)
    with stream(env, lambda *given: headrace.TorchPolicy(*given, module=module)) as batches:
        local = batches.workers.local_worker()
        assert local.policy.module is module
        assert batches.workers.as_fleet().inline_worker().policy.module is not module
        loss = module(torch.ones(1, 1, requires_grad=True)).sum()
        batches.next_batch()
        local.sample()
        loss.backward()  # It raises if the weights were written to meanwhile.


def test_an_env_may_hold_an_object_ref(ray_cluster):
    import ray

    ref = ray.put(np.int8([0, 1]))
    with headrace.sample_stream(lambda: Masked(ACTIONS, ray.get(ref)), num_workers=1) as batches:
        assert batches.next_batch(timeout=120)["actions"].all()
