"""`inference="central"` on Ray."""

import os
import signal
from collections import defaultdict
from contextlib import suppress
from functools import partial
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
import pytest
import ray
from gymnasium.spaces import Box, Discrete
from pettingzoo.classic import rps_v2

import headrace
from headrace import ResourceError
from headrace.connectors import NormalizeObservations
from headrace.testing import CountingEnv, CountingPolicy
from headrace.weights.relay import Relay
from headrace.workers.inference.link import link_to
from tests.support import assert_no_counted_step_repeats, assert_same, eventually, is_gone, kill, pid_of, read_until

pytestmark = pytest.mark.slow

SMALL = {"rollout_fragment_length": 10, "train_batch_size": 20, "inference": "central"}


@pytest.fixture(params=["auto", "ray"])
def transport(request, ray_cluster):
    return request.param


@pytest.fixture
def small(transport):
    return SMALL | {"transport": transport}


def server_stats(workers):
    return ray.get(workers.inference_servers()[0].stats.remote(), timeout=60)


def supervisor_of(stream):
    return stream.workers.local_worker().central_inference._relay._keepers[0].supervisor


def on(worker, function):
    return worker.__ray_call__.remote(function)


def test_a_greedy_recurrent_policy_gives_the_same_trajectories_centrally_as_locally(ray_cluster):
    class Leaky:
        def __init__(self, observation_space, action_space, config):
            self.w = np.array([0.1, 0.2, 3.0, 1.0])

        def get_initial_state(self, batch_size):
            return {"h": np.ones((batch_size, 4))}

        def compute_actions(self, obs, state, *, explore, action_mask):
            assert not explore
            h = 0.7 * state["h"] + obs
            return ((h * self.w).sum(axis=1) > 0).astype(int), {"h": h}, {"h_in": state["h"]}

        def get_weights(self):
            return self.w

        def set_weights(self, weights):
            self.w = weights

    env, views = partial(gym.make, "CartPole-v1", max_episode_steps=37), []
    for options in ({}, {"inference": "central"}, {"inference": "central", "transport": "ray"}):
        with headrace.WorkerSet(env, Leaky, 1, 3, seed=0, **options) as workers:
            (worker,) = workers.remote_workers()
            views.append(ray.get([worker.sample.remote(explore=False) for _ in range(4)], timeout=120))
    for central in views[1:]:
        assert_same(*[[batch.unrolls() for batch in batches] for batches in (views[0], central)])
    steps = headrace.SampleBatch.concat_samples(views[1])
    assert (steps["t"] == 0).sum() > 3
    assert ((steps["h_in"] == 1).all(axis=1) == (steps["t"] == 0)).all()


def test_the_stream_outlives_its_server_on_current_weights_and_loses_nothing(small, caplog):
    policy = CountingPolicy()
    with headrace.sample_stream(
        partial(CountingEnv, 37), policy, num_workers=2, broadcast_interval=10**9, inference_timeout_s=2, **small
    ) as stream:
        batches = [stream.next_batch(timeout=60)]
        for version, fault in enumerate([kill, ray.kill, partial(kill, how=signal.SIGSTOP)], 1):
            (server,) = stream.workers.inference_servers()
            pid = pid_of(server)
            fault(server)
            policy.action = version
            stream.broadcast_new_weights()
            batches += read_until(stream, lambda _, old=server: stream.workers.inference_servers() != [old])
            batches += read_until(stream, lambda new, now=version: (new[-1]["weights_version"] == now).all())
            eventually(partial(is_gone, pid))
            eventually(lambda: not supervisor_of(stream).in_a_row)  # The server tells of its answers with a heartbeat.
        assert (server_stats(stream.workers)["num_local_requests"] > 0) == (small["transport"] == "auto")
        stats, pid = stream.stats(), pid_of(stream.workers.inference_servers()[0])
    eventually(partial(is_gone, pid))
    assert (stats["num_worker_restarts"], stats["num_requests_lost"]) == (0, 0)
    assert_no_counted_step_repeats(batches)
    steps = headrace.SampleBatch.concat_samples(batches)
    assert (steps["actions"] == steps["weights_version"]).all() and (steps["state_in"] == steps["t"]).all()
    for name in set(steps["obs"][:, 0]):
        own = steps["obs"][steps["obs"][:, 0] == name]
        assert (37 * own[:, 1] + own[:, 2]).tolist() == list(range(len(own)))
    restarts = [line for line in caplog.messages if "inference server 0" in line]
    assert [line[:14] for line in restarts[:3]] == ["Restart 1 of 5"] * 3  # Each life answered, and cleared the count.
    assert any("inference_timeout_s" in line for line in restarts)


def test_a_policy_that_crashes_every_server_ends_the_stream(small):
    class Crashing(CountingPolicy):
        def compute_actions(self, obs, state, **options):
            if state.any():  # Not at once, since Ray always carries a worker's first request.
                os._exit(1)
            return super().compute_actions(obs, state, **options)

    with (
        pytest.raises(headrace.WorkerError, match="server 0 has used up its 2 restarts"),
        headrace.sample_stream(CountingEnv, Crashing, num_workers=1, max_worker_restarts=2, **small) as stream,
    ):
        stream.next_batch(timeout=150)


def test_a_server_that_cannot_start_says_why(ray_cluster):
    with (
        pytest.raises(headrace.WorkerError, match="cannot be moved to device 'cuda'"),
        headrace.sample_stream(
            CountingEnv, CountingPolicy(), num_workers=1, inference_device="cuda", **SMALL
        ) as stream,
    ):
        stream.next_batch(timeout=120)


def test_two_servers_share_the_workers_and_save_the_weights_with_the_normaliser(small, tmp_path):
    policy = headrace.MLPPolicy(Box(-np.inf, np.inf, (4,)), Discrete(2), {"connectors": [NormalizeObservations()]})
    with headrace.sample_stream("CartPole-v1", policy, num_workers=2, num_inference_servers=2, **small) as stream:
        servers = stream.workers.inference_servers()

        def both_serve(batches):
            stats = ray.get([server.stats.remote() for server in servers], timeout=60)
            return [own["num_rows"] > 50 for own in stats] == [True, True]

        read_until(stream, both_serve)
        policy.set_weights(policy.get_weights() | {"b2": np.array([0, 100])})
        stream.broadcast_new_weights()
        version, statistics = stream.stats()["weights_version"], policy.connectors.get_state()
        ray.get(servers[1].save.remote(tmp_path), timeout=60)
        last = read_until(stream, lambda batches: batches[-1]["weights_version"].min() >= version)[-1]
    assert (last["actions"] == 1).all()
    saved = headrace.load_policies_from_checkpoint(tmp_path)["default_policy"]
    assert_same(saved.get_weights(), policy.get_weights())
    assert_same(saved.connectors.get_state(), statistics)
    assert statistics[0]["count"] > 0


def test_a_league_plays_centrally_and_a_broadcast_loads_only_what_changed(small):
    main, opponents = CountingPolicy(config={"action": 1}), headrace.StrategySpec("opponents", ["first"])
    with headrace.sample_stream(
        partial(rps_v2.env, max_cycles=4),
        num_workers=1,
        num_envs_per_worker=2,
        policies={"main": main, "first": CountingPolicy()},
        policies_to_train=["main", "first"],
        policy_mapping_fn=lambda agent: "main" if agent == "player_0" else opponents,
        policy_map_capacity=2,
        broadcast_interval=1,
        **small,
    ) as stream:
        read_until(stream, lambda batches: "first" in batches[-1])
        opponents.add("snapshot")
        stream.workers.add_policy("snapshot", main)
        main.action = 2
        stream.broadcast_new_weights()
        version, actions = stream.stats()["weights_version"], defaultdict(set)

        def all_have_played(batches):
            for key, part in batches[-1].items():
                assert (part["state_in"] == part["t"])[part["valid"]].all()
                current = part["weights_version"] >= (0 if key == "snapshot" else version)
                actions[key] |= set(part["actions"][part["valid"] & current])
            return len(batches) > 10 and sum(map(bool, actions.values())) == 3

        read_until(stream, all_have_played)
        stats = server_stats(stream.workers)
    assert actions == {"main": {2}, "first": {0}, "snapshot": {1}}
    assert stats["num_weight_loads"] == 4  # Each of the three once, and "main" once more.


class LearnedStart(CountingPolicy):
    def get_initial_state(self, batch_size):
        return np.full(batch_size, 100 * self.action)


@pytest.mark.parametrize("form", ["weights_fn", "league"])
def test_a_learned_initial_state_follows_the_weights_on_a_replaced_worker_too(ray_cluster, form):
    learner = LearnedStart()
    options = {"env": partial(CountingEnv, 4), "policy": LearnedStart(), "weights_fn": learner.get_weights}
    if form == "league":
        options = {"env": partial(rps_v2.env, max_cycles=4), "policies": {"main": learner}}
        options["policy_mapping_fn"] = lambda agent: "main"

    def starts(batch):
        part = batch["main"] if form == "league" else batch
        return set(part["state_in"][(part["t"] == 0) & part.get("valid", True)])

    with headrace.sample_stream(num_workers=1, broadcast_interval=10**9, **options, **SMALL) as stream:
        assert starts(stream.next_batch(timeout=60)) == {0}
        for learner.action in (1, 2):
            stream.broadcast_new_weights()
            read_until(stream, lambda batches: starts(batches[-1]) == {100 * learner.action})
        kill(stream.workers.remote_workers()[0])
        batches = read_until(stream, lambda _: stream.stats()["num_worker_restarts"])
        batches += [stream.next_batch(timeout=60) for _ in range(30)]
    assert set().union(*map(starts, batches)) == {200}


class Fussy(CountingPolicy):
    def compute_actions(self, obs, state, **options):
        if (obs < 0).any():
            raise ValueError("a negative observation")
        return self.action + obs[:, 0], state, {"pass_size": np.full(len(obs), len(obs))}


def act(worker, value):
    def call(own):
        actions, _, extras = own.policy.compute_actions(np.full((1, 4), value), np.zeros(1, int))
        return actions[0], extras["pass_size"][0]

    return on(worker, call)


def test_workers_without_the_channel_use_ray_and_share_passes_and_an_error_reaches_its_caller_alone(ray_cluster):
    with headrace.WorkerSet(CountingEnv, Fussy, 4, inference="central", inference_max_wait_s=30) as workers:
        _, _, elsewhere, walled_off = everyone = workers.remote_workers()
        link, connect = "headrace.workers.inference.link.this_node", "headrace.cluster.channel.Connection.to"
        patched = [
            on(elsewhere, lambda _: bool(mock.patch(link, return_value="another node").start())),
            on(walled_off, lambda _: bool(mock.patch(connect, side_effect=ConnectionRefusedError).start())),
        ]
        ray.get(patched, timeout=120)
        for _ in range(3):
            answers = ray.get([act(worker, n) for n, worker in enumerate(everyone)], timeout=120)
            assert answers == [(n, 4) for n in range(4)]
        stats = server_stats(workers)
        assert (stats["num_requests"], stats["num_local_requests"]) == (12, 4)
        for bad, message in ((-1, "a negative observation"), ("x", "no array of numbers")):
            refs = [act(worker, value) for worker, value in zip(everyone, (bad, 1, bad, 3), strict=True)]
            for ref in refs[::2]:
                if bad == "x":  # It is refused before it is queued, so the others wait for these two to ask again.
                    refs.append(act(everyone[refs.index(ref)], 0))
                with pytest.raises(headrace.WorkerError, match=message):
                    ray.get(ref, timeout=60)
            assert [action for action, _ in ray.get(refs[1:4:2], timeout=60)] == [1, 3]
        assert server_stats(workers)["num_errors"] == 4


def test_a_frozen_or_killed_worker_holds_up_no_other(transport):
    with headrace.WorkerSet(CountingEnv, CountingPolicy, 3, inference="central", transport=transport) as workers:
        frozen, killed, healthy = everyone = workers.remote_workers()
        pids, servers = [pid_of(worker) for worker in everyone], workers.inference_servers()
        ray.get([worker.sample.remote() for worker in everyone], timeout=120)
        before = server_stats(workers)["num_requests"]
        endless = [on(worker, lambda own: [len(own.sample()) for _ in range(10**6)]) for worker in (frozen, killed)]
        eventually(lambda: server_stats(workers)["num_requests"] > before + 100)
        os.kill(pids[0], signal.SIGSTOP)
        try:
            os.kill(pids[1], signal.SIGKILL)
            batches = ray.get([healthy.sample.remote() for _ in range(3)], timeout=50)
            assert psutil.Process(pids[0]).status() == psutil.STATUS_STOPPED
            assert not ray.wait(endless[:1], timeout=0)[0]
        finally:
            os.kill(pids[0], signal.SIGKILL)
        assert workers.inference_servers() == servers
    assert all((batch["state_in"] == batch["t"]).all() for batch in batches)


def test_a_closed_server_fails_its_callers(transport):
    with headrace.WorkerSet(CountingEnv, Fussy, 1, inference="central", transport=transport) as workers:
        (worker,) = workers.remote_workers()
        assert ray.get([act(worker, n) for n in range(2)], timeout=120) == [(0, 1), (1, 1)]
        ray.get(workers.inference_servers()[0].close.remote(), timeout=60)
        with pytest.raises(headrace.WorkerError, match="shut down"):
            ray.get(act(worker, 2), timeout=50)


def test_a_closed_set_has_no_servers(ray_cluster):
    with headrace.WorkerSet(CountingEnv, num_workers=1, inference="central", worker_start_timeout_s=30) as workers:
        assert len(workers.inference_servers()) == 1
    assert workers.inference_servers() == workers.remote_workers() == []


def test_a_worker_that_cannot_reach_a_healthy_server_fails_alone(ray_cluster, caplog):
    def act_while_cut_off(own):
        link = link_to(own.policy._server)
        link._timeout_s = 0.5
        with mock.patch("headrace.cluster.channel.Connection.send"), pytest.raises(ResourceError, match="not reach"):
            own.policy.compute_actions(np.ones((1, 4)), np.zeros(1, int))

    with headrace.WorkerSet(CountingEnv, Fussy, 1, inference="central") as workers:
        (worker,) = workers.remote_workers()
        assert ray.get(act(worker, 1), timeout=120) == (1, 1)
        pid = pid_of(workers.inference_servers()[0])
        ray.get(on(worker, act_while_cut_off), timeout=60)
        assert ray.get(act(worker, 2), timeout=60) == (2, 1)
        assert pid_of(workers.inference_servers()[0]) == pid
    assert not caplog.messages


def test_a_server_whose_channel_fails_says_why(ray_cluster):
    def break_channel(server):
        server._inbox.poll = mock.Mock(side_effect=OSError("Too many open files"))

    with headrace.sample_stream(CountingEnv, CountingPolicy, num_workers=1, **SMALL) as stream:
        stream.next_batch(timeout=60)
        ray.get(on(stream.workers.inference_servers()[0], break_channel), timeout=60)
        with pytest.raises(headrace.WorkerError, match="Too many open files"):
            read_until(stream, lambda _: False)


def test_a_request_waits_for_the_weights_that_its_worker_has_heard_of(small):
    policy = CountingPolicy()
    with headrace.sample_stream(CountingEnv, policy, num_workers=1, broadcast_interval=10**9, **small) as stream:
        stream.next_batch(timeout=60)
        (server,) = stream.workers.inference_servers()
        policy.action = 1

        def is_waiting():
            with suppress(headrace.SampleTimeoutError):
                stream.next_batch(timeout=0)
            return ray.get(on(server, lambda own: len(own._registry._updated._waiters)), timeout=60)

        with mock.patch.object(Relay, "wait"), mock.patch.object(Relay, "_store"):  # The server hears nothing yet.
            stream.broadcast_new_weights()
            eventually(is_waiting)
        last = read_until(stream, lambda batches: batches[-1]["weights_version"].min() == 1)[-1]
    assert set(last["actions"]) == {1}


@pytest.mark.parametrize("stepping", ["threads", "processes"])
def test_envs_step_while_the_request_of_others_is_under_way(ray_cluster, tmp_path, stepping):
    class Env(CountingEnv):
        """Env 0 ends a step only once a pass is waiting for it."""

        def __init__(self):
            super().__init__()
            self.is_slow = headrace.worker_context().env_index == 0

        def step(self, action):
            if self.is_slow:
                (tmp_path / "stepping").touch()
                eventually((tmp_path / "in pass").exists)
                (tmp_path / "stepped").touch()
            return super().step(action)

    class Waiting(CountingPolicy):
        def compute_actions(self, obs, state, **options):
            if (tmp_path / "stepping").exists():
                (tmp_path / "in pass").touch()
                eventually((tmp_path / "stepped").exists)
            return super().compute_actions(obs, state, **options)

    options = {"num_workers": 1, "num_envs_per_worker": 2, "env_stepping": stepping, **SMALL}
    with headrace.sample_stream(Env, Waiting, **options) as stream:
        read_until(stream, lambda _: (tmp_path / "stepped").exists())
        stream.next_batch(timeout=60)
        assert stream.stats()["num_worker_restarts"] == 0


def test_a_frozen_server_is_replaced_before_its_workers_are_given_up(ray_cluster, caplog):
    with headrace.sample_stream(CountingEnv, CountingPolicy(), num_workers=1, sample_timeout_s=12, **SMALL) as stream:
        stream.next_batch(timeout=60)
        kill(stream.workers.inference_servers()[0], signal.SIGSTOP)
        read_until(stream, lambda got: len(got) > 20)
    assert "inference server 0 gave no answer in 9 s" in caplog.text
