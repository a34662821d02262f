import copy
import json
import pickle
from collections import Counter
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from gymnasium import spaces

from headrace import HeadraceError, MLPPolicy, PolicySpec, StrategySpec, create_policy_for_framework, validate_policy_id
from headrace.connectors import NormalizeObservations
from headrace.policies.state import policy_state, restore_policy_state

SPACES = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)


class Sharing:
    """Never copies its weights."""

    def __init__(self, observation_space, action_space, config):
        self.config, self.weights, self.closed = config, {"w": np.zeros(2)}, 0

    def compute_actions(self, obs, state, *, explore=True, action_mask=None):
        return np.zeros(len(obs), int), (), {}

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights = weights

    def close(self):
        self.closed += 1


def test_the_policy_sees_its_identity_in_a_copy_of_the_config():
    config = {"model": {"width": 3}}
    policy = create_policy_for_framework("main", Sharing, config, *SPACES, worker_index=2, seed=5)
    assert policy.config == {"model": {"width": 3}, "policy_id": "main", "worker_index": 2, "seed": 5}
    policy.config["model"]["width"] = 4
    assert config == {"model": {"width": 3}} and policy.policy_spec == PolicySpec(Sharing, *SPACES, config)


def test_a_session_ends_with_its_policy_and_not_with_a_copy():
    events = []

    @contextmanager
    def session():
        events.append("enter")
        yield
        events.append(f"exit after {policy.closed} close")

    policy = create_policy_for_framework("a", Sharing, {}, *SPACES, session_creator=session)
    for twin in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        twin.close()
        assert twin.closed == 1 and events == ["enter"]
    policy.close()
    policy.close()
    assert events == ["enter", "exit after 1 close"] and policy.closed == 1


def test_a_session_is_closed_when_construction_fails(tmp_path):
    session = (tmp_path / "session").open("w")
    with pytest.raises(HeadraceError, match="hidden_sizes"):
        create_policy_for_framework("a", MLPPolicy, {"hidden_sizes": 1}, *SPACES, session_creator=lambda: session)
    assert session.closed


def test_a_device_is_the_default_only_during_construction():
    torch = pytest.importorskip("torch")

    def make(observation_space, action_space, config):
        return Sharing(observation_space, action_space, {"built_on": torch.zeros(1).device.type})

    policy = create_policy_for_framework("a", make, {}, *SPACES, session_creator=lambda: torch.device("meta"))
    assert (policy.config["built_on"], torch.zeros(1).device.type) == ("meta", "cpu")


def test_a_session_lasts_whatever_its_class_is_called():
    class DeviceLock(ExitStack):
        pass

    lock, events = DeviceLock(), []
    lock.callback(events.append, "released")
    policy = create_policy_for_framework("a", Sharing, {}, *SPACES, session_creator=lambda: lock)
    assert not events
    policy.close()
    assert events == ["released"]


def test_a_snapshot_stays_as_it_was_when_the_live_weights_change_in_place():
    policy = create_policy_for_framework("a", Sharing, {"connectors": [NormalizeObservations()]}, *SPACES)
    snapshot = policy_state(policy)
    for _ in range(2):
        policy.weights["w"] += 1
        policy.connectors.observe(np.eye(2), policy.connectors.initial_state(2), learn=True)
        restore_policy_state(policy, snapshot)
        assert not policy.weights["w"].any() and policy.connectors.get_state()[0]["count"] == 0


@pytest.mark.parametrize("policy_id", ["", "..", "a/b", "a\\b", "a\n", "a ", "x" * 256, 3, None])
def test_a_bad_id_is_refused(policy_id):
    with pytest.raises(HeadraceError, match="policy id"):
        validate_policy_id(policy_id)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-np.inf, 0.1]), np.float32([1, np.inf])),
        spaces.Box(-np.inf, np.inf, (3,), np.float64),
        spaces.Box(0, 255, (84, 84, 4), np.uint8),
        spaces.Box(0, 1, (2,), bool),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3]], start=[[1, 0]], dtype=np.int32),
        spaces.Dict([("z", spaces.MultiBinary([2, 3])), ("$a", spaces.Tuple([spaces.MultiBinary(2), spaces.Text(4)]))]),
        spaces.Sequence(spaces.OneOf([spaces.Discrete(2), spaces.Discrete(3)])),
        spaces.Graph(spaces.Box(0, 1, (2,)), None),
    ],
    ids=lambda space: type(space).__name__,
)
def test_a_spec_survives_json(space):
    config = {"sizes": (1, 2), 3: [np.float32(0.5), -np.inf], "kind": Sharing, "connectors": [NormalizeObservations(5)]}
    spec = PolicySpec(MLPPolicy, space, SPACES[1], config)
    text = json.dumps(spec.serialize(), allow_nan=False)
    loaded = PolicySpec.deserialize(json.loads(text), [Sharing])
    assert loaded == spec and repr(loaded) == repr(spec) and len(text) < 2000


def shares(strategy):
    rng = np.random.default_rng(0)
    return {member: count / 4000 for member, count in Counter(strategy.sample(rng) for _ in range(4000)).items()}


def test_a_strategy_draws_in_its_shares_as_it_grows():
    strategy = pickle.loads(pickle.dumps(StrategySpec("mix", ["a", "b"], [0.3, 0.7], None)))
    assert shares(strategy) == pytest.approx({"a": 0.3, "b": 0.7}, abs=0.03)
    strategy.add("c", 0.5)
    assert shares(strategy) == pytest.approx({"a": 0.15, "b": 0.35, "c": 0.5}, abs=0.03)
    strategy.set_probabilities(None)
    strategy.add("d")
    assert shares(strategy) == pytest.approx(dict.fromkeys("abcd", 0.25), abs=0.03)


@pytest.mark.parametrize("probabilities", [[1], [0.5, 0.6], [-0.5, 1.5], [np.nan, 1], 1])
def test_a_strategy_refuses_what_is_no_distribution(probabilities):
    with pytest.raises(HeadraceError, match="probabilities"):
        StrategySpec("mix", ["a", "b"], probabilities, None)


def test_a_strategy_makes_a_policy_for_a_device():
    strategy = StrategySpec("mix", [], None, PolicySpec(Sharing, *SPACES))
    assert strategy.gen_policy("cuda:1").config["device"] == "cuda:1"
    with pytest.raises(HeadraceError, match="no members"):
        strategy.sample()
