"""Modules of the kinds that the manual shows, for the tests of acting, evaluating and exporting."""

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
