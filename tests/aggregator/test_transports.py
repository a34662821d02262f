"""What is particular to the local channel. The contract and the faults are tested on both transports."""

import os
from itertools import islice
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import ray

from headrace import MLPPolicy, SimpleAggregator, sample_stream
from headrace.aggregator.serving import calls
from headrace.cluster import channel
from headrace.testing import CountingEnv, CountingPolicy
from tests.support import (
    Numbering,
    Workers,
    assert_in_order_without_gaps,
    assert_same,
    balanced,
    eventually,
    fresh,
    parts,
    pid_of,
    read_until,
    route_of,
)


@pytest.fixture
def workers(ray_cluster):
    made = Workers([ray.remote(num_cpus=0)(Numbering).remote(name) for name in range(2)])
    yield made
    for actor in made.actors:
        ray.kill(actor)


def from_both(batches):
    return len(set(fresh(batches[-50:], "name").tolist())) == 2


def test_the_statistics_say_which_transport_is_in_use(workers, transport):
    with SimpleAggregator(workers, transport=transport) as stream:
        read_until(stream, from_both)
        assert stream.stats()["num_local_channels"] == (2 if transport == "auto" else 0)


@pytest.mark.slow
def test_ray_carries_the_same_batches_where_there_is_no_channel(ray_cluster, monkeypatch):
    def run(channels, **options):
        options |= {"num_envs_per_worker": 3, "replay_proportion": 1, "replay_buffer_num_slots": 9}
        with sample_stream("CartPole-v1", MLPPolicy, deterministic=True, seed=1, **options) as stream:
            policy, batches = stream.workers.local_worker().policy, []
            for batch in islice(stream, 15):
                batches.append(parts(batch))
                policy.set_weights({k: v + batch["obs"].mean() for k, v in policy.get_weights().items()})
            assert stream.stats()["num_local_channels"] == channels
            return batches

    def out_of_reach():
        raise OSError("no Unix sockets")

    local = run(2)
    assert_same(run(0, transport="ray"), local)
    monkeypatch.setattr(channel, "_new_socket", out_of_reach)
    assert_same(run(0), local)


def test_a_worker_whose_channel_breaks_in_mid_message_goes_on_through_ray(workers, caplog):
    def break_channel(_):
        for server in calls._servers.values():
            for connection in server.listener.connections:
                connection._socket.send((1000).to_bytes(8, "little") + b"half a message")
                connection._hang_up()

    with SimpleAggregator(workers) as stream:
        batches = read_until(stream, from_both)
        ray.get(workers.actors[0].__ray_call__.remote(break_channel), timeout=60)
        batches += read_until(stream, lambda got: "goes on through Ray" in caplog.text and from_both(got[-5:]))
        assert (balanced(stream)["num_workers"], stream.stats()["num_local_channels"]) == (2, 1)
    assert_in_order_without_gaps(batches)


def test_other_calls_to_a_busy_actor_get_their_turn(workers):
    with SimpleAggregator(workers) as stream:
        read_until(stream, from_both)
        asked = workers.actors[0].report.remote()
        read_until(stream, lambda _: ray.wait([asked], timeout=0)[0])


def test_the_channel_has_neither_port_nor_file(workers):
    def inet_sockets():
        return {(process.pid, c.laddr) for process in processes for c in process.net_connections() if not c.raddr}

    processes = [psutil.Process(pid) for pid in (os.getpid(), *map(pid_of, workers.actors))]
    before = inet_sockets()
    with SimpleAggregator(workers) as stream:
        read_until(stream, from_both)
        (address,) = ray.get(
            workers.actors[0].__ray_call__.remote(lambda _: [s.listener.address for s in calls._servers.values()])
        )
        assert address.name.startswith("\0")
        assert inet_sockets() == before


def test_an_idle_stream_takes_no_new_lease(workers):
    with SimpleAggregator(workers) as stream:
        read_until(stream, from_both)
        eventually(lambda: stream.stats()["num_steps_buffered"] >= 2 * 500)
        route = route_of(stream)
        links = [peer.local for peer in stream._engine._source._roster.links()]
        eventually(lambda: not any(link.awaited or link._lease for link in links))
        last_leases = [link._token for link in links]
        with patch.object(route, "poll", wraps=route.poll) as poll:
            eventually(lambda: poll.call_count >= 5)
        assert [link._token for link in links] == last_leases


class Editing(CountingPolicy):
    def get_weights(self):
        return {"large": np.ones(100_000, int)}

    def set_weights(self, weights):
        weights["large"] *= 3
        self.action = weights["large"][-1]


def test_a_policy_may_write_to_the_weights_that_it_gets(ray_cluster, transport):
    with sample_stream(CountingEnv, Editing, num_workers=1, deterministic=True, seed=0, transport=transport) as stream:
        assert set(fresh(list(islice(stream, 3)), "actions")) == {3}


class Summing(Numbering):
    def set_weights(self, weights):
        self.received.append(int(weights["large"][-4096:].sum()) + len(weights["large"]))


@pytest.mark.skipif(psutil.virtual_memory().available < 12 << 30, reason="needs 12 GiB of memory")
@pytest.mark.slow
def test_weights_of_over_two_gibibytes_arrive_whole(ray_cluster):
    large = np.zeros((2 << 30) + 8192, np.uint8)
    large[-4096:] = 3
    workers = Workers([ray.remote(num_cpus=0)(Summing).remote()])
    workers.get_weights = lambda: {"large": large}
    with SimpleAggregator(workers) as stream:
        assert set(stream.next_batch(timeout=120)["actions"]) == {3 * 4096 + len(large)}
    ray.kill(workers.actors[0])
