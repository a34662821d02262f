import threading

import numpy as np
import pytest

from headrace import BatchError, MultiAgentBatch, OptionError, OptionTypeError, ReplayBuffer, SampleBatch
from headrace.core import nest
from tests.replay.buffer_support import film, piece, rows, windows
from tests.support import assert_same, run_script


def without(columns, *names):
    return {name: value for name, value in columns.items() if name not in names}


@pytest.mark.parametrize("keep", [False, True])
def test_the_last_steps_of_an_episode_that_never_ends_stop_waiting_and_can_still_be_joined(keep):
    buffer = ReplayBuffer(200, n_step=3, gamma=1, seed=0)
    buffer.add(piece(0, 0, 4), keep=keep)
    for episode in range(1, 10):
        buffer.add(piece(episode, 0, 10, "terminateds"))
    assert windows(buffer, 0) == {0: 3, 1: 3}
    buffer.add(piece(10, 0, 10, "terminateds"))
    assert windows(buffer, 0) == {0: 3, 1: 3, 2: 2, 3: 1}
    buffer.add(piece(0, 4, 5, "truncateds"))
    assert windows(buffer, 0) == {0: 3, 1: 3, 2: 3, 3: 2, 4: 1}


def test_a_step_goes_on_waiting_through_a_few_batches_that_half_fill_the_buffer():
    buffer = ReplayBuffer(200, n_step=3, gamma=1, seed=0)
    buffer.add(piece(0, 0, 4))
    buffer.add(piece(1, 0, 150))
    assert windows(buffer, 0) == {0: 3, 1: 3}


@pytest.mark.parametrize("options", [{"n_step": 3}, {"sequence_length": 5}])
def test_episodes_that_never_end_hold_no_more_memory_as_time_passes(options):
    buffer, held = ReplayBuffer(50, **options), []
    for episode in range(300):
        buffer.add(SampleBatch(rows(film(episode, 8), slice(2, 7)), unroll_length=5, initial_state=np.ones((1, 64))))
        held.append(buffer.nbytes)
    assert max(held[100:]) <= 1.01 * held[20]


def test_a_step_is_not_joined_to_whatever_took_the_place_of_its_evicted_successor():
    buffer = ReplayBuffer(6, n_step=2, gamma=1, seed=0)
    for steps in (piece(0, 2, 4), piece(1, 0, 4, "terminateds"), piece(2, 0, 2, "terminateds"), piece(0, 0, 2)):
        buffer.add(steps)
    assert windows(buffer, 0) == {0: 2}


def test_two_runs_with_the_same_episode_ids_are_not_joined_to_each_other():
    buffer = ReplayBuffer(100, n_step=3, gamma=1, seed=0)
    for start in (0, 4):
        for run in (1, 2):
            buffer.add(piece(run, start, start + 4, eps_id=np.zeros(4, int)))
    mixed = SampleBatch.concat_samples([SampleBatch(piece(3, 0, 2)), SampleBatch(piece(4, 2, 5, "truncateds"))])
    buffer.add({**mixed, "eps_id": np.full(5, 9)})
    assert windows(buffer, 1) == windows(buffer, 2) == dict.fromkeys(range(6), 3)
    assert windows(buffer, 3) == {0: 2, 1: 1}


def test_neighbouring_unrolls_of_two_runs_with_the_same_episode_ids_are_not_joined():
    steps = SampleBatch.concat_samples([SampleBatch(piece(3, 0, 2)), SampleBatch(piece(4, 2, 4))])
    columns = without(steps, "new_obs") | {"eps_id": np.full(4, 9)}
    buffer = ReplayBuffer(100, n_step=3, gamma=1, seed=0)
    buffer.add(SampleBatch(columns, unroll_length=2, bootstrap_obs=nest.take(steps["new_obs"], slice(1, None, 2))))
    assert windows(buffer, 3) == {0: 2, 1: 1}


@pytest.mark.parametrize("lacking", [["t"], ["eps_id"], ["t", "eps_id"]])
def test_steps_without_ids_are_joined_where_one_sees_what_the_last_led_to(lacking):
    buffer = ReplayBuffer(100, n_step=3, gamma=1, seed=0)
    for start, stop in [(0, 1), (1, 2), (2, 4), (6, 8), (8, 10)]:
        buffer.add(without(piece(0, start, stop), *lacking))
    assert windows(buffer) == {0: 3, 1: 3, 2: 2, 3: 1, 6: 3, 7: 3}
    assert not set(lacking) & set(buffer.sample(1))


def test_episodes_with_names_join_batches_with_numbers_and_wider_dtypes_are_cast():
    buffer = ReplayBuffer(100, n_step=2, gamma=1, seed=0)
    buffer.add(piece(0, 0, 2, "terminateds", weights_version=np.array([4, 4])))
    for start in (0, 2):
        named = piece(1, start, start + 2, eps_id=np.array(["abc", "abc"]))
        buffer.add(named | {name: named[name].astype(np.float64) for name in ("obs", "new_obs", "rewards")})
    assert windows(buffer, 1) == {0: 2, 1: 2, 2: 2}
    drawn = buffer.sample(100)
    assert drawn["obs"].dtype == drawn["rewards"].dtype == np.float32
    assert (drawn["weights_version"] == np.where(drawn["obs"][:, 0] == 0, 4, -1)).all()


def test_kept_steps_outlast_all_others_and_count_toward_the_capacity():
    buffer = ReplayBuffer(10, seed=0)
    buffer.add(piece(0, 0, 4), keep=True)
    buffer.add(piece(1, 0, 50))
    assert len(buffer) == 10 and set(windows(buffer, 0)) == {0, 1, 2, 3} and set(windows(buffer, 1)) == {*range(44, 50)}
    with pytest.raises(OptionError, match="capacity=10 leaves no room for 7 more steps with keep=True"):
        buffer.add(piece(2, 0, 7), keep=True)
    assert len(windows(buffer, 1)) == 6
    buffer.add(piece(2, 0, 6), keep=True)
    with pytest.raises(OptionError, match="no room for one more step, beside the 10 that are kept"):
        buffer.add(piece(3, 0, 1))


@pytest.mark.parametrize("axis", [1, -1])
def test_each_frame_of_a_stack_is_held_once_even_if_steps_come_singly_and_backwards(axis):
    steps = film(0, 60, size=64, noise=True)
    steps |= {name: np.moveaxis(steps[name], 1, axis) for name in ("obs", "new_obs")}
    buffer = ReplayBuffer(100, n_step=2, seed=0)
    for t in reversed(range(60)):
        buffer.add(rows(steps, [t]))
    assert 64 * 64 * 64 < buffer.nbytes < 1.15 * 64 * 64 * 64
    drawn = buffer.sample(200)
    assert_same(drawn["obs"], steps["obs"][drawn["t"]])
    assert_same(drawn["new_obs"], steps["new_obs"][np.minimum(drawn["t"] + 1, 59)])


def test_frames_are_compressed_and_a_vector_is_held_once():
    frames, vectors = ReplayBuffer(100), ReplayBuffer(100)
    frames.add(film(0, 100, size=84))
    assert frames.nbytes < 100 * 84 * 84 / 5
    obs = np.random.default_rng(0).random((101, 500))
    for t in range(0, 100, 4):
        vectors.add(piece(0, t, t + 4, obs=obs[t : t + 4], new_obs=obs[t + 1 : t + 5]))
    assert vectors.nbytes < 1.1 * obs.nbytes


def test_max_bytes_holds_as_steps_grow_and_keeps_the_newest():
    buffer = ReplayBuffer(10**12, max_bytes=200_000, seed=0)
    buffer.add(film(0, 10), keep=True)
    for episode in range(1, 40):
        buffer.add(film(episode, 20, noise=episode > 20))
        assert buffer.nbytes <= 200_000
    episodes = set(buffer.sample(5000)["eps_id"].tolist())
    assert buffer.nbytes > 170_000 and episodes == {0, *range(41 - len(episodes), 40)}
    with pytest.raises(OptionError, match="max_bytes=200000 leaves no room for 500 more steps with keep=True"):
        buffer.add(film(50, 500, noise=True), keep=True)
    assert set(buffer.sample(5000)["eps_id"].tolist()) == episodes
    buffer.add(film(51, 500, noise=True))
    drawn = buffer.sample(5000)
    assert buffer.nbytes <= 200_000 and 300 < drawn["t"][drawn["eps_id"] == 51].min() < 400 < drawn["t"].max() == 499
    with pytest.raises(OptionError, match="max_bytes=1000 leaves no room for one more step"):
        ReplayBuffer(10, max_bytes=1000).add(film(0, 5, noise=True))


@pytest.mark.parametrize(
    ("batch", "count"),
    [("piece(n, 0, 2000)", 100), ("film(n, 200, size=40)", 250), ("rows(piece(n, 0, 200), np.s_[::-2])", 150)],
    ids=["vectors", "frames", "scattered steps"],
)
def test_max_bytes_bounds_the_memory_of_the_process(tmp_path, batch, count):
    script = f"""
import sys, numpy as np, psutil, headrace
sys.path.insert(0, {__file__.rsplit("/", 1)[0]!r})
from buffer_support import film, piece, rows
def fill(buffer, count):
    for n in range(count):
        buffer.add({batch})
    return buffer, psutil.Process().memory_info().rss
warm_up, before = fill(headrace.ReplayBuffer(10**9, n_step=3, max_bytes=10**6), 5)
buffer, after = fill(headrace.ReplayBuffer(10**9, n_step=3, max_bytes=20 * 10**6), {count})
print(after - before)
"""
    assert 10**7 < int(run_script(tmp_path, script).split()[-1]) <= 20 * 10**6


def test_neither_the_batch_nor_a_draw_shares_memory_with_the_buffer():
    buffer, batch = ReplayBuffer(10, seed=0), SampleBatch(piece(3, 5, 6))
    buffer.add(batch)
    expected = buffer.sample(2).copy()
    for value in [*batch.values(), *buffer.sample(2).values()]:
        assert value.flags.c_contiguous
        value[...] = 1
    assert_same(dict(buffer.sample(2)), dict(expected))
    buffer.add(compressed := SampleBatch(piece(4, 0, 9)).compress())
    assert compressed.is_compressed and len(buffer) == 10


def test_a_reward_that_is_nan_reaches_only_the_returns_that_hold_it():
    buffer = ReplayBuffer(10, n_step=2, seed=0)
    buffer.add(piece(0, 0, 4, "terminateds", rewards=np.array([1, 1, np.nan, 1])))
    drawn = buffer.sample(100)
    assert (np.isnan(drawn["rewards"]) == np.isin(drawn["t"], [1, 2])).all()


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        (np.int8([0, 1, 0]), np.array([False, True, False])),
        ((np.int8([0, 1]), np.int8([1])), np.array([False, True, True])),
        (np.int8([0, 1, 2]), np.array([True, False, False, True, True, True])),
        (
            {"b": np.int8([0, 1]), "a": (np.int8([1, 0]),)},
            {"a": (np.array([True, False]),), "b": np.array([False, True])},
        ),
    ],
    ids=["Discrete", "MultiDiscrete", "MultiBinary", "nested"],
)
@pytest.mark.parametrize("end", ["truncateds", None])
def test_a_mask_in_the_observations_needs_no_next_step(given, flags, end):
    obs, buffer = {"action_mask": nest.stack([given])}, ReplayBuffer(10)
    masks = nest.map_leaves(np.logical_not, nest.stack([flags]))
    buffer.add(piece(0, 0, 1, end, obs=obs, new_obs=obs, action_mask=masks))
    assert_same(buffer.sample(1)["new_action_mask"], nest.stack([flags]))


def test_steps_without_state_start_sequences_from_zeros_and_no_more_often_than_a_stream():
    buffer = ReplayBuffer(100, sequence_length=4, seed=0)
    buffer.add(SampleBatch(piece(0, 0, 12, "terminateds"), unroll_length=12, initial_state=np.zeros((1, 0))))
    assert buffer.num_drawable == 12 and buffer.sample(1).initial_state == ()
    buffer.add(SampleBatch(piece(1, 0, 4), unroll_length=4, initial_state=np.array([[7.0, 8.0]])))
    view = buffer.sample(100).unrolls()
    starts = np.concatenate([view["obs"][:, 0], view["initial_state"]], axis=1)
    assert np.unique(starts, axis=0).tolist() == [[0, 0, 0, 0], [0, 4, 0, 0], [0, 8, 0, 0], [1, 0, 7, 8]]


def test_recurrent_unrolls_whose_steps_could_not_all_be_learnt_from_are_refused():
    buffer = ReplayBuffer(100, sequence_length=4, burn_in=2)
    with pytest.raises(BatchError, match="rollout_fragment_length to 4 or less, or sequence_length to 5"):
        buffer.add(SampleBatch(piece(0, 0, 5), unroll_length=5, initial_state=np.zeros(1)))
    with pytest.raises(BatchError, match="no column 't'"):
        buffer.add(SampleBatch(without(piece(0, 0, 4), "t"), unroll_length=4, initial_state=np.zeros(1)))
    assert len(buffer) == 0


def test_a_recurrent_sequence_crosses_an_end_even_without_t():
    steps = SampleBatch.concat_samples([SampleBatch(piece(episode, 0, 2, "terminateds")) for episode in (0, 1)])
    buffer = ReplayBuffer(100, sequence_length=4)
    buffer.add(SampleBatch(without(steps, "t"), unroll_length=4, initial_state=np.zeros(1)))
    assert buffer.sample(1)["eps_id"].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("beside_states", [False, True])
def test_steps_without_state_all_come_after_some_burn_in_past_gaps_and_evictions(beside_states):
    buffer = ReplayBuffer(20 + beside_states, sequence_length=4, burn_in=6, seed=0)
    if beside_states:
        buffer.add(SampleBatch(piece(9, 0, 1), unroll_length=1, initial_state=np.ones(1)), keep=True)
    for steps in (piece(0, 0, 9), piece(0, 11, 22, "terminateds"), piece(1, 0, 3, "terminateds")):
        buffer.add(steps)
    view = buffer.sample(1000).time_major()
    learnt = set(map(tuple, view["obs"][6:][view["valid"][6:]].tolist()))
    assert learnt == {(0, t) for t in [*range(3, 9), *range(11, 22)]} | {(1, t) for t in range(3)}


def test_a_truncation_whose_last_mask_is_unknown_is_refused_and_one_that_is_given_is_drawn():
    buffer, masks = ReplayBuffer(10, n_step=2), np.eye(3, dtype=bool)
    steps = piece(0, 0, 2, "truncateds", action_mask=masks[:2])
    with pytest.raises(BatchError, match=r"Row 1 is truncated.*'new_action_mask'"):
        buffer.add(steps)
    with pytest.raises(BatchError, match="new_action_mask differs in form"):
        buffer.add(steps | {"new_action_mask": masks[1:, :2]})
    with pytest.raises(BatchError, match=r"Row 1 is truncated.*final_info"):
        buffer.add(steps | {"new_action_mask": masks[1:], "new_action_mask_known": [True, False]})
    buffer.add(steps | {"new_action_mask": masks[1:], "new_action_mask_known": [True, True]})
    assert buffer.num_drawable == 2 and (buffer.sample(20)["new_action_mask"] == masks[2]).all()


def test_a_mask_in_the_observations_that_does_not_fit_the_column_stands_in_for_none():
    obs = {"action_mask": np.int8([[1, 0, 1]])}
    with pytest.raises(BatchError, match="Row 0 is truncated"):
        ReplayBuffer(10).add(piece(0, 0, 1, "truncateds", obs=obs, new_obs=obs, action_mask=np.ones((1, 2), bool)))


def test_threads_may_add_draw_update_and_save_at_once(tmp_path):
    buffer, failures = ReplayBuffer(60, n_step=3, gamma=1, alpha=0.6, seed=0), []
    films = [film(episode, 20) for episode in range(40)]
    buffer.add(films[0])

    def add(episodes):
        try:
            for steps in episodes:
                for start in range(0, 20, 5):
                    buffer.add(rows(steps, slice(start, start + 5)))
        except Exception as error:
            failures.append(error)

    adders = [threading.Thread(target=add, args=(films[first::2],)) for first in (1, 2)]
    for adder in adders:
        adder.start()
    while any(adder.is_alive() for adder in adders):
        buffer.save(tmp_path / "buffer")
        for drawn in (ReplayBuffer.load(tmp_path / "buffer").sample(8), *(buffer.sample(8) for _ in range(5))):
            buffer.update_priorities(drawn["replay_key"], 1 + drawn["t"])
            # The reward counts the window's steps. It is short where one adder fell far behind the other.
            stops = drawn["t"] + drawn["rewards"].astype(int)
            assert ((stops == drawn["t"] + 3) | (stops % 5 == 0)).all()
            for episode, t, obs, new_obs, stop in zip(
                *map(drawn.get, ["eps_id", "t", "obs", "new_obs"]), stops, strict=True
            ):
                assert (obs == films[episode]["obs"][t]).all()
                assert (new_obs == films[episode]["new_obs"][stop - 1]).all()
    assert not failures and len(buffer) == 60


GOOD = piece(1, 0, 3)


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ([GOOD], OptionTypeError, "not a list"),
        (
            MultiAgentBatch({"main": SampleBatch(GOOD)}),
            BatchError,
            r"add batch\[policy_id\]. This batch has \['main'\]",
        ),
        (without(GOOD, "rewards"), BatchError, "needs the column 'rewards'"),
        (without(GOOD, "new_obs"), BatchError, "no 'new_obs' column"),
        (without(GOOD, "actions"), BatchError, "lacks the column 'actions'"),
        (without(GOOD, "terminateds") | {"dones": GOOD["terminateds"]}, BatchError, "has 'dones'"),
        (GOOD | {"info": {"cost": np.zeros(3)}}, BatchError, "column 'info/cost', which the buffer's first batch"),
        (GOOD | {"discounts": np.zeros(3)}, BatchError, r"sample\(\) makes that one"),
        (GOOD | {"obs": np.zeros((3, 5))}, BatchError, r"'obs' has rows of float64\[5\].*float32\[2\]"),
        (GOOD | {"new_obs": np.zeros((3, 5))}, BatchError, r"new_obs"),
        (GOOD | {"actions": np.full(3, 0.5)}, BatchError, "'actions'.*do not fit the buffer's int64"),
        (GOOD | {"rewards": np.zeros((3, 2))}, BatchError, "'rewards'.*one number a row"),
        (GOOD | {"t": np.zeros(3)}, BatchError, "'t'.*one whole number a row"),
        (
            SampleBatch(without(GOOD, "new_obs") | {"t": [0, 1, 5]}, unroll_length=3, bootstrap_obs=np.zeros((1, 2))),
            BatchError,
            "Row 1 ends no episode",
        ),
    ],
)
def test_a_batch_that_does_not_fit_is_refused_and_changes_nothing(batch, error, message):
    buffer = ReplayBuffer(3, seed=0)
    buffer.add(piece(0, 0, 3))
    with pytest.raises(error, match=message):
        buffer.add(batch)
    assert len(buffer) == 3 and set(windows(buffer, 0)) == {0, 1, 2}


def test_a_first_batch_that_is_refused_or_has_no_fresh_step_fixes_no_columns():
    buffer = ReplayBuffer(10)
    with pytest.raises(BatchError, match="'note' has dtype object"):
        buffer.add(GOOD | {"note": np.array([None] * 3)})
    buffer.add(GOOD | {"extra": np.zeros(3), "replayed": [True, False, True], "valid": [True, False, True]})
    buffer.add({})
    assert (len(buffer), buffer.nbytes) == (0, 0)
    buffer.add(GOOD)
    assert len(buffer) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity must be at least 1"),
        ({"capacity": 1e6}, "capacity must be a whole number"),
        ({"n_step": 11}, "capacity=10 cannot hold the 11 steps"),
        ({"sequence_length": 8, "burn_in": 3}, "capacity=10 cannot hold the 11 steps"),
        ({"capacity": 10**12}, "capacity must be at most 10,000,000,000"),
        ({"capacity": 10**9, "n_step": 10**8}, "n_step must be at most 100,000"),
        ({"capacity": 10**9, "sequence_length": 10**8}, "sequence_length must be at most 100,000"),
        ({"capacity": 10**9, "sequence_length": 1, "burn_in": 10**8}, "burn_in must be at most 100,000"),
        ({"gamma": 1.5}, "gamma must be at most 1"),
        ({"alpha": float("nan")}, "alpha must be finite"),
        ({"burn_in": 2}, "needs a sequence_length"),
        ({"n_step": 2, "sequence_length": 4}, "cannot go with sequence_length"),
        ({"max_bytes": 0}, "max_bytes must be at least 1"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"n_steps": 3}, "Did you mean 'n_step'"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises((OptionError, OptionTypeError), match=message):
        ReplayBuffer(**{"capacity": 10} | options)


@pytest.mark.parametrize(
    ("options", "size", "message"),
    [
        ({}, 10**12, "1,000,000,000,000 steps, but the limit is 100,000,000"),
        ({"n_step": 1000}, 10**6, "1,000,000,000 steps"),
        ({"sequence_length": 1000}, 10**6, "1,000,000,000 steps"),
        ({}, 10**7, "GiB, but the limit is 64 GiB"),
        ({"sequence_length": 1000}, 10**4, "GiB, but the limit is 64 GiB"),
    ],
)
def test_an_absurd_draw_is_refused(options, size, message):
    buffer = ReplayBuffer(1000, **options)
    buffer.add(film(0, 3, size=84))
    with pytest.raises(OptionError, match=message):
        buffer.sample(size)


def test_a_draw_that_cannot_be_made_says_why():
    buffer = ReplayBuffer(10, n_step=5)
    with pytest.raises(BatchError, match="is empty"):
        buffer.sample(1)
    buffer.add(GOOD)
    with pytest.raises(BatchError, match="None of the buffer's 3 steps can be drawn yet: they wait"):
        buffer.sample(1)
    with pytest.raises(OptionError, match="size must be at least 1"):
        buffer.sample(0)
    with pytest.raises(OptionError, match="beta must be finite and zero or more"):
        buffer.sample(1, beta=-1)
