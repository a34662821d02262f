import subprocess
import sys
import threading

import numpy as np
import pytest

from headrace import BatchError, SampleBatch
from headrace.aggregator import decoding
from headrace.aggregator.decoding import Unpacker
from headrace.core.codec.chunks import decode_chunks

OBS = np.arange(64, dtype=np.uint8).repeat(4 * 120 * 120).reshape(64, 4, 120, 120).repeat(2, axis=0)


def decoder_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("headrace-decoder")}


@pytest.fixture
def unpacker():
    before = decoder_threads()
    unpacker = Unpacker(num_threads=2)
    yield unpacker
    unpacker.close()
    assert decoder_threads() <= before


@pytest.fixture
def helper_goes_first(monkeypatch):
    """Holds the calling thread back until a helper has decoded all that it can."""
    caller, done = threading.current_thread(), threading.Event()

    def decode(jobs):
        if threading.current_thread() is caller:
            assert done.wait(60), "No helper ran."
        try:
            decode_chunks(jobs)
        finally:
            done.set()

    monkeypatch.setattr(decoding, "decode_chunks", decode)


def test_threads_put_each_unroll_in_its_place(unpacker):
    packed = SampleBatch({"obs": OBS}).pack(8)
    for split in range(1, 16):
        found = unpacker.unpack([(packed, split, 16), (packed, 0, split)])["columns"]["obs"]
        assert np.array_equal(found, np.roll(OBS, -8 * split, axis=0))


def test_what_a_helper_decodes_is_in_the_batch(unpacker, helper_goes_first):
    assert np.array_equal(unpacker.unpack([SampleBatch({"obs": OBS}).pack(8).whole])["columns"]["obs"], OBS)


def test_damage_that_a_helper_finds_is_raised(unpacker, helper_goes_first):
    packed = SampleBatch({"obs": OBS}).pack(8)
    with pytest.raises(BatchError, match="checksum"):
        unpacker.unpack([packed._replace(payload=packed.payload[:-1] + b"\xff").whole])


def test_a_small_batch_starts_no_thread(unpacker):
    before = decoder_threads()
    unpacker.unpack([SampleBatch({"obs": OBS[:32]}).pack(8).whole])
    assert decoder_threads() <= before


def test_a_learners_thread_can_decode_after_the_main_thread_has_ended():
    program = """
import threading, numpy as np
from headrace import SampleBatch
from headrace.aggregator.decoding import Unpacker

def learn(unpacker, packed):
    threading.main_thread().join()
    print(unpacker.unpack([packed.whole])["columns"]["obs"].sum())

packed = SampleBatch({"obs": np.ones((8, 1 << 20), np.uint8)}).pack(1)
threading.Thread(target=learn, args=(Unpacker(2), packed)).start()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.stdout.strip() == str(8 << 20), result.stderr
