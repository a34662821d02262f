import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import headrace
from headrace import HeadraceError, MLPPolicy, RolloutWorker, compute_batch_actions, connectors
from headrace.testing import CountingEnv, CountingPolicy
from tests.support import assert_same


def pendulum_policy():
    chain = [
        connectors.NormalizeObservations(),
        connectors.PreviousActionAndReward(),
        connectors.StackFrames(2),
        connectors.RescaleActions(),
    ]
    policy = MLPPolicy(*headrace.env_spaces("Pendulum-v1"), {"connectors": chain, "seed": 0})
    rng = np.random.default_rng(0)
    policy.set_weights({name: rng.normal(0, 0.3, np.shape(w)) for name, w in policy.get_weights().items()})
    policy.connectors.observe(rng.normal(1, 3, (50, 3)), policy.connectors.initial_state(50), learn=True)
    return policy


def test_a_loaded_policy_acts_on_a_vector_env_as_it_does_on_one_observation_at_a_time(tmp_path):
    headrace.save_policies(tmp_path, {"main": (original := pendulum_policy())})
    policy = headrace.load_policies_from_checkpoint(tmp_path)["main"]
    envs = [gym.make("Pendulum-v1", max_episode_steps=length) for length in (3, 4, 9)]
    obs, state = [env.reset(seed=0)[0] for env in envs], None
    rewards, starts, episodes = np.zeros(3), np.ones(3, bool), [0, 0, 0]
    for _ in range(10):
        actions, state, _ = compute_batch_actions(
            policy, np.stack(obs), state, explore=False, rewards=rewards, episode_starts=starts
        )
        for row, env in enumerate(envs):
            [alone] = headrace.local_policy_inference(
                original, row, episodes[row], obs[row], rewards[row], explore=False
            )
            np.testing.assert_allclose(actions[row], alone.actions, atol=1e-4)
            assert actions[row] in env.action_space
            obs[row], rewards[row], _, starts[row], _ = env.step(actions[row])
            if starts[row]:
                obs[row], episodes[row] = env.reset()[0], episodes[row] + 1
    assert episodes == [3, 2, 1]
    assert_same(policy.connectors.get_state(), original.connectors.get_state())


def test_it_chooses_as_a_worker_did_where_compute_actions_on_raw_observations_is_refused():
    spaces = headrace.env_spaces("CartPole-v1")
    policy = MLPPolicy(*spaces, {"connectors": [connectors.NormalizeObservations()], "seed": 0})
    seen = np.random.default_rng(0).normal(0.02, [0.1, 1, 0.01, 0.1], (50, 4))
    policy.connectors.observe(seen, policy.connectors.initial_state(50), learn=True)
    raw = []

    def env():
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: raw.append(obs) or obs, None)

    with RolloutWorker(env, policy, rollout_fragment_length=200, seed=0) as worker:
        batch = worker.sample(explore=False)
    finals = np.flatnonzero(ends := batch.episode_ends()) + np.arange(1, ends.sum() + 1)
    raw = np.delete(raw, finals, axis=0)[:200]
    assert (compute_batch_actions(policy, raw, explore=False).actions == batch["actions"]).all()
    assert (policy.compute_actions(batch["obs"], explore=False, preprocessed=True).actions == batch["actions"]).all()
    with pytest.raises(headrace.HeadraceError, match="would skip the policy's connectors"):
        policy.compute_actions(raw, (), explore=False)


def test_recurrent_state_goes_in_and_out_and_begins_afresh_in_the_marked_rows():
    obs, policy = np.stack([CountingEnv().reset(seed=0)[0]] * 3), CountingPolicy()
    first = compute_batch_actions(policy, obs).state
    second = compute_batch_actions(policy, obs, first, episode_starts=[False, True, False])
    assert (first.tolist(), second.extras["state_in"].tolist()) == ([1, 1, 1], [1, 0, 1])
    assert second.state.tolist() == [2, 1, 2]


MASKS = np.eye(3, dtype=np.int8)[[2, 0, 1] * 10]
WITH_MASK = Dict({"observation": Box(0, 1, (2,)), "action_mask": Box(0, 1, (3,), np.int8)})
BATCHED = {"observation": np.zeros((30, 2), np.float32), "action_mask": MASKS}


@pytest.mark.parametrize(
    ("space", "obs", "options"),
    [
        (WITH_MASK, BATCHED, {}),
        (WITH_MASK, [{"observation": np.zeros(2), "action_mask": mask} for mask in MASKS], {}),
        (WITH_MASK, BATCHED | {"action_mask": 1 - MASKS}, {"action_mask": MASKS}),
        (Discrete(2), [0] * 30, {"info": {"action_mask": MASKS, "_action_mask": np.ones(30, bool)}}),
    ],
    ids=["in obs", "in a list of obs", "given", "in info"],
)
def test_a_mask_is_obeyed(space, obs, options):
    policy = MLPPolicy(space, Discrete(3), {"seed": 0})
    assert compute_batch_actions(policy, obs, **options).actions.tolist() == [2, 0, 1] * 10
    if "action_mask" not in options:
        assert compute_batch_actions(policy, obs, use_action_mask=False, **options).actions.tolist() != [2, 0, 1] * 10


def test_connectors_that_read_rewards_refuse_to_go_without():
    policy, obs = pendulum_policy(), np.zeros((2, 3))
    state = compute_batch_actions(policy, obs).state
    with pytest.raises(headrace.HeadraceError, match="given no rewards"):
        compute_batch_actions(policy, obs, state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"obs": np.zeros(3)}, "one observation, not a batch"),
        ({"obs": np.zeros((2, 4))}, r"has shape \(2, 4\)"),
        ({"obs": 1.5}, "must be a batch"),
        ({"obs": np.zeros((0, 3))}, "no rows"),
        ({"obs": np.zeros((4, 3)), "rewards": np.zeros(4)}, "for 4 observations"),
        ({"state": ()}, "what the last call returned"),
        ({"rewards": [1.0]}, "rewards"),
        ({"episode_starts": True}, "episode_starts"),
        ({"explore": "no"}, "explore"),
    ],
)
def test_bad_input_is_named(arguments, message):
    policy, obs = pendulum_policy(), np.zeros((2, 3))
    good = {"obs": obs, "state": compute_batch_actions(policy, obs).state, "rewards": np.zeros(2)}
    with pytest.raises(HeadraceError, match=message):
        compute_batch_actions(policy, **good | arguments)
