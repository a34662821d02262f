"""The local channel, without Ray."""

import os
import socket
import struct
import time
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.cluster import channel
from headrace.cluster.channel import Connection, Listener


@pytest.fixture
def listener():
    made = Listener()
    yield made
    made.close()


def hear(listener, count):
    heard, deadline = [], time.monotonic() + 60
    while len(heard) < count:
        assert time.monotonic() < deadline
        heard += [bytes(message) for _, message in listener.poll(1)]
    return heard


def raw_socket(listener, data):
    raw = socket.socket(socket.AF_UNIX)
    raw.connect(listener.address.name)
    raw.sendall(data)
    return raw


def settle(listener):
    return [message for _ in range(6) for message in listener.poll(0.01)]


@given(st.lists(st.binary(max_size=20), max_size=8), st.lists(st.integers(1, 30), min_size=1))
def test_messages_arrive_whole_however_the_bytes_are_cut(messages, cuts):
    data = b"".join(struct.pack("<Q", len(message)) + message for message in messages)
    ours, theirs = socket.socketpair()
    connection, heard = Connection(ours), []
    for size in [*cuts, len(data)]:
        theirs.sendall(data[:size])
        data = data[size:]
        heard += map(bytes, connection.receive())
    assert heard == messages
    theirs.close()
    with pytest.raises(EOFError):
        connection.receive()
    connection.close()


def test_a_reader_stays_awake_only_while_messages_keep_coming(monkeypatch):
    reader, writer = map(Connection, socket.socketpair())
    with closing(reader), closing(writer):
        monkeypatch.setattr(os, "sched_yield", lambda: writer.send(b"sent while the reader is awake"))
        assert reader.receive(0.01, awake_s=60) == []
        writer.send(b"prompt")
        assert reader.receive(30, awake_s=60) == [b"prompt"]
        assert reader.receive(30, awake_s=60) == [b"sent while the reader is awake"]

        monkeypatch.setattr(os, "sched_yield", lambda: None)
        assert reader.receive(0.01, awake_s=60) == []
        monkeypatch.setattr(os, "sched_yield", lambda: writer.send(b"still awake"))
        assert reader.receive(0.01, awake_s=60) == []


def test_an_absurd_length_ends_that_connection_alone(listener):
    with raw_socket(listener, listener.address.secret + struct.pack("<Q", 1) + b"a" + b"\xff" * 8):
        sound = Connection.to(listener.address)
        sound.send(b"b")
        assert sorted(hear(listener, 2)) == [b"a", b"b"]
        assert (settle(listener), len(listener.connections)) == ([], 1)
        sound.close()


def test_sending_to_a_peer_that_does_not_read_returns_and_keeps_the_order(listener):
    messages = [np.random.default_rng(size).bytes(size) for size in (5, 30_000_000, 0, 65_528, 9_000_000, 1)]
    connection = Connection.to(listener.address)
    for message in messages:
        connection.send(message)
    assert hear(listener, len(messages)) == messages
    connection.close()


def test_half_a_message_holds_up_nobody_and_is_never_delivered(listener):
    with raw_socket(listener, listener.address.secret + struct.pack("<Q", 100) + b"half"):
        connection = Connection.to(listener.address)
        connection.send(b"whole")
        assert hear(listener, 1) == [b"whole"]
    assert settle(listener) == []
    assert len(listener.connections) == 1
    connection.close()


@pytest.mark.parametrize("secret", [b"", b"short", bytes(32)])
def test_a_process_that_was_not_given_the_address_is_not_heard(listener, secret):
    with raw_socket(listener, secret and secret + struct.pack("<Q", 1) + b"x"):
        assert settle(listener) == []
        assert listener.connections == []


def test_neither_end_talks_to_another_user_or_an_impostor(listener, monkeypatch):
    with pytest.raises(PermissionError, match="another process"):
        Connection.to(listener.address._replace(pid=os.getpid() + 1))
    connection = Connection.to(listener.address)
    connection.send(b"x")
    monkeypatch.setattr(channel.os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="belongs to user"):
        Connection.to(listener.address)
    assert settle(listener) == []
    connection.close()


def test_it_has_no_file_and_its_name_goes_with_it(listener):
    assert listener.address.name.startswith("\0")
    listener.close()
    with pytest.raises(OSError, match="refused"):
        Connection.to(listener.address)
