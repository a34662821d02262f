"""Requests over the local channel, and word of new weights, without Ray."""

import pickle
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest

from headrace.cluster.channel import Connection
from headrace.weights.snapshot import Snapshotter
from headrace.workers.inference import link
from headrace.workers.inference.batcher import Batcher
from headrace.workers.inference.local import LocalCaller, LocalInbox
from headrace.workers.inference.manager import ServerManager
from headrace.workers.inference.subscription import Subscription
from tests.support import eventually


class Server(ExitStack):
    """Answers each request with the pickle of itself."""

    def __init__(self, num_callers=1, max_wait_s=60):
        super().__init__()
        self.passes, self.may_run = [], threading.Event()
        self.may_run.set()
        self.inbox = LocalInbox(lambda message: (1, bytes(message)), pickle.dumps)
        self.batcher = Batcher(self.run, 1024, num_callers, max_wait_s, 1024, self.inbox)
        self.callback(self.batcher.close)

    def run(self, jobs):
        self.passes.append(sorted(job.request[:8] for job in jobs))
        self.may_run.wait(60)

    def caller(self):
        caller = LocalCaller(self.inbox.address)
        self.callback(caller.close)
        return lambda request, timeout_s=30: pickle.loads(caller.call(request, timeout_s))


def test_a_call_from_another_thread_wakes_a_server_that_waits_on_the_channel(monkeypatch):
    monkeypatch.setattr("headrace.workers.inference.batcher._IDLE_S", 600)
    with Server(num_callers=2) as server, ThreadPoolExecutor(1) as thread:
        local = thread.submit(server.caller(), b"local")
        eventually(lambda: server.batcher._queue and server.batcher._polling)
        server.batcher.submit(1, b"ray", 10)
        assert local.result() == b"local"
    assert server.passes == [[b"local", b"ray"]]


def test_half_a_request_and_an_unread_answer_hold_up_nobody():
    with Server() as server, socket.socket(socket.AF_UNIX) as stuck:
        stuck.connect(server.inbox.address.name)
        stuck.sendall(server.inbox.address.secret + struct.pack("<Q", 100) + b"half")
        deaf = Connection.to(server.inbox.address)
        server.callback(deaf.close)
        deaf.send(b"x" * 20_000_000)
        eventually(lambda: server.passes)
        assert server.caller()(b"whole") == b"whole"
    assert server.passes == [[b"x" * 8], [b"whole"]]


def test_a_caller_who_came_during_a_pass_is_waited_for_again():
    with Server(num_callers=2) as server:
        server.batcher._expected = 1
        first, second = (Connection.to(server.inbox.address) for _ in range(2))
        server.callback(first.close), server.callback(second.close)
        eventually(lambda: len(server.inbox._listener.connections) == 3)
        server.may_run.clear()
        first.send(b"1")
        eventually(lambda: server.passes)
        second.send(b"2")
        server.may_run.set()
        eventually(first.receive)
        first.send(b"3")
        eventually(second.receive)
    assert server.passes == [[b"1"], [b"2", b"3"]]


def test_closing_fails_a_waiting_call_and_hangs_up():
    with Server(num_callers=2) as server, ThreadPoolExecutor(1) as thread:
        call = server.caller()
        waiting = thread.submit(call, b"alone")
        eventually(lambda: server.batcher._queue)
        server.batcher.close()
        assert "while this call waited" in waiting.result().traceback
        with pytest.raises(EOFError):
            call(b"later", 5)


def test_the_answer_to_an_interrupted_call_is_never_taken_for_the_next(monkeypatch):
    manager, actor = ServerManager(None), mock.Mock()
    actor.answer.remote = pickle.dumps
    monkeypatch.setattr(link.ray, "get_actor", lambda *_: manager)
    monkeypatch.setattr(link.ray, "get", lambda ref, timeout: ref)
    monkeypatch.setattr(link.ray, "is_initialized", lambda: True)
    monkeypatch.setattr(link, "this_node", lambda: "here")
    with Server() as server:
        manager.start_servers(["a"], lambda *_: actor, 0)
        manager.ready("a", 0, "here", server.inbox.address)
        own = link.Link(link.ServerNames("", ("a",), 30, 30), "a")
        assert own.send(b"first") == b"first"
        own._local._readable = mock.Mock(poll=mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            own.send(b"cut off")
        assert [own.send(request) for request in (b"next", b"last")] == [b"next", b"last"]
        own._local.close()
    assert [b"last"] in server.passes and [b"next"] not in server.passes


@pytest.mark.parametrize(("reachable", "calls"), [(True, 3), (False, 12)])
def test_a_server_asks_for_weights_only_after_a_broadcast_if_it_can_hear_of_one(reachable, calls, monkeypatch):
    if not reachable:
        monkeypatch.setattr(Connection, "to", mock.Mock(side_effect=ConnectionRefusedError))
    manager, snapshotter = ServerManager(None), Snapshotter()
    manager.newer_than = mock.create_autospec(manager.newer_than, side_effect=manager.newer_than)
    monkeypatch.setattr(link.ray, "get", lambda ref, timeout: ref)
    subscription = Subscription(mock.Mock(**{"watch.remote": manager.watch}), 60, use_channel=True)
    for version in range(3):
        parts = {("spec", "p"): None, ("weights", "p"): 10 * version, ("version", "p"): version}
        manager.publish(snapshotter.take(parts, version))
        for _ in range(4):
            subscription.refresh(unless_within_s=3600 if reachable else 0)
            assert subscription.update("p", "p", None) == (version, version, 10 * version)
    subscription.close()
    manager.close()
    assert manager.newer_than.call_count == calls
