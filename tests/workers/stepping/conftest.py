import pytest

from headrace.workers.envs.runners import processes, runner


@pytest.fixture(autouse=True)
def time_to_close(monkeypatch):
    """So that on a busy machine too, no env is given up in the middle of a step or of its `close()`."""
    monkeypatch.setattr(runner, "_LAST_STEP_S", 30)
    monkeypatch.setattr(processes, "_EXIT_S", 30)
