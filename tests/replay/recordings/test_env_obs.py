"""`output_env_obs` records what the env showed, beside what the policy saw."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from pettingzoo.classic import rps_v2, tictactoe_v3

import headrace
from headrace.connectors import FlattenObservations, NormalizeObservations, StackFrames
from headrace.core import nest
from headrace.core.errors import HeadraceError, OptionTypeError
from headrace.testing import CountingEnv

OPTIONS = {"num_workers": 0, "seed": 0, "rollout_fragment_length": 7, "train_batch_size": 42}


def recorded(output, env, connectors, policy=headrace.RandomPolicy, **options):
    """The batches that the learner got."""
    options |= {"policy_config": {"connectors": connectors}, "output": output, "output_env_obs": True}
    with headrace.sample_stream(env, policy, **OPTIONS | options) as stream:
        return [stream.next_batch(timeout=60) for _ in range(3)]


def assert_counted(rows):
    """A CountingEnv shows its name, episode, `t` and last action."""
    before, after = rows["env_obs"], rows["new_env_obs"]
    assert before.dtype == after.dtype == np.int64 and rows["terminateds"].any() and rows["truncateds"].any()
    np.testing.assert_array_equal(before[:, 2], rows["t"])
    np.testing.assert_array_equal(after, np.column_stack([before[:, :2], rows["t"] + 1, rows["actions"]]))


@pytest.mark.parametrize("connectors", [[], [NormalizeObservations(), StackFrames(2)]], ids=["none", "two"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_row_has_the_envs_observation_and_its_true_successor(tmp_path, read_all, mode, connectors):
    batches = recorded(tmp_path, lambda: SyncVectorEnv([CountingEnv] * 3, autoreset_mode=mode), connectors)
    assert_counted(rows := read_all(tmp_path))
    assert rows["obs"].shape[1:] == ((2, 4) if connectors else (4,))
    assert not [name for batch in batches for name in batch if "env_obs" in name]


def test_remote_workers_record_them_in_episodes_too(ray_cluster, tmp_path, read_all):
    recorded(tmp_path, CountingEnv, [NormalizeObservations()], num_workers=1, output_write_episodes=True)
    assert_counted(read_all(tmp_path))


@pytest.mark.parametrize("make", [lambda: rps_v2.parallel_env(max_cycles=4), tictactoe_v3.env], ids=["rps", "turns"])
def test_each_agent_has_its_own(tmp_path, read_all, make):
    batches = recorded(tmp_path, make, [FlattenObservations(), StackFrames(2)])
    rows, env = read_all(tmp_path), make()
    space = env.observation_space(env.possible_agents[0])
    for seen, raw in (("obs", "env_obs"), ("new_obs", "new_env_obs")):
        flat = [gym.spaces.flatten(space, nest.take(rows[raw], row)) for row in range(len(rows["t"]))]
        np.testing.assert_array_equal(rows[seen][:, -1], flat)
    assert not [name for batch in batches for part in batch.values() for name in part if "env_obs" in name]


def test_to_rows_can_record_them_in_the_place_of_the_policys(tmp_path, read_all):
    def raw(rows):
        rows["obs"], rows["new_obs"] = rows.pop("env_obs"), rows.pop("new_env_obs")
        return rows

    recorded(tmp_path, CountingEnv, [NormalizeObservations()], output_to_rows=raw)
    rows = read_all(tmp_path)
    assert_counted(rows | {"env_obs": rows["obs"], "new_env_obs": rows["new_obs"]})


def test_an_extra_of_that_name_and_a_value_that_is_no_flag_are_refused(tmp_path):
    class Clashing(headrace.RandomPolicy):
        def compute_actions(self, obs, state, **options):
            return *super().compute_actions(obs, state)[:2], {"env_obs": obs}

    with pytest.raises(HeadraceError, match="output_env_obs needs those names"):
        recorded(tmp_path, CountingEnv, [], policy=Clashing)
    with pytest.raises(OptionTypeError, match="output_env_obs"):
        headrace.WorkerSet(CountingEnv, None, 0, output=tmp_path, output_env_obs="yes")
