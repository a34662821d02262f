"""`fill_replay` gives demonstrations as the stream's policy would have seen and chosen them, or refuses."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
from pettingzoo.classic import rps_v2

import headrace
from headrace import SampleBatch
from headrace.connectors import (
    ActionConnector,
    ClipActions,
    FlattenObservations,
    NormalizeObservations,
    ObservationConnector,
    PreviousActionAndReward,
    RescaleActions,
    StackFrames,
)
from headrace.core.errors import BatchError

OPTIONS = {"num_workers": 0, "rollout_fragment_length": 10, "train_batch_size": 40}


class Walk(gym.Env):
    """Shows its step and the action that it last got. The reward is ten times that action."""

    observation_space = gym.spaces.Box(-10, 10, (2,), np.float32)
    action_space = gym.spaces.Box(2, 6, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.array([self.t, action[0]], np.float32), 10 * float(action[0]), self.t == 7, False, {}


@dataclass
class Halve(ObservationConnector):
    def observe(self, obs, state, prev_actions, prev_rewards, *, learn):
        return obs / 2, state


@dataclass
class Mirror(ActionConnector):
    def act(self, actions):
        return 8 - actions


def record(folder, connectors, env=Walk, **options):
    config = {"connectors": connectors}
    with headrace.sample_stream(env, policy_config=config, seed=0, output=folder, **OPTIONS | options) as stream:
        stream.next_batch()
    return folder


def replaying(connectors):
    options = {"replay_proportion": 1, "replay_buffer_num_slots": 50, **OPTIONS}
    return headrace.sample_stream(Walk, policy_config={"connectors": connectors}, seed=1, **options)


def demonstrations(stream):
    batch = SampleBatch.concat_samples([stream.next_batch() for _ in range(8)])
    shown = batch["eps_id"] < 0
    assert shown.any()
    return {name: value[shown] for name, value in {**batch, "new_obs": batch.next_obs()}.items()}


def loaded(recording, connectors, **options):
    with replaying(connectors) as stream:
        stream.fill_replay(recording, share=1.0, **options)
        return demonstrations(stream)


def env_successors(rows):
    return np.column_stack([rows["t"] + 1, rows["rewards"] / 10])


RECORDED_BEHIND = [[], [NormalizeObservations(), RescaleActions(0, 10), ClipActions()], [Halve(), StackFrames(3)]]


@pytest.mark.parametrize("recorded", RECORDED_BEHIND, ids=["none", "normalised", "stacked"])
@pytest.mark.parametrize("episodes", [False, True])
def test_demonstrations_pass_through_the_streams_connectors(tmp_path, recorded, episodes):
    record(tmp_path, recorded, output_write_episodes=episodes)
    rows = loaded(tmp_path, [Halve(), PreviousActionAndReward(), StackFrames(2), RescaleActions()])
    chosen = (rows["rewards"] / 10 - 4) / 2
    np.testing.assert_allclose(rows["actions"][:, 0], chosen, atol=1e-5)
    np.testing.assert_allclose(rows["action_logp"], -np.log(2), atol=1e-5)
    newest = np.column_stack([env_successors(rows) / 2, chosen, rows["rewards"]])
    np.testing.assert_allclose(rows["new_obs"][:, 1], newest, atol=1e-4)
    np.testing.assert_array_equal(rows["new_obs"][:, 0], rows["obs"][:, 1])
    assert not rows["obs"][rows["t"] == 0].any()


@pytest.mark.parametrize("connectors", [[], [ClipActions()], [Halve()]], ids=["none", "clip", "halve"])
def test_the_recordings_own_connectors_are_undone(tmp_path, connectors):
    rows = loaded(record(tmp_path, RECORDED_BEHIND[1]), connectors)
    np.testing.assert_allclose(rows["new_obs"] * (2 if connectors == [Halve()] else 1), env_successors(rows), atol=1e-5)
    np.testing.assert_allclose(rows["actions"][:, 0], rows["rewards"] / 10, atol=1e-5)
    np.testing.assert_allclose(rows["action_logp"], -np.log(4), atol=1e-5)


def test_behind_the_same_connectors_nothing_is_applied_twice(tmp_path):
    rows = loaded(record(tmp_path, [Halve(), Mirror()], output_env_obs=False), [Halve(), Mirror()])
    np.testing.assert_allclose(rows["new_obs"], env_successors(rows) / 2, atol=1e-5)
    np.testing.assert_allclose(rows["actions"][:, 0], 8 - rows["rewards"] / 10, atol=1e-5)


def test_statistics_that_move_are_applied_only_on_request(tmp_path):
    record(tmp_path, [])
    with replaying([NormalizeObservations()]) as stream:
        with pytest.raises(BatchError, match="no statistics yet"):
            stream.fill_replay(tmp_path, apply_connectors=True)
        for _ in range(3):
            stream.next_batch()
        with pytest.raises(BatchError, match="go on changing"):
            stream.fill_replay(tmp_path)
        (state,) = stream.workers.local_worker().policy.connectors.get_state()
        stream.fill_replay(tmp_path, share=1.0, apply_connectors=True)
        rows = demonstrations(stream)
    expected = (env_successors(rows) - state["mean"]) / np.sqrt(state["m2"] / state["count"])
    np.testing.assert_allclose(rows["new_obs"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("recorded", "options", "connectors", "message"),
    [
        ([Halve()], {"output_env_obs": False}, [], "no env_obs"),
        ([NormalizeObservations()], {"output_env_obs": False}, [NormalizeObservations()], "no env_obs"),
        ([], {"output_to_rows": dict}, [Halve()], "which side"),
        ([], {}, [Mirror()], "cannot be worked out"),
        ([Mirror()], {}, [], "what its actions did"),
    ],
)
def test_values_that_cannot_be_had_are_refused(tmp_path, recorded, options, connectors, message):
    with pytest.raises(BatchError, match=message):
        loaded(record(tmp_path, recorded, **options), connectors)


@pytest.mark.parametrize("connector", [Halve(), RescaleActions()])
def test_for_batches_the_caller_says_which_side_they_are_from(tmp_path, connector):
    batches = list(headrace.read_recording(record(tmp_path, [])))
    with pytest.raises(BatchError, match="apply_connectors=True"):
        loaded(batches, [connector])
    for apply in (True, False):
        rows = loaded(batches, [connector], apply_connectors=apply)
        halved, rescaled = (apply and type(connector) is kind for kind in (Halve, RescaleActions))
        np.testing.assert_allclose(rows["new_obs"] * (2 if halved else 1), env_successors(rows), atol=1e-5)
        sent = rows["actions"] * 2 + 4 if rescaled else rows["actions"]
        np.testing.assert_allclose(sent[:, 0], rows["rewards"] / 10, atol=1e-5)


@pytest.mark.parametrize("env", ["FrozenLake-v1", rps_v2.parallel_env], ids=["single", "multi"])
def test_the_envs_observations_are_recorded_by_default_only_behind_connectors(tmp_path, read_all, env):
    assert "env_obs" not in read_all(record(tmp_path / "plain", [], env))
    rows = read_all(record(tmp_path / "behind", [FlattenObservations()], env))
    np.testing.assert_array_equal(rows["env_obs"], rows["obs"].argmax(1))
    np.testing.assert_array_equal(rows["new_env_obs"], rows["new_obs"].argmax(1))
