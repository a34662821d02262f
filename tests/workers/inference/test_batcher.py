"""When a pass starts, and requests over the local channel, without Ray."""

import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest

from headrace import WorkerError
from headrace.cluster.channel import Connection, Listener
from headrace.weights.relay import ActorName
from headrace.workers.inference import link, messages
from headrace.workers.inference.batcher import Batcher
from headrace.workers.inference.forward_pass import Output, Query
from headrace.workers.inference.stream_server import ChannelInbox
from tests.support import eventually


def query_of(request):
    return Query(None, True, None, 1, bytes(request), (), None, None)


def echoed(answer):
    return messages.read_answer(answer, "server")[1].tobytes()


class Server(ExitStack):
    """Answers each request with its own bytes. By its clock each pass takes `pass_s`."""

    def __init__(self, num_callers=1, max_wait_s=60, pass_s=0.0):
        super().__init__()
        self.passes = []
        self.may_run = threading.Event()
        self.may_run.set()
        self.now = 0.0
        self.pass_s = pass_s
        self.inbox = ChannelInbox(Listener(), lambda message: (query_of(message), 0.0), lambda: None)
        self.batcher = Batcher(self.run, 1024, num_callers, max_wait_s, 1024, self.inbox, lambda: self.now)
        self.callback(self.batcher.close)

    def run(self, jobs):
        queries = [job.request[0] for job in jobs]
        self.passes.append(sorted(query.obs[:8] for query in queries))
        self.may_run.wait(60)
        self.now += self.pass_s
        for query in queries:
            query.result = Output(0, 1, None, [np.frombuffer(query.obs, np.uint8)])

    def connect(self):
        connection = Connection.to(self.inbox.address)
        self.callback(connection.close)
        return connection

    def caller(self):
        connection = self.connect()

        def call(request):
            connection.send(request)
            return echoed(connection.receive(30)[0])

        return call


def test_a_call_from_another_thread_wakes_a_server_that_waits_on_the_channel(monkeypatch):
    monkeypatch.setattr("headrace.workers.inference.batcher._IDLE_S", 600)
    with Server(num_callers=2) as server, ThreadPoolExecutor(1) as thread:
        local = thread.submit(server.caller(), b"local")
        eventually(lambda: server.batcher._queue and server.batcher._polling)
        server.batcher.submit(1, [query_of(b"ray")], 10)
        assert local.result() == b"local"
    assert server.passes == [[b"local", b"ray"]]


def test_half_a_request_and_an_unread_answer_hold_up_nobody():
    with Server() as server, socket.socket(socket.AF_UNIX) as stuck:
        stuck.connect(server.inbox.address.name)
        stuck.sendall(server.inbox.address.secret + struct.pack("<Q", 100) + b"half")
        server.connect().send(b"x" * 20_000_000)
        eventually(lambda: server.passes)
        assert server.caller()(b"whole") == b"whole"
    assert server.passes == [[b"x" * 8], [b"whole"]]


def test_a_caller_who_came_during_a_pass_is_waited_for_again():
    with Server(num_callers=2) as server:
        server.batcher._expected = 1
        first = server.connect()
        second = server.connect()
        eventually(lambda: len(server.inbox._listener.connections) == 2)
        server.may_run.clear()
        first.send(b"1")
        eventually(lambda: server.passes)
        second.send(b"2")
        server.may_run.set()
        eventually(first.receive)
        first.send(b"3")
        eventually(second.receive)
    assert server.passes == [[b"1"], [b"2", b"3"]]


@pytest.mark.parametrize(
    ("pass_s", "away_s", "waits_for"), [(100, 1, [b"1", b"2"]), (100, 200, [b"2"]), (0.0001, 0, [b"2"])]
)
def test_a_pass_waits_only_for_a_caller_that_comes_back_sooner_than_a_pass_takes(
    pass_s, away_s, waits_for, monkeypatch
):
    monkeypatch.setattr("headrace.workers.inference.batcher._LONGEST_WAIT_S", 100)
    with Server(num_callers=2, max_wait_s=None, pass_s=pass_s) as server, ThreadPoolExecutor(2) as threads:
        server.may_run.clear()
        first = threads.submit(server.batcher.submit, 1, [query_of(b"1")], 60, away_s)
        eventually(lambda: server.passes)
        second = threads.submit(server.batcher.submit, 1, [query_of(b"2")], 60, 1000)
        eventually(lambda: server.batcher._queue)
        server.may_run.set()
        first.result()
        if b"1" in waits_for:
            server.batcher.submit(1, [query_of(b"1")], 60, away_s)
        second.result()
    assert server.passes == [[b"1"], waits_for]


def test_closing_fails_a_waiting_call_and_hangs_up():
    with Server(num_callers=2) as server, ThreadPoolExecutor(1) as thread:
        call = server.caller()
        waiting = thread.submit(call, b"alone")
        eventually(lambda: server.batcher._queue)
        server.batcher.close()
        with pytest.raises(WorkerError, match="while this call waited"):
            waiting.result()
        with pytest.raises(EOFError):
            call(b"later")


def test_the_answer_to_an_interrupted_call_is_never_taken_for_the_next(monkeypatch):
    with Server() as server:
        actor = mock.Mock()
        actor.answer.remote = lambda request: messages.write_answer(0, 1, None, [np.frombuffer(request, np.uint8)])
        actor.channel_address.remote = lambda node: server.inbox.address
        monkeypatch.setattr(ActorName, "find", lambda _: actor)
        monkeypatch.setattr(link, "call_result", lambda result, timeout_s: result)
        monkeypatch.setattr(link, "this_node", lambda: "here")
        own = link.Link(link.ServerAddress(ActorName("", "server"), 30))
        assert echoed(own.send(b"first")) == b"first"
        own._channel._poller = mock.Mock(wait=mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            own.send(b"cut off")
        assert [echoed(own.send(request)) for request in (b"next", b"last")] == [b"next", b"last"]
        own._channel.close()
    assert [b"last"] in server.passes
    assert [b"next"] not in server.passes
