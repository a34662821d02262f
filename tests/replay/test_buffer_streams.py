"""ReplayBuffer with what real streams and recordings give it."""

import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from pettingzoo.classic import tictactoe_v3

import headrace
from headrace import ReplayBuffer, SampleBatch, connectors, sample_stream
from headrace.core import nest
from headrace.testing import CountingEnv, CountingPolicy
from tests.support import assert_same

LENGTHS = np.array([5, 1, 12, 40])


def counting():
    return CountingEnv(LENGTHS.tolist())


def check_counting(drawn, n_step):
    """Checks every row, with gamma=0.5, and gives how many steps each return is short of a whole window."""
    (name, episode, t, _), (new_name, new_episode, stop, _) = drawn["obs"].T, drawn["new_obs"].T
    length, k = LENGTHS[episode % 4], np.arange(n_step)[:, None]
    assert (name == new_name).all() and (episode == new_episode).all() and (t < stop).all()
    assert (drawn["rewards"] == (0.5**k * (t + k + 1) * (t + k < stop)).sum(axis=0)).all()
    assert (drawn["discounts"] == np.where((stop == length) & (episode % 2 == 0), 0, 0.5 ** (stop - t))).all()
    short = np.minimum(t + n_step, length) - stop
    assert (short >= 0).all()
    return short


def test_a_stream_with_replay_of_its_own_gives_each_step_once_with_its_whole_return():
    buffer = ReplayBuffer(10_000, n_step=4, gamma=0.5, seed=0)
    options = {"num_envs_per_worker": 3, "rollout_fragment_length": 3, "train_batch_size": 12, "seed": 0}
    with sample_stream(
        counting, CountingPolicy, num_workers=0, replay_proportion=1, replay_buffer_num_slots=9, **options
    ) as stream:
        for _ in range(40):
            buffer.add(stream.next_batch())
        assert stream.stats()["num_steps_replayed"] > 0
        assert len(buffer) == stream.stats()["num_steps_delivered"] <= buffer.num_drawable + 3 * 3
    drawn = buffer.sample(5000)
    assert not check_counting(drawn, 4).any() and (drawn["state_in"] == drawn["t"]).all()


@pytest.mark.parametrize("episodes", [False, True])
@pytest.mark.parametrize("method", ["parquet", "json"])
def test_a_recording_and_a_later_stream_with_the_same_ids_share_a_buffer(tmp_path, method, episodes):
    options = {"num_workers": 0, "num_envs_per_worker": 2, "rollout_fragment_length": 7, "train_batch_size": 70}
    output = {"output_write_method": method, "output_write_episodes": episodes, "output_max_rows_per_file": 10}
    with sample_stream(counting, CountingPolicy, seed=0, output=tmp_path, **options, **output) as stream:
        recorded = stream.next_batch()
    buffer = ReplayBuffer(1000, n_step=3, gamma=0.5, seed=0)
    for batch in headrace.read_recording(tmp_path):
        buffer.add(batch, keep=True)
    with sample_stream(counting, CountingPolicy, seed=1, **options) as stream:
        buffer.add(live := stream.next_batch())
    assert (live["eps_id"] == recorded["eps_id"]).all() and len(buffer) >= 140
    drawn = buffer.sample(3000)
    assert not check_counting(drawn, 3).any() and len(set(drawn["obs"][:, 0])) == 4


def test_sequences_of_a_stream_start_from_its_state_and_reach_every_step():
    buffer = ReplayBuffer(1000, sequence_length=7, burn_in=3, seed=0)
    options = {"num_envs_per_worker": 2, "rollout_fragment_length": 7, "train_batch_size": 14}
    with sample_stream(counting, CountingPolicy, num_workers=0, **options) as stream:
        for _ in range(5):
            buffer.add(stream.next_batch())
    view = buffer.sample(200).time_major()
    assert view["obs"].shape == (10, 200, 4) and view["valid"][3:].all()
    assert (view["initial_state"] == view["state_in"][0]).all()
    ends = view["terminateds"] | view["truncateds"]
    assert (view["t"][1:] == np.where(ends, 0, view["t"] + 1)[:-1])[view["valid"][1:]].all() and ends[3:-1].any()
    assert len(np.unique(view["obs"][3:].reshape(-1, 4), axis=0)) == 2 * 31


@pytest.mark.parametrize(("length", "burn_in", "fragment"), [(80, 40, 40), (50, 40, 50), (10, 25, 8), (7, 7, 1)])
def test_every_step_comes_after_some_burn_in_with_the_state_that_it_had(length, burn_in, fragment):
    buffer = ReplayBuffer(1000, sequence_length=length, burn_in=burn_in, seed=0)
    options = {"rollout_fragment_length": fragment, "train_batch_size": 400, "num_envs_per_worker": 1}
    with sample_stream(lambda: CountingEnv(200), CountingPolicy, num_workers=0, **options) as stream:
        buffer.add(stream.next_batch())
    view = buffer.sample(20 * buffer.num_drawable).time_major()
    assert len(np.unique(view["obs"][burn_in:][view["valid"][burn_in:]], axis=0)) == 400
    state = view["initial_state"]
    for row, valid in enumerate(view["valid"]):
        assert (state == view["state_in"][row])[valid].all()
        state = np.where(view["terminateds"][row] | view["truncateds"][row], 0, state + 1)


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.core, self.logits = torch.nn.LSTMCell(4, 8), torch.nn.Linear(8, 2)

    def initial_state(self, batch_size):
        return torch.ones(batch_size, 8), torch.ones(batch_size, 8)

    def forward(self, obs, state):
        state = self.core(obs, state)
        return self.logits(state[0]), None, state


def test_a_recurrent_policy_acts_on_a_drawn_sequence_as_it_did_in_the_env():
    policy = headrace.TorchPolicy(*headrace.env_spaces("CartPole-v1"), module=Memory())
    buffer = ReplayBuffer(1000, sequence_length=6, burn_in=4, seed=0)
    with sample_stream("CartPole-v1", policy, num_workers=0, rollout_fragment_length=5, seed=0) as stream:
        buffer.add(stream.next_batch())
    view = buffer.sample(200).time_major()
    valid, logp = view["valid"], policy.evaluate(view).logp.detach().numpy()
    assert not valid[0].all() and not valid[-1].all()
    np.testing.assert_allclose(logp[valid], view["action_logp"][valid], atol=1e-5)


class Masked(gym.Wrapper):
    """CartPole with nested observations, and a mask in its info that follows the cart's speed."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        halves = [gym.spaces.Box(-np.inf, np.inf, (2,))] * 2
        self.observation_space = gym.spaces.Dict([("z", gym.spaces.Tuple(halves)), ("a", gym.spaces.Text(9))])

    def dress(self, obs):
        info = {"action_mask": np.int8([obs[1] > -0.1, obs[1] < 0.1]), "cost": obs[0]}
        return {"z": (obs[:2], obs[2:]), "a": "x" * int(1 + min(abs(obs[3]) * 8, 8))}, info

    def reset(self, **options):
        return self.dress(self.env.reset(**options)[0])

    def step(self, action):
        obs, *outcome, _ = self.env.step(action)
        obs, info = self.dress(obs)
        return obs, *outcome, info


def test_nested_observations_masks_and_info_come_out_as_they_went_in():
    buffer = ReplayBuffer(1000, seed=0)
    with sample_stream(
        Masked, num_workers=0, info_keys=["cost"], rollout_fragment_length=5, train_batch_size=5
    ) as stream:
        batches = [stream.next_batch() for _ in range(30)]
    for batch in batches:
        buffer.add(batch)
    drawn, whole = buffer.sample(1000), SampleBatch.concat_samples(batches)
    places = {step: row for row, step in enumerate(zip(whole["eps_id"], whole["t"], strict=True))}
    rows = [places[step] for step in zip(drawn["eps_id"], drawn["t"], strict=True)]
    for name, column in {**whole, "new_obs": whole.next_obs()}.items():
        if name != "replayed":
            np.testing.assert_equal(drawn[name], nest.take(column, rows))
    assert list(drawn["obs"]) == ["z", "a"] and type(drawn["new_obs"]["z"]) is tuple
    speeds, going = drawn["new_obs"]["z"][0][:, 1], ~whole.episode_ends()[rows]
    assert (drawn["new_action_mask"] == np.stack([speeds > -0.1, speeds < 0.1], axis=1))[going].all()


def test_steps_are_joined_while_a_normaliser_learns():
    config = {"connectors": [connectors.NormalizeObservations(), connectors.StackFrames(2)]}
    options = {"num_envs_per_worker": 2, "rollout_fragment_length": 4, "train_batch_size": 8, "broadcast_interval": 1}
    buffer = ReplayBuffer(1000, n_step=3, gamma=1, seed=0)
    with sample_stream("CartPole-v1", headrace.MLPPolicy, policy_config=config, num_workers=0, **options) as stream:
        for _ in range(30):
            buffer.add(stream.next_batch())
    drawn = buffer.sample(2000)
    assert (drawn["rewards"][~drawn["terminateds"]] == 3).all()


def test_each_player_of_a_turn_based_game_gets_its_own_returns_and_no_padding():
    buffer, turns = ReplayBuffer(10_000, n_step=2, gamma=0.5, seed=0), {}
    with sample_stream(
        tictactoe_v3.env, num_workers=0, rollout_fragment_length=3, train_batch_size=9, seed=0
    ) as stream:
        for _ in range(20):
            buffer.add(batch := stream.next_batch()["default_policy"])
            columns = {**batch, "new_obs": batch.next_obs()}
            for turn in (nest.take(columns, row) for row in np.flatnonzero(batch["valid"])):
                turns[turn["eps_id"], turn["agent_id"], turn["t"]] = turn
        assert len(buffer) == len(turns) == stream.stats()["num_steps_delivered"]
    drawn = buffer.sample(300)
    for row in (nest.take(dict(drawn), row) for row in range(300)):
        window = [turns[row["eps_id"], row["agent_id"], row["t"]]]
        window += [] if window[0]["terminateds"] else [turns[row["eps_id"], row["agent_id"], row["t"] + 1]]
        assert row["rewards"] == sum(0.5**k * turn["rewards"] for k, turn in enumerate(window))
        assert row["discounts"] == (0 if window[-1]["terminateds"] else 0.25)
        assert_same(row["new_obs"], window[-1]["new_obs"])
        assert (row["new_action_mask"] == row["new_obs"]["action_mask"]).all()


def test_the_last_steps_of_a_killed_worker_come_out_with_shorter_returns(ray_cluster):
    def endless():
        return CountingEnv(10**6)

    buffer = ReplayBuffer(400, n_step=4, gamma=1, seed=0)
    with sample_stream(
        endless, CountingPolicy, num_workers=1, rollout_fragment_length=10, train_batch_size=10
    ) as stream:
        buffer.add(batch := stream.next_batch())
        lost = batch["eps_id"][0]
        ray.kill(stream.workers.remote_workers()[0])
        while batch["eps_id"][0] == lost:
            stop = batch["t"][-1] + 1
            buffer.add(batch := stream.next_batch())
        for _ in range(20):
            buffer.add(stream.next_batch())
    drawn = buffer.sample(10_000)
    t, new_t = (drawn[name][drawn["eps_id"] == lost, 2] for name in ("obs", "new_obs"))
    assert t.max() == stop - 1 and (new_t == np.minimum(t + 4, stop)).all()
    assert (drawn["discounts"] == 1).all() and (drawn["obs"][:, 0] == drawn["new_obs"][:, 0]).all()
