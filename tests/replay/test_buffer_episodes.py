"""ReplayBuffer, given sequences of any length."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import BatchError, ReplayBuffer, SampleBatch
from tests.replay.buffer_support import piece


def sequence(episode, start, stop, end=None, recurrent=True):
    """Its state is the observation that it starts from."""
    columns = piece(episode, start, stop, end, group=np.full(stop - start, episode // 2))
    last = columns.pop("new_obs")[-1:]
    parts = {"bootstrap_obs": last, "final_obs": last if end else last[:0]}
    return SampleBatch(columns, lengths=[stop - start], initial_state=columns["obs"][:1] if recurrent else (), **parts)


def episodes(lengths, recurrent=True):
    ends = ("terminateds", "truncateds")
    return SampleBatch.concat_samples(
        sequence(episode, 0, length, ends[episode % 2], recurrent) for episode, length in enumerate(lengths)
    )


def steps_in(obs):
    return set(map(tuple, obs.tolist()))


@pytest.mark.parametrize("n_step", [1, 3])
def test_returns_stop_at_each_episodes_end_and_go_on_into_its_next_piece(n_step):
    buffer = ReplayBuffer(100, n_step=n_step, gamma=1.0, seed=0)
    buffer.add(SampleBatch.concat_samples([sequence(2, 0, 3), episodes([5, 1]), sequence(3, 0, 2, "truncateds")]))
    buffer.add(sequence(2, 3, 7, "terminateds"))
    assert buffer.num_drawable == 15
    drawn = buffer.sample(500)
    left = np.array([5, 1, 7, 2])[drawn["eps_id"]] - drawn["t"]
    assert (drawn["rewards"] == np.minimum(left, n_step)).all()
    assert (drawn["new_obs"] - drawn["obs"] == np.outer(drawn["rewards"], [0, 1])).all()
    assert ((drawn["discounts"] == 0) == ((left <= n_step) & (drawn["eps_id"] % 2 == 0))).all()
    assert (drawn["group"] == drawn["eps_id"] // 2).all()


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    pieces=st.lists(st.lists(st.integers(1, 7), min_size=1, max_size=3), min_size=1, max_size=4),
    sequence_length=st.integers(3, 7),
    burn_in=st.integers(0, 6),
    recurrent=st.booleans(),
)
def test_every_step_is_learnt_from_with_its_true_state_or_the_batch_is_refused(
    pieces, sequence_length, burn_in, recurrent
):
    sequences = []
    for episode, lengths in enumerate(pieces):
        stops = np.cumsum(lengths)
        for start, stop in zip(stops - lengths, stops, strict=True):
            sequences.append(sequence(episode, start, stop, "truncateds" if stop == stops[-1] else None, recurrent))
    batch = SampleBatch.concat_samples(sequences)
    buffer = ReplayBuffer(200, sequence_length=sequence_length, burn_in=burn_in, seed=0)
    if recurrent and any(max([*own[:-1], own[-1] - burn_in]) > sequence_length for own in pieces):
        with pytest.raises(BatchError, match=r"Set sequence_length to suit the longest episode.*batch_mode='unrolls'"):
            buffer.add(batch)
        assert not len(buffer)
        return
    buffer.add(batch)
    view = buffer.sample(30 * buffer.num_drawable).time_major()
    assert steps_in(view["obs"][burn_in:][view["valid"][burn_in:]]) == steps_in(batch["obs"])
    if recurrent:
        first_real = view["obs"][view["valid"].argmax(axis=0), np.arange(view["valid"].shape[1])]
        assert (view["initial_state"] == first_real).all()


def test_a_saved_buffer_of_episodes_draws_the_same(tmp_path):
    buffer = ReplayBuffer(100, sequence_length=4, burn_in=2, alpha=1.0, seed=0)
    batch = episodes([6, 1, 3, 5])
    buffer.add(batch, priorities=np.where(batch["eps_id"] == 2, 0.0, 1.0))
    buffer.save(tmp_path / "buffer.zip")
    loaded = ReplayBuffer.load(tmp_path / "buffer.zip").sample(200)
    np.testing.assert_equal(loaded.parts, buffer.sample(200).parts)
    assert set(loaded["eps_id"][loaded["valid"]]) == {0, 1, 3}
