"""What holds both on threads and in processes."""

import os
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest

import headrace
from headrace import OptionError, RolloutWorker, WorkerSet, sample_stream
from headrace.connectors import StackFrames
from headrace.testing import CountingEnv, CountingPolicy
from tests.support import assert_no_counted_step_repeats, eventually, is_gone, kill, read_until
from tests.workers.stepping.envs import (
    LENGTHS,
    Masked,
    Picky,
    Uneven,
    Waiting,
    assert_rows_are_right,
    normalised,
    spread,
    tictactoe,
    wait_for,
)

pytestmark = pytest.mark.parametrize("mode", ["threads", "processes"])


def stream_of(mode, env=Uneven, policy=CountingPolicy, **options):
    defaults = {"num_workers": 0, "num_envs_per_worker": 3, "rollout_fragment_length": 7, "train_batch_size": 42}
    return sample_stream(env, policy, env_stepping=mode, **{"seed": 0} | defaults | options)


def first_batches(stream, count):
    return read_until(stream, lambda batches: len(batches) == count)


def test_every_row_successor_state_and_info_is_right(mode):
    with stream_of(mode, info_keys={"t": 0, "trail": np.zeros(3, int)}) as stream:
        batches = read_until(stream, lambda batches: stream.stats()["episodes"] > 40)
        episodes = stream.pop_episodes()
    for batch in batches:
        assert_rows_are_right(batch)
        assert (np.diff(batch.offsets) == 7).all()
        assert (batch["info"]["t"] == batch["t"] + 1).all() and (batch["t"] + 1 == batch["info"]["trail"].T).all()
    assert_no_counted_step_repeats(batches)
    assert {(one.length, one.episode_return) for one in episodes} == {(n, n * (n + 1) / 2) for n in LENGTHS}


def test_each_env_lives_in_one_place_of_its_own_and_knows_its_context(mode, tmp_path):
    with stream_of(mode, partial(Uneven, tmp_path)) as stream:
        (tmp_path / "closed").unlink()  # By the env that was made to read the spaces.
        stream.next_batch()
        places, contexts = stream.workers.call("places"), stream.workers.get_attr("made_in")
        draws = stream.workers.get_attr("draws")
    assert [len(own) for own in places] == [1, 1, 1]
    assert len(set.union(*places, {(os.getpid(), threading.get_ident())})) == 4
    assert [(one.worker_index, one.env_index, one.seed - contexts[0].seed) for one in contexts] == [
        (1, index, index) for index in range(3)
    ]
    assert len(set(np.ravel(draws))) == 6
    assert (tmp_path / "closed").read_text().split() == ["True"] * 3


def test_the_constructors_run_at_the_same_time(mode, tmp_path):
    def make():
        (tmp_path / str(headrace.worker_context().env_index)).touch()
        for index in range(3):
            wait_for(tmp_path / str(index))
        return Uneven()

    with RolloutWorker(make, CountingPolicy, 3, env_stepping=mode) as worker:
        assert_rows_are_right(worker.sample(num_timesteps=10))


def test_an_env_that_waits_holds_up_no_other_and_can_be_called_and_set(mode, tmp_path):
    with stream_of(mode, partial(Waiting, tmp_path), env_timeout_s=None, info_keys=["level"]) as stream:
        batches = first_batches(stream, 3)
        assert len({name for batch in batches for name in batch["obs"][:, 0]}) <= 2
        stream.workers.set_attr("level", [7, 8, 9])
        assert stream.workers.get_attr("level") == [7, 8, 9]
        (tmp_path / "go").touch()
        batches = read_until(stream, lambda batches: 7 in batches[-1]["info"]["level"])
    for batch in batches:
        assert_rows_are_right(batch)


def test_a_stream_whose_only_env_waits_is_unharmed_and_closes_that_env(mode, tmp_path):
    with stream_of(mode, partial(Waiting, tmp_path), num_envs_per_worker=1, env_timeout_s=None) as stream:
        (tmp_path / "closed").unlink()
        with pytest.raises(headrace.SampleTimeoutError):
            stream.next_batch(timeout=0.3)
        wait_for(tmp_path / "waiting")
    assert (tmp_path / "closed").exists()
    (tmp_path / "go").touch()


def test_a_refused_setting_is_taken_back_and_an_accepted_one_is_resumed(mode, tmp_path):
    with stream_of(mode, Picky) as stream:
        stream.next_batch()
        stream.workers.set_attr("level", [1, 2, 3])
        with pytest.raises(ValueError, match=r"(?s)No such level.*env 1 of worker 1"):
            stream.workers.set_attr("level", [5, -1, 5])
        with pytest.raises(OptionError, match="Did you mean 'level'"):
            stream.workers.set_attr("levle", 1)
        assert stream.workers.get_attr("level") == [1, 2, 3]
        assert_rows_are_right(stream.next_batch())
        stream.save(tmp_path / "state")
    with stream_of(mode, Picky, resume_from=tmp_path / "state") as stream:
        assert stream.workers.get_attr("level") == [1, 2, 3]


def test_the_normalising_wrappers_statistics_are_resumed(mode, tmp_path):
    with stream_of(mode, normalised, None) as stream:
        first_batches(stream, 3)
        saved = stream.workers.get_attr("obs_rms")  # It waits for the steps under way.
        stream.save(tmp_path / "state")
    with stream_of(mode, normalised, None, resume_from=tmp_path / "state") as stream:
        resumed = stream.workers.get_attr("obs_rms")
    assert sum(one.count for one in saved) > 100
    assert [(one.count, one.mean.tolist()) for one in resumed] == [(one.count, one.mean.tolist()) for one in saved]


def test_masks_and_connectors_follow_each_env(mode):
    config = {"connectors": [StackFrames(2)]}
    with stream_of(mode, Masked, headrace.RandomPolicy, policy_config=config) as stream:
        batches = first_batches(stream, 3)
    for batch in batches:
        t, stacked = batch["t"], batch["obs"].reshape(batch.count, 2, 4)
        assert (batch["actions"] == t % 3).all() and (batch["action_mask"].argmax(1) == t % 3).all()
        assert (stacked[:, 1, 2] == t).all() and (stacked[t > 0, 0, 2] == t[t > 0] - 1).all()
        assert (stacked[t > 0, 0, :2] == stacked[t > 0, 1, :2]).all()


def test_groups_are_whole_episodes_from_one_seed(mode):
    with stream_of(mode, batch_mode="episodes", group_size=2, max_policy_lag=1, broadcast_interval=1) as stream:
        batches = first_batches(stream, 4)
    for batch in batches:
        assert_rows_are_right(batch)
        starts = batch.offsets[:-1]
        assert (batch["t"][starts] == 0).all() and batch.episode_ends()[batch.offsets[1:] - 1].all()
        for group in np.unique(batch["group"]):
            names = batch["obs"][starts][batch["group"][starts] == group, 0]
            assert len(names) == 2 and names[0] == names[1]


@pytest.mark.parametrize("bound", [0, 2])
def test_no_row_is_older_than_the_lag_bound(mode, bound):
    policy = CountingPolicy()
    with stream_of(mode, policy=policy, max_policy_lag=bound, broadcast_interval=1000) as stream:
        for version in range(6):
            batch = stream.next_batch(timeout=60)
            assert_rows_are_right(batch)
            assert len(set(batch["weights_version"] - batch["actions"])) == 1
            assert batch["actions"].min() >= version - bound
            policy.action = version + 1
            stream.broadcast_new_weights()


def test_a_recording_holds_each_delivered_step(mode, tmp_path):
    with stream_of(mode, output=tmp_path) as stream:
        batches = first_batches(stream, 3)
    recorded = {tuple(obs) for batch in headrace.read_recording(tmp_path) for obs in batch["obs"].tolist()}
    assert {tuple(obs) for batch in batches for obs in batch["obs"].tolist()} <= recorded


def sorted_rows(batch):
    own = batch["default_policy"]
    columns = [own["t"], own["rewards"], own["terminateds"], own["truncateds"]]
    seen = [obs["observation"] if isinstance(obs, dict) else obs for obs in (own["obs"], own.next_obs())]
    table = np.column_stack([*columns, *(part.reshape(own.count, -1) for part in seen)])
    return sorted(table.tolist())


class FirstAllowed:
    def __init__(self, *spaces_and_config):
        self._weights = {}

    def compute_actions(self, obs, state, *, explore=True, action_mask=None):
        actions = np.ones(len(obs), int) if action_mask is None else action_mask.argmax(1)
        return headrace.PolicyOutput(actions, None, {})

    def get_weights(self):
        return self._weights

    def set_weights(self, weights):
        self._weights = weights


@pytest.mark.parametrize("env", [spread, pytest.param(tictactoe, marks=pytest.mark.slow)])
def test_pettingzoo_envs_give_the_rows_that_they_give_in_lockstep(mode, env):
    rows = []
    for stepping in ("lockstep", mode):
        with RolloutWorker(env, FirstAllowed, 2, seed=0, env_stepping=stepping, batch_mode="episodes") as worker:
            rows.append(sorted_rows(worker.sample(num_episodes=2)))
    assert len(rows[0]) > 10 and rows[0] == rows[1]


@pytest.mark.slow
def test_an_atari_id_has_the_frames_and_score_that_it_has_in_lockstep(mode):
    played = []
    for stepping in ("lockstep", mode):
        with sample_stream("ALE/SpaceInvaders-v5", FirstAllowed, num_workers=0, env_stepping=stepping) as stream:
            batches = read_until(stream, lambda batches: stream.stats()["episodes"] > 0)
            played.append((batches[0], stream.pop_episodes()[0]))
    for batch, episode in played:
        assert batch["obs"].shape[1:] == (4, 84, 84) and set(batch["rewards"]) == {0, 1}
        assert episode.episode_return >= 50 and episode.episode_return % 5 == 0


def test_what_cannot_be_stepped_as_ready_is_refused_by_name(mode):
    with pytest.raises(OptionError, match=f"env_stepping='{mode}'.* SyncVectorEnv"):
        WorkerSet(lambda: gymnasium.vector.SyncVectorEnv([CountingEnv]), num_workers=0, env_stepping=mode)
    with pytest.raises(OptionError, match="deterministic=True"):
        stream_of(mode, deterministic=True)
    with pytest.raises(OptionError, match="env_timeout_s"):
        stream_of(mode, env_timeout_s=0)
    with pytest.raises(OptionError, match="env_stepping must be one of"):
        stream_of(mode[:-1])


def test_envs_with_different_spaces_are_refused(mode):
    with pytest.raises(OptionError, match="same spaces"):
        RolloutWorker(lambda: Masked() if headrace.worker_context().env_index else Uneven(), None, 2, env_stepping=mode)


@pytest.mark.slow
def test_rows_stay_right_through_a_workers_death_and_evaluation_works(mode, ray_cluster):
    with stream_of(mode, num_workers=2, info_keys=["level", "pid"]) as stream:
        stream.workers.set_attr("level", 4)
        batches = first_batches(stream, 3)
        pids = {pid for pid, _ in stream.workers.call("place")}
        for actor in stream.workers.remote_workers():
            kill(actor)
        batches += read_until(stream, lambda batches: pids.isdisjoint(batches[-1]["info"]["pid"]))
        assert (batches[-1]["info"]["level"] == 4).all()
        episodes = stream.evaluate(num_episodes=9).result(timeout=120)
    eventually(lambda: all(map(is_gone, pids)))
    assert sorted(one.length for one in episodes) == sorted(LENGTHS * 3)
    for batch in batches:
        assert_rows_are_right(batch)
    assert_no_counted_step_repeats(batches)


@pytest.mark.slow
def test_central_inference_keeps_each_envs_state(mode, ray_cluster):
    with stream_of(mode, num_workers=1, inference="central") as stream:
        for batch in first_batches(stream, 4):
            assert_rows_are_right(batch)
