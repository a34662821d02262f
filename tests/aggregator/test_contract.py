"""The promises that SimpleAggregator and TreeAggregator both make on either transport, with a user's own actors."""

import asyncio
import gc
import inspect
import logging
import time
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest
import ray

from headrace import (
    Aggregator,
    HeadraceError,
    RolloutWorker,
    SampleTimeoutError,
    SimpleAggregator,
    TreeAggregator,
    WorkerError,
)
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving import calls
from headrace.aggregator.serving.calls import SampleRequest
from headrace.core.interfaces import ALL_WEIGHTS
from headrace.testing import CountingEnv, CountingPolicy
from headrace.weights.snapshot import Snapshotter
from tests.support import (
    Numbering,
    Workers,
    assert_in_order_without_gaps,
    assert_same,
    balanced,
    eventually,
    fresh,
    read_until,
)


@pytest.fixture(scope="module")
def actors(ray_cluster):
    made = [ray.remote(num_cpus=0)(Numbering).remote() for _ in range(3)]
    yield made
    for actor in made:
        ray.kill(actor)


@pytest.fixture
def simple(actors, transport):
    """Opens an aggregator on one actor for each dict of settings."""
    with ExitStack() as stack:

        def open_on(*settings, kind=SimpleAggregator, **options):
            ray.get([actor.configure.remote(i, **own) for i, (actor, own) in enumerate(zip(actors, settings))])  # noqa: B905
            return stack.enter_context(kind(Workers(actors[: len(settings)]), transport=transport, **options))

        yield open_on


@pytest.fixture(params=["simple", "tree"])
def either(request, simple):
    def open_on(*settings, **options):
        if request.param == "tree":
            options |= {"kind": TreeAggregator, "num_aggregation_workers": min(len(settings), 2)}
        return simple(*settings, **options)

    return open_on


def heard_from(count):
    return lambda batches: len(set(fresh(batches[-50:], "name").tolist())) == count


def test_the_defaults_are_those_of_the_contract():
    by_position = {
        "max_sample_requests_in_flight_per_worker": 2,
        "replay_proportion": 0.0,
        "replay_buffer_num_slots": 0,
        "train_batch_size": 500,
        "rollout_fragment_length": 50,
        "broadcast_interval": 5,
    }
    by_keyword = {
        "fragments_per_request": 1,
        "max_policy_lag": None,
        "deterministic": False,
        "seed": None,
        "max_queued_batches": 2,
        "sample_timeout_s": 180,
        "worker_start_timeout_s": 300,
        "max_worker_restarts": 5,
    }
    parameters = list(inspect.signature(SimpleAggregator).parameters.values())
    assert [(one.name, one.default) for one in parameters[1:7]] == list(by_position.items())
    assert list(vars(AggregatorConfig()).items())[:6] == list(by_position.items()), "TreeAggregator's order"
    assert {name: getattr(AggregatorConfig(), name) for name in by_keyword} == by_keyword


def test_leaving_the_loop_early_repeats_no_step_and_leaks_no_slot(either):
    stream = either({}, {"rows": 150}, train_batch_size=120, fragments_per_request=2)
    assert isinstance(stream, Aggregator)
    batches = read_until(stream, heard_from(2))
    for _ in range(30):
        batches += [next(stream.iter_train_batches()), next(iter(stream))]
        assert balanced(stream)["num_requests_in_flight"] <= 4
    assert {(batch.count, batch.unroll_length) for batch in batches} == {(150, 50)}
    assert_in_order_without_gaps(batches)
    stream.close()
    stats = balanced(stream)
    assert (stats["num_steps_delivered"], stats["num_steps_buffered"]) == (150 * len(batches), 0)
    assert (stats["replay_bytes"], stats["num_steps_replayed"]) == (0, 0)
    assert all(type(value) in (int, float) for value in stats.values())
    with pytest.raises(HeadraceError, match="closed"):
        stream.next_batch()


@pytest.mark.parametrize(("proportion", "share"), [(0.25, 0.2), (1, 0.5), (3, 0.75)])
def test_replay_takes_its_share_of_each_batch(either, proportion, share):
    stream = either({}, replay_proportion=proportion, replay_buffer_num_slots=30, train_batch_size=1000)
    batches = list(islice(stream, 25))
    assert all(abs(batch["replayed"].sum() - 1000 * share) <= 50 for batch in batches[5:])
    assert np.mean([batch["replayed"] for batch in batches[5:]]) == pytest.approx(share, abs=0.005)
    assert_in_order_without_gaps(batches)
    assert all((np.diff(batch.unrolls()["n"]) == 1).all() for batch in batches)
    stats = balanced(stream)
    assert stats["num_steps_replayed"] == sum(batch["replayed"].sum() for batch in batches)
    # 30 fragments of 50 rows of three int64, and about a kilobyte of objects for each.
    assert 30 * (50 * 24 + 500) < stats["replay_bytes"] < 30 * (50 * 24 + 1500)


def test_new_weights_reach_every_worker_once_and_the_stamp_is_true(either, actors):
    stream = either({}, {"sleep": 0.03}, train_batch_size=100, broadcast_interval=10**6)
    batches = []
    for version in range(1, 4):
        stream.workers.weight = version
        stream.broadcast_new_weights()
        stream.workers.weight = -99  # The broadcast took a snapshot.
        waiting = {0, 1}
        while waiting:
            batches.append(stream.next_batch(timeout=60))
            waiting -= set(batches[-1]["name"][batches[-1]["actions"] == version].tolist())
    assert fresh(batches, "actions").tolist() == fresh(batches, "weights_version").tolist()
    received = [report[1] for report in ray.get([actor.report.remote() for actor in actors[:2]])]
    assert all(own in ([0, 1, 2, 3], [1, 2, 3]) for own in received)
    assert stream.stats()["num_weight_syncs"] == sum(map(len, received))


def test_a_broadcast_is_due_after_fragments_are_taken_not_prefetched(simple):
    stream = simple({"rows": 100}, train_batch_size=50, broadcast_interval=3)
    eventually(lambda: stream.stats()["num_steps_sampled"] >= 100)
    due = []
    for _ in range(6):
        assert len(list(stream.iter_train_batches(max_yield=1))) in (1, 2)
        due.append((stream.stats()["num_steps_delivered"] > 200) == stream.should_broadcast())
    assert all(due)
    assert stream.stats()["weights_version"] == 0
    stream.next_batch()
    assert (stream.stats()["weights_version"], stream.should_broadcast()) == (1, False)


def test_a_failed_set_weights_raises(either):
    stream = either({})
    stream.workers.weight = -1
    with pytest.raises(WorkerError, match=r"(?s)worker 1 .*set_weights.*a negative weight"):
        read_until(stream, lambda _: False)


def test_sampling_stops_with_the_reader(either, actors):
    stream = either({}, train_batch_size=100)
    list(islice(stream, 5))
    eventually(lambda: stream.stats()["num_steps_buffered"] >= 200)
    for _ in range(20):  # In each round the stream's thread gets a turn, and the actor serves all that it was asked.
        stream.reset(actors[:1])
        sampled, _ = ray.get(actors[0].report.remote())
    # Two queued batches, two on their way from an aggregation actor, and two fragments in flight.
    assert sampled <= 500 + 200 + 200 + 100


def test_kept_batches_stay_as_they_are_and_pin_nothing_in_ray(either, actors):
    stream = either({"width": 8000}, train_batch_size=100)
    kept = list(islice(stream, 5))
    copies = [batch.copy() for batch in kept]
    assert_in_order_without_gaps(kept + list(islice(stream, 40)))
    stream.close()
    for batch, copy in zip(kept, copies, strict=True):
        assert_same(dict(batch), dict(copy))
        assert all(column.flags.writeable for column in batch.values())
    gc.collect()
    # Without its dashboard, Ray has no public count of the objects that a process holds.
    refs = ray._private.worker.global_worker.core_worker.get_all_reference_counts
    eventually(lambda: len(refs()) < len(kept) + len(actors))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda columns: columns | {"n": columns["n"][:-1]}, "'n' has 49 rows"),
        (lambda columns: columns | {"n": columns["n"] * 0.5} if columns["n"][0] else columns, "'n' has rows of float"),
    ],
)
def test_a_bad_fragment_names_the_worker_and_the_column(either, spoil, message):
    stream = either({"spoil": spoil})
    with pytest.raises(WorkerError, match=f"(?s)worker 1 .*{message}"):
        read_until(stream, lambda _: False)
    balanced(stream)


def test_workers_whose_columns_differ_are_refused(either):
    stream = either({}, {"width": 3})
    with pytest.raises(WorkerError, match=r"worker \d .*'obs' is (new|missing)"):
        read_until(stream, lambda _: False)


@pytest.mark.parametrize("bound", [0, 2])
def test_no_fresh_row_older_than_the_bound_is_delivered(either, bound):
    options = {"replay_proportion": 1, "replay_buffer_num_slots": 20, "broadcast_interval": 1}
    stream = either({}, {"sleep": 0.005}, max_policy_lag=bound, train_batch_size=200, **options)
    batches = []

    def take(timeout):
        stream.workers.weight = stream.stats()["weights_version"] + 1
        batches.append(stream.next_batch(timeout=timeout))
        assert batches[-1].count == 200
        assert (fresh(batches[-1:], "actions") >= stream.stats()["weights_version"] - bound).all()

    def buffered():
        return stream.stats()["num_steps_buffered"]

    for step in range(40):
        take(60)
        if step % 5:
            continue
        # Has steps on their way, and then makes them old sooner than pacing could expect.
        while not buffered():
            try:
                take(0)
            except SampleTimeoutError:  # The stream goes on with the batch that was asked for.
                eventually(buffered)
        before = stream.stats()
        for _ in range(3):
            stream.workers.weight = stream.stats()["weights_version"] + 1
            stream.broadcast_new_weights()
        assert stream.stats()["num_steps_dropped"] >= before["num_steps_dropped"] + before["num_steps_buffered"]
    stats = balanced(stream)
    assert stats["policy_lag_max"] <= bound
    assert np.mean([batch["replayed"] for batch in batches[10:]]) == pytest.approx(0.5, abs=0.1)
    assert len(set(zip(fresh(batches, "name"), fresh(batches, "n"), strict=True))) == stats["num_steps_delivered"]


@pytest.mark.parametrize("bound", [0, 1])
def test_no_step_is_replayed_that_was_not_delivered_fresh(either, bound):
    options = {"replay_proportion": 1, "replay_buffer_num_slots": 20, "broadcast_interval": 1}
    stream = either({"rows": 350}, {"rows": 150}, max_policy_lag=bound, train_batch_size=200, **options)
    batches = []
    for step in range(40):
        batches.append(stream.next_batch(timeout=60))
        if step % 3 == 0:
            stream.broadcast_new_weights()
    assert stream.stats()["num_steps_dropped"] > 0
    assert_replayed_only_after_fresh(batches)


def test_a_resumed_stream_replays_no_step_that_was_still_on_its_way(either, tmp_path):
    options = {"replay_proportion": 3, "replay_buffer_num_slots": 6, "train_batch_size": 200}
    with either({"rows": 150}, **options) as stream:
        batches = list(islice(stream, 20))
        eventually(lambda: stream.stats()["num_steps_buffered"] >= 100)
        stream.save(tmp_path / "state")
    stream = either(
        {"sleep": 0.01, "spoil": lambda c: c | {"name": c["name"] + 5}}, resume_from=tmp_path / "state", **options
    )
    assert_replayed_only_after_fresh(batches + list(islice(stream, 6)))


def assert_replayed_only_after_fresh(batches):
    seen = set()
    for batch in batches:
        for name, number, replayed in zip(batch["name"], batch["n"], batch["replayed"], strict=True):
            assert ((name, number) in seen) == replayed
            seen.add((name, number))
    assert sum(batch["replayed"].sum() for batch in batches) > 1000


def test_a_worker_that_is_always_too_old_is_named(simple, caplog):
    stream = simple({}, {"sleep": 0.2}, max_policy_lag=8, broadcast_interval=1, train_batch_size=50)
    with caplog.at_level(logging.WARNING, "headrace"):
        read_until(stream, lambda _: "worker 2" in caplog.text)
    assert "max_policy_lag" in caplog.text
    assert "worker 1" not in caplog.text


def test_a_deterministic_run_repeats_whatever_the_timing(either):
    def run(*jitters):
        options = {"replay_proportion": 0.5, "replay_buffer_num_slots": 12, "broadcast_interval": 2}
        settings = [{"jitter": jitter} for jitter in jitters[1:]]
        with either(*settings, deterministic=True, seed=3, train_batch_size=150, max_policy_lag=3, **options) as stream:
            batches = []
            for step in range(15):
                stream.workers.weight = step
                batches += [dict(batch) for batch in [stream.next_batch(), *stream.iter_train_batches(2)]]
                time.sleep(jitters[0] * np.random.default_rng().random())
            assert stream.stats()["num_requests_in_flight"] > 0
            return batches

    first = run(0.0, 0.02, 0.0, 0.005)
    assert_same(first, run(0.03, 0.0, 0.02, 0.0))
    assert any(batch["replayed"].any() for batch in first)
    assert first[-1]["weights_version"].max() > 5


def test_a_timeout_names_who_is_awaited_and_a_later_call_succeeds(either):
    stream = either({"sleep": 0.7}, train_batch_size=50)
    with pytest.raises(SampleTimeoutError, match="Waiting for worker 1") as raised:
        stream.next_batch(timeout=0.05)
    assert isinstance(raised.value, TimeoutError)
    assert stream.next_batch(timeout=60)["n"][0] == 0


def test_reset_changes_the_workers_in_both_directions(either, actors):
    stream = either({"sleep": 0.002}, {"sleep": 0.002}, train_batch_size=100, broadcast_interval=10**6)
    ray.get(actors[2].configure.remote(2, sleep=0.002))
    batches = read_until(stream, heard_from(2))
    stream.workers.weight = 7
    stream.broadcast_new_weights()
    stream.reset(actors[1:])
    batches += read_until(stream, lambda got: len(got) > 50 and set(fresh(got[-30:], "name").tolist()) == {1, 2})
    assert set(fresh(batches, "actions")[fresh(batches, "name") == 2].tolist()) == {7}
    assert_in_order_without_gaps(batches)
    assert stream.stats()["num_workers"] == 2
    assert ray.get(actors[0].report.remote())[0] > 0, "an aggregator never kills workers that it was given"


def test_a_resumed_aggregator_has_the_replay_counters_and_version(either, tmp_path):
    options = {"replay_proportion": 1, "replay_buffer_num_slots": 12, "train_batch_size": 200}
    with either({"width": 500}, **options) as stream:
        list(islice(stream, 20))
        stream.save(tmp_path / "state")
        before = stream.stats()
    stream = either(
        {"width": 500, "spoil": lambda c: c | {"name": c["name"] + 5}}, resume_from=tmp_path / "state", **options
    )
    for name in ("num_steps_delivered", "num_steps_replayed", "weights_version", "replay_bytes"):
        assert balanced(stream)[name] == before[name]
    batch = stream.next_batch()
    assert batch["name"][batch["replayed"]][:50].tolist() == [0] * 50
    assert set(fresh([batch], "weights_version").tolist()) == {before["weights_version"]}


def test_a_request_that_outlives_its_aggregator_samples_nothing(simple, actors):
    with simple({}) as stream:
        stream.next_batch()
        (token,) = ray.get(actors[0].__ray_call__.remote(lambda _: list(calls._sessions)))
    late = SampleRequest("worker 0", token, Snapshotter().take({ALL_WEIGHTS: {"action": 99}}, 99))
    before = ray.get(actors[0].report.remote())
    ray.get(actors[0].__ray_call__.remote(late))
    assert ray.get(actors[0].report.remote()) == before
    with simple({}) as stream:
        batches = [stream.next_batch()]
        ray.get(actors[0].__ray_call__.remote(late))
        batches += islice(stream, 5)
    assert_in_order_without_gaps(batches)
    assert set(fresh(batches, "actions").tolist()) == {0}


def test_an_aggregator_whose_actor_is_taken_over_says_so(simple, actors):
    first = simple({})
    first.next_batch()
    with SimpleAggregator(Workers(actors[:1])) as second:
        second.next_batch()
        with pytest.raises(WorkerError, match="now serves another aggregator"):
            list(islice(first, 20))


def test_a_users_dead_actor_is_dropped_and_losing_the_last_raises(ray_cluster, transport, caplog):
    mortals = [ray.remote(num_cpus=0)(Numbering).remote(name) for name in range(2)]
    with SimpleAggregator(Workers(mortals), transport=transport) as stream:
        batches = read_until(stream, heard_from(2))
        ray.kill(mortals[0])
        batches += read_until(stream, lambda _: stream.stats()["num_workers"] == 1)
        assert "without worker 1" in caplog.text
        assert_in_order_without_gaps(batches)
        ray.kill(mortals[1])
        with pytest.raises(WorkerError, match=r"(?s)worker 2 .*last worker"):
            read_until(stream, lambda _: False)


class Asynchronous(Numbering):
    async def sample(self):
        columns = Numbering.sample(self)
        await asyncio.sleep(0.01 * (self.sampled // self.rows % 2))  # A second call at once would overtake it.
        return columns


@pytest.mark.parametrize("cls", [Numbering, Asynchronous])
def test_an_actor_that_runs_calls_side_by_side_keeps_its_order_and_stamps(ray_cluster, cls):
    actor = ray.remote(num_cpus=0, max_concurrency=4)(cls).remote(jitter=0.004)
    with SimpleAggregator(Workers([actor]), train_batch_size=50, broadcast_interval=1) as stream:
        batches = []
        for _ in range(40):
            stream.workers.weight = stream.stats()["weights_version"] + 1
            batches.append(stream.next_batch())
    assert_in_order_without_gaps(batches)
    assert fresh(batches, "actions").tolist() == fresh(batches, "weights_version").tolist()


class Forwarding:
    """Answers for whatever a RolloutWorker has, as a wrapper does."""

    def __init__(self):
        self.inner = RolloutWorker(CountingEnv, CountingPolicy)

    def sample(self):
        return {"obs": self.inner.sample()["obs"]}

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)


def test_objects_that_meet_the_protocols_work_whatever_else_they_have(ray_cluster):
    class Fleet(NamedTuple):  # It has a `_replace`, as all named tuples do.
        actors: list
        num_envs_per_worker: str = "some"

        def local_worker(self):
            return Mock(get_weights=lambda: {"action": 1})  # It has every attribute.

        def remote_workers(self):
            return self.actors

    fleet = Fleet([ray.remote(num_cpus=0)(Forwarding).remote() for _ in range(2)])
    with SimpleAggregator(fleet) as stream:
        read_until(stream, lambda got: len(set(fresh(got[-20:], "obs")[:, 0])) == 2)
        ray.kill(fleet.actors[0])
        read_until(stream, lambda _: stream.stats()["num_workers"] == 1)
        assert set(read_until(stream, lambda got: len(got) > 10)[-1]) == {"obs", "weights_version", "replayed"}
