"""The learner's process calls Ray only inside a session, and waits for Ray only in ways that can end."""

import threading
import traceback

import pytest
import ray

import headrace
from headrace.cluster.ray_session import RaySession, RayShutDownError, current_session
from headrace.cluster.waiting import call_result, wait_for_calls
from headrace.testing import CountingEnv, CountingPolicy
from tests.support import read_until

CALLS_INTO_RAY = [
    *((ray, name) for name in ("get", "put", "wait", "kill", "cancel", "get_actor", "nodes", "get_runtime_context")),
    (ray.actor.ActorClass, "_remote"),
    (ray.actor.ActorHandle, "_actor_method_call"),
]


@pytest.fixture
def unguarded_calls(ray_cluster, monkeypatch):
    """The stacks of the calls into Ray that a `ray.shutdown()` on another thread would not have waited for."""
    stacks = set()
    session = current_session()

    def watched(function):
        def call(*args, **kwargs):
            if threading.get_ident() not in session._threads_inside:
                stacks.add("".join(traceback.format_stack(limit=8)))
            return function(*args, **kwargs)

        return call

    for owner, name in CALLS_INTO_RAY:
        monkeypatch.setattr(owner, name, watched(getattr(owner, name)))
    return stacks


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"inference": "central", "transport": "ray"}, {"num_aggregation_workers": 1}], ids=["central", "tree"]
)
def test_every_call_of_a_streams_life_holds_off_a_shutdown(unguarded_calls, tmp_path, options):
    with headrace.sample_stream(CountingEnv, CountingPolicy(), num_workers=1, output=tmp_path, **options) as stream:
        stream.next_batch(timeout=120)
        stream.broadcast_new_weights()
        stream.workers.get_attr("spec")
        stream.workers.inference_servers()
        stream.evaluate(1).result(120)
        with current_session():
            ray.kill(stream.workers.remote_workers()[0])
        read_until(stream, lambda _: stream.stats()["num_worker_restarts"], seconds=120)
        stream.workers.resize(1)
        stream.save(tmp_path / "stream.zip")
    assert not unguarded_calls, "\n".join(unguarded_calls)
    ray.nodes()
    assert len(unguarded_calls) == 1


def test_a_session_that_has_ended_lets_no_thread_in():
    session = RaySession()
    with session:
        session.check()
    session.end()
    with pytest.raises(RayShutDownError, match="shut down"), session:
        pass


def test_a_wait_ends_with_its_calls_its_deadline_or_its_check(ray_cluster):
    def give_up():
        raise InterruptedError

    done = ray.put(7)
    never = ray.remote(resources={"nobody has this": 1})(lambda: None).remote()
    try:
        assert call_result(done, 0) == 7
        assert wait_for_calls([done, never], 0.25) == {done}
        with pytest.raises(ray.exceptions.GetTimeoutError):
            call_result(never, 0)
        with pytest.raises(InterruptedError):
            wait_for_calls([never], 3600, give_up)
    finally:
        ray.cancel(never)
