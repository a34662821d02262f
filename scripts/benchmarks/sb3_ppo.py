"""One run of Stable-Baselines3's PPO, for bench_ppo.py. It runs in an environment that has no Headrace."""

import json
import math
import sys
import time
from statistics import fmean

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize


def train(env, num_envs, options, processes, threads, seed, target, max_steps, deadline):
    """Stops at the target, by the mean of the last 100 episodes, or at `max_steps`, or at the Unix time `deadline`."""
    torch.set_num_threads(threads)
    if options.pop("anneal", False):
        rate = options["learning_rate"]
        options["learning_rate"] = lambda share_left: rate * share_left
    if activation := options.get("policy_kwargs", {}).get("activation_fn"):
        options["policy_kwargs"]["activation_fn"] = getattr(torch.nn, activation)
    if options.pop("layer_norm", False):
        options["policy_kwargs"]["activation_fn"] = lambda: torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.ReLU())
    envs = make_vec_env(env, num_envs, seed, vec_env_cls=SubprocVecEnv if processes else DummyVecEnv)
    model = PPO("MlpPolicy", VecNormalize(envs, gamma=options.get("gamma", 0.99)), seed=seed, device="cpu", **options)

    def score():
        return (
            fmean(episode["r"] for episode in model.ep_info_buffer) if len(model.ep_info_buffer) == 100 else -math.inf
        )

    def go_on(local, _):
        return time.time() < deadline and not (local["dones"].any() and score() >= target)

    began = time.perf_counter()
    try:
        model.learn(max_steps, callback=go_on)
        rate = model.num_timesteps / (time.perf_counter() - began)
    finally:
        envs.close()
    return {"episode_return_mean": score(), "env_steps": model.num_timesteps, "steps_per_s": rate}


if __name__ == "__main__":
    print(json.dumps(train(**json.loads(sys.argv[1]))))
