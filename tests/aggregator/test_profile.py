"""The profile and its advice, the trace, and the live line.

A planted fault sleeps so long, beside so little other work, that no load on the machine can change the verdict.
"""

import json
import os
import pty
import sys
import threading
import time
from functools import partial
from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo import ParallelEnv

import headrace
from headrace import ClosedError, OptionError, Profile, RandomPolicy, StorageError, sample_stream
from headrace.aggregator.profiling.advice import Setup
from headrace.aggregator.profiling.progress import StatsReading, describe
from headrace.core.process import stages
from headrace.core.process.stages import LEARNER_STAGES, WORKER_STAGES, CpuReading, StageClock, WorkerTimes
from headrace.testing import CountingEnv, CountingPolicy
from tests.support import eventually, read_until

NAP = 0.1


# The clock


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 9)), min_size=1, max_size=20), st.integers(1, 8))
def test_a_clock_adds_up_every_stay_and_remembers_the_latest(stays, kept):
    now = 1.0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "perf_counter", lambda: now)
        patch.setattr(stages, "time", type("Time", (), {"time": staticmethod(lambda: now + 1000)}))
        clock = StageClock(stages.IDLE, kept)
        expected = []
        for stage, seconds in stays:
            clock.switch(stage)
            expected.append((stage, 1000 + now, 1000 + now + seconds))
            now += seconds
        assert clock.seconds()[:7] == [sum(seconds for own, seconds in stays if own == stage) for stage in range(7)]
        assert clock.spans(0, 1000 + now) == expected[-kept:]
        assert clock.spans(999.25 + now, 999.5 + now) == [(stays[-1][0], 999.25 + now, 999.5 + now)]


def test_no_clock_grows_without_bound():
    clock = StageClock(stages.IDLE, kept_spans=10)
    with headrace.RolloutWorker("CartPole-v1") as alone:
        alone.sample()
    for _ in range(10_000):
        clock.switch(stages.POLICY)
    assert len(stages.running_clock().log) == 2
    assert len(clock.log) + len(clock._history) < 5000


def test_a_worker_reports_each_second_once(monkeypatch):
    now = 1.0
    monkeypatch.setattr(stages, "perf_counter", lambda: now)
    clock = stages.WorkerClock()
    reports = []
    for seconds in (3, 5):
        clock.switch(stages.POLICY)
        clock.steps += 10
        now += seconds
        clock.split(stages.ENV_RESET, 0.25)
        reports.append(clock.report())
    assert [(times.seconds[:3], times.steps) for times in reports] == [((0, 0.75, 2.25), 10), ((0, 1.25, 3.75), 10)]


def test_time_without_a_core_is_not_taken_for_sleep():
    assert CpuReading(8, 2, 5).shares_off_core(CpuReading(0, 0, 0)) == (1 / 8, 5 / 8)
    assert CpuReading(8, 24, 1).shares_off_core(CpuReading(0, 0, 0)) == (0, 0)  # It computed on 3 threads.


# The advice, on made-up profiles


def worker(steps=1000, asleep=0, starved=0, **seconds):
    return WorkerTimes(tuple(seconds.get(stage, 0) for stage in WORKER_STAGES), steps, asleep, starved)


def made_up(workers, setup=None, **learner):
    seconds = dict.fromkeys(LEARNER_STAGES, 0) | (learner or {"waiting": 95, "caller": 5})
    return Profile(dict(enumerate(workers, 1)), seconds, Setup(**(setup or {})))


USUAL = worker(env_step=60, policy=30, packing=10)
SLOW = worker(steps=100, env_step=5, policy=95)
WAITS = worker(env_step=60, env_reset=38, policy=2, asleep=97)
IDLES = worker(env_step=20, policy=10, idle=70)
AS_READY = {"steps_as_ready": True}
CASES = [
    (made_up([]), "unknown", "too early"),
    (made_up([USUAL], caller=1), "unknown", "too early"),
    (made_up([], caller=99, waiting=1), "learner", "99%"),
    (made_up([USUAL, USUAL]), "env_step", "Raise num_workers"),
    (made_up([USUAL], waiting=30, caller=70), "env_step", "60%"),  # A faster learner would only wait more.
    (made_up([USUAL._replace(starved_s=60)]), "env_step", "lack a free core"),
    (made_up([WAITS]), "env_step", "env_stepping='threads'"),
    (made_up([worker(env_step=98, policy=2, asleep=34, starved=64)]), "env_step", "env_stepping='threads'"),
    (made_up([worker(env_step=55, policy=45, asleep=45, starved=45)]), "env_step", "cheaper"),
    (made_up([WAITS], AS_READY), "env_step", "Raise num_envs_per_worker"),
    (made_up([WAITS], AS_READY | {"has_lag_bound": True}), "env_step", "max_policy_lag"),
    (made_up([USUAL], AS_READY), "env_step", "env_stepping='lockstep'"),
    (made_up([WAITS], {"has_own_workers": True}), "env_step", "sample() takes 98%"),
    (made_up([worker(env_step=55, policy=45, asleep=45)]), "env_step", "cheaper"),  # It is the policy that sleeps.
    (made_up([worker(env_step=25, env_reset=35, policy=40, asleep=55)]), "env_reset", "env_stepping='threads'"),
    (made_up([worker(env_step=5, env_reset=95)]), "env_reset", "cheaper"),
    (made_up([SLOW, SLOW]), "policy", "compile"),
    (made_up([SLOW], {"central_inference": True}), "policy", "num_inference_servers"),
    (made_up([worker(env_step=30, weights=70)]), "weights", "broadcast_interval"),
    (made_up([IDLES], broadcast=80, caller=15, waiting=5), "weights", "80% of the learner's"),
    (made_up([worker(env_step=30, packing=70)]), "packing", "postprocess"),
    (made_up([worker(env_step=30, recording=70)]), "recording", "storage"),
    (made_up([USUAL, SLOW, USUAL]), "slow_worker", "worker 2 10.0 times as long as the others, most of it in policy"),
    (made_up([WAITS, WAITS._replace(steps=400)]), "env_step", "env_stepping='threads'"),
    (made_up([*[USUAL] * 20, SLOW]), "env_step", "worker 21"),
    (made_up([*[IDLES] * 20, SLOW]), "slow_worker", "worker 21"),
    (made_up([IDLES, SLOW], caller=99, waiting=1), "learner", "99%"),
    (made_up([IDLES], {"has_lag_bound": True}, caller=70, waiting=30), "learner", "Speed up its update"),
    (made_up([IDLES], {"has_actors": False}, caller=70, waiting=30), "learner", "num_workers above 0"),
    (made_up([worker(env_step=30, policy=25, idle=45)], {"has_actors": False}, caller=45, waiting=55), "env_step", ""),
    (made_up([IDLES], {"has_lag_bound": True}), "policy_lag", "max_policy_lag"),
    (made_up([IDLES]), "transport", "fragments_per_request"),
    (made_up([worker(env_step=2, idle=98)]), "transport", "fragments_per_request"),
    (made_up([IDLES], waiting=100, decoding=80), "transport", "Decoding"),
]


@pytest.mark.parametrize(("profile", "bottleneck", "cure"), CASES, ids=[case[1] for case in CASES])
def test_the_advice_fits_the_times(profile, bottleneck, cure):
    assert profile.bottleneck == bottleneck
    assert cure in profile.advice
    assert str(profile).splitlines()[-1].endswith(profile.advice)


def test_a_profile_since_another_forgets_what_came_before():
    warm_up = made_up([SLOW, USUAL], waiting=100)
    later = made_up([SLOW.plus(worker(env_step=10)), USUAL], waiting=110).since(warm_up)
    assert (warm_up.bottleneck, later.bottleneck) == ("slow_worker", "env_step")
    assert later.workers == {1: dict.fromkeys(WORKER_STAGES, 0) | {"env_step": 10}}
    assert later.learner["waiting"] == 10


def test_the_table_of_many_workers_shows_the_slowest_and_the_sum():
    rows = [line.split() for line in str(made_up([*[USUAL] * 99, SLOW])).splitlines()]
    assert len(rows) == 13
    assert rows[8] == ["worker", "100", "100.0", "5%", "0%", "95%", "0%", "0%", "0%", "0%"]
    assert rows[9][:3] == ["all", "100", "10,000.0"]


# Planted faults


class Napping(gym.Env):
    """Its episodes have two steps."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, reset=0.0, steps=(0.0, 0.0), only_in_worker=None):
        is_slow = only_in_worker in (None, headrace.worker_context().worker_index)
        self.reset_s, self.steps_s = (reset, steps) if is_slow else (0, (0.005, 0.005))

    def reset(self, *, seed=None, options=None):
        time.sleep(self.reset_s)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        time.sleep(self.steps_s[self.t])
        self.t += 1
        return np.zeros(1, np.float32), 1.0, self.t == 2, False, {}


class NappingGame(ParallelEnv):
    """`Napping`, for one named agent."""

    possible_agents = ("player",)

    def __init__(self, **naps):
        self.env = Napping(**naps)

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["player"]
        return tuple({"player": part} for part in self.env.reset())

    def step(self, actions):
        result = self.env.step(actions["player"])
        self.agents = [] if result[2] else self.agents
        return tuple({"player": part} for part in result)


class NappingPolicy(RandomPolicy):
    def compute_actions(self, obs, state=(), **options):
        time.sleep(self.config.get("act", 0))
        return super().compute_actions(obs, state, **options)

    def get_weights(self):
        time.sleep(self.config.get("get", 0))
        return {}

    def set_weights(self, weights):
        time.sleep(self.config.get("set", 0))


class SlowToBegin(CountingPolicy):
    def get_initial_state(self, batch_size):
        time.sleep(NAP)
        return super().get_initial_state(batch_size)


class NappingWorker:
    def sample(self):
        time.sleep(NAP)
        return {"obs": np.zeros(2)}

    def set_weights(self, weights):
        pass


def nap_in_postprocess(batch, policy):
    time.sleep(NAP)
    return batch


SMALL = {"num_workers": 0, "rollout_fragment_length": 2, "train_batch_size": 2, "broadcast_interval": 1}
SLOW_RESETS = {"env": partial(Napping, reset=NAP)}
UNEVEN = {"env": partial(Napping, steps=(0, NAP))}
SLOW_POLICY = {"policy_config": {"act": NAP / 2}}
SLOW_INITIAL_STATE = {"env": partial(CountingEnv, (2,)), "policy": SlowToBegin}
THREADS = {"env_stepping": "threads"}
EPISODES = {"batch_mode": "episodes"}


def until_told(stream, batches=3, learn_s=0.0, workers=1):
    """The profile after a first batch, once each worker has reported again."""
    read_until(stream, lambda _: len(stream.profile().workers) == workers)
    warm = stream.profile()

    def is_enough(taken):
        time.sleep(learn_s)
        return len(taken) >= batches and len(stream.profile().since(warm).workers) == workers

    read_until(stream, is_enough)
    return stream.profile().since(warm)


@pytest.mark.parametrize(
    ("options", "bottleneck", "cure"),
    [
        (SLOW_RESETS, "env_reset", "env_stepping='threads'"),
        (SLOW_RESETS | EPISODES, "env_reset", "env_stepping='threads'"),
        (SLOW_RESETS | THREADS, "env_reset", "num_envs_per_worker"),
        ({"env": partial(NappingGame, reset=NAP)}, "env_reset", "env_stepping='threads'"),
        ({"env": partial(NappingGame, steps=(0, NAP))}, "env_step", "uneven env"),
        (UNEVEN, "env_step", "uneven env"),
        (UNEVEN | THREADS, "env_step", "num_envs_per_worker"),
        pytest.param(UNEVEN | {"env_stepping": "processes"}, "env_step", "num_envs_per_worker", marks=pytest.mark.slow),
        (SLOW_POLICY, "policy", "compile"),
        (SLOW_POLICY | EPISODES, "policy", "compile"),
        (SLOW_POLICY | THREADS, "policy", "compile"),
        (SLOW_INITIAL_STATE, "policy", "each call"),
        (SLOW_INITIAL_STATE | THREADS, "policy", "each call"),
        ({"policy_config": {"get": NAP}}, "weights", "broadcast_interval"),
        ({"policy_config": {"set": NAP}}, "weights", "broadcast_interval"),
        ({"postprocess": nap_in_postprocess}, "packing", "postprocess"),
        ({"env": None, "policy": None, "worker": NappingWorker, "weights_fn": dict}, "env_step", "async"),
    ],
)
def test_a_planted_fault_is_named(options, bottleneck, cure):
    with sample_stream(**{"env": Napping, "policy": NappingPolicy} | SMALL | options) as stream:
        profile = until_told(stream)
    assert profile.bottleneck == bottleneck, profile
    assert cure in profile.advice, profile


def test_a_slow_learner_is_named():
    with sample_stream(Napping, **SMALL) as stream:
        assert until_told(stream, learn_s=NAP).bottleneck == "learner"


def test_the_stages_add_up_and_the_statistics_agree_with_them():
    began = time.perf_counter()
    with sample_stream(partial(Napping, reset=NAP), NappingPolicy, **SMALL, **SLOW_POLICY) as stream:
        assert stream.profile().bottleneck == "unknown"
        stream.next_batch()
        stream.next_batch()
    elapsed = time.perf_counter() - began
    profile, stats = stream.profile(), stream.stats()
    (own,) = profile.workers.values()
    assert (list(profile.workers), tuple(own), tuple(profile.learner)) == ([1], WORKER_STAGES, LEARNER_STAGES)
    assert own["env_reset"] >= 3 * NAP
    assert own["policy"] >= 2 * NAP
    assert sum(own.values()) <= elapsed
    assert profile.learner["waiting"] >= 2 * NAP
    assert 0 < profile.learner["decoding"] < profile.learner["waiting"]
    assert stats["worker_policy_fraction"] == pytest.approx(own["policy"] / sum(own.values()))
    assert stats["worker_env_fraction"] == pytest.approx((own["env_step"] + own["env_reset"]) / sum(own.values()))
    assert stream.profile().learner == profile.learner  # Closing has stopped the clocks.


def test_recording_has_a_stage_of_its_own(tmp_path):
    with sample_stream(Napping, output=tmp_path, **SMALL) as stream:
        stream.next_batch()
        assert stream.profile().workers[1]["recording"] > 0


def spans_by_process(path):
    events = json.loads(path.read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    return {name: [e for e in events if e["pid"] == pid and e["ph"] == "X"] for pid, name in names.items()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(more, marks=pytest.mark.slow)
            for more in ({"num_aggregation_workers": 1}, {"transport": "ray"})
        ),
    ],
)
def test_one_slow_worker_is_named_and_traced(ray_cluster, tmp_path, options):
    env = partial(Napping, steps=(4 * NAP, 0), only_in_worker=2)
    with sample_stream(env, **SMALL | {"num_workers": 2} | options) as stream:
        profile = until_told(stream, workers=2)
        stream.trace(tmp_path / "trace.json", 600)
    assert profile.bottleneck == "slow_worker", profile
    assert "worker 2" in profile.advice
    spans = spans_by_process(tmp_path / "trace.json")
    assert list(spans) == ["learner", "worker 1", "worker 2"]
    assert max(span["dur"] for span in spans["worker 2"] if span["name"] == "env_step") >= 4 * NAP * 0.99e6


@pytest.mark.slow
def test_a_slow_served_policy_is_named(ray_cluster):
    options = SMALL | SLOW_POLICY | {"num_workers": 1, "inference": "central"}
    with sample_stream(Napping, NappingPolicy, **options) as stream:
        profile = until_told(stream, batches=10)
    assert profile.bottleneck == "policy", profile
    assert "server" in profile.advice


# The trace


def test_a_trace_shows_each_stage_in_its_place(tmp_path):
    path = tmp_path / "new folder" / "trace.json"
    with sample_stream(partial(Napping, reset=NAP), **SMALL) as stream:
        stream.next_batch()
        stream.next_batch()
        stream.trace(path, 600)
        whole = spans_by_process(path)
        stream.trace(path, NAP / 2)
    own = whole["worker 1"]
    assert all(one["ts"] + one["dur"] == after["ts"] for one, after in pairwise(own))
    resets = [span for span in own if span["name"] == "env_reset" and span["dur"] >= NAP * 0.99e6]
    waits = [span for span in whole["learner"] if span["name"] == "waiting"]
    assert (len(resets), len(waits)) == (3, 2)
    assert waits[1]["ts"] < resets[2]["ts"] + resets[2]["dur"] / 2 < waits[1]["ts"] + waits[1]["dur"]
    assert {span["name"] for span in whole["learner"]} == set(LEARNER_STAGES)
    assert sum(span["dur"] for span in spans_by_process(path)["worker 1"]) == pytest.approx(NAP / 2 * 1e6, abs=2)


def test_a_trace_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with sample_stream(Napping, **SMALL) as stream:
        with pytest.raises(OptionError, match="before the call"):
            stream.trace(tmp_path / "trace.json", 1)
        stream.next_batch()
        with pytest.raises(OptionError, match="seconds"):
            stream.trace(tmp_path / "trace.json", 0)
        with pytest.raises(StorageError, match="cannot be written"):
            stream.trace(tmp_path / "file" / "trace.json", 1)
    with pytest.raises(ClosedError):
        stream.trace(tmp_path / "trace.json", 1)


# The live line


def test_the_line_has_the_recent_rate_and_bottleneck():
    stats = {"steps_per_s": 1, "num_steps_delivered": 1000, "episode_return_mean": 21.5, "policy_lag_mean": 1.25}
    earlier = StatsReading(10, stats, made_up([SLOW], waiting=100))
    now = StatsReading(12, stats | {"num_steps_delivered": 5000}, made_up([SLOW.plus(USUAL)], waiting=200))
    assert describe(now, earlier) == "5,000 steps | 2,000/s | score 21.50 | lag 1.2 | bottleneck: env_step"


def test_progress_in_a_log_ends_with_a_plain_line(capsys):
    with sample_stream(Napping, progress=True, **SMALL) as stream:
        stream.next_batch()
    printed = capsys.readouterr()
    assert printed.err.splitlines()[-1].startswith("2 steps | ")
    assert "\x1b" not in printed.err
    assert not printed.out
    assert "headrace-progress" not in [thread.name for thread in threading.enumerate()]


def test_progress_in_a_terminal_leaves_piped_output_in_its_pipe(capsys, monkeypatch):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", terminal)
        with sample_stream(Napping, progress=True, **SMALL) as stream:
            stream.next_batch()
            print("a result")
            eventually(lambda: b"2 steps | " in (screen.read() or b""))
        assert sys.stderr is terminal
    assert capsys.readouterr().out == "a result\n"
