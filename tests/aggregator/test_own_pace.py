"""Workers whose envs step at their own pace: an unroll outlasts a request, and an answer may hold nothing."""

import logging
import time
from functools import partial

import numpy as np
import pytest

import headrace
from headrace import SampleBatch
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.credit import UNBOUNDED, Ask
from headrace.aggregator.serving.session import WorkerSession, WorkerStart
from headrace.aggregator.sources.source import Demand
from headrace.aggregator.sources.worker_pacing import WorkerPacer
from headrace.core.codec.items import NEVER_STALE
from headrace.core.interfaces import FleetOwner, FleetSpec, Member, Produced, UnderWay
from headrace.core.report import Report
from tests.aggregator.test_fair_bound import Simulated, run
from tests.support import Workers, balanced

LENGTH = 10


class OwnPace(Simulated):
    """Env `i` takes `ticks[i]` requests for an unroll. Its rows name it by that number. Without envs, all wait."""

    def __init__(self, ticks, tick_s=0.0):
        self.envs, self.tick_s = ticks, tick_s
        self.free, self.open, self.begun, self.version = list(range(len(ticks))), {}, [], 0

    def begin(self, run, timestep):
        self.__init__(self.envs, self.tick_s)

    def produce(self, allowance):
        for env in self.free[: allowance.may_begin]:
            self.free.remove(env)
            self.open[env] = []
            self.begun.append(env)
        time.sleep(self.tick_s)
        for versions in self.open.values():
            versions.append(self.version)
        ended = [env for env, versions in self.open.items() if len(versions) == self.envs[env]]
        self.free += ended
        columns = {
            "ticks": np.array([self.envs[env] for env in ended], int).repeat(LENGTH),
            "weights_version": np.array([self.open.pop(env)[0] for env in ended], int).repeat(LENGTH),
        }
        return [Produced(SampleBatch(columns, unroll_length=LENGTH))]

    def under_way(self):
        oldest = min((versions[0] for versions in self.open.values()), default=NEVER_STALE)
        return UnderWay(len(self.begun), len(self.open), len(self.open) * LENGTH, LENGTH, oldest)


FLEETS = {
    "one slow env": [[1] * 7 + [20]] * 2,
    "a slow worker": [[1] * 8, [15] * 4],
    "all speeds": [[1, 2, 3, 5, 8, 13, 21, 34]] * 3,
    "a worker whose envs all wait": [[1, 1, 1, 6], []],
}


@pytest.mark.parametrize("bound", [0, 1, 2])
@pytest.mark.parametrize("fleet", FLEETS)
@pytest.mark.parametrize(("size", "own_gap"), [(40, None), (95, 1)])
def test_batches_keep_their_size_and_no_unroll_is_dropped_however_slow_its_env(bound, fleet, size, own_gap):
    workers = [OwnPace(ticks) for ticks in FLEETS[fleet]]
    batches, stats = run(workers, 50, own_gap=own_gap, max_policy_lag=bound, train_batch_size=size)
    assert {batch.count for batch in batches} == {-(-size // LENGTH) * LENGTH}
    assert stats["num_steps_dropped"] == 0
    assert max(batch["ticks"].max() for batch in batches) == max(max(ticks, default=0) for ticks in FLEETS[fleet])


def session_of(worker, **options):
    return WorkerSession(worker, "worker", AggregatorConfig(**options), WorkerStart(1, 0, 0))


def test_a_worker_with_work_under_way_gets_no_rest_and_keeps_no_credit_that_it_cannot_use():
    session, pacer = session_of(OwnPace([100]), max_policy_lag=0), WorkerPacer(LENGTH, takes_credit=True)
    outstanding = []
    for now in range(5):
        ask = pacer.next_ask(Demand(3 * LENGTH, 0, 0, 1), [], pacer.coming([]), 1) or Ask(0)
        pacer.note_answer(session.serve(Report(), None, ask), 1, False, now)
        assert pacer.rest.seconds_left(now) == 0
        outstanding.append(pacer.coming([]))
    assert outstanding == [3 * LENGTH, *[LENGTH] * 4]


def test_empty_waits_do_not_add_up_within_a_request():
    worker = OwnPace([1000], tick_s=0.3)
    session_of(worker, fragments_per_request=20).serve(Report(), None, UNBOUNDED)
    assert len(worker.open[0]) <= 2


class OwnPaceFleet(Workers, FleetOwner):
    def __init__(self, actors=(), inline=None):
        super().__init__(actors)
        self.inline, self.all = inline, tuple(Member(index, actor) for index, actor in enumerate(actors, 1))
        self.spec = FleetSpec(4, LENGTH, has_actors=not inline, sets_unroll_length=True, steps_as_ready=True)

    def as_fleet(self):
        return self

    def members(self):
        return self.all

    def inline_worker(self):
        return self.inline

    def subscribe(self, listener, limits):
        return lambda: None


def test_a_worker_in_this_process_is_waited_for(caplog):
    check_every_bound(partial(headrace.SimpleAggregator, OwnPaceFleet(inline=OwnPace([1, 1, 2, 9]))), caplog)


@pytest.mark.slow
def test_actors_are_waited_for_and_no_empty_answer_is_taken_for_a_fault(ray_cluster, caplog):
    import ray

    actors = [ray.remote(OwnPace).remote(ticks, 0.002) for ticks in ([1, 1, 2, 9], [], [5, 12])]
    try:
        check_every_bound(partial(headrace.SimpleAggregator, OwnPaceFleet(actors)), caplog)
        check_every_bound(partial(headrace.TreeAggregator, OwnPaceFleet(actors), num_aggregation_workers=2), caplog)
    finally:
        for actor in actors:
            ray.kill(actor)


def check_every_bound(open_stream, caplog):
    for bound in (0, 1, 2):
        with open_stream(max_policy_lag=bound, train_batch_size=60, broadcast_interval=3) as stream:
            batches = []
            while len(batches) < 30 or max(batch["ticks"].max() for batch in batches) < 9:
                batches.append(stream.next_batch(timeout=90))
                if stream.should_broadcast():
                    stream.broadcast_new_weights()
            stats = balanced(stream)
        assert {batch.count for batch in batches} == {60}
        assert stats["weights_version"] == len(batches) // 2
        assert stats["num_steps_dropped"] == 0
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
