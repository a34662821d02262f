"""End flags under other names than `terminateds` and `truncateds`."""

import numpy as np
import pytest

from headrace import BatchError, ReplayBuffer

STEPS = {"obs": [0.0, 1.0], "actions": [0, 0], "rewards": [1.0, 1.0], "new_obs": [1.0, 2.0]}
LAST, NEITHER = np.array([False, True]), np.array([False, False])
TERMINATIONS = ["terminal", "terminals", "terminated", "Terminations", "is_terminal", "isTerminal", "TERMINATEDS"]
TRUNCATIONS = ["truncated", "truncation", "truncations", "timeouts", "time_outs", "TimeLimit.truncated"]
EITHER = ["done", "Dones", "is_last", "next.done", "dones_float", "episode_end"]


@pytest.mark.parametrize("name", [*TERMINATIONS, *TRUNCATIONS, *EITHER, "not_done", "discount", "episode_starts"])
def test_an_end_flag_by_another_name_is_refused(name):
    buffer = ReplayBuffer(10)
    with pytest.raises(BatchError, match=f"has '{name}'.*Rename"):
        buffer.add(STEPS | {name: NEITHER})
    assert len(buffer) == 0


def test_flags_nested_as_in_torchrl_are_refused():
    with pytest.raises(BatchError, match="has 'next/done'"):
        ReplayBuffer(10).add(STEPS | {"next": {"done": LAST}})


@pytest.mark.parametrize("name", [*TRUNCATIONS, *EITHER])
def test_terminateds_alone_does_not_excuse_a_column_that_holds_time_limits(name):
    with pytest.raises(BatchError, match=f"has '{name}'.*no 'truncateds'"):
        ReplayBuffer(10).add(STEPS | {"terminateds": NEITHER, name: LAST})


@pytest.mark.parametrize(
    "columns",
    [
        {"terminateds": LAST, "dones": LAST},
        {"terminateds": NEITHER, "truncateds": LAST, "done": LAST, "timeouts": LAST},
        {"last_action": LAST, "abandoned": LAST, "terminal_cost": LAST, "info": {"done": LAST}},
    ],
)
def test_a_column_that_hides_no_end_is_an_ordinary_one(columns):
    buffer = ReplayBuffer(10)
    buffer.add(STEPS | columns)
    assert set(columns) <= set(buffer.sample(1))
