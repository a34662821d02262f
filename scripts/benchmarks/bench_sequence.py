"""`evaluate` through `forward_sequence`, beside one plain pass of the same transformer, and beside stepping.

The plain pass is `forward_sequence` on the batch's tensors, with each action's log-probability and the entropy. It
values no successors and checks nothing. Calls take turns, on one thread.
"""

import argparse
import statistics
import time

import torch
from torch import nn

import headrace


class Transformer(nn.Module):
    """One layer of attention over the episode's last `window` steps. Its state is their keys and values."""

    def __init__(self, size=32, window=16):
        super().__init__()
        self.size, self.window = size, window
        self.embed, self.query, self.key_value = nn.Linear(4, size), nn.Linear(size, size), nn.Linear(size, 2 * size)
        self.head = nn.Sequential(nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, 3))

    def initial_state(self, n):
        return torch.zeros(n, self.window, 2 * self.size), torch.zeros(n, self.window, dtype=torch.bool)

    def forward(self, obs, state):
        logits, value, state = self.forward_sequence(obs[None], state, torch.zeros_like(obs[None, :, 0]).bool())
        return logits[0], value[0], state

    def forward_sequence(self, obs, state, firsts):
        cache, is_filled = state
        x = self.embed(obs).transpose(0, 1)  # [B, T, size]
        cache = torch.cat([cache, self.key_value(x)], 1)
        episode = firsts.T.cumsum(1)  # Each step's episode. The cache belongs to episode 0.
        owner = torch.cat([torch.where(is_filled, 0, -1), episode], 1)
        positions = torch.arange(cache.shape[1])
        age = positions[self.window :, None] - positions
        visible = (age >= 0) & (age <= self.window) & (owner[:, None] == episode[:, :, None])
        bias = torch.where(visible, -0.1 * age, -torch.inf)
        x = x + nn.functional.scaled_dot_product_attention(self.query(x), *cache.chunk(2, -1), bias)
        out = self.head(x).transpose(0, 1)
        state = cache[:, -self.window :], owner[:, -self.window :] == episode[:, -1:]
        return out[..., :2], out[..., 2], state


class Stepping(nn.Module):
    """Hides `forward_sequence`."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.forward = inner.forward
        self.initial_state = inner.initial_state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=100, help="T, and the length of the cache")
    parser.add_argument("--unrolls", type=int, default=16)
    parser.add_argument("--runs", type=int, default=40)
    args = parser.parse_args()
    torch.set_num_threads(1)
    module = Transformer(args.size, args.steps)
    spaces = headrace.env_spaces("CartPole-v1")
    policy = headrace.TorchPolicy(*spaces, module=module)
    stepping = headrace.TorchPolicy(*spaces, module=Stepping(module))
    with headrace.RolloutWorker(
        "CartPole-v1", policy, num_envs=args.unrolls, rollout_fragment_length=args.steps, seed=0
    ) as worker:
        worker.sample()
        view = headrace.to_torch(worker.sample().time_major())

    def plain():
        logits, values, _ = module.forward_sequence(view["obs"], view["initial_state"], view["t"] == 0)
        distribution = torch.distributions.Categorical(logits=logits, validate_args=False)
        return distribution.log_prob(view["actions"]), distribution.entropy(), values

    def seconds(call) -> float:
        began = time.thread_time()
        call()
        return time.thread_time() - began

    first = seconds(lambda: policy.evaluate(view))
    pairs = [(seconds(plain), seconds(lambda: policy.evaluate(view))) for _ in range(args.runs)]
    plain_s, evaluate_s = map(statistics.median, zip(*pairs, strict=True))
    stepping_s = statistics.median(seconds(lambda: stepping.evaluate(view)) for _ in range(3))
    print(f"[T, B] = {list(view['t'].shape)}, with {len(view['final_obs'])} episode ends. CPU time of each call:")
    print(f"plain pass                       {plain_s * 1e3:8.1f} ms")
    print(f"evaluate, with forward_sequence  {evaluate_s * 1e3:8.1f} ms  {evaluate_s / plain_s:.2f} times")
    print(f"  its first call, which checks   {first * 1e3:8.1f} ms")
    print(f"evaluate, step by step           {stepping_s * 1e3:8.1f} ms  {stepping_s / plain_s:.1f} times")


if __name__ == "__main__":
    main()
