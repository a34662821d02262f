import numpy as np
import pytest

import headrace
from headrace.core import nest

STREAM = {"env": "CartPole-v1", "num_envs_per_worker": 4, "rollout_fragment_length": 10, "train_batch_size": 80}


@pytest.mark.parametrize("episodes", [False, True])
def test_a_stream_records_each_delivered_step_once(ray_cluster, tmp_path, read_all, assert_same, episodes):
    with headrace.sample_stream(**STREAM, num_workers=2, output=tmp_path, output_write_episodes=episodes) as stream:
        delivered = headrace.SampleBatch.concat_samples([stream.next_batch() for _ in range(10)])
    recorded = read_all(tmp_path)
    row_of = {key: row for row, key in enumerate(zip(recorded["eps_id"], recorded["t"], strict=True))}
    assert len(row_of) == len(recorded["t"])
    rows = [row_of[key] for key in zip(delivered["eps_id"], delivered["t"], strict=True)]
    expected = dict(delivered) | {"new_obs": delivered.next_obs(), "module_id": np.full(len(rows), "default_policy")}
    del expected["replayed"]
    assert_same(nest.take(recorded, rows), expected)


def test_kept_demonstrations_are_replayed_beside_fresh_steps(ray_cluster, tmp_path, read_all):
    with headrace.RolloutWorker(env="CartPole-v1", num_envs=3, seed=0) as worker, headrace.Recorder(tmp_path) as out:
        out.write(worker.sample())
    recorded = read_all(tmp_path)
    transitions = set(map(bytes, np.hstack([recorded["obs"], recorded["new_obs"]])))
    with headrace.sample_stream(**STREAM, num_workers=1, replay_proportion=1.0, replay_buffer_num_slots=8) as stream:
        assert stream.fill_replay(tmp_path) == len(transitions) // 10 * 10
        late = headrace.SampleBatch.concat_samples([stream.next_batch() for _ in range(40)][20:])
    shown = late["eps_id"] < 0
    assert shown.any()
    assert late["replayed"][shown].all()
    assert set(map(bytes, np.hstack([late["obs"], late.next_obs()])[shown])) <= transitions
