import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import HeadraceError, MultiAgentBatch, SampleBatch
from tests.support import assert_same, parts

quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def numbered(unrolls=6, length=4, seed=0, **extra):
    """Row r sees r. What follows an episode's end is -r - 1, and what follows unroll u is 1000 + u."""
    rows = np.arange(unrolls * length)
    ends = np.random.default_rng(seed).random(len(rows)) < 0.3
    starts = np.r_[True, ends[:-1]] | (rows % length == 0)
    columns = {"obs": {"x": rows}, "terminateds": ends, "eps_id": starts.cumsum() + 2**40, "t": rows} | extra
    bootstrap = np.where(ends[length - 1 :: length], -rows[length - 1 :: length] - 1, 1000 + np.arange(unrolls))
    return SampleBatch(
        columns,
        unroll_length=length,
        bootstrap_obs={"x": bootstrap},
        final_obs={"x": -rows[ends] - 1},
        initial_state=(rows[::length],),
    )


def seen(batches):
    return np.concatenate([batch["obs"]["x"] for batch in batches]).tolist()


@quick
@given(chosen=st.lists(st.integers(-6, 5), max_size=9), seed=st.integers(0, 99), compressed=st.booleans())
def test_selected_unrolls_keep_their_rows_state_and_true_successors(chosen, seed, compressed):
    batch = numbered(seed=seed)
    successors = batch.next_obs()["x"]
    selected = (batch.compress() if compressed else batch).select(chosen)
    rows = np.arange(24).reshape(6, 4)[chosen]
    assert (selected.count, selected.unroll_length, seen([selected])) == (rows.size, 4, rows.ravel().tolist())
    assert selected.initial_state[0].tolist() == rows[:, 0].tolist()
    assert selected.compress().next_obs()["x"].tolist() == successors[rows.ravel()].tolist()


@pytest.mark.parametrize("indices", [slice(1, 5, 3), np.arange(6) % 3 == 1, np.uint8([1, 4]), (1, 4)])
def test_a_selection_in_any_form_shares_no_memory(indices):
    batch = numbered()
    selected = batch.select(indices)
    assert_same(parts(selected), parts(batch.select([1, 4])))
    selected["obs"]["x"][:] = selected.initial_state[0][:] = selected.bootstrap_obs["x"][:] = 0
    assert_same(parts(batch), parts(numbered()))


def episodes(**columns):
    ends = np.array([0, 1, 0, 0, 1, 1], bool)
    return SampleBatch({"obs": [10, 11, 20, 21, 22, 30], "terminateds": ends} | columns, final_obs=[12, 23, 31])


def test_whole_episodes_of_a_flat_batch_keep_their_successors_and_single_rows_never_get_wrong_ones():
    batch = episodes(eps_id=[1, 1, 2, 2, 2, 3], t=[0, 1, 0, 1, 2, 0])
    assert batch.select([5, 0, 1]).next_obs().tolist() == [31, 11, 12]
    for torn in (batch.select([0, 4]), batch.select([2, 4])):
        with pytest.raises(HeadraceError, match=r"successor of row 0.*new_obs"):
            torn.next_obs()
    with pytest.raises(HeadraceError, match="final_obs"):
        episodes().select([0, 4]).next_obs()
    batch["new_obs"] = batch.next_obs()
    assert batch.select([0, 4]).next_obs().tolist() == [11, 23]


@quick
@given(number=st.integers(1, 6), seed=st.integers(0, 99), flat=st.booleans())
def test_minibatches_hold_every_row_once_in_parts_of_one_size(number, seed, flat):
    batch = numbered(seed=seed)
    successors = batch.next_obs()["x"]
    minibatches = batch.compress().minibatches(number, seed, flat=flat)
    assert len(minibatches) == number and sorted(seen(minibatches)) == list(range(24))
    assert np.ptp([part.count for part in minibatches]) <= (1 if flat else 4)
    for part in minibatches:
        assert part.unroll_length == (None if flat else 4) and (part["t"] == part["obs"]["x"]).all()
        if not flat:
            assert part.next_obs()["x"].tolist() == successors[part["t"]].tolist()
    assert SampleBatch.concat_samples(minibatches).count == 24


@pytest.mark.parametrize("flat", [False, True])
def test_a_seed_repeats_the_shuffle_and_a_generator_moves_on(flat):
    batch, rng = numbered(20), np.random.default_rng(7)
    first, second, seeded, unseeded = (seen(batch.minibatches(2, each, flat=flat)) for each in (rng, rng, 7, None))
    assert first == seeded and len({tuple(first), tuple(second), tuple(unseeded)}) == 3


def test_flat_minibatches_leave_padding_out_and_unrolls_keep_it():
    valid = np.arange(24) % 4 < 3
    batch = numbered(valid=valid)
    assert sorted(seen(batch.minibatches(3, 0, flat=True))) == np.flatnonzero(valid).tolist()
    assert sorted(seen(batch.minibatches(3, 0))) == list(range(24))


@quick
@given(sizes=st.lists(st.integers(1, 5), min_size=1, max_size=4), flat=st.booleans(), data=st.data())
def test_every_policy_is_spread_evenly_and_no_minibatch_is_empty(sizes, flat, data):
    batch = MultiAgentBatch({str(index): numbered(size) for index, size in enumerate(sizes)}).compress()
    number = data.draw(st.integers(1, sum(sizes)))
    minibatches = batch.minibatches(number, 0, flat=flat)
    assert len(minibatches) == number and all(part.count for part in minibatches)
    for name in batch:
        assert sorted(seen(part[name] for part in minibatches if name in part)) == seen([batch[name]])
        assert np.ptp([part[name].count if name in part else 0 for part in minibatches]) <= (1 if flat else 4)


@pytest.mark.parametrize("seed", range(5))
def test_a_team_stays_in_one_minibatch_across_policies(seed):
    teams = {"a": [7, 7, 8, 8, 9, 9], "b": [7, 8, 9]}
    batch = MultiAgentBatch({name: numbered(len(team), team=np.repeat(team, 4)) for name, team in teams.items()})
    found = [(set(part["a"]["team"]), set(part["b"]["team"]), part.count) for part in batch.minibatches(3, seed)]
    assert sorted(found, key=lambda entry: min(entry[0])) == [({team}, {team}, 12) for team in (7, 8, 9)]
    assert [len(set(part["team"])) for part in batch["a"].minibatches(3, seed)] == [1, 1, 1]


def test_a_multi_agent_batch_selects_by_policy():
    selected = MultiAgentBatch({"a": numbered(), "b": numbered()}).select({"b": [2]})
    assert list(selected) == ["b"] and seen(selected.values()) == [8, 9, 10, 11]


def without_its_ends(batch):
    batch["terminateds"][:] = False
    return batch


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda batch: batch.select([0, 6]), "from 0 to 6, but the batch has 6 unrolls"),
        (lambda batch: batch.select([-7]), "has 6 unrolls"),
        (lambda batch: batch.select(np.ones(24, bool)), "24 flags, but the batch has 6 unrolls"),
        (lambda batch: batch.select([0.5]), "whole numbers"),
        (lambda batch: batch.select(2), "a list"),
        (lambda batch: batch.select(["obs"]), "whole numbers"),
        (lambda batch: batch.select([[0], [1, 2]]), "whole numbers"),
        (lambda batch: without_its_ends(batch).select([0]), "final_obs has"),
        (lambda batch: batch.minibatches(0), "num_minibatches must be at least 1"),
        (lambda batch: batch.minibatches(7), "only 6 unrolls"),
        (lambda batch: batch.minibatches(25, flat=True), "only 24 steps"),
        (lambda batch: batch.minibatches(2, "seed"), "rng must be"),
        (lambda batch: batch.minibatches(2, flat="yes"), "flat must be"),
        (lambda batch: MultiAgentBatch({"a": batch}).select([0]), "dict of indices"),
        (lambda batch: MultiAgentBatch({"a": batch}).select({"b": [0]}), "no policy 'b'"),
        (lambda batch: MultiAgentBatch({}).minibatches(1), "only 0"),
    ],
)
def test_a_bad_choice_is_named(call, message):
    with pytest.raises(HeadraceError, match=message):
        call(numbered())
