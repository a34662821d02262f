"""A module's memory and devices are right in the process that gets its copy."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import headrace
from headrace import MLPPolicy, TorchPolicy, env_spaces
from headrace.core.process import pickling
from headrace.policies import cloning, devices
from headrace.policies.torch.copying import ModulePickler

SPACES = env_spaces("CartPole-v1")


def in_torch_policy(module):
    return cloning.clone(TorchPolicy(*SPACES, module=module), 0).module


def in_another_policy(module):
    policy = MLPPolicy(*SPACES)
    policy.net = module
    return cloning.clone(policy, 0).net


def deep_copied(module):
    return copy.deepcopy(TorchPolicy(*SPACES, module=module)).module


@pytest.mark.parametrize("duplicate", [in_torch_policy, in_another_policy, deep_copied])
def test_tensors_and_arrays_over_one_buffer_keep_their_values_and_still_share_it(duplicate):
    module, buffer = nn.Linear(4, 2), np.arange(6, dtype=np.float32)
    module.parts = [torch.from_numpy(buffer[part]) for part in (slice(2), slice(5), slice(3, 6))]
    module.odd_bytes = torch.from_numpy(buffer.view(np.uint8)[1:7])
    module.backwards, module.bias_array = buffer[::-2], module.bias.detach().numpy()
    module.conjugate = torch.tensor([1j]).conj()
    twin = duplicate(module)
    assert [part.tolist() for part in twin.parts] == [[0, 1], [0, 1, 2, 3, 4], [3, 4, 5]]
    assert torch.equal(twin.odd_bytes, module.odd_bytes) and twin.conjugate.item() == -1j
    twin.parts[1] += 10
    twin.load_state_dict({"weight": torch.zeros(2, 4), "bias": torch.ones(2)})
    assert [twin.parts[0].tolist(), twin.parts[2].tolist()] == [[10, 11], [13, 14, 5]]
    assert (twin.backwards.tolist(), twin.bias_array.tolist()) == ([5, 13, 11], [1, 1])
    assert buffer.tolist() == [0, 1, 2, 3, 4, 5]


def test_views_of_one_buffer_are_written_once():
    buffer = np.zeros(100_000, np.float32)
    views = [torch.from_numpy(buffer[start:]) for start in range(10)] + list(torch.from_numpy(buffer).chunk(10))
    assert len(pickling.dumps(views, ModulePickler)) < 1.1 * buffer.nbytes


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_copy_from_a_gpu_opens_on_the_cpu():
    class FromGpu(ModulePickler):
        def name_of(self, device):
            return "cuda:3"

    module = nn.Linear(4, 2)
    module.device = torch.device("cuda:3")
    twin = pickle.loads(pickling.dumps(module, FromGpu))
    assert twin.device == twin.weight.device == torch.device("cpu") and torch.equal(twin.weight, module.weight)


@pytest.mark.parametrize(
    ("given", "num_gpus", "expected"),
    [
        ("cuda:3", 0, "cpu"),
        ("cuda:3", 0.25, "cuda:0"),
        ("cuda:1", 2, "cuda:1"),
        ("cuda", 1, "cuda"),
        (torch.device("cuda:3"), 1, "cuda:0"),
    ],
)
def test_an_actor_gets_the_name_of_a_device_that_it_has(given, num_gpus, expected):
    def config(device):
        return {"device": device, "module_kwargs": {"device": device}, "robot": {"device": "arm"}}

    assert devices.for_actor(config(given), num_gpus) == config(expected)


@pytest.mark.parametrize(("gpus", "expected"), [(0, "cpu"), (1, "cuda"), (4, "cuda:3")])
def test_a_stored_device_is_kept_only_where_it_exists(gpus, expected):
    with mock.patch("torch.cuda.device_count", return_value=gpus):
        assert devices.for_this_process({"device": "cuda:3"}) == {"device": expected}


class OnDevice(MLPPolicy):
    pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("device", ["cuda:3", torch.device("cuda")])
def test_a_checkpoint_from_a_gpu_opens_without_one(device, tmp_path):
    headrace.save_policies(tmp_path, {"p": OnDevice(*SPACES, {"device": device})})
    assert headrace.load_policies_from_checkpoint(tmp_path, policy_classes=[OnDevice])["p"].config["device"] == "cpu"


def test_a_broadcast_gets_the_modules_own_memory_unless_a_subclass_has_its_own_weights():
    class Scaled(TorchPolicy):
        def get_weights(self):
            return {"scale": 2}

    module = nn.Linear(4, 2).bfloat16()
    assert TorchPolicy(*SPACES, module=module).live_weights()["bias"].data_ptr() == module.bias.data_ptr()
    assert Scaled(*SPACES, module=module).live_weights() == {"scale": 2}
    without_torch = TorchPolicy(*SPACES, {"compile": True}, module=module.float()).live_weights()
    assert without_torch["bias"].ctypes.data == module.bias.data_ptr()
