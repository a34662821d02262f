"""Recording and `fill_replay`, given sequences of any length."""

from itertools import cycle, pairwise

import numpy as np
import pytest
from pettingzoo.classic.tictactoe import tictactoe

from headrace import OptionError, Recorder, ReplayBuffer, SampleBatch, read_recording, sample_stream
from headrace.replay.recordings.successors import successors_of


def episodes(lengths, groups=None, first_id=0, unfinished=(), shape=(3,)):
    """Each step sees `[eps_id, t, 0, ...]`, and pays its recorded group."""
    batches = []
    for index, length in enumerate(lengths):
        eps_id, group = first_id + index, index if groups is None else groups[index]
        obs = np.zeros((length + 1, np.prod(shape)), np.uint8)
        obs[:, 0], obs[:, 1] = eps_id % 256, np.arange(length + 1)
        obs = obs.reshape(-1, *shape)
        ends = (np.arange(length) == length - 1) & (index not in unfinished)
        columns = {"obs": obs[:-1], "actions": np.zeros(length, int), "rewards": np.full(length, float(group))}
        columns |= {"terminateds": ends, "truncateds": np.zeros(length, bool), "t": np.arange(length)}
        columns |= {"eps_id": np.full(length, eps_id), "group": np.full(length, group)}
        parts = {"bootstrap_obs": obs[-1:], "final_obs": obs[1:][ends]}
        batches.append(SampleBatch(columns, lengths=[length], **parts))
    return SampleBatch.concat_samples(batches)


FORMATS = [
    {"write_method": method, "write_episodes": whole} for method in ("parquet", "json") for whole in (False, True)
]


@pytest.mark.parametrize("shape", [(3,), (64, 64)])
@pytest.mark.parametrize("options", FORMATS)
def test_sequences_read_back_as_the_same_episodes_with_their_groups(tmp_path, options, shape):
    batch = episodes([20, 1, 13, 9], groups=[7, 7, 2**62 + 1, 2**62 + 1], unfinished=[2], shape=shape)
    with Recorder(tmp_path, **options) as recorder:
        recorder.write(batch)
    found = sorted(read_recording(tmp_path, by_episode=True), key=lambda episode: episode["eps_id"][0])
    assert [episode.count for episode in found] == [20, 1, 13, 9]
    for name, column in {**batch, "new_obs": batch.next_obs()}.items():
        assert np.array_equal(np.concatenate([episode[name] for episode in found]), column), name


def test_large_images_of_episodes_are_not_copied_for_their_successors():
    batch = episodes([20, 1, 13], unfinished=[0], shape=(64, 64))
    successors = successors_of(batch)
    assert np.shares_memory(successors.chunks[0], batch["obs"])
    for rows in (slice(None), slice(-1), slice(19, 22), slice(5, 5), np.array([33, 0])):
        np.testing.assert_array_equal(np.asarray(successors[rows]), batch.next_obs()[rows], strict=True)


@pytest.mark.parametrize("write_method", ["parquet", "json"])
def test_sequences_that_only_their_lengths_tell_apart_read_back_apart(tmp_path, write_method):
    with Recorder(tmp_path, write_method=write_method) as recorder:
        recorder.write(SampleBatch({"tokens": [0, 1, 2, 3, 4], "group": [5] * 5}, lengths=[2, 3]))
        recorder.write(SampleBatch({"tokens": [5], "group": [6]}, lengths=[1]))
    found = [(one["tokens"].tolist(), one["group"][0]) for one in read_recording(tmp_path, by_episode=True)]
    assert sorted(found) == [([0, 1], 5), ([2, 3, 4], 5), ([5], 6)]


class Pairs:
    """Groups of two short episodes."""

    def __init__(self):
        self.calls = 0

    def set_weights(self, weights):
        pass

    def sample(self):
        self.calls += 1
        return episodes([2, 3], groups=[self.calls] * 2, first_id=2 * self.calls)


def stream_of_pairs(**options):
    defaults = {"train_batch_size": 100, "replay_proportion": 1.0, "replay_buffer_num_slots": 100, "seed": 0}
    return sample_stream(worker=Pairs, weights_fn=dict, num_workers=0, **defaults | options)


def shown_groups(stream, num_batches=30):
    """By `group`, the lengths of the demonstrations' episodes. Each must be whole wherever it comes."""
    shown = {}
    for _ in range(num_batches):
        batch = stream.next_batch()
        assert (batch.next_obs()[:, 1] == batch["t"] + 1).all()
        in_batch = {}
        for start, stop in pairwise(batch.offsets):
            assert batch["t"][start] == 0 and batch.episode_ends()[stop - 1]
            if batch["group"][start] < 0:
                assert batch["replayed"][start] and batch["eps_id"][start] < 0
                in_batch.setdefault(batch["group"][start], set()).add(stop - start)
        for group, lengths in in_batch.items():
            assert shown.setdefault(group, lengths) == lengths
    return sorted(map(sorted, shown.values()))


def test_recorded_groups_stay_together_however_far_apart_and_never_share_a_number(tmp_path):
    for lengths in ([4, 5, 6, 7], [8, 9, 10, 11]):  # Two runs, which use the same numbers.
        with Recorder(tmp_path) as recorder:
            recorder.write(episodes(lengths, groups=[1, 2, 1, 2], unfinished=[0]))
    with stream_of_pairs() as stream:
        assert stream.fill_replay(tmp_path, share=1.0) == 60
        without_groups = episodes([12, 13])
        del without_groups["group"]
        assert stream.fill_replay([without_groups]) == 25
        assert shown_groups(stream) == [[4, 6], [5, 7], [8, 10], [9, 11], [12], [13]]


def test_an_endless_source_of_groups_fills_the_buffer_and_stops(caplog):
    with stream_of_pairs(replay_buffer_num_slots=3) as stream:
        assert stream.fill_replay(cycle([episodes([20, 30], groups=[1, 1])])) == 150
        assert shown_groups(stream, 10) == [[20, 30]] * 3
    assert "buffer is full" in caplog.text


@pytest.mark.parametrize("share", [0.2, 0.7])
def test_share_counts_steps_though_demonstrations_are_far_longer(share):
    with stream_of_pairs() as stream:
        stream.fill_replay([episodes([40, 60])], share=share)
        batches = SampleBatch.concat_samples(stream.next_batch() for _ in range(80))
    assert np.mean(batches["eps_id"][batches["replayed"]] < 0) == pytest.approx(share, abs=0.03)


def test_a_group_that_no_batch_could_hold_is_refused_and_nothing_is_loaded():
    with stream_of_pairs(max_train_batch_size=120) as stream:
        with pytest.raises(OptionError, match=r"130 steps.*max_train_batch_size is 120"):
            stream.fill_replay([episodes([60, 60, 70], groups=[0, 1, 1])])
        assert shown_groups(stream, 5) == []
        stream.fill_replay([episodes([50, 70], groups=[1, 1])], share=0.5)
        batches = [stream.next_batch() for _ in range(20)]
    assert max(batch.count for batch in batches) == 120
    assert any((batch["eps_id"] < 0).all() for batch in batches)


@pytest.mark.parametrize("write_episodes", [False, True])
def test_a_stream_of_groups_replays_the_groups_that_another_recorded(tmp_path, write_episodes):
    options = {"num_workers": 0, "num_envs_per_worker": 4, "batch_mode": "episodes", "group_size": 2, "seed": 0}
    with sample_stream("CartPole-v1", output=tmp_path, output_write_episodes=write_episodes, **options) as stream:
        stream.next_batch()
    recorded = SampleBatch.concat_samples(read_recording(tmp_path))
    with sample_stream("CartPole-v1", replay_proportion=1.0, replay_buffer_num_slots=50, **options) as stream:
        assert stream.fill_replay(tmp_path, share=1.0) == recorded.count
        batches = SampleBatch.concat_samples(stream.next_batch() for _ in range(4))
    firsts = batches.offsets[:-1][batches["replayed"][batches.offsets[:-1]]]
    one, other = firsts[::2], firsts[1::2]
    assert len(one) > 5 and (batches["group"][one] < 0).all()
    assert (batches["group"][one] == batches["group"][other]).all()
    assert (batches["eps_id"][one] != batches["eps_id"][other]).all()
    assert (batches["obs"][one] == batches["obs"][other]).all()  # They were reset with one seed.


def test_several_agents_episodes_are_recorded_and_can_all_be_drawn(tmp_path):
    with sample_stream(tictactoe.env, num_workers=0, batch_mode="episodes", train_batch_size=40, seed=0) as stream:
        batch = stream.next_batch()
    (part,) = batch.values()
    with Recorder(tmp_path) as recorder:
        recorder.write(batch)
    found = {(one["eps_id"][0], one["agent_id"][0]): one for one in read_recording(tmp_path, by_episode=True)}
    assert len(found) == len(part.offsets) - 1
    for start, stop in pairwise(part.offsets):
        episode = found[part["eps_id"][start], part["agent_id"][start]]
        assert np.array_equal(episode["new_obs"]["observation"], part.next_obs()["observation"][start:stop])
        assert np.array_equal(episode["group"], part["group"][start:stop])
    buffer = ReplayBuffer(1000, n_step=3)
    buffer.add(part)
    assert buffer.num_drawable == batch.count
