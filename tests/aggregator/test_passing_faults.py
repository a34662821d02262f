"""A fault that passes does not end the run."""

import os
import signal
import time
from functools import partial

import numpy as np
import pytest

from headrace import RolloutWorker, SampleTimeoutError, StorageError, WorkerError, read_recording, sample_stream
from headrace.aggregator.saving.state import load_state
from headrace.aggregator.sources import roster
from headrace.testing import CountingEnv, CountingPolicy
from headrace.workers.fleet import actor_fleet
from tests.support import aggregation_actors, assert_no_counted_step_repeats, balanced, fresh, kill, read_until

pytestmark = [pytest.mark.usefixtures("ray_cluster"), pytest.mark.slow]
SMALL = {"num_workers": 1, "rollout_fragment_length": 10, "train_batch_size": 40, "seed": 0}


def counting(env=CountingEnv, **options):
    return sample_stream(env, CountingPolicy(), **SMALL | options)


class Spoiling(CountingEnv):
    """Each of its lives goes wrong at its 25th step."""

    def __init__(self, how):
        super().__init__()
        self.how, self.steps = how, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps == 25:
            obs, reward = {"nan": (obs, float("nan")), "shape": (obs[:3], reward)}[self.how]
        return obs, reward, *rest


@pytest.mark.parametrize("how", ["nan", "shape"])
def test_an_env_that_delivers_between_its_bad_values_never_uses_up_the_budget(how):
    with counting(partial(Spoiling, how), max_worker_restarts=1, train_batch_size=20) as stream:
        batches = read_until(stream, lambda _: stream.stats()["num_worker_restarts"] >= 2 and stream.next_batch())
    assert_no_counted_step_repeats(batches)
    assert np.isfinite(fresh(batches, "rewards")).all()


class Hopeless(CountingEnv):
    def __init__(self, where, learner):
        super().__init__()
        if where == "constructor" and os.getpid() != learner:
            raise ZeroDivisionError("hopeless")

    def step(self, action):
        raise ZeroDivisionError("hopeless")


@pytest.mark.parametrize("where", ["constructor", "step"])
def test_an_env_that_never_delivers_is_reported_soon_with_one_traceback(where, caplog, capfd):
    with counting(partial(Hopeless, where, os.getpid())) as stream:
        with pytest.raises(WorkerError, match=r"(?s)in (step|__init__).*hopeless.*3 times before any fragment"):
            stream.next_batch(timeout=120)
        assert stream.stats()["num_worker_restarts"] == 2
    assert "ZeroDivisionError: hopeless" in caplog.text
    assert "raise ZeroDivisionError" not in caplog.text + "".join(capfd.readouterr())


class Closing(CountingEnv):
    def __init__(self, folder, step_seconds=0.0):
        super().__init__(step_seconds=step_seconds)
        self.folder = folder

    def step(self, action):
        if (self.folder / f"break-{os.getpid()}").exists():
            raise RuntimeError("broken")
        return super().step(action)

    def close(self):
        (self.folder / f"closed-{os.getpid()}").touch()
        if (self.folder / f"break-{os.getpid()}").exists():
            time.sleep(3600)


def test_close_lets_a_slow_worker_close_its_envs(tmp_path, transport, caplog):
    with counting(partial(Closing, tmp_path, 0.25), train_batch_size=10, transport=transport) as stream:
        pid = kill(stream.workers.remote_workers()[0], 0)
        stream.next_batch()
    assert (tmp_path / f"closed-{pid}").exists()
    assert "env.close()" not in caplog.text


def test_a_failed_worker_that_hangs_as_it_closes_holds_up_nobody(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(actor_fleet, "_CLOSE_WHILE_RECORDING_S", 8.0)
    with counting(partial(Closing, tmp_path), num_workers=2, output=tmp_path / "out") as stream:
        pid, _ = (kill(worker, 0) for worker in stream.workers.remote_workers())
        (tmp_path / f"break-{pid}").touch()
        read_until(stream, lambda _: (tmp_path / f"closed-{pid}").exists())
        read_until(stream, lambda got: len(got) > 20)
        assert "did not close" not in caplog.text
    assert "did not close" in caplog.text


class Outage:
    def __init__(self, folder):
        self.folder, self.away = folder, folder.with_name("away")

    def __enter__(self):
        os.rename(self.folder, self.away)
        self.folder.touch()

    def __exit__(self, *exc_info):
        os.remove(self.folder)
        os.rename(self.away, self.folder)


def recorded_steps(folder):
    return [
        step
        for batch in read_recording(folder)
        for step in zip(batch["eps_id"].tolist(), batch["t"].tolist(), strict=True)
    ]


@pytest.mark.parametrize("options", [{"num_workers": 0}, {}, {"num_aggregation_workers": 1}], ids=str)
def test_a_storage_outage_holds_sampling_back_raises_late_and_loses_no_row(tmp_path, options, caplog):
    recording = {"output": tmp_path / "disk/out", "output_max_rows_per_file": 200, "output_write_timeout_s": 3}
    env = partial(CountingEnv, step_seconds=0.001)
    with counting(env, sample_timeout_s=2.5, **recording | options) as stream:
        batches = [stream.next_batch()]
        with Outage(tmp_path / "disk"):
            with pytest.raises(StorageError, match="output_write_timeout_s is 3"):
                read_until(stream, lambda got: batches.append(got[-1]))
            assert "sampling waits" in caplog.text
            with pytest.raises(SampleTimeoutError, match="Waiting for storage"):
                batches.append(stream.next_batch(timeout=0.3))
        batches += read_until(stream, lambda got: len(got) > 20)
        assert balanced(stream)["num_worker_restarts"] == 0
    recorded = recorded_steps(tmp_path / "disk/out")
    assert len(set(recorded)) == len(recorded)
    assert set(zip(fresh(batches, "eps_id").tolist(), fresh(batches, "t").tolist(), strict=True)) <= set(recorded)


def test_a_worker_can_be_replaced_in_the_middle_of_an_outage(tmp_path):
    with counting(output=tmp_path / "disk/out", max_worker_restarts=1) as stream:
        before = set(stream.next_batch()["obs"][:, 0].tolist())
        with Outage(tmp_path / "disk"):
            kill(stream.workers.remote_workers()[0])
            last = read_until(stream, lambda got: set(got[-1]["obs"][:, 0].tolist()) - before)[-1]
    assert (last["eps_id"][-1], last["t"][-1]) in recorded_steps(tmp_path / "disk/out")


def test_two_runs_that_resume_from_one_file_record_different_episode_ids(tmp_path):
    options = {"num_workers": 0, "output": tmp_path / "out", "output_run_id": "job"}
    with counting(**options) as stream:
        stream.next_batch()
        stream.save(tmp_path / "state.zip")
    for _ in range(2):
        with counting(**options, resume_from=tmp_path / "state.zip") as stream:
            stream.next_batch()
    recorded = recorded_steps(tmp_path / "out")
    assert len(set(recorded)) == len(recorded) == 120


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_replay_outlives_an_aggregation_actor_and_is_saved_whole(tmp_path, how):
    demonstrations = [RolloutWorker(CountingEnv, CountingPolicy, rollout_fragment_length=10).sample() for _ in range(3)]
    options = {"num_aggregation_workers": 1, "replay_proportion": 1, "replay_buffer_num_slots": 10}
    with counting(sample_timeout_s=5, **options) as stream:
        assert stream.fill_replay(demonstrations, {"action_logp": 0.0, "state_in": 0}) > 0
        read_until(stream, lambda got: len(got) > 10)
        kill(aggregation_actors(stream)[0], how)
        stream.save(tmp_path / "after.zip")
        ring = load_state(tmp_path / "after.zip").ring
        assert (len(ring.kept), len(ring.fragments)) == (3, 7)
        read_until(stream, lambda _: stream.stats()["num_aggregation_worker_restarts"])
        read_until(stream, lambda got: len(got) > 10 and (got[-1]["eps_id"] < 0).any())


def test_a_worker_that_the_cluster_has_no_room_for_leaves_the_others_sampling(monkeypatch, caplog):
    monkeypatch.setattr(roster, "_LOOK_EVERY_S", 0.1)
    with counting(num_cpus=10, wait_for_resources=True, max_worker_restarts=1, worker_start_timeout_s=60) as stream:
        stream.next_batch()
        stream.workers.resize(2)
        read_until(stream, lambda _: "needs 10 CPU" in caplog.text)
        (starting,) = [one for one in stream._engine._source._roster._workers.values() if not one.is_sampling]
        starting.supervisor.start_timeout_s = 0.3
        read_until(stream, lambda _: stream.stats()["num_worker_restarts"] >= 3)
    assert "did not close" not in caplog.text
