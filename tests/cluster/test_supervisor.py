"""The one way of restarting, on a clock that the tests set."""

import pytest

from headrace import WorkerError
from headrace.cluster.supervisor import Supervisor
from headrace.core.report import Failure

DIED = Failure("it", "died.")


class Rig:
    def __init__(self, replace=lambda actor: actor + 1):
        self.now, self.stopped, self.warnings = 0.0, [], []
        stop = lambda *arguments: self.stopped.append(arguments)  # noqa: E731
        self.supervisor = Supervisor(0, stop, replace, 3, 30, lambda: self.now, self.warnings.append)

    def fail_and_wait(self, pause):
        self.supervisor.fail(DIED)
        self.now += pause * 0.9
        assert not self.supervisor.restart_if_due()
        self.now += pause * 0.2
        assert self.supervisor.restart_if_due()


def test_restarts_back_off_and_run_out():
    rig = Rig()
    for pause in (0.1, 0.2, 0.4):
        rig.fail_and_wait(pause)
        rig.now += 3600
    with pytest.raises(WorkerError, match=r"(?s)it died.*max_worker_restarts=3"):
        rig.supervisor.fail(DIED._replace(alive=True))
    assert rig.stopped == [(0, False), (1, False), (2, False), (3, True)]
    assert rig.warnings[-1] == "Restart 3 of 3 in 0.4 s: it died."
    rig.now += 1000
    assert not rig.supervisor.restart_if_due()


def test_a_delivery_clears_the_count():
    rig = Rig()
    for _ in range(10):
        rig.fail_and_wait(0.1)
        rig.supervisor.note_delivery()
    assert (rig.supervisor.actor, rig.supervisor.life) == (10, 10)


def test_a_fatal_failure_is_not_restarted():
    with pytest.raises(WorkerError, match=r"^it died\.$"):
        Rig().supervisor.fail(DIED._replace(fatal=True))


def test_each_life_has_its_own_time_to_start():
    rig = Rig()
    rig.now = 31
    assert "worker_start_timeout_s" in rig.supervisor.late_start("it").reason
    rig.fail_and_wait(0.1)
    assert rig.supervisor.late_start("it") is None
    rig.supervisor.note_ready()
    rig.now = 1000
    assert rig.supervisor.late_start("it") is None


def test_an_actor_that_is_no_longer_wanted_stays_stopped():
    rig = Rig(replace=lambda actor: None)
    rig.fail_and_wait(0.1)
    assert rig.supervisor.stopped and not rig.supervisor.restart_if_due()
