"""Batches whose sequences have any length."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import BatchError, MultiAgentBatch, OptionError, SampleBatch
from tests.support import assert_same, parts

LENGTHS = st.lists(st.integers(1, 6), min_size=1, max_size=8)


def episodes(lengths, group_size=None):
    """Episode i sees 100 i, 100 i + 1, and so on. The last one has not ended."""
    ids = np.arange(len(lengths)).repeat(lengths)
    t = np.concatenate([np.arange(length) for length in lengths])
    successors = 100 * np.arange(len(lengths)) + lengths
    columns = {
        "obs": 100 * ids + t,
        "actions": t + 1,
        "rewards": np.ones(len(t)),
        "terminateds": (t + 1 == np.array(lengths)[ids]) & (ids < ids[-1]),
        "action_mask": np.zeros((len(t), 2), bool),
        "eps_id": ids,
        "t": t,
    }
    if group_size:
        columns["group"] = ids // group_size
    state = np.arange(len(lengths))
    return SampleBatch(
        columns, lengths=lengths, bootstrap_obs=successors, final_obs=successors[:-1], initial_state=state
    )


@given(LENGTHS)
def test_padding_lays_each_sequence_in_its_own_column(lengths):
    batch = episodes(lengths)
    view = batch.padded()
    assert np.diff(batch.offsets).tolist() == lengths
    assert view["valid"].shape == (max(lengths), len(lengths))
    for place, length in enumerate(lengths):
        gap = max(lengths) - length
        assert view["valid"][:, place].tolist() == [True] * length + [False] * gap
        assert (view["obs"][:, place] - 100 * place).tolist() == [*range(length), *[length] * gap]
        assert view["actions"][:, place].tolist() == [*range(1, length + 1), *[length] * gap]
        assert view["eps_id"][:, place].tolist() == [place] * length + [-1] * gap
    assert view["rewards"].sum(axis=0).tolist() == lengths
    assert np.array_equal(view["action_mask"].all(axis=2), ~view["valid"])
    assert np.array_equal(view["obs"][view["final_index"]] + 1, view["final_obs"])
    assert np.array_equal(batch.next_obs(), batch["obs"] + 1)


def test_unrolls_have_offsets_and_pad_to_their_time_major_view():
    batch = SampleBatch({"n": np.arange(6)}, unroll_length=3)
    assert batch.offsets.tolist() == [0, 3, 6]
    assert_same(batch.padded(), batch.time_major() | {"valid": np.ones((3, 2), bool)})
    assert SampleBatch({"n": np.arange(6)}).offsets is None


@given(LENGTHS, st.data())
def test_selecting_copying_compressing_and_joining_keep_the_sequences(lengths, data):
    batch = episodes(lengths)
    chosen = data.draw(st.lists(st.integers(0, len(lengths) - 1), min_size=1, max_size=5))
    taken = batch.select(chosen)
    assert np.diff(taken.offsets).tolist() == [lengths[index] for index in chosen]
    assert taken.initial_state.tolist() == chosen
    assert np.array_equal(taken.next_obs(), taken["obs"] + 1)
    for twin in (taken.copy().compress(), SampleBatch.concat_samples(batch.select([index]) for index in chosen)):
        assert_same([twin.offsets, *parts(twin)], [taken.offsets, *parts(taken)])


def test_a_chosen_sequence_brings_the_rest_of_its_group():
    batch = episodes([1, 2, 3, 4, 5, 6], group_size=2)
    assert batch.select([5, 0]).initial_state.tolist() == [5, 4, 0, 1]
    assert batch.select([2, 3, 2, 3]).initial_state.tolist() == [2, 3, 2, 3]
    del batch["group"]
    assert batch.select([5, 0]).initial_state.tolist() == [5, 0]


def test_a_column_that_changes_within_a_sequence_names_no_groups():
    batch = SampleBatch({"group": np.array([0, 1, 0, 0, 2])}, lengths=[2, 3])
    assert [part.count for part in (batch.select([0]), batch.select([1]))] == [2, 3]


@pytest.mark.parametrize("seed", range(5))
def test_minibatches_keep_groups_whole_over_all_policies(seed):
    batch = MultiAgentBatch({name: episodes([3, 1, 4, 1, 5, 2], group_size=2) for name in "ab"})
    minibatches = batch.minibatches(3, seed)
    assert sorted(one["a"].initial_state.tolist() for one in minibatches) == [[0, 1], [2, 3], [4, 5]]
    assert all(np.array_equal(one["a"]["obs"], one["b"]["obs"]) for one in minibatches)
    with pytest.raises(OptionError, match="only 3 groups"):
        batch.minibatches(4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lengths": [2, 3]}, "add up to 5"),
        ({"lengths": [6, 0]}, "from 1"),
        ({"lengths": [3.0, 3.0]}, "whole numbers"),
        ({"lengths": [3, 3], "unroll_length": 3}, "not both"),
        ({"lengths": [3, 3], "initial_state": np.zeros(3)}, "sequences number 2"),
    ],
)
def test_lengths_that_do_not_fit_are_refused(options, cause):
    with pytest.raises(BatchError, match=cause):
        SampleBatch({"n": np.arange(6)}, **options)


def test_the_views_of_unrolls_point_to_padding():
    with pytest.raises(BatchError, match=r"padded\(\)"):
        episodes([2, 2]).time_major()
