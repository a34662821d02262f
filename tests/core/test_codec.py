import pickle
import zlib

import lz4.block
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import HeadraceError, SampleBatch
from headrace.core import nest
from headrace.core.codec import codec
from headrace.core.codec.buffers import BufferPool
from tests.support import assert_same, parts

DTYPES = ["?", "u1", "i2", ">i4", "u8", "f2", "f4", "f8", "c8"]
LEAVES = st.builds(
    lambda dtype, shape, noisy: {"leaf": (dtype, shape, noisy)},
    st.sampled_from(DTYPES),
    st.sampled_from([(), (0,), (3,), (2, 5), (40, 40), (2, 200, 200)]),
    st.booleans(),
)
NESTS = st.recursive(
    LEAVES,
    lambda inner: (
        st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("ab"), inner)
        | st.dictionaries(st.sampled_from([2, 10]), inner)
    ),
    max_leaves=3,
)


def fill(form, rows, random):
    if isinstance(form, tuple):
        return tuple(fill(item, rows, random) for item in form)
    if "leaf" not in form:
        return {key: fill(item, rows, random) for key, item in form.items()}
    dtype, shape, noisy = form["leaf"]
    values = random.integers(256, size=(rows, *(shape if noisy else [1] * len(shape))))
    return np.broadcast_to(values, (rows, *shape)).astype(dtype, order="F")


@given(
    NESTS, NESTS, st.lists(st.integers(1, 5), min_size=1, max_size=4), st.booleans(), st.booleans(), st.integers(0, 99)
)
def test_any_choice_of_sequences_decodes_to_the_same_arrays(obs, state, lengths, as_unrolls, compress, seed):
    random, unrolls = np.random.default_rng(seed), len(lengths)
    shape = {"unroll_length": lengths[0]} if as_unrolls else {"lengths": lengths}
    starts = np.cumsum([0, *([lengths[0]] * unrolls if as_unrolls else lengths)])
    ends = random.random(starts[-1]) < 0.3
    batch = SampleBatch(
        {"obs": fill(obs, len(ends), random), "terminateds": ends},
        **shape,
        bootstrap_obs=fill(obs, unrolls, random),
        final_obs=fill(obs, ends.sum(), random),
        initial_state=fill(state, unrolls, random),
    )
    packed = pickle.loads(pickle.dumps(batch.pack(compress=compress)))
    chosen = random.integers(unrolls, size=5)
    rows = np.concatenate([np.arange(starts[index], starts[index + 1]) for index in chosen])
    packed_ranges = [(packed, index, index + 1) for index in chosen.tolist()]
    decoded = codec.unpack(packed_ranges)
    assert_same(codec.unpack([codec.take(packed, [packed_range[1:] for packed_range in packed_ranges]).whole]), decoded)
    assert_same(decoded["columns"], nest.take(dict(batch), rows))
    assert_same(decoded["bootstrap_obs"], nest.take(batch.bootstrap_obs, chosen))
    assert_same(decoded["initial_state"], nest.take(batch.initial_state, chosen))
    assert_same(decoded["final_obs"], nest.take(batch.final_obs, (ends.cumsum() - 1)[rows[ends[rows]]]))
    assert_same(parts(batch.copy().compress()), parts(batch))


def damaged(change):
    packed = SampleBatch({"obs": np.arange(50_000) // 100}).pack(50_000)
    chunk = change(packed.payload)
    return packed._replace(payload=chunk, places=[np.array([[0, len(chunk)]])]).whole


def checksummed(block):
    return zlib.crc32(block).to_bytes(4, "little") + block


@pytest.mark.parametrize(
    "change",
    [
        lambda chunk: chunk[:-1],
        lambda chunk: b"",
        lambda chunk: chunk[:-2] + bytes([chunk[-2] ^ 1]) + chunk[-1:],
        lambda chunk: checksummed(lz4.block.compress(bytes(1000), store_size=False)),
        lambda chunk: checksummed(lz4.block.compress(bytes(500_000), store_size=False)),
    ],
    ids=["cut", "empty", "one bit", "too little", "too much"],
)
def test_a_corrupt_or_short_block_raises(change):
    with pytest.raises(HeadraceError, match=r"corrupt|short"):
        codec.unpack([damaged(change)])


def test_a_short_raw_array_raises():
    packed = SampleBatch({"rewards": np.zeros(5)}).pack(5)
    with pytest.raises(HeadraceError, match="short"):
        codec.unpack([packed._replace(payload=packed.payload[:-1]).whole])


def test_noise_is_sent_as_it_is_and_blank_frames_are_not():
    noise = np.random.default_rng(0).integers(256, size=(10, 9000), dtype=np.uint8)
    assert SampleBatch({"obs": noise}).pack(10).payload == noise.tobytes()
    assert SampleBatch({"obs": noise * 0}).compress().nbytes < noise.nbytes / 100


def test_a_large_stacked_frame_is_sent_once_also_across_resets():
    random = np.random.default_rng(0)
    rows, finals, stack = [], [], []
    for step in range(51):
        frame = random.integers(256, size=(160, 160, 3), dtype=np.uint8)
        if step in (20, 40):
            finals.append([*stack[1:], ~frame])
        stack = [frame] * 4 if step % 20 == 0 else [*stack[1:], frame]
        rows.append(stack)
    obs = np.array(rows)
    columns = {"obs": obs[:50], "terminateds": np.arange(50) % 20 == 19}
    batch = SampleBatch(columns, unroll_length=50, bootstrap_obs=obs[50:], final_obs=np.array(finals))
    sent = pickle.dumps(batch.copy().compress())
    assert len(sent) < (51 + 2 + 1) * frame.nbytes
    assert_same(parts(pickle.loads(sent)), parts(batch))


def test_frames_that_differ_in_one_byte_stay_different():
    obs = np.zeros((6, 4, 200, 200), np.uint8)
    obs[:, :, 0, 1] = np.arange(24).reshape(6, 4)
    assert_same(SampleBatch({"obs": obs}).compress()["obs"], obs)


def test_objects_are_refused_by_name_rather_than_pickled():
    with pytest.raises(HeadraceError, match="'infos' has dtype object"):
        SampleBatch({"infos": [{}, {}]}).compress()


def test_memory_is_reused_only_when_no_view_of_it_is_left():
    pool, shape, dtype = BufferPool(), (1000, 1000), np.dtype("f4")
    first = pool.empty(shape, dtype)
    address, corner = first.ctypes.data, first[:1, :1]
    del first
    second = pool.empty(shape, dtype)
    assert not np.shares_memory(second, corner)
    del corner
    assert pool.empty(shape, dtype).ctypes.data == address
