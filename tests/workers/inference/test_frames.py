import pytest
from gymnasium.spaces import Discrete

from headrace.core.errors import BatchError
from headrace.workers.inference.frames import DataFrame, ObsReader, read_frame


@pytest.mark.parametrize("rows", [1, 3])
def test_a_mask_needs_a_row_for_each_env(rows):
    frame = DataFrame("agent", {"obs": [0, 1], "action_mask": [[0, 1]] * rows})
    with pytest.raises(BatchError, match=r"action_mask.*each of its 2 envs"):
        read_frame(frame, ObsReader(Discrete(2)), Discrete(2))
