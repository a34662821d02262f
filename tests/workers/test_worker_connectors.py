"""Connectors at work: in streams, and after a checkpoint."""

import inspect
import json
from functools import partial

import gymnasium as gym
import numpy as np
import ray

import headrace
from headrace.connectors import NormalizeObservations
from headrace.testing import CountingEnv
from tests.support import assert_same, read_until, run_script


def test_statistics_are_merged_over_workers_and_sent_back_with_the_weights(ray_cluster):
    class Offset(gym.Env):
        """Always shows a number of its own."""

        observation_space, action_space = gym.spaces.Box(0, 1000, (1,)), gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.obs = self.np_random.uniform(0, 1000, 1).astype(np.float32)
            return self.obs, {}

        def step(self, action):
            return self.obs, float(self.obs[0]), False, False, {}

    policy = headrace.MLPPolicy(
        Offset.observation_space, Offset.action_space, {"connectors": [NormalizeObservations()]}
    )
    options = {"rollout_fragment_length": 10, "train_batch_size": 10, "broadcast_interval": 10**9, "seed": 0}
    with headrace.sample_stream(Offset, policy, num_workers=2, deterministic=True, **options) as stream:
        before = headrace.SampleBatch.concat_samples([stream.next_batch(timeout=60) for _ in range(20)])
        stream.broadcast_new_weights()
        (merged,) = policy.connectors.get_state()
        after = read_until(stream, lambda batches: (batches[-1]["weights_version"] == 1).all())[-1]
        seen = ray.get(
            [w.__ray_call__.remote(lambda w: w.policy.connectors.get_state()) for w in stream.workers.remote_workers()],
            timeout=60,
        )
    low, high = np.unique(before["rewards"])
    # Each worker saw 100 successors and a first observation. Alone, it finds no spread, and so shows zeros.
    assert merged["count"] == 202 and not before["obs"][before["t"] > 0].any()
    np.testing.assert_allclose(
        [merged["mean"][0], merged["m2"][0] / 202], [(low + high) / 2, ((high - low) / 2) ** 2], 1e-5
    )
    np.testing.assert_allclose(abs(after["obs"][1:]), 1, atol=0.1)
    assert max(own["count"] for (own,) in seen) > 202


class Leaky:
    """A recurrent policy, whose action tells its state to six digits."""

    def __init__(self, observation_space, action_space, config):
        self.w = np.random.default_rng().normal(size=4)

    def get_initial_state(self, batch_size):
        return np.zeros(batch_size)

    def compute_actions(self, obs, state, *, explore=True, action_mask=None):
        state = np.tanh(0.9 * state + 0.1 * (obs * self.w).sum(axis=1))
        return ((state + 1) * 1e6).astype(np.int64), state, {}

    def get_weights(self):
        return {"w": self.w.copy()}

    def set_weights(self, weights):
        self.w = np.array(weights["w"])


REPLAY = """
policy = headrace.load_policies_from_checkpoint("saved", policy_classes=[Leaky])["main"]
envs = [CountingEnv((5, 3, 8)), CountingEnv((5, 3, 8))]
seen, actions = [env.reset()[0] for env in envs], [[], []]
for tick in range(42):
    for index, env in enumerate(envs):
        if tick - 2 * index in range(40):  # The second runs two steps behind the first.
            seen[index][0] = 0
            [(action, _, _)] = headrace.local_policy_inference(policy, index, "agent", seen[index], explore=False)
            actions[index].append(int(action))
            seen[index], *result = env.step(action)
            if result[1] or result[2]:
                headrace.local_policy_inference(policy, index, "agent", seen[index], *result)
                seen[index] = env.reset()[0]
print(json.dumps(actions))
"""


def test_a_recurrent_policy_with_a_normaliser_acts_in_a_new_process_as_in_the_worker(tmp_path):
    def env():
        counting = CountingEnv((5, 3, 8))
        return gym.wrappers.TransformObservation(counting, partial(np.multiply, [0, 1, 1, 1]), None)

    config = {"connectors": [NormalizeObservations()]}
    with headrace.RolloutWorker(env, Leaky, 2, 100, policy_config=config) as trained:
        trained.sample()
        headrace.save_policies(tmp_path / "saved", {"main": trained.policy})
        statistics = trained.policy.connectors.get_state()
        played = trained.sample(num_timesteps=80, explore=False, force_reset=True).unrolls()["actions"]
        assert_same(trained.policy.connectors.get_state(), statistics)
    imports = "import json\nimport numpy as np\nimport headrace\nfrom headrace.testing import CountingEnv\n"
    replayed = json.loads(run_script(tmp_path, imports + inspect.getsource(Leaky) + REPLAY))
    assert statistics[0]["count"] >= 200 and len(np.unique(played)) > 20
    assert replayed == played.tolist()
