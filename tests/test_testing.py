import numpy as np
import pytest
from gymnasium import spaces

from headrace import MLPPolicy, RandomPolicy, RolloutWorker, SampleBatch
from headrace.testing import CountingEnv, CountingPolicy, check_policy, check_worker
from tests.support import Numbering

OBS, ACTIONS = spaces.Box(-1, 1, (3,)), spaces.Discrete(4)


@pytest.mark.parametrize("cls", [MLPPolicy, RandomPolicy])
@pytest.mark.parametrize("actions", [ACTIONS, spaces.Box(-1, 1, (2,))])
def test_the_shipped_policies_and_worker_pass(cls, actions, recwarn):
    assert check_policy(cls, OBS, actions) is check_policy(cls(OBS, actions)) is None
    assert check_worker(RolloutWorker(CountingEnv, CountingPolicy, 2)) is None
    assert not recwarn


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda obs, a, s, e: a, "must return"),
        (lambda obs, a, s, e: (a[0], s, e), "'actions' .* one row"),
        (lambda obs, a, s, e: (a + 9, s, e), "not in the action space"),
        (lambda obs, a, s, e: (a, s * 1.0, e), "unlike that of get_initial_state"),
        (lambda obs, a, s, e: (a, s, {"action_logp": np.zeros((len(a), 1))}), "action_logp has shape"),
        (lambda obs, a, s, e: (a, s, {"value": np.full(len(a), np.nan)}), "NaN"),
        (lambda obs, a, s, e: (obs.fill(0) or a, s, e), "writes to obs"),
    ],
)
def test_check_policy_says_what_is_wrong(spoil, message):
    class Spoilt(CountingPolicy):
        def compute_actions(self, obs, state, **options):
            return spoil(obs, *super().compute_actions(obs, state))

    with pytest.raises(AssertionError, match=message):
        check_policy(Spoilt, OBS, ACTIONS)


def test_check_policy_notices_ignored_weights_and_masks():
    class Deaf(MLPPolicy):
        def set_weights(self, weights):
            pass

    with pytest.raises(AssertionError, match="set_weights"):
        check_policy(Deaf, OBS, ACTIONS)
    with pytest.warns(UserWarning, match="action_mask"):
        check_policy(CountingPolicy, OBS, ACTIONS)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda columns: [columns], "must return a SampleBatch or a mapping"),
        (lambda columns: columns | {"n": columns["n"][1:]}, "'n' has 49 rows"),
        (lambda columns: columns | {f"at {columns['n'][0]}": columns["n"]}, "'at 0' is missing"),
        (lambda columns: SampleBatch(columns | {"t": columns["n"] // 2}, unroll_length=25), "consecutive steps"),
    ],
)
def test_check_worker_says_what_is_wrong(spoil, message):
    with pytest.raises(AssertionError, match=message):
        check_worker(Numbering(spoil=spoil), {"action": 0})


def test_check_policy_leaves_the_weights_of_what_a_factory_shares():
    policy = MLPPolicy(OBS, ACTIONS)
    before = policy.get_weights()
    check_policy(lambda *arguments: policy, OBS, ACTIONS)
    np.testing.assert_equal(policy.get_weights(), before)


def test_check_policy_closes_the_policy_that_it_built_and_none_of_the_callers():
    closed = []

    class Closable(MLPPolicy):
        def close(self):
            closed.append(self)

    own = Closable(OBS, ACTIONS)
    check_policy(lambda *arguments: own, OBS, ACTIONS)
    assert not closed
    check_policy(Closable, OBS, ACTIONS)
    assert len(closed) == 1


def test_check_policy_holds_an_instance_to_the_one_space_that_is_given():
    with pytest.raises(AssertionError, match="not in the action space"):
        check_policy(MLPPolicy(OBS, ACTIONS), action_space=spaces.Discrete(4, start=10))
