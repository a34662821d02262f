"""The budget of restarts, on a clock that the tests set."""

import pytest

from headrace import WorkerError
from headrace.workers.inference.supervisor import HEALTHY_AFTER_S, MOST_RESTARTS_IN_A_ROW, Supervisor


def supervise(killed):
    return Supervisor(["a", "b"], lambda name, number: f"{name}{number}", killed.append)


def test_a_death_that_many_callers_report_costs_one_restart():
    supervisor = supervise(killed := [])
    assert [supervisor.died("a", 0, "no memory", now=1) for _ in range(3)] == [(1, "a1")] * 3
    assert (killed, supervisor.actors()) == (["a0"], ["a1", "b0"])
    assert supervisor.news == ["Restart 1 of 5: inference a died (no memory)."]


def test_a_server_that_keeps_dying_is_given_up_for_every_caller():
    supervisor = supervise([])
    for number in range(MOST_RESTARTS_IN_A_ROW):
        supervisor.ready("a", number, now=number)
        supervisor.died("a", number, "no memory", now=number + 1)
    for number in (MOST_RESTARTS_IN_A_ROW, 0):
        with pytest.raises(WorkerError, match=r"used up its 5 restarts.*no memory"):
            supervisor.died("a", number, "no memory", now=9)
    assert supervisor.current("b") == (0, "b0")


def test_rare_faults_never_add_up():
    supervisor = supervise([])
    for number in range(20):
        supervisor.ready("a", number, now=number * HEALTHY_AFTER_S)
        assert supervisor.died("a", number, "", now=(number + 1) * HEALTHY_AFTER_S).number == number + 1


def test_silence_counts_only_once_a_server_is_ready_and_never_as_service():
    supervisor = supervise(killed := [])
    assert supervisor.silent("a", 0, waited_s=90, now=90).number == 0
    supervisor.ready("a", 0, now=100)
    assert supervisor.silent("a", 0, waited_s=90, now=180).number == 0
    assert not killed
    with pytest.raises(WorkerError, match="inference_timeout_s"):
        for number in range(MOST_RESTARTS_IN_A_ROW + 1):
            supervisor.ready("a", number, now=1000 * number)
            supervisor.silent("a", number, waited_s=90, now=1000 * number + 91)
