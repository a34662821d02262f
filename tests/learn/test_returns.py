import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import HeadraceError, SampleBatch, gae, next_values, to_torch, vtrace


def random_rollout(seed, steps=7, unrolls=3):
    rng = np.random.default_rng(seed)
    names = ("behaviour_logp", "target_logp", "rewards", "values", "next_values")
    rollout = {name: rng.normal(size=(steps, unrolls)) for name in names}
    rollout |= {name: rng.random((steps, unrolls)) < 0.15 for name in ("terminateds", "truncateds")}
    ended = rollout["terminateds"] | rollout["truncateds"]
    rollout["next_values"][:-1] = np.where(ended[:-1], rollout["next_values"][:-1], rollout["values"][1:])
    return rollout


def last_row(rollout, start, b):
    """The row that ends the episode or stands before padding, or else the unroll's last."""
    ended = rollout["terminateds"][:, b] | rollout["truncateds"][:, b]
    if "valid" in rollout:
        ended[:-1] |= ~rollout["valid"][1:, b]
    return next((t for t in range(start, len(ended)) if ended[t]), len(ended) - 1)


def successor_value(rollout, t, b):
    return 0.0 if rollout["terminateds"][t, b] else rollout["next_values"][t, b]


def the_papers_sum(rollout, gamma, rho_bar, c_bar, pg_rho_bar, lambda_):
    ratios = np.exp(rollout["target_logp"] - rollout["behaviour_logp"])
    rewards, values = rollout["rewards"], rollout["values"]
    vs, advantages = values.copy(), np.zeros_like(values)
    gammas = np.broadcast_to(gamma, values.shape)
    for s, b in np.ndindex(values.shape):
        for t in range(s, last_row(rollout, s, b) + 1):
            trace = math.prod(lambda_ * min(c_bar, ratios[i, b]) for i in range(s, t))
            error = rewards[t, b] + gammas[t, b] * successor_value(rollout, t, b) - values[t, b]
            vs[s, b] += gammas[s:t, b].prod() * trace * min(rho_bar, ratios[t, b]) * error
    for s, b in np.ndindex(values.shape):
        following = successor_value(rollout, s, b) if s == last_row(rollout, s, b) else vs[s + 1, b]
        advantages[s, b] = min(pg_rho_bar, ratios[s, b]) * (rewards[s, b] + gammas[s, b] * following - values[s, b])
    return vs, advantages


bars = st.floats(0, 3) | st.just(math.inf)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    rollout=st.builds(random_rollout, st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 4)),
    options=st.fixed_dictionaries(
        {"gamma": st.floats(0, 1), "lambda_": st.floats(0, 1), "rho_bar": bars, "c_bar": bars, "pg_rho_bar": bars}
    ),
    convert=st.sampled_from([dict, to_torch]),
)
def test_vtrace_equals_the_papers_sum(rollout, options, convert):
    expected = the_papers_sum(rollout, **options)
    np.testing.assert_allclose([np.asarray(x) for x in vtrace(**convert(rollout), **options)], expected, atol=1e-8)


@pytest.mark.parametrize("convert", [dict, to_torch])
def test_each_row_may_have_its_own_gamma(convert):
    for seed in range(10):
        rollout = random_rollout(seed)
        rollout["valid"] = np.arange(7)[:, None] < [7, 7, 4]
        valid = rollout["valid"]
        gamma = np.where(valid, np.random.default_rng(seed).random((7, 3)), np.nan)
        given = convert(rollout | {"gamma": gamma})
        expected = the_papers_sum(rollout, gamma, 1, 1, 1, 1)
        np.testing.assert_allclose(np.stack(vtrace(**given))[:, valid], np.stack(expected)[:, valid], atol=1e-8)
        on_policy, _ = the_papers_sum(rollout | {"target_logp": rollout["behaviour_logp"]}, gamma, 1, 1, 1, 0.95)
        np.testing.assert_allclose(np.asarray(gae(**without_logps(given)).returns)[valid], on_policy[valid], atol=1e-8)


def without_logps(rollout):
    return {name: value for name, value in rollout.items() if not name.endswith("logp")}


def mean_of_n_step_returns(rollout, gamma, lambda_):
    """The lambda-return, as Sutton and Barto define it: the longest return takes all the weight that is left."""
    returns = np.zeros_like(rollout["values"])
    for s, b in np.ndindex(returns.shape):
        end = last_row(rollout, s, b)
        for last in range(s, end + 1):
            earned = sum(gamma ** (t - s) * rollout["rewards"][t, b] for t in range(s, last + 1))
            weight = lambda_ ** (last - s) * (1 if last == end else 1 - lambda_)
            returns[s, b] += weight * (earned + gamma ** (last + 1 - s) * successor_value(rollout, last, b))
    return returns


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    rollout=st.builds(random_rollout, st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 4)),
    options=st.fixed_dictionaries({"gamma": st.floats(0, 1), "lambda_": st.floats(0, 1)}),
    convert=st.sampled_from([dict, to_torch]),
)
def test_gae_gives_the_lambda_return_and_its_distance_from_the_value(rollout, options, convert):
    expected = mean_of_n_step_returns(rollout, **options)
    result = gae(**convert(without_logps(rollout)), **options)
    np.testing.assert_allclose(np.asarray(result.returns), expected, atol=1e-8)
    np.testing.assert_allclose(np.asarray(result.advantages), expected - rollout["values"], atol=1e-8)


FLOATS = ("behaviour_logp", "target_logp", "rewards", "values", "next_values")
POISONS = st.sampled_from([math.nan, math.inf, -math.inf, 1e30])


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(seed=st.integers(0, 10**6), poison=POISONS, convert=st.sampled_from([dict, to_torch]))
def test_padding_anywhere_and_of_any_value_leaves_the_plain_sums_of_the_real_rows(seed, poison, convert):
    rollout, rng = random_rollout(seed), np.random.default_rng(seed + 1)
    valid = rollout["valid"] = rng.random((7, 3)) < 0.7
    options = {"gamma": 0.9, "lambda_": 0.8}
    clips = {"rho_bar": 2, "c_bar": 1, "pg_rho_bar": 3}
    expected = [*the_papers_sum(rollout, **options, **clips), mean_of_n_step_returns(rollout, **options)]
    poisoned = convert(rollout | {name: np.where(valid, rollout[name], poison) for name in FLOATS})
    vs, pg_advantages = map(np.asarray, vtrace(**poisoned, **options, **clips))
    returns, advantages = map(np.asarray, gae(**without_logps(poisoned), **options))
    for found, wanted in zip([vs, pg_advantages, returns], expected, strict=True):
        np.testing.assert_allclose(found[valid], wanted[valid], atol=1e-8)
    assert not pg_advantages[~valid].any() and not advantages[~valid].any()


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.integers(0, 10**6), st.sampled_from(FLOATS), st.integers(0, 6), POISONS, st.sampled_from([dict, to_torch]))
def test_a_bad_number_reaches_only_the_earlier_rows_of_its_own_episode(seed, name, row, poison, convert):
    clean, spoilt = random_rollout(seed), random_rollout(seed)
    spoilt[name][row, 0] = poison
    safe = np.ones((7, 3), bool)
    safe[:, 0] = [not start <= row <= last_row(clean, start, 0) for start in range(7)]
    with np.errstate(invalid="ignore"):
        results = [[*vtrace(**convert(x)), *gae(**convert(without_logps(x)))] for x in (spoilt, clean)]
    for found, wanted in zip(*results, strict=True):
        np.testing.assert_array_equal(np.asarray(found)[safe], np.asarray(wanted)[safe])


def test_nan_in_padding_reaches_no_gradient_of_a_loss_over_the_real_rows():
    rollout, valid = random_rollout(6), np.arange(7)[:, None] < [7, 4, 1]
    gradients = []
    for filling in (0, np.nan):
        given = to_torch(rollout | {name: np.where(valid, rollout[name], filling) for name in FLOATS})
        values, logp = given["values"].requires_grad_(), given["target_logp"].requires_grad_()
        vs, advantages = vtrace(**given, valid=valid)
        (((vs - values)[valid] ** 2).sum() - (advantages * logp)[valid].sum()).backward()
        gradients.append(torch.stack([values.grad, logp.grad]))
    assert gradients[0].any() and torch.equal(*gradients)


def test_gae_learns_nothing_from_padding_whatever_it_holds():
    rollout = without_logps(random_rollout(6))
    valid = np.tile(np.arange(7)[:, None] < 4, 3)
    rollout["rewards"][4:] = rollout["next_values"][4:] = np.nan
    returns, advantages = gae(**rollout, valid=valid)
    np.testing.assert_allclose([returns[:4], advantages[:4]], gae(**{name: x[:4] for name, x in rollout.items()}))
    assert (returns[4:] == rollout["values"][4:]).all() and not advantages[4:].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": np.zeros(21)}, r"values must have shape \[T, B\]"),
        ({"valid": np.ones(7)}, r"valid has shape \[7\]"),
        ({"gamma": math.inf}, "gamma"),
        ({"lambda_": 95}, "lambda_ must be between 0 and 1, not 95"),
    ],
)
def test_gae_names_bad_input(change, message):
    with pytest.raises(HeadraceError, match=message):
        gae(**without_logps(random_rollout(5)) | change)


def test_on_policy_targets_are_n_step_returns():
    rollout = random_rollout(1, steps=12, unrolls=5)
    rollout["target_logp"] = rollout["behaviour_logp"]
    vs, advantages = vtrace(**rollout, gamma=0.9)
    for s, b in np.ndindex(vs.shape):
        end = last_row(rollout, s, b)
        earned = sum(0.9 ** (t - s) * rollout["rewards"][t, b] for t in range(s, end + 1))
        assert vs[s, b] == pytest.approx(earned + 0.9 ** (end + 1 - s) * successor_value(rollout, end, b))
    np.testing.assert_allclose(advantages, vs - rollout["values"])


def test_a_termination_bootstraps_from_zero_and_a_truncation_from_the_final_value():
    zeros = np.zeros((2, 3))
    vs, _ = vtrace(
        behaviour_logp=zeros,
        target_logp=zeros,
        rewards=[[1, 1, 1], [100, 100, 100]],
        values=zeros,
        next_values=[[np.nan, 10, 10], [0, 0, 0]],
        terminateds=[[True, False, True], [False] * 3],
        truncateds=[[False, True, True], [False] * 3],
        gamma=0.5,
    )
    assert vs[0].tolist() == [1, 6, 1]


def test_padding_changes_no_real_row_and_teaches_nothing():
    rollout = random_rollout(6)
    valid = np.tile(np.arange(7)[:, None] < 4, 3)
    vs, advantages = vtrace(**rollout, valid=valid)
    np.testing.assert_allclose([vs[:4], advantages[:4]], vtrace(**{name: x[:4] for name, x in rollout.items()}))
    assert (vs[4:] == rollout["values"][4:]).all() and not advantages[4:].any()


@pytest.mark.filterwarnings("error")
def test_an_overflowing_ratio_is_clipped_like_any_other():
    rollout = random_rollout(2)
    huge = vtrace(**rollout | {"target_logp": rollout["behaviour_logp"] + 1e4})
    np.testing.assert_allclose(huge, vtrace(**rollout | {"target_logp": rollout["behaviour_logp"]}))


@pytest.mark.parametrize("convert", [dict, to_torch])
def test_the_inputs_are_left_unchanged(convert):
    rollout = random_rollout(3)
    vtrace(**convert(rollout))
    np.testing.assert_equal(rollout, random_rollout(3))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_results_have_the_device_and_precision_of_values_and_no_gradient(device):
    rollout = random_rollout(4)
    for name in ("values", "target_logp"):
        rollout[name] = torch.tensor(rollout[name], dtype=torch.float32, device=device, requires_grad=True)
    for result in vtrace(**rollout):
        assert (result.device.type, result.dtype, result.requires_grad) == (device, torch.float32, False)


def test_vtrace_on_arrays_loads_neither_torch_nor_jax():
    program = (
        "import sys, headrace\n"
        "names = 'behaviour_logp target_logp rewards values next_values terminateds truncateds'.split()\n"
        "headrace.vtrace(**dict.fromkeys(names, [[0.0]]))\n"
        "assert not {'torch', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.zeros((7, 1))}, r"rewards has shape \[7, 1\], but needs \[7, 3\]"),
        ({"values": np.zeros((7, 3, 1))}, r"values must have shape \[T, B\]"),
        ({"truncateds": "no"}, "truncateds must be an array"),
        ({"gamma": 1.5}, "gamma"),
        ({"gamma": np.full((7, 3), 1.5)}, "gamma must be between 0 and 1 in every row"),
        ({"gamma": np.ones(3)}, r"gamma has shape \[3\]"),
        ({"lambda_": -0.1}, "lambda_"),
        ({"c_bar": math.nan}, "c_bar"),
        ({"rho_bar": None}, "rho_bar"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(HeadraceError, match=message):
        vtrace(**random_rollout(5) | change)


@pytest.mark.parametrize("convert", [dict, to_torch])
@pytest.mark.parametrize("end_rate", [0, 0.4, 1])
def test_next_values_equals_a_second_pass_over_every_successor(convert, end_rate):
    rng = np.random.default_rng(0)
    ends = rng.random(20) < end_rate
    batch = SampleBatch(
        {"obs": rng.normal(size=20), "terminateds": ends},
        unroll_length=5,
        bootstrap_obs=rng.normal(size=4),
        final_obs=rng.normal(size=ends.sum()),
    )
    view = convert(batch.time_major())
    found = next_values(2 * view["obs"], 2 * view["bootstrap_obs"], 2 * view["final_obs"], view["final_index"])
    np.testing.assert_array_equal(np.asarray(found), 2 * batch.next_obs().reshape(4, 5).T)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((3, 1)), [0.0], ([0], [0])), r"bootstrap_values has shape \[3, 1\]"),
        ((np.zeros(3), [0.0], ([0, 1], [0, 0])), r"final_values has shape \[1\], but needs \[2\]"),
        ((np.zeros(3), [0.0], ([2], [0])), "final_index does not fit"),
        ((np.zeros(3), [0.0], None), "final_index must be"),
    ],
)
def test_next_values_names_a_part_that_does_not_fit(arguments, message):
    with pytest.raises(HeadraceError, match=message):
        next_values(np.zeros((2, 3)), *arguments)
