"""Which envs share a forward pass, on a simulated clock."""

import itertools
from types import SimpleNamespace

import pytest

from headrace import worker_context
from headrace.workers.envs.interfaces import News
from headrace.workers.envs.runners import runner

MS = 0.001
NOTHING = News(*[()] * len(News._fields))


class Simulated(runner.ConcurrentRunner):
    """Each env's steps take the times that its iterator gives."""

    def __init__(self, monkeypatch, step_times):
        self.now = 0.0
        self.step_times = step_times
        self.due = {}
        monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: self.now))
        super().__init__(len(step_times), worker_context(), None)

    def _send(self, env, command):
        self.due[env] = self.now + next(self.step_times[env])

    def _receive(self, timeout_s):
        self.now = max(self.now, min([self.now + timeout_s, *self.due.values()])) + 1e-9
        arrived = [env for env, due in self.due.items() if due <= self.now]
        for env in arrived:
            del self.due[env]
            self._take(env, NOTHING)
        return bool(arrived)

    _send_aside = _on_fault = _on_hang = _may_close_in_step = _release = None

    def passes(self, pass_s, count):
        """For each pass, its envs and how long it waited for them."""
        for env in range(len(self.step_times)):
            self.step(env, [0])
        passes = []
        for _ in range(count):
            began = self.now
            envs = [env for env, _ in self.ready(10)]
            passes.append((sorted(envs), self.now - began))
            self.now += pass_s
            for env in envs:
                self.step(env, [0])
        return passes


def times(*first_ms, then_ms):
    return (ms * MS for ms in itertools.chain(first_ms, itertools.repeat(then_ms)))


def test_envs_that_are_quicker_than_a_pass_come_to_share_it(monkeypatch):
    envs = Simulated(monkeypatch, [times(1, then_ms=2), times(2, then_ms=2.2), times(9, then_ms=2.4)])
    settled = envs.passes(3 * MS, 20)[10:]
    assert settled == [([0, 1, 2], pytest.approx(2.4 * MS, rel=0.01))] * 10


def test_nobody_waits_for_an_env_that_is_slower_than_a_pass(monkeypatch):
    envs = Simulated(monkeypatch, [times(then_ms=0.5), times(then_ms=5)])
    assert max(waited for _, waited in envs.passes(1 * MS, 50)) == pytest.approx(0.5 * MS, rel=0.01)


@pytest.mark.parametrize(("pass_ms", "longest_ms"), [(4, 6), (100, 50)])
def test_a_quick_env_that_stalls_costs_the_others_one_short_wait(monkeypatch, pass_ms, longest_ms):
    envs = Simulated(monkeypatch, [times(then_ms=1), times(1, 1, 1, then_ms=60_000)])
    waits_ms = [waited / MS for _, waited in envs.passes(pass_ms * MS, 8)]
    assert waits_ms == pytest.approx([1, 1, 1, longest_ms, 1, 1, 1, 1], rel=0.01)


def test_the_wait_for_others_ends_with_the_callers_timeout(monkeypatch):
    envs = Simulated(monkeypatch, [times(then_ms=1), times(1, then_ms=5)])
    envs.passes(10 * MS, 1)
    began = envs.now
    assert [env for env, _ in envs.ready(2 * MS)] == [0]
    assert envs.now - began == pytest.approx(2 * MS, rel=0.01)
