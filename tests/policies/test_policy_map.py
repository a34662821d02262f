import gc
import os
import resource
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from headrace import HeadraceError, MLPPolicy, PolicyMap, PolicySpec, RandomPolicy, create_policy_for_framework

SPACES = Box(-1, 1, (2,)), Discrete(1000)
IDS, FAULTS = st.sampled_from("abcde"), st.sampled_from([None, None, None, "write", "restore"])


def spill_files(folder, pid="self"):
    """They have no names, so they are found among the process's open files."""
    files = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if (target := os.readlink(link)).endswith("(deleted)") and Path(target).parent == folder:
                files.append(link)
    return files


class Faults:
    now = None


class Counting:
    """Its weight is 0 until it is trained."""

    def __init__(self, observation_space, action_space, config):
        self.config, self.value, self.closed = config, np.zeros(1), False
        self.faults, self.still_open = config.get("faults", Faults), config.get("still_open", set())
        self.still_open.add(id(self))

    def compute_actions(self, obs, state, *, explore=True, action_mask=None):
        return np.zeros(len(obs), int), (), {}

    def get_weights(self):
        return {"value": object() if self.faults.now == "write" else self.value}

    def set_weights(self, weights):
        self.value = weights["missing" if self.faults.now == "restore" else "value"]

    def close(self):
        assert not self.closed
        self.closed = True
        self.still_open.remove(id(self))


class AgainstADict(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.faults = Path(tempfile.mkdtemp()), Faults()
        self.map = PolicyMap(capacity=2, path=self.folder)
        self.model, self.pins, self.still_open, self.values = {}, [], set(), iter(range(1, 10_000))
        self.held = {}

    def make(self, *arguments):
        return Counting(*arguments[:2], {"faults": self.faults, "still_open": self.still_open})

    @contextmanager
    def failing(self, fault):
        self.faults.now = fault
        try:
            yield
        except HeadraceError:
            assert fault
        finally:
            self.faults.now = None

    def train(self, key, policy):
        policy.value[0] = self.model[key] = next(self.values)

    @rule(key=IDS, fault=FAULTS)
    def create(self, key, fault):
        with self.failing(fault):
            self.train(key, self.map.create_policy(key, self.make, *SPACES))
            self.held.pop(key, None)

    @rule(key=IDS, fault=FAULTS)
    def assign(self, key, fault):
        policy = create_policy_for_framework(key, self.make, {}, *SPACES)
        with self.failing(fault):
            self.map[key] = policy
            self.held.pop(key, None)
            self.train(key, policy)
        if self.map.peek(key) is not policy:
            policy.close()

    @rule(key=IDS)
    def hold(self, key):
        if key in self.model:
            self.held[key] = self.map[key]

    @rule(key=IDS, let_go=st.booleans())
    def train_through_an_old_reference(self, key, let_go):
        if key in self.held:
            assert not self.held[key].closed
            self.train(key, self.held.pop(key) if let_go else self.held[key])

    @rule(key=IDS, fault=FAULTS)
    def get_and_train(self, key, fault):
        with self.failing(fault):
            policy = self.map.get(key)
            assert (policy and policy.value[0]) == self.model.get(key)
            if policy:
                assert not policy.closed
                self.map[key] = policy
                self.train(key, policy)

    @rule(key=IDS)
    def delete(self, key):
        self.held.pop(key, None)
        if self.model.pop(key, None):
            del self.map[key]
        else:
            with pytest.raises(KeyError):
                del self.map[key]

    @rule(key=IDS, fault=FAULTS)
    def pop(self, key, fault):
        with self.failing(fault):
            policy = self.map.pop(key, None)
            assert (policy and policy.value[0]) == self.model.pop(key, None)
            if policy:
                assert not policy.closed
                self.held.pop(key, None)
                self.still_open.remove(id(policy))

    @rule(key=IDS, fault=FAULTS)
    def pin(self, key, fault):
        if key in self.model:
            with self.failing(fault):
                self.pins.append((key, self.map.pin(key)))

    @precondition(lambda self: self.pins)
    @rule()
    def unpin(self):
        self.map.unpin(self.pins.pop(0)[0])

    @invariant()
    def nothing_is_lost_or_left_over(self):
        assert list(self.map) == list(self.model) == list(self.map.policy_specs)
        assert {key: self.map.state_of(key)["value"][0] for key in self.map} == self.model
        stats = self.map.stats()
        assert stats["in_memory"] <= max(2, stats["pinned"] + 1)
        (file,) = spill_files(self.folder)
        assert bool(file.stat().st_size) == any(self.map.peek(key) is None for key in self.model)
        assert not any(policy.closed for _, policy in self.pins)

    def teardown(self):
        self.map.close()
        left = [*self.folder.iterdir(), *spill_files(self.folder)]
        shutil.rmtree(self.folder)
        assert not left and not self.still_open


TestAgainstADict = AgainstADict.TestCase
TestAgainstADict.settings = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def filled(count, kind=Counting, **options):
    league = PolicyMap(**options)
    for index in range(count):
        league.create_policy(f"p{index}", kind, *SPACES)
    return league


def test_listing_loads_nothing_and_values_load_one_at_a_time():
    with filled(100, capacity=2) as league:
        league["p99"].value += 1
        assert len(league) == len(league.keys()) == len(league.policy_specs) == 100 and "p0" in league.keys()  # noqa: SIM118
        values = iter(league.values())
        assert league.stats() == {"policies": 100, "in_memory": 2, "pinned": 0, "loads": 0, "spills": 98}
        next(values)
        assert league.stats()["loads"] == 1
        league.clear()
        assert league.stats()["loads"] == 1 and not league


def test_the_least_recently_used_policy_leaves():
    with filled(2, capacity=2, policy_config={"still_open": (still_open := set())}) as league:
        first = league["p0"]
        new = league.create_policy("new", Counting, *SPACES)
        assert still_open == {id(first), id(new)} and league["p0"] is first


def test_the_base_config_is_merged_at_every_depth():
    with PolicyMap(worker_index=3, capacity=1, policy_config={"model": {"a": 1, "b": 2}}) as league:
        league.create_policy("x", Counting, *SPACES, {"model": {"b": 3}})
        league.create_policy("y", Counting, *SPACES, {"lr": 1}, merged_config={"gamma": 2})
        assert league["x"].config == {"model": {"a": 1, "b": 3}, "policy_id": "x", "worker_index": 3, "seed": None}
        assert league.policy_specs["y"].config == {"gamma": 2, "lr": 1}
        assert league.policy_config == {"model": {"a": 1, "b": 2}}


def test_a_snapshot_is_its_own_and_a_bad_one_replaces_nothing():
    with filled(1) as league:
        state = {"value": np.ones(1)}
        league.add_from_state("old", PolicySpec(Counting, *SPACES), state)
        state["value"] += 1
        with pytest.raises(KeyError):
            league.add_from_state("old", PolicySpec(Counting, *SPACES), {})
        assert league["old"].value == 1


@pytest.mark.parametrize("config", [{}, {"seed": 4}])
def test_a_policy_comes_back_with_a_new_stream_that_one_seed_repeats(config):
    def draws(seed):
        with filled(2, RandomPolicy, capacity=1, seed=seed, policy_config=config) as league:
            return [tuple(league[key].compute_actions(np.zeros((4, 2)), ()).actions) for key in ["p0", "p1"] * 3]

    assert draws(1) == draws(1) != draws(2)
    assert len({*draws(1), *draws(None)}) == 12


def test_an_assigned_policy_needs_a_spec():
    with PolicyMap(capacity=1) as league:
        with pytest.raises(HeadraceError, match="no spec"):
            league["mine"] = Counting(*SPACES, {})
        league["a"] = policy = MLPPolicy(*SPACES)
        weights = policy.get_weights()
        del policy
        league["b"] = MLPPolicy(*SPACES)
        assert list(league) == ["a", "b"] and league.peek("a") is None
        np.testing.assert_equal(league["a"].get_weights(), weights)


def test_a_policy_under_two_ids_is_closed_only_with_the_last():
    with filled(1) as league:
        league["alias"] = policy = league["p0"]
        del league["p0"]
        assert not policy.closed
    assert policy.closed


@contextmanager
def largest_file(size):
    """As on a full disk, a write that goes further is cut short, and the next one fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_trouble_on_the_disk_is_an_error_and_never_an_untrained_policy(tmp_path):
    with filled(2, capacity=1, path=tmp_path) as league:
        (file,) = spill_files(tmp_path)
        file.write_bytes(file.read_bytes()[:-1])
        with pytest.raises(HeadraceError, match="truncated"):
            league.get("p0")
        with largest_file(file.stat().st_size + 20), pytest.raises(HeadraceError, match="could not be written"):
            league.create_policy("p2", Counting, *SPACES)
        assert list(league) == ["p0", "p1"] and not league["p1"].closed


@pytest.mark.parametrize("place", [-1, -9, -30_000, 20])
def test_a_flipped_bit_in_a_spilled_weight_is_an_error(tmp_path, place):
    with PolicyMap(capacity=1, path=tmp_path) as league:
        for name in "ab":
            league.create_policy(name, MLPPolicy, Box(0, 1, (200,)), Discrete(2))
        (file,) = spill_files(tmp_path)
        data = bytearray(file.read_bytes())
        data[place] ^= 1
        file.write_bytes(data)
        with pytest.raises(HeadraceError, match="checksum"):
            league["a"]


@pytest.mark.parametrize("kept", [0, 8, -8])
def test_a_spilled_state_that_was_cut_short_is_an_error(tmp_path, kept):
    with filled(2, capacity=1, path=tmp_path) as league:
        (file,) = spill_files(tmp_path)
        file.write_bytes(file.read_bytes()[:kept])
        with pytest.raises(HeadraceError, match="truncated"):
            league[next(iter(league))]


def test_threads_lose_no_update():
    def train(key):
        for _ in range(50):
            with league.pinned(key) as policy:
                policy.value += 1

    with filled(4, capacity=1) as league, ThreadPoolExecutor(4) as pool:
        list(pool.map(train, league))
        assert [policy.value[0] for policy in league.values()] == [50] * 4


def test_maps_share_a_path_and_free_only_their_own_files(tmp_path):
    (tmp_path / "notes").touch()
    closed, dropped = filled(2, capacity=1, path=tmp_path), filled(2, capacity=1, path=tmp_path)
    closed.close()
    closed.close()
    assert dropped["p0"].value == 0
    with pytest.raises(HeadraceError, match="closed"):
        closed.create_policy("a", Counting, *SPACES)
    del dropped
    gc.collect()
    assert [file.name for file in tmp_path.iterdir()] == ["notes"] and not spill_files(tmp_path)
