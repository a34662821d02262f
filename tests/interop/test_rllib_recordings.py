"""Real RLlib learns from our recordings, and we read its own."""

import gc

import gymnasium as gym
import numpy as np
import pytest

from headrace import Recorder, SampleBatch, read_recording

pytestmark = pytest.mark.interop


def leaning(obs):
    """The demonstrator pushes the cart to the side that the pole falls to."""
    return (obs[..., 3] > 0).astype(np.int64)


def demonstration(steps):
    env, rows, eps_id, t = gym.make("CartPole-v1"), [], 0, 0
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        action = leaning(obs)
        new_obs, reward, terminated, truncated, _ = env.step(int(action))
        rows.append((eps_id, t, obs, action, np.float32(reward), new_obs, terminated, truncated))
        obs, eps_id, t = (env.reset()[0], eps_id + 1, 0) if terminated or truncated else (new_obs, eps_id, t + 1)
    names = ("eps_id", "t", "obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


@pytest.mark.parametrize("episodes", [False, True], ids=["steps", "episodes"])
def test_rllib_clones_the_behaviour_in_our_recording(ray_cluster, tmp_path, episodes):
    import torch
    from ray.rllib.algorithms.bc import BCConfig

    rows, env = demonstration(1500), gym.make("CartPole-v1")
    with Recorder(tmp_path, write_episodes=episodes) as recorder:
        recorder.write(rows)
    algorithm = (
        BCConfig()
        .environment(observation_space=env.observation_space, action_space=env.action_space)
        .debugging(seed=0)
        .rl_module(model_config={"fcnet_hiddens": [32]})
        .training(lr=0.03, train_batch_size_per_learner=128)
        .offline_data(
            input_=[str(tmp_path)],
            input_read_episodes=episodes,
            input_read_batch_size=4 if episodes else None,
            dataset_num_iters_per_learner=40,
            map_batches_kwargs={"concurrency": 1, "num_cpus": 1},
        )
        .build_algo()
    )
    try:
        algorithm.train()
        module = algorithm.learner_group._learner.module["default_policy"]
        logits = module.forward_inference({"obs": torch.from_numpy(rows["obs"])})["action_dist_inputs"]
    finally:
        algorithm.stop()
        # Its data pipeline keeps running until it is collected.
        del algorithm
        gc.collect()
    assert (logits.argmax(dim=1).numpy() == rows["actions"]).mean() > 0.9


def test_ray_data_reads_our_images_as_tensors(ray_cluster, tmp_path):
    import ray.data

    frames = np.random.default_rng(0).integers(0, 256, (6, 4, 84, 84), np.uint8)
    with Recorder(tmp_path, write_tensors=True) as recorder:
        recorder.write({"obs": frames[:-1], "new_obs": frames[1:]})
    batch = ray.data.read_parquet([str(tmp_path)]).take_batch(5)
    np.testing.assert_array_equal(batch["obs"], frames[:-1], strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"output_write_episodes": False, "output_compress_columns": []},
        {"output_write_episodes": False, "output_compress_columns": ["obs"]},
        {"output_write_episodes": True},
    ],
    ids=["plain", "compressed", "episodes"],
)
def test_we_read_what_rllib_records(ray_cluster, tmp_path, options):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

    config = PPOConfig().environment("CartPole-v1").env_runners(batch_mode="complete_episodes").debugging(seed=0)
    runner = OfflineSingleAgentEnvRunner(config=config.offline_data(output=f"local://{tmp_path}", **options))
    episodes = runner.sample(num_episodes=3)
    found = SampleBatch.concat_samples(read_recording(tmp_path))
    assert found.count == sum(map(len, episodes))
    for episode in episodes:
        rows, observations = found["eps_id"] == episode.id_, np.array(episode.get_observations())
        np.testing.assert_array_equal(found["obs"][rows], observations[:-1], strict=True)
        np.testing.assert_array_equal(found["new_obs"][rows], observations[1:], strict=True)
        np.testing.assert_array_equal(found["actions"][rows], episode.get_actions())
        np.testing.assert_array_equal(found["action_logp"][rows], episode.get_extra_model_outputs("action_logp"))
        assert np.flatnonzero(found["terminateds"][rows]).tolist() == [len(episode) - 1]


@pytest.mark.parametrize("compressed", [[], ["obs", "new_obs"]])
def test_we_read_what_rllibs_json_writer_records(tmp_path, compressed):
    from ray.rllib.offline.json_writer import JsonWriter
    from ray.rllib.policy.sample_batch import SampleBatch as TheirBatch

    rows, writer = demonstration(60), JsonWriter(str(tmp_path), compress_columns=compressed)
    writer.write(TheirBatch(rows))
    writer.write(TheirBatch(rows).as_multi_agent())
    writer.cur_file.close()
    batches = list(read_recording(tmp_path))
    assert len(batches) == 2
    for batch in batches:
        for name, expected in rows.items():
            np.testing.assert_array_equal(batch[name], expected)
