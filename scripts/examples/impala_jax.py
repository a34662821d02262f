"""IMPALA in JAX, for discrete actions. It needs jax and optax.

The workers act with Headrace's NumPy MLP, and never import JAX. The learner trains the same layers in one compiled
update, whose shapes never change.
"""

import learner_cli

# isort: split
import argparse
import math
import sys

import gymnasium as gym
import jax
import jax.numpy as jnp
import optax

import headrace
from headrace import connectors

GAMMA = 0.99
LAMBDA = 0.95
ACTOR_RATE = 1e-3
CRITIC_RATE = 4e-3
ENTROPY_COST = 0.001
REWARD_SCALE = 0.1
HIDDEN_SIZES = (64, 64)
COLUMNS = ("obs", "new_obs", "actions", "action_logp", "rewards", "terminateds", "truncateds")

# No momentum: the data is already a few updates late, and more delay makes the policy swing until it collapses.
OPTIMISER = optax.multi_transform(
    {"actor": optax.adam(ACTOR_RATE, b1=0.0), "critic": optax.adam(CRITIC_RATE, b1=0.0)},
    {"actor": "actor", "critic": "critic"},
)


def mlp(weights: dict, x: jax.Array) -> jax.Array:
    """What `headrace.MLPPolicy` computes from the same weights."""
    last = len(HIDDEN_SIZES)
    for layer in range(last):
        x = jnp.tanh(x @ weights[f"w{layer}"] + weights[f"b{layer}"])
    return x @ weights[f"w{last}"] + weights[f"b{last}"]


def make_critic(key: jax.Array, inputs: int) -> dict:
    sizes, weights = (inputs, *HIDDEN_SIZES, 1), {}
    for layer, own_key in enumerate(jax.random.split(key, len(sizes) - 1)):
        weights[f"w{layer}"] = jax.nn.initializers.lecun_normal()(own_key, sizes[layer : layer + 2])
        weights[f"b{layer}"] = jnp.zeros(sizes[layer + 1])
    return weights


def impala_loss(params: dict, batch: dict) -> jax.Array:
    all_logp = jax.nn.log_softmax(mlp(params["actor"], batch["obs"]))
    logp = jnp.take_along_axis(all_logp, batch["actions"][..., None], axis=-1)[..., 0]
    entropy = -(jnp.exp(all_logp) * all_logp).sum(-1)
    values = mlp(params["critic"], batch["obs"])[..., 0]
    vs, advantages = headrace.vtrace(
        behaviour_logp=batch["action_logp"],
        target_logp=logp,
        rewards=batch["rewards"] * REWARD_SCALE,
        values=values,
        next_values=mlp(params["critic"], batch["new_obs"])[..., 0],
        terminateds=batch["terminateds"],
        truncateds=batch["truncateds"],
        gamma=GAMMA,
        lambda_=LAMBDA,
    )
    return (-advantages * logp + 0.5 * (vs - values) ** 2 - ENTROPY_COST * entropy).mean()


@jax.jit
def update(params: dict, moments: optax.OptState, batch: dict) -> tuple[dict, optax.OptState]:
    changes, moments = OPTIMISER.update(jax.grad(impala_loss)(params, batch), moments)
    return optax.apply_updates(params, changes), moments


def fixed_shapes(batch: headrace.SampleBatch) -> dict:
    """`final_obs` has a row for each episode that ended, and `jit` would compile again for each such number.

    Each row's successor takes its place. `eps_id` stays behind too: JAX would cut it to 32 bits without a word.
    """
    batch["new_obs"] = batch.next_obs()
    view = batch.time_major()
    return {name: view[name] for name in COLUMNS}


def train(args: argparse.Namespace, progress: learner_cli.Progress) -> None:
    observations, actions = headrace.env_spaces(args.env)
    if not isinstance(actions, gym.spaces.Discrete) or actions.start:
        sys.exit(f"error: this learner needs discrete actions that count from 0, but {args.env} has {actions}")
    spec = gym.registry.get(args.env.split(":")[-1])
    target = spec.reward_threshold if args.target_return is None and spec else args.target_return
    config = {"hidden_sizes": HIDDEN_SIZES, "connectors": [connectors.FlattenObservations()], "seed": args.seed}
    policy = headrace.MLPPolicy(observations, actions, config)
    with headrace.sample_stream(
        env=args.env,
        policy=policy,
        num_workers=args.num_workers,
        num_envs_per_worker=32,
        rollout_fragment_length=20,
        train_batch_size=640,
        broadcast_interval=1,
        use_action_mask=False,  # This loss does not apply masks.
        deterministic=args.deterministic,
        seed=args.seed,
    ) as stream:
        # JAX starts threads with its first array, and forking after that is unsafe. So Ray starts first.
        critic = make_critic(jax.random.key(args.seed), policy.observation_space.shape[0])
        params = {"actor": jax.device_put(policy.get_weights()), "critic": critic}
        moments = OPTIMISER.init(params)
        for batch in stream:
            params, moments = update(params, moments, fixed_shapes(batch))
            policy.set_weights(jax.device_get(params["actor"]))
            if progress.finished(stream, target_return=math.inf if target is None else target):
                break


if __name__ == "__main__":
    parser = learner_cli.make_parser(__doc__, max_steps=2_000_000)
    parser.add_argument("--env", default="CartPole-v1", help="a Gymnasium id")
    parser.add_argument(
        "--target-return", type=float, help="stop at this mean return; by default the env's reward_threshold"
    )
    learner_cli.run(parser, train)
