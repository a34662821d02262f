import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from headrace import (
    HeadraceError,
    Recorder,
    ReplayBuffer,
    RolloutWorker,
    SampleBatch,
    TorchPolicy,
    env_spaces,
    next_values,
    read_recording,
    to_torch,
)
from headrace.core import nest
from tests.support import TAXI


class Lstm(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.core, self.head = nn.LSTM(inputs, 6, num_layers=2), nn.Linear(6, width + 1)

    def initial_state(self, batch_size):
        return torch.zeros(batch_size, 2, 6), torch.ones(batch_size, 2, 6)

    def forward(self, obs, state):
        output, state = self.core(obs[None], tuple(part.transpose(0, 1).contiguous() for part in state))
        output = 5 * self.head(output[0])
        return output[:, 1:].tanh(), output[:, 0], tuple(part.transpose(0, 1) for part in state)


class Gru(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.core, self.head = nn.GRUCell(inputs, 6), nn.Linear(6, width + 1)
        self.start = nn.Parameter(torch.randn(6))

    def initial_state(self, batch_size):
        return self.start.expand(batch_size, -1)

    def forward(self, obs, state):
        state = self.core(obs, state)
        output = self.head(state)
        return output[:, 1:], output[:, :1], state


class FeedForward(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.head = nn.Linear(inputs, width + 1)

    def forward(self, obs):
        return self.head(obs)[:, 1:].tanh(), self.head(obs)[:, 0]


@pytest.fixture(params=["CartPole-v1", "Pendulum-v1"])
def sample(request):
    """Makes a policy, and the fragments that a worker samples with it."""

    def make_env():
        return gym.make(request.param, max_episode_steps=13)

    def run(module_class):
        env = make_env()
        kwargs = {"inputs": env.observation_space.shape[0], "width": 2}
        config = {"module_class": module_class, "module_kwargs": kwargs, "seed": 0}
        policy = TorchPolicy(env.observation_space, env.action_space, config)
        worker = RolloutWorker(env=make_env, policy=policy, num_envs=3, rollout_fragment_length=5, seed=0)
        fragments = [worker.sample() for _ in range(16)]
        worker.close()
        return policy, fragments

    return run


@pytest.mark.parametrize("module_class", [Lstm, Gru, FeedForward])
def test_the_learners_unroll_reproduces_the_workers_across_episode_ends_and_fragments(sample, module_class):
    policy, fragments = sample(module_class)
    joined = SampleBatch.concat_samples(fragments)
    starts = joined.time_major()["t"] == 0
    assert starts[1:].any() and not starts[0].all()
    for batch in [*fragments, joined]:
        view = to_torch(batch.time_major())
        now = policy.evaluate(view)
        torch.testing.assert_close(now.logp, view["action_logp"], atol=1e-4, rtol=0)
        torch.testing.assert_close(now.values, view["vf_preds"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("module_class", [Lstm, Gru, FeedForward])
def test_each_successor_is_valued_with_the_state_that_its_row_left(sample, module_class):
    policy, fragments = sample(module_class)
    batch = SampleBatch.concat_samples(fragments)
    successors, expected = batch.next_obs(), []
    for row in range(batch.count):
        if row % 5 == 0:
            state = nest.take(batch.initial_state, [row // 5])
        if batch["t"][row] == 0:
            state = policy.get_initial_state(1)
        state = policy.compute_actions(batch["obs"][[row]], state).state
        expected.append(policy.compute_actions(successors[[row]], state).extras["vf_preds"][0])
    now = policy.evaluate(batch)
    found = next_values(now.values, now.bootstrap_values, now.final_values, batch.time_major()["final_index"])
    np.testing.assert_allclose(found.T.ravel(), expected, atol=1e-4)


def test_padding_does_not_reset_the_state_with_which_the_last_real_rows_successor_is_valued():
    policy = TorchPolicy(gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2), module=Gru(1, 2))

    def evaluate(bootstrap_obs, **columns):
        rows = len(columns["t"])
        parts = {"bootstrap_obs": bootstrap_obs, "initial_state": policy.get_initial_state(1)}
        return policy.evaluate(SampleBatch(columns | {"actions": [0] * rows}, unroll_length=rows, **parts))

    padded = evaluate([[3.0]], obs=[[1.0], [2.0], [3.0]], t=[0, 1, 0], valid=[True, True, False])
    torch.testing.assert_close(padded.values[2], evaluate([[3.0]], obs=[[1.0], [2.0]], t=[0, 1]).bootstrap_values)


def test_gradients_reach_every_parameter_even_a_learned_initial_state(sample):
    policy, fragments = sample(Gru)
    policy.evaluate(fragments[0]).logp[-1].sum().backward()
    assert all(parameter.grad.any() for parameter in policy.module.parameters())


def test_a_recurrent_module_refuses_to_go_without_state(sample):
    policy, _ = sample(Gru)
    _, stateless = sample(FeedForward)
    with pytest.raises(HeadraceError, match="initial_state"):
        policy.evaluate(stateless[0])
    with pytest.raises(HeadraceError, match="get_initial_state"):
        policy.compute_actions(stateless[0]["obs"], ())


@pytest.mark.parametrize("convert", [lambda batch: batch, to_torch, dict])
def test_flat_minibatches_are_scored_as_the_worker_scored_their_rows(sample, convert):
    policy, fragments = sample(FeedForward)
    for rows in SampleBatch.concat_samples(fragments).minibatches(2, 0, flat=True):
        now = policy.evaluate(convert(rows))
        assert now.logp.requires_grad and now.entropy.shape == (120,) and now.logits.shape == (120, 2)
        np.testing.assert_allclose(now.logp.detach(), rows["action_logp"], atol=1e-4)
        np.testing.assert_allclose(now.values.detach(), rows["vf_preds"], atol=1e-4)


def test_a_recording_is_evaluated_with_its_masks(tmp_path):
    class Table(nn.Embedding):
        def __init__(self):
            super().__init__(500, 6)

    policy = TorchPolicy(*env_spaces(TAXI), {"module_class": Table, "seed": 0})
    with RolloutWorker(TAXI, policy, seed=0) as worker, Recorder(tmp_path) as recorder:
        recorder.write(worker.sample())
    [rows] = read_recording(tmp_path)
    assert not rows["action_mask"].all() and policy.evaluate(rows).values is None
    np.testing.assert_allclose(policy.evaluate(rows).logp.detach(), rows["action_logp"], atol=1e-5)


def test_minibatches_of_unrolls_start_from_their_own_state(sample):
    policy, fragments = sample(Lstm)
    for part in SampleBatch.concat_samples(fragments).minibatches(3, 0):
        np.testing.assert_allclose(policy.evaluate(part).logp.detach(), part.time_major()["action_logp"], atol=1e-4)


@pytest.mark.parametrize("module_class", [Lstm, Gru, FeedForward])
def test_burn_in_changes_no_result_and_no_gradient_reaches_its_rows(sample, module_class):
    policy, fragments = sample(module_class)
    view = to_torch(SampleBatch.concat_samples(fragments).time_major())
    view["obs"].requires_grad_()
    burnt = policy.evaluate(view, burn_in=2)
    torch.testing.assert_close(tuple(burnt), tuple(policy.evaluate(view)))
    (burnt.logp + burnt.values + burnt.entropy).sum().backward()
    assert view["obs"].grad.flatten(1).any(1).tolist() == [False, False, True, True, True]


@pytest.mark.parametrize(("module_class", "options"), [(FeedForward, {}), (Lstm, {"sequence_length": 5, "burn_in": 3})])
def test_a_replay_buffers_steps_and_sequences_are_scored_as_the_worker_scored_them(sample, module_class, options):
    policy, fragments = sample(module_class)
    buffer = ReplayBuffer(1000, seed=0, **options)
    for fragment in fragments:
        buffer.add(fragment)
    drawn = buffer.sample(32)
    logp = policy.evaluate(drawn, burn_in=options.get("burn_in", 0)).logp.detach().numpy().T.ravel()
    real = drawn.get("valid", slice(None))
    np.testing.assert_allclose(logp[real], drawn["action_logp"][real], atol=1e-4)


def test_burn_in_under_autocast_still_trains_the_weights(sample):
    policy, fragments = sample(Gru)
    with torch.autocast("cpu"):
        policy.evaluate(fragments[0], burn_in=2).values.sum().backward()
    assert policy.module.head.weight.grad.any()


@pytest.mark.parametrize(
    ("module_class", "given", "burn_in", "message"),
    [
        (Gru, lambda batch: batch.minibatches(1, flat=True)[0], 0, "recurrent.*flat"),
        (FeedForward, lambda batch: batch.minibatches(1, flat=True)[0], 1, "burn_in=1.*flat"),
        (FeedForward, lambda batch: {name: batch.time_major()[name] for name in batch}, 0, r"shape \[5, 3"),
        (FeedForward, lambda batch: {"obs": batch["obs"]}, 0, "with 'obs' and 'actions'"),
        (Gru, lambda batch: batch, 5, "burn_in=5 leaves nothing"),
        (Gru, lambda batch: batch, -1, "burn_in must be at least 0"),
    ],
)
def test_a_batch_that_cannot_be_evaluated_so_is_refused(sample, module_class, given, burn_in, message):
    policy, fragments = sample(module_class)
    with pytest.raises(HeadraceError, match=message):
        policy.evaluate(given(fragments[0]), burn_in=burn_in)
