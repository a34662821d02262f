"""Restarts of inference servers, on a clock that the tests set."""

import pytest

from headrace import WorkerError
from headrace.workers.inference.manager import ServerManager


class Rig:
    def __init__(self, max_restarts=5):
        self.now, self.killed = 0, []
        self.manager = ServerManager(self.killed.append, lambda: self.now)
        self.manager.start_servers(["a", "b"], lambda name, life: f"{name}{life}")
        self.manager.set_limits(max_restarts, 60)

    def after(self, seconds):
        self.now += seconds
        return self.manager


def test_a_death_that_many_callers_report_costs_one_restart():
    rig = Rig()
    assert [rig.manager.died("a", 0, "no memory", False) for _ in range(3)] == [None] * 3
    assert [rig.after(1).died("a", 0, "no memory", False) for _ in range(3)] == [(1, "a1")] * 3
    assert (rig.killed, rig.manager.servers()) == (["a0"], ["a1", "b0"])
    assert rig.manager.pop_warnings() == ["Restart 1 of 5 in 0.1 s: inference a died (no memory)."]


@pytest.mark.parametrize("limit", [0, 2, 5])
def test_a_server_that_keeps_dying_is_given_up_for_every_caller(limit):
    rig = Rig(limit)
    for life in range(limit):
        rig.manager.ready("a", life)
        rig.after(1).died("a", life, "no memory", False)
        rig.after(10).current("a")
    for life in (limit, 0):
        with pytest.raises(WorkerError, match=f"(?s)no memory.*used up its {limit} restarts"):
            rig.manager.died("a", life, "no memory", False)
    assert rig.manager.current("b") == (0, "b0")


def test_the_faults_of_a_server_that_answers_in_between_never_add_up():
    rig = Rig()
    for life in range(20):
        rig.manager.ready("a", life)
        rig.after(1).died("a", life, "", True)
        assert rig.after(1).current("a").life == life + 1


def test_silence_counts_only_once_a_server_is_ready():
    rig = Rig()
    assert rig.after(90).silent("a", 0, 90, False).life == 0
    rig.after(10).ready("a", 0)
    assert rig.after(80).silent("a", 0, 90, False).life == 0
    assert not rig.killed
    with pytest.raises(WorkerError, match="inference_timeout_s"):
        for life in range(6):
            rig.manager.ready("a", life)
            rig.after(91).silent("a", life, 90, False)
            rig.after(10).current("a")
