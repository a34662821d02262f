"""JAX starts threads that a later fork could deadlock on, so it gets a process of its own."""

import pytest

from tests.support import run_script

SCRIPT = """
    import gymnasium as gym, jax, numpy as np, optax
    import headrace

    OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.linear_schedule(0.1, 0.0, 10)))

    class Learner:
        def __init__(self, observation_space, action_space, config):
            self.key = jax.random.key(0)
            self.params = {"mean": jax.numpy.zeros(1)}
            self.moments = OPTIMISER.init(self.params)

        def compute_actions(self, obs, state, **options):
            self.key, key = jax.random.split(self.key)
            return jax.random.normal(key, (len(obs), 1)), (), {"value": jax.numpy.ones(len(obs), "bfloat16")}

        def learn(self):
            updates, self.moments = OPTIMISER.update({"mean": self.params["mean"] - 1}, self.moments)
            self.params = optax.apply_updates(self.params, updates)
            return float(self.params["mean"][0])

        def get_weights(self):
            return self.params

        def set_weights(self, weights):
            self.params = weights

        def get_state(self):
            return self.params, self.moments

        def set_state(self, state):
            self.params, self.moments = state

    env = gym.make("Pendulum-v1")
    policy = headrace.create_policy_for_framework("a", Learner, {}, env.observation_space, env.action_space)
    policy.learn()
    headrace.save_policies("saved", {"a": policy})
    loaded = headrace.load_policies_from_checkpoint("saved", policy_classes=[Learner])["a"]
    print("same structure", jax.tree.structure(loaded.moments) == jax.tree.structure(policy.moments))
    print("same step", abs(loaded.learn() - policy.learn()) < 1e-6)

    [(action, _, extras)] = headrace.local_policy_inference(policy, 0, 0, env.reset()[0])
    print("local", type(action).__name__, extras["value"].dtype)
    for policy.key in (jax.random.key(0), jax.random.PRNGKey(0)):
        try:
            headrace.RolloutWorker("Pendulum-v1", policy)
        except headrace.HeadraceError as error:
            print("refused", "identical noise" in str(error))
    Learner.seed = lambda self, n: setattr(self, "key", jax.random.key(n))
    with headrace.RolloutWorker("Pendulum-v1", policy) as worker:
        print("seeded", worker.sample()["value"].dtype)
"""


@pytest.mark.slow
def test_a_jax_policy_acts_must_seed_its_key_and_resumes_its_optax_optimiser(tmp_path):
    expected = ["same structure True", "same step True", "local ndarray float32", *["refused True"] * 2]
    assert run_script(tmp_path, SCRIPT).splitlines() == [*expected, "seeded float32"]
