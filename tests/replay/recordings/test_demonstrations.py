import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import HeadraceError, Recorder, SampleBatch
from headrace.core import nest
from headrace.replay.recordings.demonstrations import as_unrolls


def live(steps, length, space="vector"):
    like = steps(space, num_envs=1).fragment(length)
    del like["weights_version"]
    return like


def recorded(source, lengths):
    for length in lengths:
        source.fragment(length)
    return source.expected()


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    lengths=st.lists(st.integers(1, 9), min_size=3, max_size=8),
    unroll_length=st.integers(1, 9),
    batch_size=st.integers(1, 40),
    lacks=st.sampled_from([(), ("t",), ("t", "eps_id")]),
)
def test_unrolls_are_consecutive_steps_with_true_successors(
    steps, assert_same, lengths, unroll_length, batch_size, lacks
):
    rows = {name: value for name, value in recorded(steps("nested"), lengths).items() if name not in lacks}
    total, like = 3 * sum(lengths), live(steps, unroll_length, "nested")
    batches = [SampleBatch(nest.take(rows, slice(start, start + batch_size))) for start in range(0, total, batch_size)]
    unrolls = list(as_unrolls(batches, like))
    assert [unroll.count for unroll in unrolls] == [unroll_length] * (total // unroll_length)
    assert SampleBatch.concat_samples([like, *unrolls]).unroll_length == unroll_length

    joined = SampleBatch.concat_samples(unrolls)
    number, ended = joined["obs"]["id"], joined["terminateds"] | joined["truncateds"]
    assert len(set(number)) == len(number)
    assert_same(joined.next_obs(), steps("nested").observe(number + 1))
    assert (joined["actions"] == number % 3).all()
    assert ((np.diff(number) == 1) == ~ended[:-1]).all()
    assert ((np.diff(joined["eps_id"]) != 0) == ended[:-1]).all()
    assert (joined["eps_id"] < -1).all()
    assert set(number[joined["terminateds"]]) == set(rows["obs"]["id"][rows["terminateds"]]) & set(number)


def test_an_unfinished_episode_is_truncated_only_if_another_follows(tmp_path, steps):
    source = steps(num_envs=2, episode_length=lambda eps_id: 100)
    with Recorder(tmp_path) as recorder:
        for _ in range(3):
            recorder.write(source.fragment(2))
    joined = SampleBatch.concat_samples(as_unrolls(tmp_path, live(steps, 4)))
    assert joined["t"].tolist() == [0, 1, 2, 3, 4, 5] * 2
    assert np.flatnonzero(joined["truncateds"]).tolist() == [5]


def test_the_parts_and_dtypes_are_the_streams(steps):
    rows = SampleBatch(recorded(steps(), [9]))
    columns = {"obs": np.zeros((4, 2)), "actions": np.zeros(4, np.int8), "state": (np.ones((4, 2)), np.ones(4))}
    like = SampleBatch(columns, unroll_length=4, initial_state={"h": np.ones((1, 5), np.float16)})
    unrolls = list(as_unrolls([rows], like, {"state": (0.5, 2)}))
    assert unrolls
    for unroll in unrolls:
        assert SampleBatch.concat_samples([like, unroll]).count == 8
        assert not unroll.initial_state["h"].any()
        assert (unroll["state"][0] == 0.5).all() and (unroll["state"][1] == 2).all()
        np.testing.assert_allclose(np.diff(unroll["obs"][:, 0]), 1 / 3, atol=0.01)


def test_a_missing_column_is_named_unless_it_is_filled(steps):
    rows, like = SampleBatch(recorded(steps(), [5])), live(steps, 5)
    del rows["action_logp"]
    with pytest.raises(HeadraceError, match="no column 'action_logp'"):
        next(as_unrolls([rows], like))
    assert next(as_unrolls([rows], like, {"action_logp": -0.5}))["action_logp"].tolist() == [-0.5] * 5
    with pytest.raises(HeadraceError, match="'action_log'"):
        as_unrolls([rows], like, {"action_log": 0})
    with pytest.raises(HeadraceError, match=r"fill_values\['action_logp'\]"):
        next(as_unrolls([rows], like, {"action_logp": [1, 2]}))


@pytest.mark.parametrize(
    "change", [{"actions": np.full(15, 0.5)}, {"obs": np.zeros((15, 3))}, {"obs": {"a": [0] * 15}}]
)
def test_a_column_that_does_not_fit_is_named(steps, change):
    with pytest.raises(HeadraceError, match=repr(*change)):
        next(as_unrolls([SampleBatch(recorded(steps(), [5]) | change)], live(steps, 5)))


def test_only_as_much_is_read_as_is_used(steps):
    endless = map(steps().fragment, itertools.repeat(5))
    assert next(as_unrolls(endless, live(steps, 50))).count == 50
