"""A lag bound holds sampling back instead of dropping what was sampled, and never stalls the stream."""

import signal
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import ray
from gymnasium.vector import SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

from headrace import SampleStream, SampleTimeoutError, WorkerSet, sample_stream
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.pacing import Pacer
from headrace.aggregator.sources.worker_pacing import WorkerPacer
from headrace.core.report import Outstanding, Report
from headrace.testing import CountingEnv, CountingPolicy
from tests.support import (
    Numbering,
    Workers,
    assert_no_counted_step_repeats,
    balanced,
    eventually,
    fresh,
    kill,
    read_until,
)


@given(st.integers(0, 5), st.integers(1, 999), st.lists(st.integers(0, 999), max_size=30), st.integers(0, 9999))
def test_what_a_waiting_caller_needs_is_admitted_whatever_came_before(bound, expected, gaps, held):
    pacer = Pacer(bound, expected)
    for gap in gaps:
        pacer.note_delivery(gap)
        pacer.note_broadcast()
    demand = pacer.demand(len(gaps), held, needed=1)
    assert WorkerPacer(10**6, takes_credit=False).next_ask(demand, [], 0, 1).grant == 10**6
    assert 0 <= demand.oldest_useful(0) <= len(gaps)


@given(st.integers(0, 5), st.integers(1, 999), st.integers(1, 999), st.floats(0, 1))
def test_a_regular_caller_is_allowed_exactly_what_it_will_take_in_time(bound, expected, gap, part):
    pacer, taken = Pacer(bound, expected), int(part * gap)
    for _ in range(20):
        pacer.note_delivery(gap)
        pacer.note_broadcast()
    pacer.note_delivery(taken)
    assert pacer.demand(20, 0, 0).allowed == (bound + 1) * gap - taken


@pytest.fixture(scope="module")
def workers(ray_cluster):
    with WorkerSet(CountingEnv, CountingPolicy(), 2, 2, rollout_fragment_length=10, seed=0) as made:
        yield made


@pytest.fixture(params=["simple", "tree", "deterministic", "ray"])
def paced(request, workers):
    """On a clock that stands still, so that no pause of the machine makes a worker a straggler."""
    usual = {"deterministic": {"deterministic": True, "seed": 0}, "ray": {"transport": "ray"}}.get(request.param, {})
    usual |= {"train_batch_size": 80, "broadcast_interval": 1}
    num_branches = int(request.param == "tree")
    return lambda **options: SampleStream(workers, AggregatorConfig(**usual | options), num_branches, lambda: 0.0)


@pytest.mark.parametrize("bound", [0, 1])
def test_a_slow_learner_loses_hardly_a_step(paced, bound):
    def learn(batches):
        for batch in islice(stream, batches):
            assert batch["weights_version"].min() >= stream.stats()["weights_version"] - bound
            time.sleep(0.01)
        return balanced(stream)["num_steps_dropped"]

    with paced(max_policy_lag=bound) as stream:
        warming_up = learn(20)
        # Unpaced, a third or more would go.
        assert learn(60) - warming_up <= 0.03 * 60 * 80


@pytest.mark.parametrize("bound", [0, 2])
def test_no_habit_of_broadcasting_stalls_the_stream(paced, bound):
    # Batches between broadcasts: bursts, then never again.
    gaps, batches = [1, 1, 0, 0, 0, 0, 7, 0, 1, 15, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 40], []
    with paced(max_policy_lag=bound, broadcast_interval=10**6) as stream:
        for gap in gaps:
            stream.broadcast_new_weights()
            batches += [stream.next_batch(timeout=60) for _ in range(gap)]
        assert balanced(stream)["policy_lag_max"] <= bound
    assert_no_counted_step_repeats(batches)


def test_a_batch_waits_for_a_slow_worker_until_the_clock_makes_it_a_straggler(ray_cluster, tmp_path):
    def hang(columns):
        (tmp_path / "hanging").touch()
        time.sleep(600)

    make = ray.remote(num_cpus=0)(Numbering).remote
    actors = [make(1), make(2, spoil=hang)]
    clock = SimpleNamespace(now=0.0)
    config = AggregatorConfig(train_batch_size=100, broadcast_interval=1, max_policy_lag=0)
    batches = []

    def try_to_take():
        with suppress(SampleTimeoutError):
            batches.append(stream.next_batch(timeout=0.1))

    def passes_time_until_batches_come():
        clock.now = 10 * clock.now + 1
        try_to_take()
        return len(batches) >= 3

    try:
        with SampleStream(Workers(actors), config, clock=lambda: clock.now) as stream:
            eventually(lambda: try_to_take() or (tmp_path / "hanging").exists())
            batches.clear()
            for _ in range(5):
                try_to_take()
            assert len(batches) <= 1, "only a batch that was ready before the worker was asked"
            eventually(passes_time_until_batches_come)
            assert set(fresh(batches, "name")) == {1}
    finally:
        for actor in actors:
            ray.kill(actor)


@pytest.mark.parametrize("tree", [0, 1], ids=["simple", "tree"])
@pytest.mark.slow
def test_a_frozen_worker_does_not_hold_on_to_what_the_bound_allows(ray_cluster, tree):
    options = {"rollout_fragment_length": 10, "train_batch_size": 20, "broadcast_interval": 1, "max_policy_lag": 0}
    with sample_stream(CountingEnv, CountingPolicy, num_aggregation_workers=tree, **options) as stream:
        read_until(stream, lambda got: len(set(fresh(got[-20:], "obs")[:, 0])) == 2)
        kill(stream.workers.remote_workers()[0], signal.SIGSTOP)
        for _ in range(30):
            stream.next_batch(timeout=60)
        assert stream.stats()["num_worker_restarts"] == 0


@pytest.mark.parametrize("num_workers", [0, 2])
def test_bound_zero_gives_on_policy_batches_and_exact_episodes_with_next_step_envs(ray_cluster, num_workers):
    policy, env = CountingPolicy(), lambda: SyncVectorEnv([partial(CountingEnv, length) for length in (7, 23, 23, 23)])
    options = {"rollout_fragment_length": 10, "train_batch_size": 80, "broadcast_interval": 1, "max_policy_lag": 0}
    with sample_stream(env, policy, num_workers=num_workers, **options) as stream:
        batches = []
        for version in range(40):
            batches.append(stream.next_batch(timeout=60))
            assert set(batches[-1]["actions"]) == set(batches[-1]["weights_version"]) == {version}
            policy.action = version + 1
        stats = balanced(stream)
    assert_no_counted_step_repeats(batches)
    assert stats["num_steps_dropped"] < stats["num_steps_delivered"] / 2
    assert stats["episodes"] >= (fresh(batches, "terminateds") | fresh(batches, "truncateds")).sum()
    # An episode of n steps earns n (n + 1) / 2, and the means must be those of whole episodes.
    short = (23 - stats["episode_len_mean"]) / 16
    assert stats["episode_return_mean"] == pytest.approx(np.dot([short, 1 - short], [28, 276]))


@pytest.mark.parametrize("takes_credit", [False, True])
def test_a_worker_with_nothing_to_give_rests_between_requests_and_is_then_asked_for_little(takes_credit):
    demand = Pacer(0, 1000).demand(0, 0, needed=1000)
    pacer = WorkerPacer(10, takes_credit)
    for now in (0.0, 0.4):
        pacer.next_ask(demand, [], 0, 1)
        pacer.note_answer(Report(), 1, has_more=False, now=now)
    assert pacer.rest.seconds_left(0.4) == pytest.approx(0.05)
    assert pacer.next_ask(demand, [], 0, 1).grant == 10
    pacer.note_answer(Report(outstanding=Outstanding(10, 0, 10)), 1, has_more=False, now=0.41)
    assert pacer.rest.seconds_left(0.41) == 0
