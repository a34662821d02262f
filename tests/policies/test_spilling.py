"""What a PolicyMap's swaps must not lose, and must not leave behind."""

import subprocess
import sys
import tracemalloc
import weakref
from itertools import combinations

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace
from headrace import MLPPolicy, PolicyMap, TorchPolicy
from headrace.policies.storage.spill_file import FreeSpace
from tests.policies.test_policy_map import SPACES, Counting, filled, spill_files

OBS = np.linspace(-1, 1, 6, dtype=np.float32).reshape(3, 2)


class Tempered(torch.nn.Module):
    """Its `state_dict()` holds neither its random features nor its temperature."""

    def __init__(self):
        super().__init__()
        self.register_buffer("features", torch.randn(2, 300), persistent=False)
        self.offset = torch.randn(3)
        self.head = torch.nn.Linear(300, 3)
        self.temperature = 1.0

    def forward(self, obs):
        return self.head(obs @ self.features) / self.temperature + self.offset


def logits(policy):
    return policy.module(torch.tensor(OBS)).tolist()


def tempered(league):
    return league.create_policy("main", TorchPolicy, SPACES[0], Discrete(3), {"module_class": Tempered})


def crowd_out(league):
    for index in range(2):
        league.create_policy(f"other-{index}", Counting, *SPACES)


class Circular(Counting):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.train = lambda: self.value.fill(7)


@pytest.mark.parametrize("kind", [Counting, Circular])
def test_a_policy_that_is_trained_after_its_turn_to_leave_and_then_let_go_of_is_spilled_as_trained(kind):
    with filled(1, kind, capacity=1, policy_config={"still_open": (still_open := set())}) as league:
        policy = league["p0"]
        crowd_out(league)
        assert not policy.closed and league.peek("p0") is policy
        policy.value += 5
        identity = id(policy)
        del policy
        assert league.state_of("p0")["value"] == 5
        league["other-0"]
        assert league.peek("p0") is None and identity not in still_open
        assert league["p0"].value == 5


def test_a_policy_is_held_through_a_function_of_its_own():
    with filled(1, Circular, capacity=1) as league:
        train = league["p0"].train
        crowd_out(league)
        train()
        assert league["p0"].value == 7


def test_an_optimiser_keeps_its_policy_and_no_longer_than_it_lives():
    with PolicyMap(capacity=1) as league:
        optimiser = torch.optim.SGD(tempered(league).module.parameters(), lr=1.0)
        crowd_out(league)
        bias = optimiser.param_groups[0]["params"][1]
        bias.data.fill_(3)
        assert league["main"].module.head.bias is bias
        optimiser.param_groups.clear()
        del bias
        crowd_out(league)
        assert league.peek("main") is None and league["main"].module.head.bias.tolist() == [3] * 3


def test_many_policies_that_were_held_all_leave_memory_once_they_are_let_go_of():
    with filled(30, capacity=2) as league:
        policies = list(league.values())
        alive = weakref.WeakSet(policies)
        del policies
        league.create_policy("new", Counting, *SPACES)
        assert len(alive) == 1


def test_a_module_keeps_what_its_state_dict_lacks_through_spills_snapshots_and_checkpoints(tmp_path):
    with PolicyMap(capacity=1) as league:
        tempered(league).module.temperature = 0.25
        expected = logits(league["main"])
        league.add_from_state("snapshot", league.policy_specs["main"], league.state_of("main"))
        crowd_out(league)
        assert league.peek("main") is None
        headrace.save_policies(tmp_path, league)
        loaded = headrace.load_policies_from_checkpoint(tmp_path, ["main"], policy_classes=[Tempered])
        assert logits(league["main"]) == logits(league["snapshot"]) == logits(loaded["main"]) == expected


def test_the_state_of_an_ordinary_module_is_its_weights_alone():
    config = {"module_class": torch.nn.Linear, "module_kwargs": {"in_features": 2, "out_features": 3}}
    with PolicyMap() as league:
        league.create_policy("main", TorchPolicy, SPACES[0], Discrete(3), config)
        assert list(league.state_of("main")) == ["weight", "bias"]


def test_an_assigned_policy_comes_back_as_it_left_and_not_as_its_spec_builds_it():
    with PolicyMap(capacity=1) as league:
        league["main"] = TorchPolicy(SPACES[0], Discrete(3), {"module_class": Tempered})
        for shift in (1, 2):
            league["main"].module.register_forward_hook(lambda module, obs, output, shift=shift: output + shift)
            expected = logits(league["main"])
            crowd_out(league)
            assert league.peek("main") is None and logits(league["main"]) == expected


def test_assigned_policies_on_disk_keep_their_weights_out_of_memory():
    tracemalloc.start()
    try:
        with PolicyMap(capacity=1) as league:
            for index in range(20):
                policy = MLPPolicy(Box(0, 1, (4,)), Discrete(2), {"hidden_sizes": (500, 500)})
                policy.get_weights()
                league[str(index)] = policy
            in_use = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert in_use < 5 * 500 * 500 * 4


def test_swaps_reuse_the_room_on_disk(tmp_path):
    with filled(10, capacity=1, path=tmp_path) as league:
        (file,) = spill_files(tmp_path)
        size = file.stat().st_size
        for policy_id in np.random.default_rng(0).choice(list(league), 200).tolist():
            league[policy_id]
        assert file.stat().st_size <= size * 10 / 9


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.integers(-8, 8)))
def test_no_room_is_given_out_twice_and_all_comes_back(steps):
    space, taken = FreeSpace(), []
    for step in steps:
        if step > 0:
            taken.append(space.take(step))
            assert len(taken[-1]) == step
        elif taken:
            space.give_back(taken.pop(step % len(taken)))
        assert not any(set(one) & set(other) for one, other in combinations(taken, 2))
        assert space.end == max((place.stop for place in taken), default=0)


@pytest.mark.slow
def test_a_process_that_is_killed_leaves_no_policy_on_disk(tmp_path):
    program = f"""
import headrace
league = headrace.PolicyMap(capacity=1, path={str(tmp_path)!r})
for policy_id in "abc":
    league.create_policy(policy_id, headrace.MLPPolicy, *headrace.env_spaces("CartPole-v1"))
input("full\\n")
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == b"full\n"
            assert [file.stat().st_size > 0 for file in spill_files(tmp_path, child.pid)] == [True]
        finally:
            child.kill()
    assert not list(tmp_path.iterdir())
