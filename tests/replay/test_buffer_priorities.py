"""Shares and weights against Schaul et al. (2016): P(i) = p_i^alpha / sum, and w_i = (N P(i))^-beta / max w."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import BatchError, OptionError, OptionTypeError, ReplayBuffer, SampleBatch
from headrace.replay.buffer.sum_tree import SumTree
from tests.replay.buffer_support import piece


def assert_follows(buffer, priorities, alpha, beta=0.5, draws=40_000):
    """`priorities` goes by `t`, and is NaN for a step that must not be drawn."""
    priorities = np.asarray(priorities, float)
    masses = np.where(np.isnan(priorities), 0, priorities**alpha)
    chances = masses / masses.sum()
    drawn = buffer.sample(draws, beta=beta)
    counts = np.bincount(drawn["t"], minlength=len(chances))
    assert not counts[chances == 0].any() and buffer.num_drawable == np.count_nonzero(chances)
    for group in np.array_split(np.argsort(chances), min(len(chances), 20)):
        share = chances[group].sum()
        assert abs(counts[group].sum() - draws * share) <= 5 * (draws * share * max(1 - share, 0)) ** 0.5 + 2
    weights = (len(buffer) * chances[drawn["t"]]) ** -beta / (len(buffer) * chances[chances > 0].min()) ** -beta
    np.testing.assert_allclose(drawn["replay_weight"], weights, rtol=1e-5)
    assert drawn["replay_weight"].max() <= 1
    return drawn


PRIORITY = st.sampled_from([0, 1, 1, 2]) | st.floats(1e-6, 1e6)


@given(st.data(), st.sampled_from([0, 0.6, 1, 2]), st.floats(0, 1))
def test_shares_and_weights_follow_the_formula_through_adds_updates_and_evictions(data, alpha, beta):
    buffer, priorities, keys = ReplayBuffer(8, alpha=alpha, seed=0), [], {}
    for _ in range(data.draw(st.integers(1, 6))):
        new = data.draw(st.lists(PRIORITY, min_size=1, max_size=4))
        are_given = data.draw(st.booleans())
        buffer.add(piece(0, len(priorities), len(priorities) + len(new)), new if are_given else None)
        highest = max(priorities[len(new) - 8 :], default=0)
        priorities += new if are_given else [highest or 1] * len(new)
        priorities[:-8] = [np.nan] * len(priorities[:-8])
        changes = data.draw(st.dictionaries(st.sampled_from(sorted(keys)), PRIORITY, max_size=4)) if keys else {}
        buffer.update_priorities([keys[t] for t in changes], list(changes.values()))
        for t, priority in changes.items():
            if not np.isnan(priorities[t]):
                priorities[t] = priority
        if buffer.num_drawable:
            drawn = assert_follows(buffer, priorities, alpha, beta, draws=4000)
            for t, key in set(zip(drawn["t"].tolist(), drawn["replay_key"].tolist(), strict=True)):
                assert keys.setdefault(t, key) == key
    assert len(set(keys.values())) == len(keys)


def test_a_buffer_with_a_deep_tree_follows_the_formula():
    random, buffer = np.random.default_rng(0), ReplayBuffer(70_000, alpha=0.8, seed=0)
    priorities = random.exponential(size=80_000) ** 3 * (random.random(80_000) < 0.7)
    for start in range(0, 80_000, 4000):
        buffer.add(piece(0, start, start + 4000), priorities[start : start + 4000])
    priorities[:10_000] = np.nan
    for _ in range(20):
        drawn = buffer.sample(256)
        priorities[drawn["t"]] = new = random.exponential(size=256)
        buffer.update_priorities(drawn["replay_key"], new)
    assert_follows(buffer, priorities, 0.8)
    buffer.add(piece(0, 80_000, 84_000))
    priorities[:14_000] = np.nan
    assert_follows(buffer, [*priorities, *[np.nanmax(priorities)] * 4000], 0.8)


@pytest.mark.parametrize("options", [{"n_step": 3}, {"sequence_length": 4, "burn_in": 2}])
def test_steps_that_cannot_be_drawn_do_not_pass_an_old_high_priority_on(options):
    buffer = ReplayBuffer(100, alpha=1, seed=0, **options)
    buffer.add(SampleBatch(piece(0, 0, 8), unroll_length=4, initial_state=np.zeros(2)), [1000] * 8)
    keys = buffer.sample(200)["replay_key"]
    buffer.update_priorities(keys, np.full(len(keys), 2))
    buffer.add(SampleBatch(piece(1, 0, 4, "terminateds"), unroll_length=4, initial_state=np.zeros(1)))
    drawn = buffer.sample(200, beta=1)
    assert set(drawn["eps_id"]) >= {0, 1} and (drawn["replay_weight"] == 1).all()


def test_while_no_step_can_be_drawn_a_new_one_gets_the_highest_priority_of_those_that_wait():
    buffer = ReplayBuffer(10, n_step=3, alpha=1, seed=0)
    buffer.add(piece(0, 0, 2), [2, 8])
    buffer.add(piece(0, 2, 3, "terminateds"))
    assert_follows(buffer, [2, 8, 8], 1)


def test_a_sequence_with_a_burn_in_has_the_priority_of_its_first_row_after_it():
    buffer = ReplayBuffer(10, sequence_length=2, burn_in=2, alpha=1, seed=0)
    steps = piece(0, 0, 4, "terminateds")
    buffer.add(SampleBatch(steps, unroll_length=2, initial_state=np.zeros(2)), [1, 50, 4, 50])
    view = buffer.sample(100, beta=1).time_major()
    assert set(zip(view["t"][2], view["replay_weight"][0], strict=True)) == {(0, 1), (2, 0.25)}


def test_huge_masses_leave_no_trace_once_they_are_gone():
    random, keys = np.random.default_rng(0), np.arange(100_000)
    used, fresh = (SumTree(np.random.default_rng(1)) for _ in range(2))
    masses = np.where(keys % 1000 == 0, 1e-12, 0.0)
    for selector in (used, fresh):
        selector.reserve(len(keys))
    for _ in range(100):
        used.update(random.choice(keys, 256, replace=False), 10 ** random.uniform(-30, 30, 256))
    for selector in (used, fresh):
        selector.update(keys, masses)
    drawn, ratios = used.sample(2000)
    assert (drawn == fresh.sample(2000)[0]).all() and (ratios == 1).all()
    assert used.count == 100 and set(drawn.tolist()) == set(range(0, 100_000, 1000))


def test_a_waiting_step_keeps_its_priority_and_has_no_part_in_the_weights():
    buffer = ReplayBuffer(10, n_step=2, alpha=1, seed=0)
    buffer.add(piece(0, 0, 3), [2, 4, 0.001])
    assert_follows(buffer, [2, 4, np.nan], 1)
    buffer.add(piece(0, 3, 4, "terminateds"))
    assert_follows(buffer, [2, 4, 0.001, 4], 1)


def test_priorities_go_by_the_rows_of_the_batch_those_left_out_included():
    buffer = ReplayBuffer(2, alpha=1, seed=0)
    buffer.add(piece(0, 0, 5, replayed=np.arange(5) == 3), [9, 9, 1, 9, 3])
    assert_follows(buffer, [np.nan, np.nan, 1, np.nan, 3], 1)


def test_a_sequence_has_one_key_and_the_priority_of_its_first_row():
    buffer = ReplayBuffer(10, sequence_length=2, alpha=1, seed=0)
    buffer.add(SampleBatch(piece(0, 0, 4), unroll_length=2, initial_state=np.zeros(2)), [1, 50, 4, 50])
    for light in (0, 2):
        view = buffer.sample(4000, beta=1).time_major()
        assert (view["replay_key"][0] == view["replay_key"][1]).all()
        assert (view["replay_weight"] == np.where(view["t"][0] == light, 1, 0.25)).all()
        assert (view["t"][0] == light).mean() == pytest.approx(0.2, abs=0.03)
        buffer.update_priorities(view["replay_key"][0], np.where(view["t"][0] == light, 4, 1))


def test_priorities_too_small_to_multiply_are_still_drawn_and_all_zeros_is_an_error():
    buffer = ReplayBuffer(10, alpha=2, seed=0)
    buffer.add(piece(0, 0, 2), [0, 1e-300])
    drawn = buffer.sample(100)
    assert (drawn["t"] == 1).all() and (drawn["replay_weight"] == 1).all()
    buffer.update_priorities(drawn["replay_key"], np.zeros(100))
    with pytest.raises(BatchError, match="the priority 0"):
        buffer.sample(1)


@pytest.mark.parametrize(
    ("priorities", "message"),
    [
        ([50, np.nan], "number 1 is nan"),
        ([50, -0.5], "number 1 is -0.5"),
        ([np.inf, 50], "number 0 is inf"),
        ([50, 1e300], "to the power alpha=1.0 is above"),
        ([50], r"shape \(1,\)"),
        ([[50], [50]], r"shape \(2, 1\)"),
        (50, r"shape \(\)"),
        (["50", "50"], "must be numbers"),
        ([50, [50]], "cannot be read as an array"),
    ],
)
def test_a_bad_priority_raises_and_changes_nothing(priorities, message):
    buffer = ReplayBuffer(3, alpha=1, seed=0)
    buffer.add(piece(0, 0, 2), [1, 2])
    with pytest.raises((OptionError, OptionTypeError), match=message):
        buffer.update_priorities(np.unique(buffer.sample(100)["replay_key"]), priorities)
    with pytest.raises((OptionError, OptionTypeError), match=message):
        buffer.add(piece(0, 2, 4), priorities)
    buffer.add(piece(0, 2, 3))
    assert_follows(buffer, [1, 2, 2], 1)


@pytest.mark.parametrize("stray", [-1, 2, 10, 10**15, 0.5])
def test_a_key_that_was_never_given_out_raises_and_changes_nothing(stray):
    buffer = ReplayBuffer(10, alpha=1, seed=0)
    buffer.add(piece(0, 0, 2), [1, 2])
    with pytest.raises((OptionError, OptionTypeError), match=r"no replay_key of this buffer|whole numbers"):
        buffer.update_priorities([buffer.sample(1)["replay_key"][0], stray], [50, 50])
    assert_follows(buffer, [1, 2], 1)
