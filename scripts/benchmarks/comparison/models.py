"""The torch networks that Headrace and the peers share. Each gives logits and values."""

import numpy as np
import torch
from torch import nn

from comparison.workloads import SPREAD


class TinyPong(nn.Module):
    """Sees every twelfth pixel, so that the emulator and the transport are what is measured."""

    def __init__(self) -> None:
        super().__init__()
        self.logits, self.value = nn.Linear(4 * 7 * 7, 6), nn.Linear(4 * 7 * 7, 1)

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = obs[:, :, ::12, ::12].flatten(1) / 255
        return self.logits(pixels), self.value(pixels)


class TwoMLPs(nn.Module):
    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.logits, self.value = (
            nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
            for outputs in (actions, 1)
        )

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.logits(obs), self.value(obs)


def network(env: str) -> nn.Module:
    """Everyone gets the same weights, and so episodes of the same length."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if env.startswith("ALE/"):
            return TinyPong()
        return TwoMLPs(18, 5) if env == SPREAD else TwoMLPs(4, 2)


def choose(logits: torch.Tensor, values: torch.Tensor, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Actions, log-probabilities and values. Headrace draws in NumPy, so the peers are spared torch.distributions."""
    scores = logits.numpy()
    actions = (scores + rng.gumbel(size=scores.shape)).argmax(1)
    return actions, scores[np.arange(len(scores)), actions] - np.logaddexp.reduce(scores, 1), values.numpy()[:, 0]
