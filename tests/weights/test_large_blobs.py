"""Weights that are large enough to be copied on several threads."""

import threading

import numpy as np

from headrace.core.codec.blobs import Draft


def test_every_array_and_overlapping_view_arrives_whole_and_no_thread_is_left():
    weights = {f"layer {index}": np.arange(index, index + (1 << 19), dtype=np.int32) for index in range(40)}
    buffer = np.arange(1 << 20, dtype=np.int32)
    weights |= {"front": buffer[:700_000], "back": buffer[300_000:]}
    draft = Draft(weights)
    loaded = draft.write(np.zeros(draft.nbytes, np.uint8)).load()
    assert [name for name, array in weights.items() if not np.array_equal(loaded[name], array)] == []
    assert [thread for thread in threading.enumerate() if thread.name.startswith("headrace-copier")] == []
