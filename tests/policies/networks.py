"""Modules of the kinds that the manual shows, for the tests of acting, evaluating and exporting."""

import torch
from torch import distributions as td
from torch import nn


class Squashed(nn.Module):
    """Acts between -2 and 2."""

    def __init__(self, inputs=3, spread=0.0):
        super().__init__()
        self.layer, self.spread = nn.Linear(inputs, 2), spread

    def forward(self, obs):
        mean, log_std = self.layer(obs).chunk(2, -1)
        normal = td.Normal(mean, (log_std.tanh() + self.spread).exp())
        return td.TransformedDistribution(normal, [td.TanhTransform(), td.AffineTransform(0.0, 2.0)])


class Chain(td.Distribution):
    """Two choices of three, of which the second depends on the first."""

    def __init__(self, logits, table, mask=None):
        super().__init__(validate_args=False)
        self.logits, self.table, self.mask = logits, table, mask

    def masked(self, mask):
        return Chain(self.logits, self.table, mask)

    def part(self, index, logits):
        return td.Categorical(logits=logits if self.mask is None else logits.masked_fill(~self.mask[index], -1e9))

    def sample(self):
        first = self.part(0, self.logits).sample()
        return first, self.part(1, self.table(first)).sample()

    def log_prob(self, action):
        first, second = action
        return self.part(0, self.logits).log_prob(first) + self.part(1, self.table(first)).log_prob(second)

    @property
    def mode(self):
        first = self.part(0, self.logits).logits.argmax(-1)
        return first, self.part(1, self.table(first)).logits.argmax(-1)


class AutoRegressive(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Sequential(nn.Embedding(3, 3), nn.Dropout(dropout))

    def forward(self, obs):
        return Chain(self.first(obs), self.second)


class Headed(nn.Module):
    """A linear layer, whose output `head` turns into whatever a test needs."""

    def __init__(self, head, inputs=3, outputs=12):
        super().__init__()
        self.layer, self.head = nn.Linear(inputs, outputs), head

    def forward(self, obs):
        return self.head(self.layer(obs))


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
