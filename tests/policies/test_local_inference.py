import gc
import weakref

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from headrace import HeadraceError, MLPPolicy, RandomPolicy, create_policy_for_framework, local_policy_inference
from headrace.connectors import NormalizeObservations, PreviousActionAndReward, RescaleActions

NUMBER = Box(-100, 100, (1,))


class Summing:
    """Acts with the sum of its episode's observations."""

    def __init__(self, *arguments):
        pass

    def get_initial_state(self, batch_size):
        return {"sum": np.zeros((batch_size, 1))}

    def compute_actions(self, obs, state, *, explore=True, action_mask=None, timestep=0):
        total = state["sum"] + obs[:, :1]
        return total, {"sum": total}, {"seen": obs, "timestep": np.array([timestep])}

    def get_weights(self):
        return {}

    def set_weights(self, weights):
        pass


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_each_env_and_agent_has_its_own_state_until_its_episode_ends(end):
    policy = Summing()

    def act(env, agent, value, **flags):
        ((action, state, _),) = local_policy_inference(policy, env, agent, [value], **flags)
        state["sum"] += 1000
        return action.item()

    assert [act(0, "a", 1), act(1, "a", 10), act(0, "b", 20), act(0, "a", 2), act(1, "a", 10)] == [1, 10, 20, 3, 20]
    assert [act(0, "a", 3, **{end: True}), act(0, "a", 5), act(0, "b", 1)] == [6, 5, 21]


def test_connectors_get_the_raw_action_and_the_env_a_clipped_one():
    config = {"connectors": [PreviousActionAndReward(), RescaleActions()]}
    policy = create_policy_for_framework("a", Summing, config, NUMBER, Box(0, 10, (1,)))
    (first,) = local_policy_inference(policy, 0, 0, [3])
    (second,) = local_policy_inference(policy, 0, 0, [-3], reward=7)
    assert (first.actions.tolist(), second.actions.tolist()) == ([10], [5])
    assert second.extras["seen"].tolist() == [-3, 3, 7] and second.extras["timestep"] == 1


def test_inference_leaves_the_normaliser_frozen_but_able_to_learn():
    policy = MLPPolicy(NUMBER, Discrete(2), {"connectors": [NormalizeObservations()]})
    local_policy_inference(policy, 0, 0, [3])
    policy.connectors.observe(np.ones((2, 1)), policy.connectors.initial_state(2), learn=True)
    assert policy.connectors.get_state()[0]["count"] == 2


def test_the_mask_comes_from_the_observation_or_the_info():
    mask = np.int8(np.arange(50) == 7)
    policy = MLPPolicy(Dict(action_mask=MultiBinary(50), cell=Discrete(2)), Discrete(50))
    assert local_policy_inference(policy, 0, 0, {"action_mask": mask, "cell": 1})[0].actions == 7
    policy = RandomPolicy(NUMBER, Discrete(50))
    assert local_policy_inference(policy, 0, 0, [0], info={"action_mask": mask})[0].actions == 7


def test_raw_atari_frames_get_one_warning():
    screen = Box(0, 255, (210, 160, 3), np.uint8)
    policy = RandomPolicy(screen, Discrete(2))
    with pytest.warns(UserWarning, match="Atari") as warned:
        for env in range(3):
            local_policy_inference(policy, env, 0, screen.sample())
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore:This observation is a raw")
def test_a_raw_atari_frame_is_refused_by_a_policy_for_preprocessed_ones():
    policy = RandomPolicy(Box(0, 255, (4, 84, 84), np.uint8), Discrete(2))
    with pytest.raises(ValueError, match="210, 160, 3"):
        local_policy_inference(policy, 0, 0, np.zeros((210, 160, 3), np.uint8))


def test_an_unfinished_episode_does_not_keep_its_policy_alive():
    policy = Summing()
    local_policy_inference(policy, 0, 0, [1])
    alive = weakref.ref(policy)
    del policy
    gc.collect()
    assert alive() is None


def test_a_word_for_explore_is_not_taken_for_true():
    with pytest.raises(HeadraceError, match="explore must be True or False"):
        local_policy_inference(MLPPolicy(NUMBER, Discrete(2)), 0, 0, [0], explore="false")
    with pytest.raises(HeadraceError, match="explore must be True or False"):
        local_policy_inference(MLPPolicy(NUMBER, Discrete(2), {"explore": "false"}), 0, 0, [0])


@pytest.mark.parametrize("no", [False, 0, np.False_])
def test_any_false_flag_stops_exploring(no):
    policy = MLPPolicy(NUMBER, Discrete(50))
    assert len({int(local_policy_inference(policy, 0, 0, [1], explore=no)[0].actions) for _ in range(10)}) == 1
