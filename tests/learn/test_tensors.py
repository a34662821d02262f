import subprocess
import sys

import numpy as np
import pytest
import torch

from headrace import HeadraceError, MultiAgentBatch, SampleBatch, to_torch


def make_batch():
    return SampleBatch(
        {
            "obs": {"image": np.arange(24, dtype=np.uint8).reshape(6, 2, 2), "pair": (np.arange(6.0), np.arange(6))},
            "rewards": np.arange(6, dtype=np.float32),
            "terminateds": np.arange(6) == 4,
            "agent_id": np.array(list("aaabbb")),
        },
        unroll_length=3,
        initial_state=(),
        final_obs={"image": np.ones((1, 2, 2), np.uint8), "pair": (np.ones(1), np.ones(1, int))},
    )


@pytest.mark.parametrize("view", [lambda batch: batch, SampleBatch.unrolls, SampleBatch.time_major])
def test_cpu_tensors_share_the_batchs_memory_and_dtypes(view):
    batch = make_batch()
    tensors = to_torch(view(batch), "cpu")
    assert np.shares_memory(tensors["obs"]["image"].numpy(), batch["obs"]["image"])
    assert np.shares_memory(tensors["final_obs"]["pair"][0].numpy(), batch.final_obs["pair"][0])
    np.testing.assert_array_equal(tensors["rewards"].numpy(), view(batch)["rewards"], strict=True)
    assert (tensors["obs"]["image"].dtype, tensors["terminateds"].dtype) == (torch.uint8, torch.bool)


def test_strings_none_empty_state_and_final_index_survive():
    tensors = to_torch(make_batch().time_major())
    assert tensors["agent_id"].tolist() == [["a", "b"]] * 3
    assert tensors["bootstrap_obs"] is None
    assert tensors["initial_state"] == ()
    assert tensors["rewards"][tensors["final_index"]].tolist() == [4]


def test_a_multi_agent_batch_gives_one_dict_a_policy():
    batch = MultiAgentBatch({"left": make_batch().compress(), "right": make_batch()})
    assert to_torch(batch)["left"]["rewards"].tolist() == [0, 1, 2, 3, 4, 5]
    assert to_torch(batch.time_major())["right"]["rewards"].tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.filterwarnings("error")
def test_writing_to_a_tensor_never_changes_a_read_only_array():
    array = np.zeros(3)
    array.flags.writeable = False
    to_torch({"x": array})["x"].add_(1)
    assert not array.any()


def test_arrays_that_torch_cannot_share_are_copied():
    records = np.array([(1, 2.0), (3, 4.0)], "u1, f4")
    tensors = to_torch({"reversed": np.arange(3)[::-1], "swapped": np.arange(3, dtype=">i4"), "field": records["f1"]})
    assert [tensor.tolist() for tensor in tensors.values()] == [[2, 1, 0], [0, 1, 2], [2, 4]]


def test_arrays_and_tensors_alike_go_to_the_device():
    tensors = to_torch({"a": np.zeros(2), "b": (torch.zeros(2),)}, torch.device("meta"))
    assert tensors["a"].is_meta and tensors["b"][0].is_meta


@pytest.mark.parametrize("device", ["gpu", "cuda:99", 1.5])
def test_a_device_that_is_not_there_is_named(device):
    with pytest.raises(HeadraceError, match=f"device={device!r}"):
        to_torch(make_batch(), device)


def test_only_a_mapping_is_taken():
    with pytest.raises(HeadraceError, match="not ndarray"):
        to_torch(np.zeros(3))


@pytest.mark.parametrize("name", ["to_torch", "TorchPolicy"])
def test_without_torch_the_error_names_the_extra(name):
    program = f"import sys; sys.modules['torch'] = None; import headrace; headrace.{name}"
    last_line = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "MissingExtraError" in last_line and "headrace[torch]" in last_line


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_copies_are_right_although_the_source_is_overwritten_at_once():
    source, totals = np.empty((64, 1 << 14), np.int32), []
    for value in range(50):
        source[:] = value
        totals.append(to_torch({"x": source.T}, "cuda")["x"].sum())
    assert [total.item() for total in totals] == [value * source.size for value in range(50)]
