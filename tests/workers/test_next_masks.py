"""`new_action_mask` is the env's mask for each step's successor, also at an episode's end."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import headrace
from headrace import ReplayBuffer, RolloutWorker, SampleBatch, sample_stream
from headrace.connectors import FlattenObservations
from headrace.core.batch.next_masks import with_new_masks
from tests.workers.test_any_env import OwnVector, Solo

LAST = 4


def mask_at(t):
    """Step t allows only action t."""
    return np.equal.outer(t, np.arange(LAST + 1))


class Corridor(gymnasium.Env):
    action_space = spaces.Discrete(LAST + 1)

    def __init__(self, where):
        self.where = where
        parts = {"action_mask": spaces.MultiBinary(LAST + 1)} if where == "obs" else {}
        self.observation_space = spaces.Dict(t=spaces.Box(0, LAST, (1,)), **parts)
        self.mask = np.zeros(LAST + 1, np.int8)

    def see(self):
        self.mask[:] = mask_at(self.t)
        obs, given = {"t": np.float32([self.t])}, {"action_mask": self.mask}
        return (obs, given) if self.where == "info" else (obs | given, {})

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.see()

    def step(self, action):
        self.t += 1
        obs, info = self.see()
        return obs, 1.0, False, self.t == LAST, info


def vector(where, mode):
    return SyncVectorEnv([partial(Corridor, where)] * 2, autoreset_mode=mode)


def wrapped(where, mode):
    return VectorWrapper(vector(where, mode))


def steps_of(batch):
    batch = batch if isinstance(batch, SampleBatch) else batch["default_policy"]
    return batch, batch.get("valid", np.ones(batch.count, bool))


ENVS = [partial(kind, mode=mode) for kind in (vector, wrapped) for mode in AutoresetMode]
ENVS += [lambda where: Solo(partial(Corridor, where))]
FLAT = {"policy_config": {"connectors": [FlattenObservations()]}}


@pytest.mark.parametrize("where", ["obs", "info", "beyond the space"])
@pytest.mark.parametrize("env", ENVS)
def test_each_row_and_each_draw_has_the_mask_of_its_successor(env, where):
    buffer = ReplayBuffer(1000, n_step=2, seed=0)
    with RolloutWorker(partial(env, where), rollout_fragment_length=3, seed=0, **FLAT) as worker:
        for _ in range(6):
            batch, real = steps_of(worker.sample())
            assert np.array_equal(batch["new_action_mask"][real], mask_at(batch["t"][real] + 1))
            buffer.add(batch)
    drawn = buffer.sample(300)
    assert drawn["truncateds"].any()
    assert np.array_equal(drawn["new_action_mask"], mask_at(np.minimum(drawn["t"] + 2, LAST)))


def test_a_last_mask_that_a_same_step_env_withholds_is_marked_and_never_learnt_from():
    env = partial(OwnVector, [partial(Corridor, "info")], AutoresetMode.SAME_STEP)
    batch = RolloutWorker(env).sample()
    known = batch["new_action_mask_known"]
    assert np.array_equal(known, ~batch["truncateds"]) and batch["new_action_mask"][~known].all()
    assert np.array_equal(batch["new_action_mask"][known], mask_at(batch["t"][known] + 1))
    with pytest.raises(headrace.BatchError, match="is truncated"):
        ReplayBuffer(100).add(batch)


def test_the_masks_go_through_replay_and_recordings(tmp_path):
    options = {"replay_proportion": 1, "replay_buffer_num_slots": 20, "output": tmp_path}
    with sample_stream(partial(Corridor, "info"), num_workers=0, seed=0, **options) as stream:
        batch = [stream.next_batch() for _ in range(3)][-1]
    assert batch["replayed"].any() and np.array_equal(batch["new_action_mask"], mask_at(batch["t"] + 1))
    buffer = ReplayBuffer(10_000, seed=0)
    for recorded in headrace.read_recording(tmp_path):
        buffer.add(recorded)
    drawn = buffer.sample(100)
    assert np.array_equal(drawn["new_action_mask"], mask_at(drawn["t"] + 1))


@pytest.mark.parametrize("where", ["obs", "info"])
def test_stored_steps_without_the_column_get_what_can_be_known(where):
    batch = RolloutWorker(partial(Corridor, where), num_envs=2, rollout_fragment_length=6).sample()
    expected = batch.pop("new_action_mask")
    if where == "info":
        expected[batch["truncateds"]] = expected[5::6] = True
    assert np.array_equal(with_new_masks(batch)["new_action_mask"], expected)


def test_demonstrations_without_the_column_can_still_fill_replay():
    env = partial(Corridor, "obs")
    old = RolloutWorker(env).sample(num_timesteps=1000)
    del old["new_action_mask"]
    with sample_stream(env, num_workers=0, replay_proportion=1, replay_buffer_num_slots=30) as stream:
        stream.fill_replay([old])
        batch = stream.next_batch()
    assert (batch["eps_id"] < 0).any() and np.array_equal(batch["new_action_mask"], mask_at(batch["t"] + 1))
