"""A shipped policy never acts on observations that skipped its connectors, nor on an earlier episode's state."""

import copy
import pickle

import numpy as np
import pytest
from torch import nn

from headrace import (
    HeadraceError,
    MLPPolicy,
    RandomPolicy,
    RolloutWorker,
    TorchPolicy,
    compute_batch_actions,
    env_spaces,
    local_policy_inference,
)
from headrace.connectors import NormalizeObservations, PreviousActionAndReward, RescaleActions, StackFrames

SPACES = env_spaces("Pendulum-v1")
OBS = np.float32([[1, 0, 5], [0, 1, -5]])
MAKERS = [MLPPolicy, RandomPolicy, lambda *given: TorchPolicy(*given, module=nn.Linear(3, 2))]


@pytest.mark.parametrize("connector", [NormalizeObservations(), RescaleActions()])
@pytest.mark.parametrize("make", MAKERS)
def test_a_direct_call_is_refused_unless_the_observations_are_said_to_be_preprocessed(make, connector):
    policy = make(*SPACES, {"connectors": [connector]})
    compute_batch_actions(policy, OBS)
    for each in (policy, pickle.loads(pickle.dumps(policy))):
        with pytest.raises(HeadraceError, match=r"would skip the policy's connectors.*compute_batch_actions"):
            each.compute_actions(OBS)
    assert policy.compute_actions(OBS, preprocessed=True).actions.shape == (2, 1)


def test_observations_that_only_the_connectors_can_have_given_are_taken():
    stacking = MLPPolicy(*SPACES, {"connectors": [StackFrames(2)]})
    assert len(stacking.compute_actions(np.zeros((5, 2, 3))).actions) == 5
    policy = MLPPolicy(*SPACES, {"connectors": [NormalizeObservations()]})
    seen, _ = policy.connectors.observe(OBS, policy.connectors.initial_state(2), learn=False)
    by_hand = policy.compute_actions(seen, explore=False).actions
    np.testing.assert_array_equal(by_hand, compute_batch_actions(policy, OBS, explore=False).actions)


class Greedy(MLPPolicy):
    def compute_actions(self, obs, state=(), *, explore=True, action_mask=None):
        return super().compute_actions(obs + 0, explore=False)


class Wrapper:
    def __init__(self, inner, connectors):
        self.inner, self.connectors = inner, connectors
        self.get_weights, self.set_weights = inner.get_weights, inner.set_weights

    def compute_actions(self, obs, state, **options):
        return self.inner.compute_actions(obs + 0, state, explore=False)


def test_subclasses_and_wrappers_act_behind_the_connectors():
    def actions(policy):
        with RolloutWorker("Pendulum-v1", policy, seed=0) as worker:
            return worker.sample(explore=False)["actions"]

    config = {"connectors": [NormalizeObservations()], "seed": 0}
    inner = MLPPolicy(*SPACES, config)
    twins = Greedy(*SPACES, config), Wrapper(inner, inner.connectors), Wrapper(inner, copy.deepcopy(inner.connectors))
    for policy in twins:
        np.testing.assert_array_equal(actions(policy), actions(inner))
    with pytest.raises(HeadraceError, match="wraps this one must have its `connectors`"):
        actions(Wrapper(inner, None))


class Counting(RandomPolicy):
    episodes = 0

    def get_initial_state(self, batch_size):
        self.episodes += 1
        return np.full(batch_size, 100 * self.episodes)

    def compute_actions(self, obs, state, **options):
        return np.zeros((len(obs), 1)), state + 1, {}


@pytest.mark.parametrize(
    ("rewards", "states"),
    [([None, 0.0, 1.0, None, 0.0, None], [101, 102, 103, 201, 202, 301]), ([None] * 3, [101, 102, 103])],
)
def test_a_call_without_a_reward_after_one_with_a_reward_begins_an_episode(rewards, states):
    policy = Counting(*SPACES)
    assert [local_policy_inference(policy, 0, 0, OBS[0], reward)[0].state for reward in rewards] == states


def test_connectors_that_read_the_reward_do_not_get_zero_in_its_place():
    policy = MLPPolicy(*SPACES, {"connectors": [PreviousActionAndReward()]})
    local_policy_inference(policy, 0, 0, OBS[0])
    with pytest.raises(HeadraceError, match="Pass reward="):
        local_policy_inference(policy, 0, 0, OBS[0])
