"""RLlib's own workers feed the aggregator."""

from types import SimpleNamespace

import numpy as np
import pytest
import ray

from headrace import EnvRunnerAdapter, SimpleAggregator
from tests.support import read_until

pytestmark = [pytest.mark.interop, pytest.mark.usefixtures("ray_cluster")]


def old_worker():
    import gymnasium
    from ray.rllib.algorithms.ppo import PPOConfig, PPOTorchPolicy

    config = PPOConfig().api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    config.environment("CartPole-v1").env_runners(rollout_fragment_length=50, compress_observations=True)
    return {
        "env_creator": lambda _: gymnasium.make("CartPole-v1"),
        "default_policy_class": PPOTorchPolicy,
        "config": config,
    }


def env_runner():
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    return SingleAgentEnvRunner(config=PPOConfig().environment("CartPole-v1").env_runners(rollout_fragment_length=50))


def check_stream(actor, weights, parameters, acts_ahead=0):
    """Streams, then makes the policy push right always, and sees that in the actions."""
    local = SimpleNamespace(get_weights=lambda: weights)
    workers = SimpleNamespace(local_worker=lambda: local, remote_workers=lambda: [actor])
    with SimpleAggregator(workers, train_batch_size=100, broadcast_interval=10**6) as stream:
        batch = stream.next_batch(timeout=120)
        assert (batch["obs"].shape, batch["obs"].dtype, batch.unroll_length) == ((100, 4), np.float32, 50)
        going_on = ~(batch["terminateds"] | batch["truncateds"])[:-1]
        assert np.array_equal(batch.next_obs()[:-1][going_on], batch["obs"][1:][going_on])
        assert set(batch["actions"]) == {0, 1}
        (bias,) = [name for name, value in parameters.items() if np.shape(value) == (2,)]
        parameters[bias] = np.array([-50, 50], np.float32)
        stream.broadcast_new_weights()
        batch = read_until(stream, lambda got: got[-1]["weights_version"].min() == 1)[-1]
        assert set(batch["actions"][acts_ahead:]) == {1}
        assert stream.stats()["episodes"] > 0
    ray.kill(actor)


def test_a_rollout_worker_with_compressed_observations_works_as_it_is():
    from ray.rllib.evaluation.rollout_worker import RolloutWorker

    actor = ray.remote(RolloutWorker).remote(**old_worker())
    weights = ray.get(actor.get_weights.remote())
    # It chooses the next fragment's first action before it returns a fragment.
    check_stream(actor, weights, weights["default_policy"], acts_ahead=1)


def test_an_env_runner_works_through_the_adapter():
    actor = ray.remote(EnvRunnerAdapter).remote(env_runner)
    weights = ray.get(actor.get_weights.remote())
    check_stream(actor, weights, weights)
