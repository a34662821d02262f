"""Tensors travel as raw bytes, in their own dtype, with shared memory once, and arrive on the CPU."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.core.codec.blobs import Blob, portable
from headrace.core.interfaces import ALL_WEIGHTS
from headrace.weights.snapshot import Snapshotter

torch = pytest.importorskip("torch")


def blob_of(weights):
    return Snapshotter().take({ALL_WEIGHTS: weights}, 0).parts[ALL_WEIGHTS].content


ROUTES = {
    "snapshot": lambda weights: blob_of(weights).load(),
    "in another pickle": lambda weights: pickle.loads(pickle.dumps(portable(weights))),
}


@pytest.fixture(params=ROUTES)
def send(request):
    return ROUTES[request.param]


@pytest.fixture
def without_torchs_pickle(monkeypatch):
    """It is what writes a storage's device."""

    def refuse(*arguments):
        raise AssertionError("A storage was pickled by torch.")

    monkeypatch.setattr(torch.storage.TypedStorage, "__reduce__", refuse)
    monkeypatch.setattr(torch.storage.UntypedStorage, "__reduce__", refuse)


class Tagged(torch.Tensor):
    pass


def test_tensors_of_every_kind_arrive_as_they_were(send, without_torchs_pickle):
    grid = torch.arange(24.0).reshape(4, 6)
    tagged = grid.as_subclass(Tagged)
    tagged.tag = "mine"
    dtypes = torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.bool, torch.complex128, torch.float8_e5m2
    weights = {str(dtype): grid.to(dtype) for dtype in dtypes} | {
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 5),
        "transposed": grid.T,
        "column": grid[:, 2],
        "expanded": grid[1].expand(3, 6),
        "conjugate": (grid * 1j).conj(),
        "negative": (grid * 1j).conj().imag,
        "parameter": torch.nn.Parameter(grid),
        "leaf": grid.clone().requires_grad_(),
        "sparse": grid.to_sparse(),
        "subclass": tagged,
    }
    arrived = send(weights)
    for name, tensor in weights.items():
        assert (type(arrived[name]), arrived[name].requires_grad) == (type(tensor), tensor.requires_grad), name
        assert (arrived[name].dtype, arrived[name].layout) == (tensor.dtype, tensor.layout), name
        assert arrived[name].to_dense().tolist() == tensor.to_dense().tolist(), name
    assert arrived["subclass"].tag == "mine"
    assert send(weights["leaf"] * 2).tolist() == (grid * 2).tolist()


def test_a_state_dict_keeps_what_load_state_dict_reads_beside_the_tensors(send):
    weights = torch.nn.BatchNorm1d(3).state_dict()
    assert send(weights)._metadata == weights._metadata


@given(st.lists(st.tuples(st.integers(0, 63), st.integers(0, 64), st.integers(1, 3), st.integers(0, 3)), max_size=8))
def test_any_views_of_one_buffer_arrive_equal_and_aligned(cuts):
    flat = torch.arange(512).remainder(97).to(torch.uint8)
    dtypes = torch.uint8, torch.int16, torch.int32, torch.int64
    views = [flat.view(dtypes[kind])[start : start + size : step] for start, size, step, kind in cuts]
    arrived = blob_of(views).load()
    assert [view.tolist() for view in arrived] == [view.tolist() for view in views]
    assert all(view.data_ptr() % view.element_size() == 0 for view in arrived)


@pytest.mark.parametrize("kind", ["tensors", "arrays"])
def test_shared_memory_is_sent_once_and_unused_memory_never(kind):
    flat = torch.rand(4_000_000) if kind == "tensors" else np.random.default_rng(0).random(4_000_000, np.float32)
    matrix = flat[:400_000].reshape(400, 1000)
    weights = {"in": matrix, "out": matrix.T, "rows": matrix[100:], "far": flat[-100_000:], "few": flat[::1000]}
    blob = blob_of(weights)
    assert blob.memory.nbytes < 1.01 * 4 * 504_000
    assert all((arrived == weights[name]).all() for name, arrived in blob.load().items())


def test_a_snapshot_makes_no_copy_but_its_own_and_later_training_leaves_it_alone():
    weights = dict(enumerate(torch.ones(4_000_000, dtype=torch.bfloat16).chunk(20)))
    memory = np.empty(9_000_000, np.uint8)
    snapshotter = Snapshotter(lambda size: memory[:size])
    tracemalloc.start()
    snapshot = snapshotter.take({ALL_WEIGHTS: weights}, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    weights[3].zero_()
    assert peak < 400_000
    assert snapshot.parts[ALL_WEIGHTS].content.load()[3].min() == 1
    assert weights[3].untyped_storage().resizable()


def test_a_write_to_a_tensor_does_not_reach_memory_that_other_readers_share():
    blob = blob_of(torch.ones(100_000))
    blob.memory.flags.writeable = False
    stored = Blob(blob.memory, blob.contents)
    stored.load(writable=False).zero_()
    assert stored.load().min() == 1


def test_a_part_is_sent_again_only_if_a_tensor_differs_wherever_it_lies():
    snapshotter, key = Snapshotter(), ("weights", "main")
    weights = [torch.rand(200_000) for _ in range(4)]
    snapshotter.take({key: weights}, 0)
    moved = [tensor.clone() for tensor in reversed(weights)][::-1]
    assert snapshotter.take({key: moved}, 1).parts[key].changed_at == 0
    moved[-1][-1] += 1
    assert snapshotter.take({key: moved}, 2).parts[key].changed_at == 2


def test_bytes_on_a_device_are_copied_and_compared_as_those_on_the_cpu_are():
    from headrace.core.codec.tensors import DeviceBytes

    data = torch.arange(100, dtype=torch.uint8, device="cuda" if torch.cuda.is_available() else "cpu")
    source, target = DeviceBytes(data), np.zeros(90, np.uint8)
    source.copy_to(target, 10)
    assert target.tolist() == source.read(10, 200).tolist() == list(range(10, 100))
