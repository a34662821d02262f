"""A lag bound does not choose the data. The whole queue runs here on simulated workers and time, without Ray."""

from collections import Counter, deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import SampleBatch
from headrace.aggregator.batch_queue import BatchQueue
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.decoding import decode
from headrace.aggregator.ledger import Ledger
from headrace.aggregator.pacing import Schedule
from headrace.aggregator.serving.packing import Packer
from headrace.aggregator.serving.session import WorkerSession, WorkerStart
from headrace.aggregator.sources.worker_pacing import WorkerPacer
from headrace.core.codec.items import NEVER_STALE
from headrace.core.interfaces import FleetSpec, Produced, ProducerOwner, UnderWay
from headrace.core.report import Report
from headrace.core.size_forecast import SizeForecast
from headrace.weights.snapshot import LearnersChannel
from tests.support import fresh

SHORT, LONG = 10, 100


class Simulated(ProducerOwner):
    def as_producer(self):
        return self

    def begin(self, run, timestep):
        pass

    def load(self, parts, version):
        self.version = version

    def wait_for_storage(self, timeout_s):
        return None

    def under_way(self):
        return None


class Episodic(Simulated):
    """Its envs take 20 steps a request. One episode in five is long."""

    def __init__(self, num_envs, seed):
        self.num_envs, self.random = num_envs, np.random.default_rng(seed)
        self.playing, self.begun, self.sizes = [], [], SizeForecast()

    def produce(self, allowance):
        may_begin, ended = allowance.may_begin, []
        for _ in range(20):
            while may_begin and len(self.playing) < self.num_envs:
                may_begin -= 1
                self.begun.append(LONG if self.random.random() < 0.2 else SHORT)
                self.playing.append((self.begun[-1], []))
            for _, versions in self.playing:
                versions.append(self.version)
            ended += [versions for length, versions in self.playing if len(versions) == length]
            self.playing = [(length, versions) for length, versions in self.playing if len(versions) < length]
        self.sizes.note((len(versions), len(versions)) for versions in ended)
        if not ended:
            return []
        return [Produced(SampleBatch({"weights_version": np.concatenate(ended)}, lengths=list(map(len, ended))))]

    def under_way(self):
        oldest = min((versions[0] for _, versions in self.playing), default=NEVER_STALE)
        expected = self.sizes.expected([len(versions) for _, versions in self.playing])
        return UnderWay(len(self.begun), len(self.playing), expected, self.sizes.mean(), oldest)


class Unrolling(Simulated):
    """Each row names its env."""

    def __init__(self, first_env, num_envs):
        self.envs = np.arange(first_env, first_env + num_envs)

    def produce(self, allowance):
        return [Produced(SampleBatch({"env": self.envs.repeat(10)}, unroll_length=10))]


@pytest.mark.parametrize("is_delivered", [False, True])
def test_nothing_is_begun_after_the_last_batch_of_a_version_however_small_that_was(is_delivered):
    config = AggregatorConfig(max_policy_lag=0, broadcast_interval=1, train_batch_size=100)
    queue = BatchQueue(config, Ledger(), 0, steps_per_version=190)
    assert queue.demand(False).allowed == 190
    queue.absorb(Report([Packer("", 1).pack(SampleBatch({"n": np.arange(100)}, lengths=[100]), 0)]))
    queued = queue.plan(lambda: NEVER_STALE)
    if is_delivered:
        queued.batch = decode(queued.plan.items)
        queue.deliver(0)
    assert queue.demand(False).allowed == 0


def run(workers, num_batches, slowness=(1, 1.7, 2.9), own_gap=None, **options):
    """As an engine with its source does. Worker i takes `slowness[i]` for a request, and the learner no time."""
    config, weights = AggregatorConfig(seed=0, **options), LearnersChannel()
    whole_episodes = isinstance(workers[0], Episodic)
    own_pace = not whole_episodes and workers[0].under_way() is not None
    spec = FleetSpec(len(getattr(workers[0], "envs", [0])), 10, whole_episodes=whole_episodes, steps_as_ready=own_pace)
    queue = BatchQueue(config, Ledger(), 0, config.steps_per_version(spec), own_pace)
    weights.publish(weights.prepare({}, 0, None))
    sessions = [
        WorkerSession(worker, str(index), config, WorkerStart(index, 0, 0)) for index, worker in enumerate(workers)
    ]
    loads = {session: WorkerPacer(config.steps_per_permit(spec), session.takes_credit) for session in sessions}
    in_flight, turns, now, batches = {}, deque(sessions), 0.0, []

    def asks(session):
        return [in_flight[session][1]] if session in in_flight else []

    while len(batches) < num_batches:
        if queued := queue.plan(lambda: min(load.oldest(asks(session)) for session, load in loads.items())):
            queued.batch = decode(queued.plan.items)
            batches.append(queue.deliver(0).batch)
            assert fresh(batches[-1:], "weights_version").min() >= queue.version - config.max_policy_lag
            if len(batches) % own_gap == 0 if own_gap else queue.is_broadcast_due:
                weights.publish(weights.prepare({}, queue.version + 1, None))
                queue.advance(queue.version + 1)
            continue
        for session in [session for session in turns if session not in in_flight]:
            coming = sum(load.coming(asks(other)) for other, load in loads.items())
            if ask := loads[session].next_ask(queue.demand(True), [], coming, len(sessions)):
                session.weights = weights
                in_flight[session] = now + slowness[int(session.name)], ask, session.serve(Report(), None, ask)
                turns.remove(session)
                turns.append(session)
        assert in_flight and now < 1e5, "the stream has stalled"
        session = min(in_flight, key=lambda session: in_flight[session][0])
        now, _, answer = in_flight.pop(session)
        assert not answer.failures
        loads[session].note_answer(answer, 1, False, now)
        queue.absorb(answer)
    return batches, queue.stats()


def lengths_in(batches):
    return Counter(length for batch in batches for length in np.diff(batch.offsets).tolist())


@settings(max_examples=25)
@given(
    st.integers(0, 2),
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(1, 16),
    st.integers(20, 600),
    st.integers(0, 99),
)
def test_with_the_streams_own_broadcasts_no_episode_is_dropped_or_torn(bound, interval, count, num_envs, size, seed):
    workers = [Episodic(num_envs, [seed, index]) for index in range(count)]
    batches, stats = run(workers, 30, max_policy_lag=bound, broadcast_interval=interval, train_batch_size=size)
    assert stats["num_steps_dropped"] == 0
    assert set(lengths_in(batches)) <= {SHORT, LONG}
    assert all(batch.count >= size for batch in batches)


@pytest.mark.parametrize("bound", [0, 1, 2])
@pytest.mark.parametrize("own_gap", [None, 1, 3])
def test_long_episodes_get_their_share_and_batches_stay_near_their_size(bound, own_gap):
    workers = [Episodic(16, seed) for seed in range(2)]
    batches, stats = run(workers, 150, own_gap=own_gap, max_policy_lag=bound, broadcast_interval=1)
    delivered, begun = lengths_in(batches), [length for worker in workers for length in worker.begun]
    assert delivered[LONG] / delivered.total() == pytest.approx(begun.count(LONG) / len(begun), abs=0.005)
    assert stats["num_steps_dropped"] <= 0.01 * stats["num_steps_sampled"]
    assert np.mean([batch.count for batch in batches[-100:]]) < 1.3 * 500


@pytest.mark.parametrize(("bound", "size", "ceiling"), [(0, 300, 320), (0, 100, 110), (1, 150, 150)])
def test_a_ceiling_drops_long_episodes_no_more_often_than_short_ones(bound, size, ceiling):
    workers = [Episodic(16, seed) for seed in range(2)]
    options = {"max_policy_lag": bound, "train_batch_size": size, "max_train_batch_size": ceiling}
    batches, stats = run(workers, 1000, broadcast_interval=1, **options)
    delivered, begun = lengths_in(batches), [length for worker in workers for length in worker.begun]
    assert max(batch.count for batch in batches) <= ceiling
    assert stats["num_steps_dropped"] > 0
    assert delivered[LONG] / delivered.total() == pytest.approx(begun.count(LONG) / len(begun), abs=0.02)


@pytest.mark.parametrize(
    ("bound", "num_workers", "num_envs"), [(0, 1, 16), (1, 1, 32), (0, 2, 8), (0, 3, 4), (1, 2, 8), (2, 3, 16)]
)
def test_no_env_or_worker_loses_more_unrolls_than_another(bound, num_workers, num_envs):
    workers = [Unrolling(index * num_envs, num_envs) for index in range(num_workers)]
    batches, _ = run(workers, 400, max_policy_lag=bound, broadcast_interval=1, train_batch_size=100)
    assert {batch.count for batch in batches} == {100}
    rows = np.bincount(np.concatenate([batch["env"] for batch in batches]), minlength=num_workers * num_envs)
    by_worker = rows.reshape(num_workers, num_envs)
    assert (by_worker.min(axis=1) > 0.75 * by_worker.mean(axis=1)).all()
    # Without drops a slower worker gives fewer steps, but only as many fewer as it samples.
    assert by_worker.sum(axis=1).min() > (0.85 if bound == 0 else 0.3) * by_worker.sum(axis=1).mean()


def test_replay_goes_on_where_every_batch_is_chosen_at_random():
    options = {"replay_proportion": 1, "replay_buffer_num_slots": 9, "broadcast_interval": 1, "train_batch_size": 100}
    batches, _ = run([Unrolling(0, 16)], 20, max_policy_lag=0, **options)
    assert [batch["replayed"].sum() for batch in batches[10:]] == [50] * 10


def test_the_schedule_learns_a_habit_and_forgets_it():
    schedule = Schedule(broadcast_interval=4)
    assert schedule.predict([2]) == (0, False)
    assert schedule.predict([2, 2, 1]) == (1, False)
    assert schedule.predict([2, 2]) == (0, True)
    for _ in range(3):
        schedule.note_delivery(2)
    assert schedule.predict([2]) == (0, False), "a caller that lets a broadcast pass may never make one"
    schedule.note_broadcast()
    assert schedule.predict([2, 2]) == (0, False)
    assert schedule.predict([2, 2, 2]) == (0, True)
    for _ in range(8):
        schedule.note_delivery(4)
        schedule.note_broadcast()
    assert schedule.predict([4]) == (0, True)


def test_a_worker_straggles_only_while_it_is_far_slower_than_the_others():
    pacer = WorkerPacer(100, takes_credit=False)
    pacer.note_request(now=0)
    assert not pacer.straggles(usual_s=1, now=4)
    assert pacer.straggles(usual_s=1, now=5)
    pacer.note_answer(Report(), 1, has_more=True, now=6)
    assert pacer.straggles(usual_s=1, now=6)
    pacer.note_answer(Report(), 1, has_more=False, now=7)
    assert not pacer.straggles(usual_s=1, now=99)
