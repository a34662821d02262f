"""Hooks and replaced layers come back from a swap, and are never missing from a checkpoint in silence."""

import threading

import pytest
import torch
from gymnasium.spaces import Discrete

import headrace
from headrace import OptionError, PolicyMap, TorchPolicy
from tests.policies.test_policy_map import SPACES
from tests.policies.test_spilling import crowd_out, logits


class Layers(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))


class Hooked(TorchPolicy):
    def __init__(self, observation_space, action_space, config):
        super().__init__(observation_space, action_space, config)
        hook(self.module)


def hook(module):
    module[0].register_forward_hook(lambda layer, inputs, output: 2 * output)


def replace_a_layer(module):
    module[1] = torch.nn.Tanh()


def replace_a_method(module):
    module[1].forward = torch.sin


def watch(module):
    module.register_forward_hook(lambda layer, inputs, output: None)


def changed(league, change, policy_class=TorchPolicy):
    policy = league.create_policy("main", policy_class, SPACES[0], Discrete(3), {"module_class": Layers})
    change(policy.module)
    return logits(policy)


@pytest.mark.parametrize("change", [hook, replace_a_layer, replace_a_method])
def test_a_change_survives_swaps_and_a_checkpoint_without_it_is_written_and_refused(change, tmp_path):
    with PolicyMap(capacity=1) as league:
        expected = changed(league, change)
        for _ in range(2):
            crowd_out(league)
            assert league.peek("main") is None
            with pytest.raises(OptionError, match="'main' would come back as another policy"):
                headrace.save_policies(tmp_path / "map", league)
            assert logits(league["main"]) == expected
        with pytest.raises(OptionError, match=r"it has such in \['[01]'\]"):
            headrace.save_policies(tmp_path / "one", {"main": league["main"]})
    loaded = headrace.load_policies_from_checkpoint(tmp_path / "one", policy_classes=[Layers])["main"]
    change(loaded.module)
    assert logits(loaded) == expected


def test_a_hook_that_cannot_be_copied_keeps_its_policy_in_memory():
    lock = threading.Lock()

    def hook_with_a_lock(module):
        module.register_forward_hook(lambda layer, inputs, output: output + 1 + lock.locked())

    with PolicyMap(capacity=1) as league:
        expected = changed(league, hook_with_a_lock)
        with pytest.raises(OptionError, match="cannot leave memory"):
            crowd_out(league)
        assert logits(league["main"]) == expected


@pytest.mark.parametrize(("change", "policy_class"), [(watch, TorchPolicy), (lambda module: None, Hooked)])
def test_a_hook_that_only_watches_or_that_the_class_adds_is_no_obstacle(change, policy_class, tmp_path):
    with PolicyMap(capacity=1) as league:
        expected = changed(league, change, policy_class)
        generator = torch.get_rng_state()
        headrace.save_policies(tmp_path, league)
        assert torch.equal(torch.get_rng_state(), generator)
    loaded = headrace.load_policies_from_checkpoint(tmp_path, policy_classes=[Layers, Hooked])["main"]
    assert logits(loaded) == expected
