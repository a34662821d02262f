"""`postprocess` adds or changes columns in the worker, and nothing else."""

from itertools import islice

import numpy as np
import pytest
from pettingzoo.classic import rps_v2

import headrace
from headrace import BatchError, RolloutWorker, SampleBatch, sample_stream
from headrace.core.interfaces import Allowance
from headrace.testing import CountingEnv, CountingPolicy
from tests.workers.test_whole_episodes import Connected, of_kind


def marked(batch, policy):
    batch["mark"] = batch["t"] + 100 * headrace.worker_context().worker_index + policy.action
    batch["rewards"] *= 0
    return batch


@pytest.mark.parametrize("batch_mode", ["unrolls", "episodes"])
def test_its_columns_are_delivered_and_recorded_and_the_scores_stay_the_envs(tmp_path, batch_mode):
    options = {"num_workers": 0, "batch_mode": batch_mode, "postprocess": marked, "output": tmp_path}
    with sample_stream(CountingEnv, Connected, **options) as stream:
        batch = stream.next_batch()
        assert {episode.episode_return for episode in stream.pop_episodes()} == {15, 1, 78}
    recorded = SampleBatch.concat_samples(headrace.read_recording(tmp_path))
    assert "env_obs" in recorded
    for rows in (batch, recorded):
        assert rows["mark"].tolist() == (rows["t"] + 100).tolist()
        assert not rows["rewards"].any()


def test_leftover_rows_that_are_only_recorded_get_its_columns_too():
    lengths = iter([2, 30])  # The first env takes more steps that only reset it, so the second gets ahead.
    env = of_kind("NextStep", lambda: CountingEnv(next(lengths)), 2)
    with RolloutWorker(env, CountingPolicy, postprocess=marked) as worker:
        producer = worker.as_producer()
        producer.produce(Allowance())
        producer.load({}, 1)
        dropped, _ = producer.produce(Allowance(oldest_useful=1))
    assert dropped.is_dropped
    assert dropped.batch["mark"].tolist() == dropped.batch["t"].tolist() != []


def test_it_runs_once_for_each_policy_with_that_policy():
    calls = []

    def note(batch, policy):
        calls.append(policy)
        batch["call"] = np.full(batch.count, len(calls) - 1)
        return batch

    options = {"policies": ["player_0", "player_1"], "policy_mapping_fn": str, "postprocess": note}
    with RolloutWorker(rps_v2.parallel_env, **options) as worker:
        batch = worker.sample()
        assert len(calls) == 2
        assert all(calls[part["call"][0]] is worker.get_policy(key) for key, part in batch.items())


def test_a_new_batch_of_the_same_rows_keeps_their_sequences():
    def anew(batch, policy):
        return SampleBatch({**batch, "twice": 2 * batch["t"]})

    with RolloutWorker(CountingEnv, CountingPolicy, batch_mode="episodes", postprocess=anew) as worker:
        batch = worker.sample()
    assert np.diff(batch.offsets).tolist() == batch.final_obs[:, 2].tolist()
    assert batch["twice"].tolist() == (2 * batch["t"]).tolist()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda batch, _: None, "returned NoneType"),
        (lambda batch, _: dict(batch), "returned dict"),
        (lambda batch, _: batch.select([0]), "given 100 rows, and returned 50"),
        (lambda batch, _: batch.select([1, 0]), "column 'eps_id'"),
        (lambda batch, _: SampleBatch(batch, unroll_length=25), "sequences start"),
        (lambda batch, _: SampleBatch({**batch, "weights_version": batch["t"]}), "column 'weights_version'"),
        (lambda batch, _: SampleBatch({**batch, "truncateds": batch["t"] == 2}), "where episodes end"),
    ],
)
def test_a_result_with_other_rows_is_refused(function, words):
    worker = RolloutWorker(CountingEnv, CountingPolicy, 2, postprocess=function)
    with worker, pytest.raises(BatchError, match=f"postprocess.*{words}"):
        worker.sample()


@pytest.mark.slow
def test_a_lambda_reaches_remote_workers(ray_cluster):
    with sample_stream(CountingEnv, CountingPolicy, postprocess=lambda *given: marked(*given), num_workers=1) as stream:
        for batch in islice(stream, 2):
            assert batch["mark"].tolist() == (batch["t"] + 100).tolist()
