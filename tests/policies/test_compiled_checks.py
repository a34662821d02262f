"""A graph that differs from its module on some observations is made right, or delivers nothing."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import headrace
from headrace import HeadraceError, SampleBatch, TorchPolicy
from headrace.policies import worker_specs
from headrace.workers.fleet.compiled_checks import CompiledChecks

pytestmark = pytest.mark.slow

POINTS = Box(-9, 9, (4, 2))
GRID = np.random.default_rng(0).integers(-1, 2, (200, 4, 2)).astype(np.float32)
GRID[:20] = 0
GRID[::2] *= -1  # Minus zero too.


class Bearings(nn.Linear):
    def forward(self, obs):
        return super().forward(torch.atan2(obs[..., 1], obs[..., 0]))


class Attention(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.embedding, self.head, self.options = nn.Linear(2, 8), nn.Linear(8, 2), options
        self.layer = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, obs):
        padding, points = (obs == 0).all(-1), self.embedding(obs)
        if self.options is None:
            seen = self.layer(points[:, :1], points, points, padding, need_weights=False)[0]
        else:
            heads = points[:, None]
            options = self.options or {"attn_mask": ~padding[:, None, None]}
            seen = nn.functional.scaled_dot_product_attention(heads, heads, heads, **options)[:, 0]
        return self.head(seen.mean(1))


class Nearest(nn.Linear):
    """Reads the two points that are nearest to the origin, where the first coordinate is beyond `start`."""

    def __init__(self, start=-np.inf, tie_breaker=0.0):
        super().__init__(4, 2)
        self.start, self.tie_breaker = start, tie_breaker

    def forward(self, obs):
        distances = obs.square().sum(-1) + self.tie_breaker * torch.arange(4)
        two = obs.gather(1, distances.topk(2, largest=False).indices[..., None].expand(-1, -1, 2)).flatten(1)
        is_whole = (obs == obs.round()).flatten(1).all(1, keepdim=True)
        return super().forward(two * (is_whole & (obs[:, 0, :1] > self.start)))


class Remembering(Nearest):
    def initial_state(self, rows):
        return torch.zeros(rows, 2)

    def forward(self, obs, state):
        return state, None, super().forward(obs)


def compiling(module):
    return TorchPolicy(POINTS, Discrete(2), {"compile": True, "emit_logits": True}, module=module)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Bearings(4, 2),
        lambda: Attention({}),
        lambda: Attention(None),
        lambda: Attention({"is_causal": True, "scale": 2.0}),
        lambda: Nearest(tie_breaker=0.01),
    ],
)
def test_the_graph_answers_zeros_and_padding_as_the_module_does(make):
    policy = compiling(make())
    ours, theirs = (each.compute_actions(GRID).extras for each in (policy, worker_specs.for_workers(policy, policy)))
    np.testing.assert_allclose(theirs["logits"], ours["logits"], atol=1e-5)


def test_a_module_whose_ties_fall_otherwise_is_refused_before_it_acts():
    with pytest.raises(HeadraceError, match=r"cannot be compiled: .*zeros or ties.*topk"):
        compiling(Nearest()).compiled_factory()


TIED = np.float32([[5, 5], [1, 0], [0, 1], [-1, 0]])
TIES = np.stack([TIED[[0, *np.random.default_rng(seed).permutation(3) + 1]] for seed in range(6)])


class LateTies(gym.Env):
    """After `calm` steps it shows ties, at a place that no example of the export's reaches."""

    observation_space, action_space = POINTS, Discrete(2)

    def __init__(self, calm):
        self.calm, self.steps = calm, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros((4, 2), np.float32), {}

    def step(self, action):
        self.steps += 1
        return TIES[self.steps % 6] * (self.steps > self.calm), 0.0, False, False, {}


@pytest.mark.parametrize(("kind", "calm_batches"), [(Nearest, 0), (Nearest, 3), (Remembering, 1)])
def test_a_batch_on_whose_observations_the_graph_differs_is_not_delivered(kind, calm_batches):
    options = {"num_workers": 0, "rollout_fragment_length": 10, "train_batch_size": 10}
    with headrace.sample_stream(lambda: LateTies(10 * calm_batches), compiling(kind(start=4)), **options) as stream:
        for _ in range(calm_batches):
            stream.next_batch()
        for _ in range(2):
            with pytest.raises(HeadraceError, match=r"of the env's observations, such as \[\[5.0, 5.0\]"):
                stream.next_batch()


def test_later_batches_are_checked_whenever_a_small_share_of_the_time_allows():
    now = [0.0]

    def clock():
        now[0] += 1
        return now[0]

    checks, policies = CompiledChecks(clock), {"default_policy": compiling(Nearest(start=4))}
    for _ in range(8):
        checks.check(policies, SampleBatch({"obs": TIES, "valid": np.zeros(6, bool)}))
    checks.check(policies, SampleBatch({"obs": TIES}))
    now[0] += 50
    with pytest.raises(HeadraceError, match="of the env's observations"):
        checks.check(policies, SampleBatch({"obs": TIES}))


def test_every_row_of_sequences_of_any_length_is_checked():
    policies = {"default_policy": compiling(Remembering(start=4))}

    def batch(obs):
        return SampleBatch({"obs": obs, "t": [0, *range(9), 4, 5]}, lengths=[1, 9, 2], initial_state=np.zeros((3, 2)))

    obs = np.zeros((12, 4, 2), np.float32)
    checks = CompiledChecks()
    checks.check(policies, batch(obs))
    obs[4:10] = TIES
    with pytest.raises(HeadraceError, match="of the env's observations"):
        checks.check(policies, batch(obs))
