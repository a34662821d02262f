"""sample_stream, from env to train batch."""

import ast
import math
import os
import re
import threading
import time
from dataclasses import fields
from functools import partial
from inspect import signature
from itertools import islice
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import ray
from gymnasium.vector import SyncVectorEnv

import headrace
from headrace import HeadraceError, MLPPolicy, SimpleAggregator, WorkerError, read_recording, sample_stream
from headrace.aggregator.config import AggregatorConfig, AggregatorOptions
from headrace.cluster import hold
from headrace.core import nest
from headrace.core.codec import codec
from headrace.stream import OutputOptions, StreamOptions
from headrace.testing import CountingEnv, CountingPolicy
from headrace.workers.config import WorkerConfig, WorkerOptions
from headrace.workers.fleet.actor_fleet import ActorFleet
from headrace.workers.set_config import SetConfig, SetOptions
from tests.support import (
    Workers,
    assert_no_counted_step_repeats,
    assert_same,
    balanced,
    eventually,
    fresh,
    parts,
    read_until,
)

WHOLE = [
    "num_envs_per_worker",
    "train_batch_size",
    "rollout_fragment_length",
    "broadcast_interval",
    "max_sample_requests_in_flight_per_worker",
    "fragments_per_request",
    "max_queued_batches",
    "replay_buffer_max_bytes",
    "num_inference_servers",
]
FROM_ZERO = ["num_workers", "replay_proportion", "replay_buffer_num_slots", "max_policy_lag", "seed", "num_cpus"]
BAD = [
    *[({name: value}, name) for name in [*WHOLE, "sample_timeout_s", "worker_start_timeout_s"] for value in (0, "3")],
    *[({name: v}, name) for name in [*WHOLE, *FROM_ZERO, "sample_timeout_s"] for v in (-1, math.nan, math.inf, True)],
    ({"train_batchsize": 5}, "'train_batchsize'. Did you mean 'train_batch_size'"),
    ({"env": "CartPol-v1"}, "CartPol-v1"),
    ({"env": None}, "needs env"),
    ({"env": CountingEnv()}, "lambda"),
    ({"policy": object()}, "compute_actions"),
    ({"deterministic": True}, "seed"),
    ({"deterministic": True, "seed": 0, "inference": "central"}, "central"),
    ({"replay_proportion": 1}, "replay_buffer_num_slots=0"),
    ({"num_workers": 0, "num_aggregation_workers": 1}, "num_aggregation_workers"),
    ({"output_max_rows_per_file": 5}, "output is not"),
    ({"output": "ftp2://nowhere"}, "ftp2"),
    ({"max_train_batch_size": 10, "train_batch_size": 10}, "can never fit"),
]
BAD_FOR_THE_ENV = [
    ({"env": lambda: 3}, "must return"),
    ({"env": lambda: SyncVectorEnv([CountingEnv] * 2), "num_envs_per_worker": 3}, "num_envs_per_worker"),
    ({"policies": ["a"]}, "PettingZoo"),
]


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setattr(hold, "_hold", lambda *_: pytest.fail("Ray was started"))


@pytest.mark.parametrize(("options", "message"), BAD)
def test_a_bad_option_is_named_before_ray_starts(no_ray, options, message):
    with pytest.raises(HeadraceError, match=message) as raised:
        sample_stream(**{"env": "CartPole-v1"} | options)
    assert isinstance(raised.value, ValueError | TypeError)


def test_no_workers_and_an_unpicklable_policy_are_named(no_ray):
    with pytest.raises(ValueError, match="no workers"):
        SimpleAggregator(Workers([]))
    policy = CountingPolicy()
    policy.lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be pickled"):
        sample_stream(CountingEnv, policy)


@pytest.fixture
def no_workers(monkeypatch):
    monkeypatch.setattr(ActorFleet, "__init__", lambda *_: pytest.fail("Workers were started"))


@pytest.mark.parametrize(("options", "message"), BAD_FOR_THE_ENV)
def test_an_option_that_is_bad_for_the_env_is_named_before_workers_start_and_no_folder_stays(
    no_workers, tmp_path, options, message
):
    with pytest.raises(HeadraceError, match=message) as raised:
        sample_stream(**{"env": "CartPole-v1", "output": tmp_path / "new" / "folder"} | options)
    assert isinstance(raised.value, ValueError | TypeError)
    assert not list(tmp_path.iterdir())


def test_replay_slots_that_only_a_vector_env_fills_are_enough(no_workers):
    with pytest.raises(pytest.fail.Exception, match="Workers were started"):
        sample_stream(lambda: SyncVectorEnv([CountingEnv] * 8), replay_proportion=1, replay_buffer_num_slots=2)


def test_an_env_that_cannot_be_made_is_reported_before_workers_start(no_workers):
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        sample_stream(lambda: 1 / 0)
    release = threading.Event()
    with pytest.raises(WorkerError, match="worker_start_timeout_s"):
        sample_stream(release.wait, worker_start_timeout_s=0.1)
    release.set()


def test_every_public_name_loads():
    assert all(getattr(headrace, name).__name__ == name for name in headrace.__all__)


def test_without_workers_the_env_runs_on_the_callers_thread_and_its_error_is_the_cause():
    class Watched(CountingEnv):
        def step(self, action):
            raise KeyError(threading.current_thread())

    with sample_stream(Watched, num_workers=0) as stream, pytest.raises(WorkerError) as raised:
        stream.next_batch()
    assert raised.value.__cause__.args == (threading.current_thread(),)


def pictured():
    space = gymnasium.spaces.Dict(
        count=CountingEnv().observation_space, image=gymnasium.spaces.Box(0, 255, (64, 64), "u1")
    )
    return gymnasium.wrappers.TransformObservation(
        CountingEnv(), lambda obs: {"count": obs, "image": np.full((64, 64), obs[2], "u1")}, space
    )


@pytest.mark.parametrize("env", [CountingEnv, pictured])
@pytest.mark.parametrize("policy", [CountingPolicy, headrace.RandomPolicy])
def test_compression_and_replay_change_no_fresh_array(env, policy):
    def run(**options):
        sizes = {"num_envs_per_worker": 2, "rollout_fragment_length": 6, "train_batch_size": 24}
        with sample_stream(env, policy, num_workers=0, seed=0, broadcast_interval=999, **sizes, **options) as stream:
            batches = list(islice(stream, 16))
            ratio = stream.stats()["compression_ratio"]
        assert (ratio > 5) == (env is pictured and options["compress"])
        joined = headrace.SampleBatch.concat_samples(batches)
        rows = np.flatnonzero(~joined["replayed"])[:180]
        state = nest.take(joined.initial_state, rows[::6] // 6)
        return nest.take([dict(joined), joined.next_obs()], rows), state

    plain = run(compress=False)
    assert_same(run(compress=True), plain)
    for compress in (True, False):
        assert_same(run(compress=compress, replay_proportion=1, replay_buffer_num_slots=5), plain)


@pytest.mark.parametrize("options", [{}, {"num_aggregation_workers": 1}], ids=["simple", "tree"])
def test_episodes_are_exact_across_fragments_and_replay_does_not_count_them_again(ray_cluster, options):
    env = lambda: SyncVectorEnv([partial(CountingEnv, 23)] * 3)  # noqa: E731
    replay = {"replay_proportion": 1, "replay_buffer_num_slots": 20, "rollout_fragment_length": 7}
    with sample_stream(env, CountingPolicy, train_batch_size=70, **replay, **options) as stream:
        batches = read_until(stream, lambda got: len(got) > 40 and len(set(fresh(got[-40:], "obs")[:, 0])) == 6)
        stats = stream.stats()
        threads = stream.workers.remote_workers()[0].__ray_call__.remote(lambda _: os.environ["OPENBLAS_NUM_THREADS"])
        assert ray.get(threads) == "1"
    assert stats["episodes"] == (fresh(batches, "terminateds") | fresh(batches, "truncateds")).sum()
    assert (stats["episode_return_mean"], stats["episode_len_mean"]) == (23 * 24 / 2, 23)
    assert_no_counted_step_repeats(batches)
    assert all(np.array_equal(batch.next_obs()[:, 2], batch["state_in"] + 1) for batch in batches)


class Gated(CountingEnv):
    """Says when it has begun to step, and then waits for a file."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def step(self, action):
        (self.folder / "stepping").touch()
        while not (self.folder / "go").exists():
            time.sleep(0.01)
        return super().step(action)


def test_a_worker_starts_each_fragment_on_the_newest_weights_even_with_requests_queued(ray_cluster, tmp_path):
    weights = {"action": 0, "large": np.zeros(100_000)}
    options = {"max_sample_requests_in_flight_per_worker": 3, "fragments_per_request": 2, "broadcast_interval": 99}
    with sample_stream(
        partial(Gated, tmp_path),
        CountingPolicy,
        num_workers=1,
        train_batch_size=50,
        weights_fn=lambda: weights,
        **options,
    ) as stream:
        eventually((tmp_path / "stepping").exists)
        for weights["action"] in (1, 2, 3):
            stream.broadcast_new_weights()
        (tmp_path / "go").touch()
        batches = list(islice(stream, 3))
        assert [set(batch["actions"]) | set(batch["weights_version"]) for batch in batches] == [{0}, {3}, {3}]
        stats = stream.stats()
        assert (stats["num_weight_syncs"], stats["policy_lag_max"], stats["policy_lag_mean"]) == (2, 3, 1)
        weights["action"] = "no number"
        stream.broadcast_new_weights()
        with pytest.raises(WorkerError, match="set_weights"):
            read_until(stream, lambda _: False)


class Fitful(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.002 * (np.random.default_rng().random() < 0.05))
        return super().step(action)


def test_a_deterministic_stream_is_byte_identical_with_random_sleeps_on_both_sides(ray_cluster):
    def run():
        env = lambda: gymnasium.vector.SyncVectorEnv([lambda: Fitful(gymnasium.make("CartPole-v1"))] * 2)  # noqa: E731
        replay = {"replay_proportion": 0.5, "replay_buffer_num_slots": 10, "broadcast_interval": 2}
        with sample_stream(env, MLPPolicy, deterministic=True, seed=1, train_batch_size=200, **replay) as stream:
            policy, batches = stream.workers.local_worker().policy, []
            for batch in islice(stream, 20):
                batches.append(parts(batch))
                policy.set_weights({k: v + batch["obs"].mean() for k, v in policy.get_weights().items()})
                time.sleep(0.02 * np.random.default_rng().random())
            return batches

    assert_same(run(), run())


def test_a_lag_bound_of_zero_flows_with_leftover_rows():
    with sample_stream(
        "CartPole-v1", num_workers=0, num_envs_per_worker=8, max_policy_lag=0, broadcast_interval=1
    ) as stream:
        for batch in islice(stream, 10):
            assert set(batch["weights_version"]) == {stream.stats()["weights_version"]}
        assert balanced(stream)["num_steps_dropped"] > 0


def test_the_local_worker_evaluates_the_current_weights():
    policy = CountingPolicy()
    with sample_stream(CountingEnv, policy, num_workers=0) as stream:
        for policy.action in (4, 5):
            assert set(stream.workers.local_worker().sample(num_episodes=2, explore=False)["actions"]) == {
                policy.action
            }


def test_workers_record_every_step_that_they_sample(ray_cluster, tmp_path):
    with sample_stream(CountingEnv, CountingPolicy, output=tmp_path, output_max_rows_per_file=130) as stream:
        batches = read_until(stream, lambda got: len(set(fresh(got[-20:], "obs")[:, 0])) == 2)
        assert "recording_buffer_size" in stream.stats()
    recorded = [tuple(row) for batch in read_recording(tmp_path) for row in batch["obs"].tolist()]
    assert len(set(recorded)) == len(recorded) >= stream.stats()["num_steps_sampled"]
    assert set(map(tuple, fresh(batches, "obs").tolist())) <= set(recorded)


@pytest.fixture
def demonstrations(tmp_path):
    with headrace.Recorder(tmp_path) as recorder:
        batch = headrace.RolloutWorker(CountingEnv, CountingPolicy(config={"action": 9}), 2, 70).sample()
        del batch["state_in"]
        recorder.write(batch)
    return tmp_path


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 1, "num_aggregation_workers": 1}])
def test_a_recording_fills_the_replay_buffer_and_stays(ray_cluster, demonstrations, options):
    replay = {"replay_proportion": 1, "replay_buffer_num_slots": 7, "rollout_fragment_length": 20}
    with sample_stream(CountingEnv, CountingPolicy, train_batch_size=80, **replay, **options) as stream:
        with pytest.raises(HeadraceError, match="state_in"):
            stream.fill_replay(demonstrations)
        assert stream.fill_replay(demonstrations, {"state_in": 0}) == 140
        for batch in list(islice(stream, 30))[10:]:
            assert batch["actions"].tolist() == (9 * batch["replayed"]).tolist()
            assert batch["replayed"].sum() == 40
            assert np.array_equal(batch.next_obs()[:, 2], batch["t"] + 1)


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 1, "num_aggregation_workers": 1}])
def test_a_recording_that_is_not_kept_is_replayed_and_then_pushed_out(ray_cluster, demonstrations, options):
    replay = {"replay_proportion": 1, "replay_buffer_num_slots": 30, "rollout_fragment_length": 20}
    with sample_stream(CountingEnv, CountingPolicy, train_batch_size=80, **replay, **options) as stream:
        assert stream.fill_replay(demonstrations, {"state_in": 0}, keep=False) == 140
        shown = [(batch["actions"] == 9).any() for batch in islice(stream, 60)]
    assert any(shown[:15])
    assert not any(shown[30:])


def test_weights_arrive_on_a_python_without_memfd_create(ray_cluster, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    policy = CountingPolicy()
    with sample_stream(CountingEnv, policy, num_workers=1) as stream:
        policy.action = 3
        assert read_until(stream, lambda got: (got[-1]["actions"] == 3).all())[-1]["weights_version"].min() > 0


def test_an_interrupt_during_decoding_loses_no_step(monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    def counting():
        return sample_stream(CountingEnv, CountingPolicy, num_workers=0, seed=0, broadcast_interval=10**6)

    with counting() as stream, counting() as undisturbed:
        batches = [stream.next_batch()]
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(codec, "unpack", interrupt)
            stream.next_batch()
        assert balanced(stream)["num_steps_buffered"] == 500
        batches += [stream.next_batch(timeout=5) for _ in range(2)]
        assert_same(list(map(parts, batches)), list(map(parts, islice(undisturbed, 3))))


class Flaky(CountingEnv):
    def step(self, action):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls > 1200:
            raise RuntimeError("worn out")
        return super().step(action)


@pytest.mark.parametrize("fault", ["raises", "killed"])
@pytest.mark.slow
def test_a_failed_worker_finishes_its_recording_or_its_loss_is_told(ray_cluster, tmp_path, caplog, fault):
    with sample_stream(Flaky if fault == "raises" else CountingEnv, num_workers=1, output=tmp_path) as stream:
        batches = [stream.next_batch()]
        if fault == "killed":
            ray.kill(stream.workers.remote_workers()[0])
        batches += read_until(stream, lambda _: stream.stats()["num_worker_restarts"])
        batches.append(stream.next_batch())
    if fault == "raises":
        recorded = {tuple(row) for batch in read_recording(tmp_path) for row in batch["obs"].tolist()}
        assert {tuple(row) for row in fresh(batches, "obs").tolist()} <= recorded
    assert ("The recording lacks about" in caplog.text) == (fault == "killed")


class Dice(CountingPolicy):
    def compute_actions(self, obs, state, **options):
        return np.random.randint(1 << 30, size=len(obs)), state, {}


def test_the_seed_reaches_global_generators_and_workers_have_one_math_thread(ray_cluster):
    def first_actions():
        with sample_stream(CountingEnv, Dice, seed=3, deterministic=True, train_batch_size=100) as stream:
            threads = stream.workers.remote_workers()[0].__ray_call__.remote(lambda _: os.environ["OMP_NUM_THREADS"])
            assert ray.get(threads) == "1"
            return stream.next_batch().unrolls()["actions"].tolist()

    one, other = first_actions()
    assert one != other and first_actions() == [one, other]


def test_a_newer_aggregator_takes_over_a_worker_set(ray_cluster, caplog):
    with headrace.WorkerSet(CountingEnv, num_workers=1) as workers, SimpleAggregator(workers) as first:
        first.next_batch()
        with SimpleAggregator(workers, deterministic=True, seed=0) as second:
            with pytest.raises(HeadraceError, match="a newer one took over"):
                first.next_batch()
            first.close()
            workers.resize(2)
            assert second.next_batch().count == 500 and second.stats()["num_workers"] == 2
    assert "the WorkerSet has no seed" in caplog.text


@pytest.mark.parametrize("asked", [10, 50])
def test_an_aggregator_cannot_ask_for_other_unrolls_than_its_worker_sets(asked):
    with headrace.WorkerSet(CountingEnv, num_workers=0, rollout_fragment_length=20) as workers:
        with SimpleAggregator(workers) as stream:
            with pytest.raises(ValueError, match=f"rollout_fragment_length is {asked}.*unrolls of 20"):
                SimpleAggregator(workers, rollout_fragment_length=asked)
            assert stream.next_batch().unroll_length == 20
        with SimpleAggregator(workers, rollout_fragment_length=20) as stream:
            assert stream.next_batch().unroll_length == 20


def test_replay_is_not_resumed_into_unrolls_of_another_length(tmp_path):
    options = {"num_workers": 0, "replay_proportion": 1, "replay_buffer_num_slots": 50}
    with sample_stream(CountingEnv, **options) as stream:
        stream.next_batch()
        stream.save(tmp_path / "state")
    with pytest.raises(ValueError, match=r"rollout_fragment_length is 20.*unrolls of 50"):
        sample_stream(CountingEnv, **options, rollout_fragment_length=20, resume_from=tmp_path / "state")


def test_the_typed_keywords_are_those_that_are_taken():
    def names(kind):
        return set(kind.__annotations__)

    assert names(AggregatorOptions) == {option.name for option in fields(AggregatorConfig)}
    assert names(SetOptions) == names(SetConfig)
    by_position = {"env", "policy", "num_envs", "rollout_fragment_length", "seed"}
    assert names(WorkerOptions) == names(WorkerConfig) - by_position
    recorder = {f"output_{name}" for name in signature(headrace.Recorder).parameters}
    assert names(OutputOptions) == recorder - {"output_output", "output_worker_index"} | {"output", "output_env_obs"}


def test_help_gives_each_option_the_default_that_it_has():
    def defaults(kind, prefix=""):
        return {prefix + name: parameter.default for name, parameter in signature(kind).parameters.items()}

    actual = {"num_aggregation_workers": 0, "output": None, "output_env_obs": None}
    actual |= defaults(headrace.Recorder, "output_") | defaults(headrace.WorkerSet)
    actual |= defaults(WorkerConfig) | defaults(SetConfig) | defaults(AggregatorConfig)
    stated = re.findall(r"^ *- `(\w+)=(.+?)`:", sample_stream.__doc__, re.MULTILINE)
    with_a_default = StreamOptions.__annotations__.keys() - {"output_env_name"}  # That one comes from the env.
    assert {name: ast.literal_eval(text) for name, text in stated} == {name: actual[name] for name in with_a_default}


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: headrace.WorkerSet(CountingEnv, **options),
        lambda **options: headrace.RolloutWorker(CountingEnv, **options),
        lambda **options: SimpleAggregator(Workers([]), **options),
        lambda **options: headrace.TreeAggregator(Workers([]), 1, **options),
    ],
)
def test_each_class_guesses_at_a_misspelt_keyword(make):
    with pytest.raises(headrace.OptionTypeError, match=r"no option 'sed'\. Did you mean 'seed'"):
        make(sed=1)
