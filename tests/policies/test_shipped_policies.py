import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector.utils import batch_space, iterate

from headrace import HeadraceError, MLPPolicy, RandomPolicy
from headrace.core.spaces.values import flatten_rows
from headrace.policies.calling import PolicyCaller, check_is_policy, seed_policy

VECTOR = Box(-1, 1, (3,))
CHOICES = [
    Discrete(3),
    Discrete(3, start=-5),
    MultiDiscrete([2, 3], start=[1, -1]),
    MultiDiscrete([[2, 3], [2, 2]]),
    MultiBinary(3),
]
NESTED = Dict(z=Discrete(2, start=4), a=Tuple((Box(0, 1, (2, 2)), MultiDiscrete([2, 3], start=[1, 1]), MultiBinary(2))))
OPEN_BOX = Box(np.float32([-np.inf, 1, -np.inf, 0]), np.float32([np.inf, np.inf, -2, 4]))
both = pytest.mark.parametrize("kind", [RandomPolicy, MLPPolicy])


def zeros(rows):
    return np.zeros((rows, 3), np.float32)


def scrambled(policy):
    rng = np.random.default_rng(0)
    policy.set_weights({name: rng.normal(size=array.shape) / 4 for name, array in policy.get_weights().items()})
    return policy


@pytest.mark.parametrize(
    "space",
    [*CHOICES, NESTED, VECTOR, OPEN_BOX, Box(0, 255, (2,), np.uint8), Box(2, 2, (1,)), Box(0, 1, ()), Text(4)],
    ids=str,
)
def test_random_actions_lie_in_any_space(space):
    actions, state, extras = RandomPolicy(VECTOR, space, {"seed": 0}).compute_actions(zeros(50), ())
    rows = list(iterate(batch_space(space, 50), actions))
    assert len(rows) == 50 and all(space.contains(row if space.shape != () else np.asarray(row)) for row in rows)
    assert state == () and extras["action_logp"].dtype == np.float32 and np.isfinite(extras["action_logp"]).all()


def test_random_logp_is_the_density_of_an_open_box():
    actions, _, extras = RandomPolicy(VECTOR, OPEN_BOX).compute_actions(zeros(20), ())
    normal = np.exp(-(actions[:, 0] ** 2) / 2) / np.sqrt(2 * np.pi)
    density = normal * np.exp(1 - actions[:, 1]) * np.exp(actions[:, 2] + 2) / 4
    np.testing.assert_allclose(extras["action_logp"], np.log(density), rtol=1e-4)


@both
@pytest.mark.parametrize("space", CHOICES, ids=str)
def test_choices_come_as_often_as_their_logp_says(kind, space):
    actions, _, extras = scrambled(kind(VECTOR, space, {"seed": 1})).compute_actions(zeros(40_000), ())
    assert actions.dtype == space.dtype and extras["action_logp"].dtype == np.float32
    kinds, first, counts = np.unique(actions, axis=0, return_index=True, return_counts=True)
    assert all(space.contains(action) for action in kinds)
    np.testing.assert_allclose(counts / 40_000, np.exp(extras["action_logp"][first]), atol=0.01)


@both
@pytest.mark.parametrize("explore", [True, False])
@pytest.mark.parametrize("dtype", [bool, np.int8])
def test_masked_choices_are_never_taken(kind, explore, dtype):
    policy = scrambled(kind(VECTOR, MultiDiscrete([3, 2], start=[10, 0])))
    mask = np.tile(np.array([0, 0, 1, 1, 0], dtype), (200, 1))
    actions, _, extras = policy.compute_actions(zeros(200), (), explore=explore, action_mask=mask)
    assert (actions == [12, 0]).all() and (extras["action_logp"] == 0).all()


@both
def test_a_mask_that_allows_nothing_gives_a_uniform_choice(kind):
    _, _, extras = kind(VECTOR, Discrete(4)).compute_actions(zeros(2), (), action_mask=np.zeros((2, 4)))
    np.testing.assert_allclose(extras["action_logp"], -np.log(4), rtol=1e-6)


@both
@pytest.mark.parametrize("space", [Discrete(3), VECTOR], ids=str)
def test_a_mask_that_does_not_fit_is_refused(kind, space):
    with pytest.raises(HeadraceError, match="action_mask"):
        kind(VECTOR, space).compute_actions(zeros(2), (), action_mask=np.ones((2, 1)))


def test_nested_actions_take_a_nested_mask():
    actions = RandomPolicy(VECTOR, NESTED).compute_actions(zeros(30), (), action_mask={"z": [[0, 1]] * 30}).actions
    assert (actions["z"] == 5).all()


def test_mlp_is_the_network_that_its_weights_describe():
    config = {"hidden_sizes": [5], "value_head": True, "emit_logits": True, "unknown": 1, "seed": 0}
    policy = scrambled(MLPPolicy(VECTOR, Box(-0.1, 0.1, (2, 1)), config))
    w, obs = policy.get_weights(), np.random.default_rng(0).normal(size=(4000, 3))
    hidden = np.tanh(obs @ w["w0"] + w["b0"])
    mean, std = hidden @ w["w1"] + w["b1"], np.exp(w["log_std"])
    actions, _, extras = policy.compute_actions(obs, ())
    noise = (actions[..., 0] - mean) / std
    np.testing.assert_allclose(noise.std(axis=0), 1, atol=0.05)
    logp = np.log(np.exp(-(noise**2) / 2) / (std * np.sqrt(2 * np.pi))).sum(axis=1)
    np.testing.assert_allclose(extras["action_logp"], logp, atol=1e-4)
    np.testing.assert_allclose(extras["vf_preds"], hidden @ w["value_w"] + w["value_b"], atol=1e-5)
    np.testing.assert_allclose(extras["logits"], mean, atol=1e-5)
    np.testing.assert_allclose(policy.compute_actions(obs, (), explore=False).actions[..., 0], mean, atol=1e-5)
    assert {array.dtype for array in (actions, *extras.values())} == {np.dtype(np.float32)}


def test_nested_observations_are_flattened_as_gymnasium_does():
    batched = batch_space(NESTED, 6)
    obs = batched.sample()
    expected = [spaces.flatten(NESTED, row) for row in iterate(batched, obs)]
    np.testing.assert_allclose(flatten_rows(NESTED, obs), expected)
    actions, _, extras = MLPPolicy(NESTED, Discrete(2)).compute_actions(obs, ())
    assert actions.shape == (6,) and list(extras) == ["action_logp"]


def test_mlp_weights_are_copied_both_ways_and_checked():
    policy = MLPPolicy(VECTOR, Discrete(2))
    weights = policy.get_weights()
    policy.set_weights(weights)
    weights["b0"] += 1
    policy.get_weights()["b0"] += 1
    with pytest.raises(HeadraceError, match=r"'b2' must have shape \(2,\)"):
        policy.set_weights(weights | {"b2": np.zeros(3)})
    with pytest.raises(HeadraceError, match="stray"):
        policy.set_weights(weights | {"stray": np.zeros(3)})
    assert not policy.get_weights()["b0"].any()


@both
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda policy: pickle.loads(pickle.dumps(policy))])
def test_copies_act_alike_until_they_are_seeded_apart(kind, clone):
    policy = kind(VECTOR, Discrete(9))
    twin = clone(policy)
    np.testing.assert_equal(twin.compute_actions(zeros(30), ()), policy.compute_actions(zeros(30), ()))
    seed_policy(twin, None)
    assert (twin.compute_actions(zeros(30), ()).actions != policy.compute_actions(zeros(30), ()).actions).any()
    np.testing.assert_equal(twin.get_weights(), policy.get_weights())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((VECTOR, NESTED), "MLPPolicy acts in"),
        ((Text(3), Discrete(2)), "cannot be flattened"),
        ((VECTOR, 2), "action_space"),
        ((VECTOR, Discrete(2), {"hidden_sizes": 64}), "hidden_sizes"),
        ((VECTOR, Discrete(2), {"hidden_sizes": [0]}), "hidden_sizes"),
    ],
)
def test_mlp_names_what_it_cannot_work_with(arguments, cause):
    with pytest.raises(HeadraceError, match=cause):
        MLPPolicy(*arguments)


def test_timestep_and_info_go_only_to_a_policy_that_names_them():
    class Clock:
        def compute_actions(self, obs, state, *, explore, action_mask, timestep):
            return timestep, None, None

    assert PolicyCaller(Clock()).act(0, (), explore=True, timestep=7, info={}) == (7, (), {})
    assert PolicyCaller(Clock()).initial_state(3) == ()
    with pytest.raises(TypeError, match=r"opponent .* no get_weights"):
        check_is_policy(Clock(), "opponent")


def test_three_bare_actions_are_not_taken_for_an_output():
    class Bare:
        def compute_actions(self, obs, state, **options):
            return np.zeros(3)

    with pytest.raises(HeadraceError, match=r"must return \(actions, state, extras\)"):
        PolicyCaller(Bare()).act(zeros(3), (), explore=True)


@pytest.mark.parametrize("action_space", [Discrete(3), VECTOR], ids=str)
def test_an_mlp_refuses_to_act_on_nan(action_space):
    obs = np.float32([[0, 0, 0], [0, np.nan, 0]])
    with pytest.raises(HeadraceError, match="Does obs hold NaN"):
        MLPPolicy(VECTOR, action_space).compute_actions(obs)
