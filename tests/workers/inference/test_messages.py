from dataclasses import replace

import numpy as np
import pytest

from headrace.workers.inference.messages import Request, read_request, write_request

ROWS = np.arange(24).reshape(2, 3, 4)


def sent(obs, state=(), info=None):
    return read_request(memoryview(write_request(Request("p", True, (obs, state), info, 3, 2**40, 7, 0.5))))


@pytest.mark.parametrize(
    "obs",
    [
        ROWS.astype(np.float16),
        ROWS.astype(">i4"),
        ROWS.transpose(0, 2, 1)[:, ::2],
        ROWS[:, :0],
        ROWS > 5,
        np.array(["a", "größer"]),
        np.array([{"x": 1}, None]),
    ],
    ids=lambda obs: f"{obs.dtype}{obs.shape}",
)
def test_an_array_arrives_as_it_was_and_may_be_written_to(obs):
    request, _ = sent({"z": np.ones((2, 1), np.uint8), "a": (obs, [1, 2])}, info={"key": np.array([1, 2])})
    assert list(request.inputs[0]) == ["z", "a"]
    arrived, numbers = request.inputs[0]["a"]
    assert (arrived.dtype, arrived.shape, arrived.tolist()) == (obs.dtype, obs.shape, obs.tolist())
    assert arrived.flags.writeable
    assert arrived.flags.aligned
    assert (numbers, request.info["key"].tolist()) == ([1, 2], [1, 2])
    assert replace(request, inputs=None, info=None) == Request("p", True, None, None, 3, 2**40, 7, 0.5)


def test_only_rows_of_one_nesting_and_dtype_share_a_pass():
    state = np.zeros((2, 5), np.float32)
    _, key = sent(ROWS, state)
    assert sent(ROWS[:1], state[:1], info={"key": [1]})[1] == key
    assert key not in [sent(ROWS, other)[1] for other in (state.astype(np.float64), state[:, :4], (state,), ())]
