"""A small network's weights take a short way through a Blob, and must arrive as any others do."""

import numpy as np
import pytest

from headrace.core.codec.blobs import Draft
from tests.support import assert_same


def sent(value):
    draft = Draft(value)
    return draft.write(np.zeros(draft.nbytes, np.uint8)).load()


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=np.float16).reshape(2, 3),
        np.array(True),
        np.zeros((0, 3), np.complex64),
        np.arange(6).reshape(2, 3).T,
        np.arange(6)[::2],
        np.arange(3, dtype=">i4"),
        np.array(["one", "three"]),
        np.ones(2, [("a", "f4"), ("b", "?")]),
    ],
)
def test_every_kind_of_array_arrives_equal_and_writable_and_keys_keep_their_order(array):
    weights = {"z": array, "a": np.ones(2, np.float32)}
    loaded = sent(weights)
    assert_same(loaded, weights)
    assert list(loaded) == ["z", "a"]
    assert loaded["z"].flags.writeable


def test_tied_arrays_stay_tied():
    loaded = sent(dict.fromkeys("ab", np.ones(3)))
    assert loaded["a"] is loaded["b"]


def test_a_leagues_weights_arrive_with_their_serial_number():
    assert_same(sent((7, {"a": np.arange(3)})), (7, {"a": np.arange(3)}))
