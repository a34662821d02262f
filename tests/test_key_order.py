"""A policy sees its space's keys in its space's order, wherever the rows have been."""

import zipfile
from collections import namedtuple
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import headrace
from headrace import SampleBatch
from headrace.aggregator.assembly import Assembler
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.decoding import decode
from headrace.aggregator.serving.packing import Packer
from headrace.core import nest

POINT = spaces.Box(-9, 9, (2,))
SPACE = spaces.Dict([("pos", POINT), ("say", spaces.Text(4)), ("goal", spaces.Dict([("y", POINT), ("x", POINT)]))])
REPLAY = {"num_workers": 0, "replay_proportion": 2, "replay_buffer_num_slots": 50, "seed": 0}
REPLAY |= {"rollout_fragment_length": 5, "train_batch_size": 20}
Memory = namedtuple("Memory", "last")


class Reach(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space=SPACE):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return SPACE.sample(), {}

    def step(self, action):
        self.t += 1
        return SPACE.sample(), 1.0, self.t == 3, False, {}


class Joining(torch.nn.Linear):
    def __init__(self):
        super().__init__(7, 3)

    def initial_state(self, rows):
        return Memory(torch.zeros(rows, 1))

    def forward(self, obs, state):
        pos, say, goal = obs.values()
        out = super().forward(torch.cat([pos, *goal.values(), state.last], 1))
        return out[:, :2], out[:, 2], Memory(torch.tensor([[len(text) / 4] for text in say]))


def order(obs):
    return list(obs), list(obs["goal"])


ORDER = order(SPACE.spaces)


def sorted_space():
    return spaces.Dict({**SPACE.spaces, "goal": spaces.Dict(dict(SPACE["goal"].spaces))})


@pytest.mark.parametrize("env_space", [SPACE, sorted_space()])
def test_log_probabilities_agree_when_acting_after_replay_and_in_local_inference(env_space):
    policy = headrace.TorchPolicy(SPACE, Reach.action_space, module=Joining())
    with headrace.sample_stream(partial(Reach, env_space), policy, **REPLAY) as stream:
        batch = [stream.next_batch() for _ in range(4)][-1]
    assert batch["replayed"].any()
    assert order(batch["obs"]) == order(batch.final_obs) == order(batch.copy().compress().next_obs()) == ORDER
    view = batch.time_major()
    for obs in (view["obs"], nest.unflatten(*nest.flatten(view["obs"])[::-1])):
        assert policy.evaluate(view | {"obs": obs}).logp.detach() == pytest.approx(view["action_logp"], abs=1e-5)
    row = np.flatnonzero(batch["t"] == 0)[0]
    obs = dict(sorted(nest.take(batch["obs"], row).items()))
    (answer,) = headrace.local_policy_inference(policy, 0, 0, obs)
    assert answer.extras["vf_preds"] == pytest.approx(batch["vf_preds"][row], abs=1e-5)


@pytest.mark.parametrize("saved_space", [SPACE, sorted_space()])
def test_a_resumed_stream_gives_old_rows_the_order_of_its_space(tmp_path, saved_space):
    with headrace.sample_stream(partial(Reach, saved_space), **REPLAY) as stream:
        before = [stream.next_batch() for _ in range(10)]
        stream.save(tmp_path / "state")
    goals = {
        tuple(pos): tuple(x) for b in before for pos, x in zip(b["obs"]["pos"], b["obs"]["goal"]["x"], strict=True)
    }
    with headrace.sample_stream(Reach, resume_from=tmp_path / "state", **REPLAY | {"replay_proportion": 9}) as stream:
        batches = [stream.next_batch() for _ in range(6)]
    assert all(order(batch["obs"]) == order(batch.bootstrap_obs) == ORDER for batch in batches)
    rows = [(tuple(p), tuple(x)) for b in batches for p, x in zip(b["obs"]["pos"], b["obs"]["goal"]["x"], strict=True)]
    assert {goals[pos] == x for pos, x in rows if pos in goals} == {True}
    assert b'"format_version": 2' in zipfile.ZipFile(tmp_path / "state").read("manifest.json")


@pytest.mark.parametrize("write_method", ["parquet", "json"])
@pytest.mark.parametrize("write_episodes", [False, True])
def test_a_recording_keeps_the_order(tmp_path, write_method, write_episodes):
    batch = headrace.RolloutWorker(Reach, rollout_fragment_length=30).sample()
    with headrace.Recorder(tmp_path, write_method=write_method, write_episodes=write_episodes) as recorder:
        recorder.write(batch)
    read = SampleBatch.concat_samples(headrace.read_recording(tmp_path))
    assert order(read["obs"]) == order(read["new_obs"]) == ORDER
    assert np.array_equal(read["obs"]["goal"]["x"], batch["obs"]["goal"]["x"])
    assert read["obs"]["say"].tolist() == batch["obs"]["say"].tolist()
    with headrace.sample_stream(Reach, **REPLAY) as stream:
        assert stream.fill_replay(tmp_path) == 30
        assert order(stream.next_batch()["obs"]) == ORDER


@pytest.mark.parametrize("repeat", [1, 2000])
def test_actors_whose_strings_differ_in_width_and_keys_in_order_feed_one_stream(repeat):
    words = [word * repeat for word in ("a", "three", "to", "a")]
    assembler, packer = Assembler(AggregatorConfig(train_batch_size=4), None), Packer("an actor", 2)
    for index, word in enumerate(words):
        obs = {"word": np.array([word] * 2), "index": np.full(2, index)}
        assembler.add(packer.pack(SampleBatch({"obs": dict(reversed(obs.items())) if index > 1 else obs}), 0))
    batches = [decode(assembler.fill() and assembler.finish().items, like=assembler.layouts) for _ in range(2)]
    assert [list(batch["obs"]) for batch in batches] == [["word", "index"]] * 2
    obs = SampleBatch.concat_samples(batches)["obs"]
    assert obs["word"].tolist() == [words[index] for index in obs["index"]] == np.repeat(words, 2).tolist()


def test_a_successor_longer_than_any_row_is_not_cut():
    assert SampleBatch({"obs": ["a"]}, unroll_length=1, bootstrap_obs=["long"]).next_obs().tolist() == ["long"]
