"""On equal weights, acting and `evaluate` agree, unless the user has chosen otherwise."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

from headrace import HeadraceError, RolloutWorker, SampleBatch, TorchPolicy, env_spaces

SPACES = env_spaces("CartPole-v1")
OBS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
ROWS = {"obs": OBS, "actions": np.zeros(6, int)}


class Noisy(nn.Linear):
    def __init__(self, sigma=1.0, always=False):
        super().__init__(4, 2)
        self.sigma, self.always = sigma, always

    def forward(self, obs):
        noisy = self.sigma and (self.training or self.always)
        return super().forward(obs) + (self.sigma * torch.randn(len(obs), 2) if noisy else 0)


class Doubling(nn.Linear):
    def forward(self, obs):
        return super().forward(obs) * (2 if self.training else 1)


class Lstm(nn.Module):
    def __init__(self, dropout, start=torch.zeros):
        super().__init__()
        self.core, self.start = nn.LSTM(4, 2, num_layers=2, dropout=dropout), start

    def initial_state(self, rows):
        return self.start(rows, 2, 2), torch.zeros(rows, 2, 2)

    def forward(self, obs, state):
        output, state = self.core(obs[None], tuple(part.transpose(0, 1).contiguous() for part in state))
        return output[0], output[0, :, 0], tuple(part.transpose(0, 1) for part in state)


def behind(layer):
    return nn.Sequential(layer, nn.Linear(4, 2))


def sampled(module, **config):
    policy = TorchPolicy(*SPACES, config, module=module)
    with RolloutWorker("CartPole-v1", policy, 4, 8, seed=0) as worker:
        return policy, worker.sample()


def gap(policy, batch):
    return abs(policy.evaluate(batch).logp.detach().numpy() - batch.time_major()["action_logp"]).max()


@pytest.mark.parametrize(
    "make",
    [
        lambda: behind(nn.Dropout()),
        lambda: behind(nn.BatchNorm1d(4)),
        lambda: nn.DataParallel(behind(nn.BatchNorm1d(4))),
        lambda: Lstm(0.5),
        lambda: Noisy(1e-5),
        lambda: Doubling(4, 2),
    ],
)
def test_a_module_whose_modes_differ_is_refused_until_one_is_chosen(make):
    policy, batch = sampled(make())
    weights = policy.get_weights()
    for _ in range(3):
        with pytest.raises(HeadraceError, match=r'in training mode than in evaluation mode.*"module_mode"'):
            policy.evaluate(batch)
    np.testing.assert_equal(policy.get_weights(), weights)
    policy.module.eval()
    assert gap(policy, batch) < 1e-5
    policy.module.train()
    with pytest.raises(HeadraceError, match="module_mode"):
        policy.evaluate(batch)
    assert gap(*sampled(make(), module_mode="eval")) < 1e-5
    assert gap(*sampled(make(), module_mode="mixed")) > 0


@pytest.mark.parametrize("config", [{}, {"module_mode": "eval"}])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Noisy(always=True),
        lambda: behind(nn.BatchNorm1d(4, track_running_stats=False)),
        lambda: Lstm(0, torch.randn),
    ],
)
def test_a_module_that_differs_in_evaluation_mode_too_is_refused(make, config):
    policy, batch = sampled(make(), **config)
    with pytest.raises(HeadraceError, match="even in evaluation mode"):
        policy.evaluate(batch)


@pytest.mark.parametrize("make", [lambda: behind(nn.Dropout(0)), lambda: Lstm(0), lambda: behind(nn.LayerNorm(4))])
def test_a_module_whose_modes_agree_needs_no_choice_and_is_left_as_it_was(make):
    policy, batch = sampled(make())
    generator = torch.get_rng_state()
    assert gap(policy, batch) < 1e-5
    assert all(layer.training for layer in policy.module.modules())
    assert torch.equal(generator, torch.get_rng_state())


def test_a_difference_that_a_layer_of_zeros_hid_is_found_once_it_shows():
    policy = TorchPolicy(*SPACES, module=behind(nn.BatchNorm1d(4)))
    nn.init.zeros_(policy.module[1].weight)
    policy.evaluate(ROWS)
    assert policy.module[0].num_batches_tracked == 1
    nn.init.eye_(policy.module[1].weight)
    with pytest.raises(HeadraceError, match="module_mode"):
        policy.evaluate(ROWS)


def test_noise_that_is_switched_on_later_is_found_at_once():
    policy = TorchPolicy(*SPACES, module=Noisy(0))
    for _ in range(5):
        policy.evaluate(ROWS)
    policy.module.sigma = 0.1
    with pytest.raises(HeadraceError, match="module_mode"):
        policy.evaluate(ROWS)


def test_in_training_mode_noisy_layers_explore_by_the_policys_seed():
    policy = TorchPolicy(*SPACES, {"module_mode": "train", "emit_logits": True}, module=Noisy().eval())
    generator = torch.get_rng_state()

    def logits(seed, explore=True):
        policy.seed(seed)
        return policy.compute_actions(OBS, explore=explore).extras["logits"]

    assert (logits(0) == logits(0)).all() and (logits(0) != logits(1)).all()
    assert (logits(0, explore=False) == logits(1, explore=False)).all()
    assert torch.equal(generator, torch.get_rng_state())
    assert gap(*sampled(Doubling(4, 2), module_mode="train")) < 1e-5


@pytest.mark.parametrize("config", [{"module_mode": "training"}, {"module_mode": "train", "compile": True}])
def test_a_mode_that_cannot_be_had_is_refused(config):
    with pytest.raises(HeadraceError, match="module_mode"):
        TorchPolicy(*SPACES, config, module=Noisy())


class Direction(nn.Linear):
    """Makes NaN of an observation of zeros."""

    def forward(self, obs):
        output = super().forward(obs / obs.norm(dim=1, keepdim=True))
        return output[:, :2], output[:, 2]


class RecurrentDirection(Direction):
    def initial_state(self, rows):
        return torch.zeros(rows)

    def forward(self, obs, state):
        logits, value = super().forward(obs)
        return logits * (1 + state[:, None]), value + state, value + state


# Three unrolls: padding after an episode's end, padding before an episode's start, and nothing else.
VALID = np.array([1, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0], bool)


def results_with(padding, kind, flat=False):
    torch.manual_seed(0)
    policy = TorchPolicy(Box(-9, 9, (4,)), Discrete(2, start=1), module=kind(4, 3))
    columns = {
        "obs": np.where(VALID[:, None], np.tile(OBS, (2, 1)), padding),
        "actions": VALID.astype(int),
        "valid": VALID,
        "t": np.array([3, 4, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0]),
        "terminateds": np.arange(12) == 1,
        "truncateds": np.zeros(12, bool),
    }
    parts = {"bootstrap_obs": OBS[:3], "final_obs": OBS[:1], "initial_state": np.array([1, padding, padding])}
    now = policy.evaluate(columns if flat else SampleBatch(columns, unroll_length=4, **parts))
    valid = torch.tensor(VALID if flat else VALID.reshape(3, 4).T)
    ((now.logp + now.entropy + now.values) * valid).sum().backward()
    later = () if flat else (now.final_values, now.bootstrap_values[1])
    return now.logp[valid], now.values[valid], policy.module.weight.grad, *later


@pytest.mark.parametrize("padding", [0.0, np.nan, np.inf])
@pytest.mark.parametrize(("kind", "flat"), [(Direction, True), (Direction, False), (RecurrentDirection, False)])
def test_padding_reaches_no_real_rows_result_and_no_gradient(padding, kind, flat):
    torch.testing.assert_close(results_with(padding, kind, flat), results_with(1.0, kind, flat))


def test_nan_in_one_episode_does_not_reach_the_next():
    policy = TorchPolicy(*SPACES, module=RecurrentDirection(4, 3))
    columns = {"obs": np.float32([[np.nan] * 4, *OBS[:2]]), "actions": [0] * 3, "t": [5, 0, 1]}
    batch = SampleBatch(columns, unroll_length=3, bootstrap_obs=OBS[:1], initial_state=np.zeros(1))
    assert policy.evaluate(batch).values[:, 0].isnan().tolist() == [True, False, False]


def test_a_successor_that_holds_nan_gets_no_stand_ins_value():
    policy = TorchPolicy(*SPACES, module=Direction(4, 3))
    columns = {"obs": np.float32([OBS[0], [np.nan] * 4]), "actions": [0, 0], "valid": [True, False]}
    values = policy.evaluate(SampleBatch(columns, unroll_length=2, bootstrap_obs=OBS[:1])).values[:, 0]
    values[0].backward()
    assert values.isnan().tolist() == [False, True] and policy.module.weight.grad.isfinite().all()
