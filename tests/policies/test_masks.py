from functools import partial
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv

import headrace
from headrace import HeadraceError, MLPPolicy, RandomPolicy, RolloutWorker, TorchPolicy, local_policy_inference
from headrace.core import nest

OBS = Box(0, 9, (1,))
A, B = np.int8([0, 1]), np.int8([0, 0, 1])
# Each mask leaves one action, so Gymnasium's own `sample(mask)` says which is right.
FORMS = {
    "discrete": (Discrete(3, start=4), B),
    "multi-discrete": (MultiDiscrete([2, 3]), (A, B)),
    "grid": (MultiDiscrete([[2, 3], [3, 2]], start=[[0, 1], [2, 3]]), ((A, B), (B[::-1], A[::-1]))),
    "multi-binary": (MultiBinary([2, 2]), np.int8([[0, 1], [1, 0]])),
    "text": (Text(4, charset="abc"), (2, B)),
    "tuple": (Tuple([Discrete(2), Discrete(2)]), (A, A[::-1])),
    "dict": (Dict([("z", Discrete(2)), ("a", Discrete(3))]), {"a": B, "z": A}),
    "deep": (
        Dict(pair=Tuple([Box(1, 1, (1,), int), MultiDiscrete([2, 3])]), free=Discrete(1), bits=MultiBinary(2)),
        {"pair": (None, (A, B)), "free": None, "bits": A},
    ),
}
forms = pytest.mark.parametrize(("space", "mask"), FORMS.values(), ids=FORMS)


class Masked(gym.Env):
    """Episodes of three steps. `mask` may be a function of the step."""

    observation_space = OBS

    def __init__(self, space, mask):
        self.action_space, self.mask = space, mask

    def see(self):
        mask = self.mask(self.t) if callable(self.mask) else self.mask
        return np.float32([self.t]), {} if mask is ... else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.see()

    def step(self, action):
        self.t += 1
        obs, info = self.see()
        return obs, 0.0, self.t == 3, False, info


class Pair(ParallelEnv):
    possible_agents: ClassVar = ["a", "b"]

    def __init__(self, space, mask):
        self.env = Masked(space, mask)

    def observation_space(self, agent):
        return OBS

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents
        return [dict.fromkeys(self.agents, part) for part in self.env.reset()]

    def step(self, actions):
        result = self.env.step(None)
        self.agents = [] if result[2] else self.agents
        return [dict.fromkeys(self.possible_agents, part) for part in result]


def vector(mode):
    return lambda *given: SyncVectorEnv([partial(Masked, *given)] * 2, autoreset_mode=mode)


kinds = pytest.mark.parametrize("env", [Masked, vector(AutoresetMode.NEXT_STEP), vector(AutoresetMode.DISABLED), Pair])


def sample(env, *given, policy=None):
    with RolloutWorker(partial(env, *given), policy, 2, 8, seed=0) as worker:
        batch = worker.sample()
    return batch["default_policy"] if env is Pair else batch


def assert_all_are(actions, expected):
    nest.map_leaves(lambda rows, one: np.testing.assert_array_equal(rows, [one] * len(rows)), actions, expected)


@forms
@kinds
def test_every_form_that_gymnasium_takes_is_obeyed(env, space, mask):
    batch = sample(env, space, mask)
    assert_all_are(batch["actions"], space.sample(mask))
    assert {(leaf.dtype, len(leaf)) for leaf in nest.leaves(batch["action_mask"])} == {(np.dtype(bool), batch.count)}


@forms
def test_local_inference_gives_the_policy_the_mask_that_a_worker_gives(space, mask):
    class Spy(RandomPolicy):
        def compute_actions(self, obs, state, *, explore, action_mask):
            self.mask = action_mask
            return super().compute_actions(obs, state, action_mask=action_mask)

    policy = Spy(OBS, space)
    [(action, _, _)] = local_policy_inference(policy, 0, 0, [0], info={"action_mask": mask})
    np.testing.assert_equal(action, space.sample(mask))
    np.testing.assert_equal(policy.mask, nest.take(sample(Masked, space, mask)["action_mask"], slice(1)))


def test_a_nested_mask_may_be_part_of_the_observation():
    space, mask = Dict(x=MultiDiscrete([2, 3]), y=Discrete(2)), {"x": (A, B), "y": A}

    def env(*given):
        shown = Dict(action_mask=Dict(x=Tuple([MultiBinary(2), MultiBinary(3)]), y=MultiBinary(2)))
        return gym.wrappers.TransformObservation(Masked(space, ...), lambda _: {"action_mask": mask}, shown)

    assert_all_are(sample(env)["actions"], {"x": np.array([1, 2]), "y": 1})


@kinds
@pytest.mark.parametrize("missing", [..., {"b": B}, {"a": A * 0 + 1, "b": None}])
def test_what_a_step_leaves_unmasked_is_allowed(env, missing):
    batch = sample(env, Dict(a=Discrete(2), b=Discrete(3)), lambda t: missing if t == 1 else {"a": A, "b": B})
    real = batch["valid"] if env is Pair else slice(None)
    assert batch["action_mask"]["a"][real, 0].tolist() == (batch["t"][real] == 1).tolist()


def test_none_is_no_mask():
    assert "action_mask" not in sample(Masked, Box(0, 1), None)
    batch = sample(Masked, Discrete(2), lambda t: A if t else None)
    assert batch["action_mask"][:, 0].tolist() == (batch["t"] == 0).tolist()


def test_a_two_leaves_a_binary_entry_free():
    batch = sample(Masked, MultiBinary(3), np.int8([0, 2, 1]), policy=MLPPolicy)
    assert {tuple(row) for row in batch["actions"].tolist()} == {(0, 0, 1), (0, 1, 1)}


@pytest.mark.parametrize("mask", [(A, A[::-1]), [[0, 1], [1, 0]], np.array([A, A[::-1]]), [0, 1, 1, 0]])
def test_a_torch_policy_evaluates_under_the_mask_that_it_acted_under(mask):
    policy = TorchPolicy(OBS, MultiDiscrete([2, 2]), module=torch.nn.Linear(1, 4))
    batch = sample(Masked, policy.action_space, mask, policy=policy)
    assert_all_are(batch["actions"], [1, 0])
    assert not policy.evaluate(batch).logp.any()


@pytest.mark.parametrize("low", [-np.inf, -1e9, np.nan, np.inf])
def test_an_additive_mask_is_refused_wherever_it_is_given(low):
    mask, space, obs = np.float32([0, low]), Discrete(2), np.zeros((1, 1), np.float32)
    policy = TorchPolicy(OBS, space, module=torch.nn.Linear(1, 2))
    batch = headrace.SampleBatch({"obs": obs, "actions": np.zeros(1, int), "action_mask": mask[None]}, unroll_length=1)
    for call in (
        partial(sample, Masked, space, mask),
        partial(sample, Pair, Tuple([space]), (mask,)),
        partial(local_policy_inference, policy, 0, 0, obs[0], info={"action_mask": mask}),
        partial(MLPPolicy(OBS, space).compute_actions, obs, action_mask=mask[None]),
        partial(policy.evaluate, batch),
    ):
        with pytest.raises(HeadraceError, match="additive"):
            call()


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (MultiDiscrete([2, 3]), (B, A), r"parts of \[3, 2\] flags"),
        (Dict(a=Discrete(2)), {"b": A}, r"parts \['b'\], but the actions have \['a'\]"),
        (Tuple([Discrete(2)] * 2), (A,), r"the actions have \[0, 1\]"),
        (Text(2), (3, None), "length of 3"),
        (Discrete(2), "yes", "needs flags"),
    ],
)
def test_a_mask_that_does_not_fit_the_actions_is_named(space, mask, message):
    with pytest.raises(HeadraceError, match=message):
        sample(Masked, space, mask)


@pytest.mark.parametrize("method", ["parquet", "json"])
def test_a_nested_mask_is_recorded(tmp_path, method):
    env = partial(Masked, *FORMS["deep"])
    with headrace.sample_stream(env, num_workers=0, output=tmp_path, output_write_method=method) as stream:
        expected = nest.take(stream.next_batch()["action_mask"], 0)
    assert_all_are(next(iter(headrace.read_recording(tmp_path)))["action_mask"], expected)


@pytest.mark.slow
def test_a_nested_mask_reaches_an_inference_server_and_replay(ray_cluster):
    space, mask = FORMS["deep"]
    options = {"inference": "central", "train_batch_size": 50, "replay_proportion": 1, "replay_buffer_num_slots": 9}
    with headrace.sample_stream(partial(Masked, space, mask), num_workers=1, **options) as stream:
        for _ in range(4):
            batch = stream.next_batch(timeout=90)
            assert_all_are(batch["actions"], space.sample(mask))
            assert_all_are(batch["action_mask"]["pair"][1], np.hstack([A, B]))
