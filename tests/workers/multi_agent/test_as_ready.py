"""The slot collector on envs that answer in any order. A model of a runner stands in for threads and the clock."""

import math
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.core.codec.items import NEVER_STALE
from headrace.core.interfaces import Allowance
from headrace.testing import CountingEnv
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.collect.interfaces import ActingMode, Order
from headrace.workers.collect.slots.collector import SlotCollector
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.adapted import AdaptedEnvs
from headrace.workers.envs.adapters import adapter_for, describe_env
from headrace.workers.envs.info_keys import InfoColumns
from headrace.workers.envs.interfaces import Lost, News
from headrace.workers.league.league import League
from headrace.workers.policy_set import SinglePolicy
from tests.workers.multi_agent.support import STAYS, Comers, Turns, Varied, check_against_log, rows_of


class Delayed:
    """Each answer takes `delay(env)` seconds of a clock of its own. A share `losses` of the envs' steps crash."""

    def __init__(self, make, num_envs, delay, losses=0.0):
        self.make, self.delay, self.losses = make, delay, losses
        self.adapters = [adapter_for(make()) for _ in range(num_envs)]
        self.answers, self.now, self.random = {}, 0.0, random.Random(0)

    def reset(self, env, seed):
        self._answer(env, self.adapters[env].reset(seed))

    def step(self, env, actions):
        if self.random.random() < self.losses:
            self.adapters[env] = adapter_for(self.make())
            self._answer(env, News((), [], [], [], [], [], event=Lost("it crashed")))
        else:
            self._answer(env, self.adapters[env].step(actions))

    def _answer(self, env, news):
        assert env not in self.answers
        self.answers[env] = self.now + self.delay(env), news

    def ready(self, timeout_s):
        first = min([due for due, _ in self.answers.values()], default=math.inf)
        self.now = max(self.now, min(first, self.now + timeout_s))
        return [(env, self.answers.pop(env)[1]) for env, (due, _) in list(self.answers.items()) if due <= self.now]

    def busy(self):
        return self.answers


def at_random(seed):
    draws = random.Random(seed)
    return lambda env: draws.choice([0, 1 / 64, 1 / 64, 1 / 32, 1 / 4])


def collector_of(make, runner, may_wait_for_ever=False, **options):
    info = describe_env(make(), len(runner.adapters))
    config = WorkerConfig(make, Varied, info.num_envs, **options)
    policies = (
        League.of_worker(config, info, 1, 0) if info.multi_agent else SinglePolicy(config, info.spaces[None], 1, 0)
    )
    parts = AdaptedEnvs(runner, info), info, policies, WorkerCounters(0, 1), InfoColumns(None), config, False
    return SlotCollector(*parts, lockstep=False, may_wait_for_ever=may_wait_for_ever, clock=lambda: runner.now)


def order(length, version=0, **allowance):
    return Order(length, ActingMode(), version, Allowance(**allowance), may_return_empty=True)


def check_counting(batch):
    obs, successors = batch["obs"], batch.next_obs()
    assert (obs[:, 2] == batch["t"]).all()
    assert (batch["state_in"] == batch["t"]).all()
    assert (batch["rewards"] == batch["t"] + 1).all()
    assert (successors == np.c_[obs[:, :2], batch["t"] + 1, batch["actions"]]).all()
    assert (batch.initial_state == batch["t"][batch.offsets[:-1]]).all()


@settings(max_examples=30)
@given(st.integers(1, 4), st.integers(1, 7), st.integers(0, 99), st.sampled_from([0, 0.1]))
def test_each_unroll_is_consecutive_real_steps_of_one_env(num_envs, length, seed, losses):
    collector = collector_of(CountingEnv, Delayed(CountingEnv, num_envs, at_random(seed), losses))
    next_t, ended, reported = Counter(), {}, {}
    while next_t.total() < 100:
        collected = collector.collect(order(length))
        if batch := collected.batch:
            check_counting(batch)
            assert batch.unroll_length == length
            for eps_id, t, terminated, truncated in zip(
                batch["eps_id"], batch["t"], batch["terminateds"], batch["truncateds"], strict=True
            ):
                assert t == next_t[eps_id]
                next_t[eps_id] += 1
                if terminated or truncated:
                    ended[eps_id] = t + 1
        for episode in collected.episodes.as_objects():
            assert episode.length == ended[episode.eps_id]
            assert episode.episode_return == episode.length * (episode.length + 1) / 2
            reported[episode.eps_id] = episode.length
    assert reported.items() <= ended.items() if losses else reported == ended
    assert set(reported.values()) <= {5, 1, 12}


@settings(max_examples=30)
@given(
    st.booleans(), st.booleans(), st.integers(1, 3), st.integers(1, 6), st.integers(0, 99), st.sampled_from([0, 0.1])
)
def test_the_rows_of_several_agents_are_those_that_happened(turns, in_teams, num_envs, length, seed, losses):
    log = {}
    make = partial(Turns, "abcab", log) if turns else partial(Comers, STAYS, log)
    collector = collector_of(make, Delayed(make, num_envs, at_random(seed), losses), keep_agents_together=in_teams)
    batches, steps, reported = [], Counter(), {}
    while steps.total() < 60:
        collected = collector.collect(order(length))
        batches.append(collected.batch)
        steps.update(row["eps_id"] for row in rows_of(collected.batch))
        reported |= {episode.eps_id: episode.length for episode in collected.episodes.as_objects()}
        assert all(steps[eps_id] == length for eps_id, length in reported.items())
    rows = [row for batch in batches for row in rows_of(batch)]
    # A lost env cuts its agents' last rows short, which its log cannot know.
    told = {tuple(row["obs"]): log[tuple(row["obs"])] for row in rows}
    told |= {tuple(row["obs"]): (*log[tuple(row["obs"])][:3], True) for row in rows if losses and row["truncateds"]}
    check_against_log(batches, told)
    if in_teams:
        assert all(batch.teams()["valid"].sum() == batch.count for batch in batches if batch)


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 99), st.sampled_from([0, 0.05]))
def test_groups_of_episodes_arrive_whole_even_if_their_envs_are_lost(num_envs, group_size, seed, losses):
    make = partial(CountingEnv, 6)
    runner = Delayed(make, num_envs, at_random(seed), losses)
    collector = collector_of(make, runner, batch_mode="episodes", group_size=group_size)
    groups = []
    while len(groups) < 8:
        collected = collector.collect(order(5))
        if batch := collected.batch:
            check_counting(batch)
            assert (np.diff(batch.offsets) == 6).all()
            assert collected.episodes.table["eps_id"].tolist() == batch["eps_id"][::6].tolist()
            assert collected.episodes.table["place"].tolist() == list(range(batch.count // 6))
            for group in np.unique(batch["group"]):
                names = batch["obs"][batch["group"] == group, 0]
                assert names.tolist() == [names[0]] * 6 * group_size
                groups.append(group)
    assert len(set(groups)) == len(groups)


def test_a_slow_env_holds_up_no_other():
    runner = Delayed(CountingEnv, 4, lambda env: 1 if env == 0 else 1 / 64)
    collector = collector_of(CountingEnv, runner)
    counts = []
    while runner.now < 20:
        counts.append(collector.collect(order(10)).batch.count)
    assert sum(counts) > 0.7 * 3 * 64 * 20  # A reset takes a step's time too.
    assert {count for count in counts if count} <= {40, 50, 60}


def test_only_the_permitted_unrolls_begin_and_they_are_owed_until_they_are_handed_over():
    runner = Delayed(CountingEnv, 4, lambda env: (env + 1) / 64)
    collector = collector_of(CountingEnv, runner)
    assert not collector.collect(order(10, version=3, may_begin=2)).batch
    owed = collector.under_way()
    assert (owed.num_begun, owed.num_open, owed.expected_steps, owed.oldest) == (2, 2, 20, 3)
    while not (batch := collector.collect(order(10, version=4, may_begin=0)).batch):
        assert collector.under_way().oldest == 3
    assert batch.count == 20
    assert collector.under_way() == (2, 0, 0, 10, NEVER_STALE)


@pytest.mark.parametrize("batch_mode", ["unrolls", "episodes"])
def test_nothing_waits_for_an_env_whose_client_has_gone(batch_mode):
    make, delays = partial(CountingEnv, 8), [1 / 64, 1 / 64]
    runner = Delayed(make, 2, delays.__getitem__)
    collector = collector_of(make, runner, may_wait_for_ever=True, batch_mode=batch_mode)
    collector.collect(order(8, may_begin=2))
    delays[1] = 600
    steps = 0
    while runner.now < 3:
        steps += collector.collect(order(8, may_begin=0)).batch.count
        runner.now += 1 / 64
    assert steps == 8
    assert collector.under_way()[1:3] == (0, 0)
    assert collector.under_way().oldest == NEVER_STALE


def test_an_env_that_comes_back_loses_only_the_rows_that_have_grown_too_old():
    make, delays = partial(CountingEnv, 100), [1 / 64]
    runner = Delayed(make, 1, delays.__getitem__)
    collector = collector_of(make, runner, may_wait_for_ever=True)
    collector.collect(order(8, may_begin=1))
    delays[0] = 5
    while collector.under_way().num_open:
        collector.collect(order(8, may_begin=0))
    delays[0] = 1 / 64
    dropped = []
    while not (collected := collector.collect(order(8, version=7, oldest_useful=7, may_begin=1))).batch:
        dropped += [collected.expired.batch] if collected.expired else []
    (stale,) = dropped or [collected.expired.batch]
    check_counting(collected.batch)
    assert set(stale["weights_version"]) == {0}
    assert set(collected.batch["weights_version"]) == {7}
    assert [*stale["t"], *collected.batch["t"]] == list(range(stale.count + 8))


def test_after_giving_up_no_news_of_the_earlier_episodes_gets_in():
    collector = collector_of(CountingEnv, Delayed(CountingEnv, 3, at_random(0)))
    earlier = set()
    for _ in range(10):
        while not (batch := collector.collect(order(4)).batch):
            pass
        check_counting(batch)
        assert earlier.isdisjoint(batch["eps_id"])
        earlier.update(batch["eps_id"])
        collector.abandon()


def test_an_env_that_is_given_up_and_gets_no_new_episode_is_not_heard():
    make = partial(CountingEnv, 2)
    collector = collector_of(make, Delayed(make, 3, lambda env: (env + 1) / 64), batch_mode="episodes")
    for _ in range(5):
        collector.collect(order(2))
        collector.abandon()
        batches = [collector.collect(order(9, may_begin=may_begin)).batch for may_begin in (1, 0, 0)]
        assert sum(batch.count for batch in batches) == 2
