"""Signals wait for the end of a change."""

import faulthandler
import signal
import threading
import time

import pytest

from headrace.core.process import interrupts
from headrace.core.process.interrupts import deferred_signals

pytestmark = pytest.mark.usefixtures("interruptible")


def test_ctrl_c_waits_for_the_end_of_the_outermost_block():
    done = []
    with pytest.raises(KeyboardInterrupt), deferred_signals:
        with deferred_signals:
            signal.raise_signal(signal.SIGINT)
            deferred_signals.deliver()
        done.append("whole")
    assert done == ["whole"]


def test_it_is_delivered_once_where_all_is_in_order():
    with deferred_signals:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            deferred_signals.deliver()


def test_a_handler_that_raises_keeps_no_other_from_running():
    saved = []
    earlier = signal.signal(signal.SIGUSR1, lambda *_: saved.append(True))
    with pytest.raises(KeyboardInterrupt), deferred_signals:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGUSR1)
        assert not saved
    signal.signal(signal.SIGUSR1, earlier)
    assert saved == [True]


def test_it_breaks_into_the_users_code_if_that_does_not_return(monkeypatch):
    monkeypatch.setattr(interrupts, "_BREAK_AFTER_S", 0.01)
    woke = []
    with pytest.raises(KeyboardInterrupt), deferred_signals, deferred_signals.breakable():
        signal.raise_signal(signal.SIGINT)
        time.sleep(30)
        woke.append(True)
    assert not woke
    assert signal.getsignal(signal.SIGURG) is signal.SIG_DFL


def test_a_second_ctrl_c_gets_through_to_what_is_stuck(monkeypatch):
    monkeypatch.setattr(interrupts, "_INSIST_AFTER_S", 0.0)
    with deferred_signals:
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_another_threads_block_holds_nothing():
    thread = threading.Thread(target=deferred_signals.__enter__)
    thread.start()
    thread.join()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGURG"])
def test_a_handler_that_c_code_installed_runs_in_and_after_a_hold(tmp_path, name):
    number, called = signal.Signals[name], []
    earlier = {
        each: signal.signal(each, lambda number, frame: called.append(number)) for each in (number, signal.SIGUSR2)
    }
    with open(tmp_path / "dump", "w") as dump:
        faulthandler.register(number, dump, all_threads=False, chain=True)
        try:
            with deferred_signals:
                with deferred_signals.breakable():
                    signal.raise_signal(signal.SIGUSR2)  # Its wait borrows SIGURG.
                signal.raise_signal(number)
                assert signal.SIGUSR1 not in called
            signal.raise_signal(number)
        finally:
            faulthandler.unregister(number)
            for each, handler in earlier.items():
                signal.signal(each, handler)
    assert (tmp_path / "dump").read_text().count("most recent call first") == 2
    assert called.count(number) == 2
