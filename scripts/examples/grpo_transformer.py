"""GRPO with a tiny transformer, which learns to say a few digits backwards. Stops at a mean reward of 0.98.

There is no env and no Policy: the workers are a class of our own, whose rollouts run at once and differ in length.
GRPO (Shao et al. 2024) needs no critic. It samples a group of answers to one prompt, and favours the better ones.
"""

import learner_cli

# isort: split
import argparse
import asyncio

import numpy as np
import torch
from torch import nn

import headrace

NUM_DIGITS = 10
END = NUM_DIGITS  # This token ends an answer, and pads a short prompt on the left.
PROMPT_LENGTH = 4
LONGEST_ANSWER = PROMPT_LENGTH + 1
WIDTH = 32
GROUP_SIZE = 16
TARGET_REWARD = 0.98
LEARNING_RATE = 3e-3
CLIP = 0.2
ENTROPY_COST = 0.1


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(NUM_DIGITS + 1, WIDTH)
        self.positions = nn.Embedding(PROMPT_LENGTH + LONGEST_ANSWER, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, NUM_DIGITS + 1)
        nn.init.zeros_(self.head.weight)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """From tokens `[B, L]` to the log-probabilities of the token after each, `[B, L, NUM_DIGITS + 1]`."""
        length = tokens.shape[1]
        hidden = self.tokens(tokens) + self.positions.weight[:length]
        hidden = self.block(hidden, nn.Transformer.generate_square_subsequent_mask(length), is_causal=True)
        return self.head(hidden).log_softmax(-1)


def reward_for(answer: np.ndarray, digits: np.ndarray) -> float:
    """The share of the right answer's tokens that are in their place."""
    right = [*digits[::-1], END]
    return sum(said == wanted for said, wanted in zip(answer, right, strict=False)) / len(right)


class Rollouts:
    """A worker. Headrace makes one in each process, sends it weights, and keeps several `sample` calls under way."""

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self.rng = np.random.default_rng(headrace.worker_context().seed)  # Each worker has its own seed.
        self.model = Transformer().requires_grad_(False)

    def set_weights(self, weights: dict[str, np.ndarray]) -> None:
        self.model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    async def next_tokens(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draws one more token for each row, and gives its log-probability."""
        await asyncio.sleep(0)  # A real worker awaits its inference engine here, and the other rollouts go on.
        logp = self.model(torch.from_numpy(tokens))[:, -1].numpy()
        drawn = (logp + self.rng.gumbel(size=logp.shape)).argmax(1)
        return drawn, logp[np.arange(len(drawn)), drawn]

    async def sample(self) -> headrace.SampleBatch:
        """One group: a sequence for each answer to one prompt, with a row for each token."""
        digits = self.rng.integers(NUM_DIGITS, size=self.rng.integers(1, PROMPT_LENGTH + 1))
        prompt = np.concatenate([np.full(PROMPT_LENGTH - len(digits), END), digits])
        tokens = np.tile(prompt, (GROUP_SIZE, 1))
        logps = []
        lengths = np.zeros(GROUP_SIZE, int)
        goes_on = np.ones(GROUP_SIZE, bool)
        while goes_on.any() and len(logps) < LONGEST_ANSWER:
            drawn, logp = await self.next_tokens(tokens)
            tokens = np.column_stack([tokens, drawn])
            logps.append(logp)
            lengths += goes_on
            goes_on &= drawn != END

        answers = tokens[:, PROMPT_LENGTH:]
        is_said = np.arange(len(logps)) < lengths[:, None]
        count = lengths.sum()
        last_rows = lengths.cumsum() - 1
        rewards = np.zeros(count, np.float32)
        rewards[last_rows] = [reward_for(row[:length], digits) for row, length in zip(answers, lengths, strict=True)]
        columns = {
            "prompt": np.tile(prompt, (count, 1)),
            "actions": answers[is_said],
            "action_logp": np.column_stack(logps)[is_said],
            "rewards": rewards,
            "terminateds": np.isin(np.arange(count), last_rows),  # With the rewards, this gives the stream's score.
            "group": np.full(count, self.rng.integers(2**63)),  # A group's sequences are delivered together.
        }
        return headrace.SampleBatch(columns, lengths=lengths)


def group_advantages(scores: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """By how many standard deviations each answer beats the mean of its group."""
    advantages = torch.zeros_like(scores)
    for group in groups.unique():
        own = scores[groups == group]
        advantages[groups == group] = (own - own.mean()) / (own.std() + 1e-4)
    return advantages


def grpo_loss(model: Transformer, view: dict) -> torch.Tensor:
    """`view` is a batch's `padded()`: `[T, B]`, with a column for each answer and `valid` to mark its tokens."""
    tokens = torch.cat([view["prompt"][0], view["actions"][:-1].T], dim=1)
    all_logp = model(tokens)[:, PROMPT_LENGTH - 1 :].transpose(0, 1)
    logp = all_logp.gather(2, view["actions"][..., None])[..., 0]
    entropy = -(all_logp.exp() * all_logp).sum(2)
    advantages = group_advantages(view["rewards"].sum(0), view["group"][0])
    ratio = (logp - view["action_logp"]).exp()  # The answers may be from weights that are a few updates old.
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -(gain + ENTROPY_COST * entropy)[view["valid"]].mean()


def train(args: argparse.Namespace, progress: learner_cli.Progress) -> None:
    torch.set_num_threads(1)  # The other cores are the workers'.
    torch.manual_seed(args.seed)
    model = Transformer()
    optimiser = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    with headrace.sample_stream(
        worker=Rollouts,
        weights_fn=lambda: {name: tensor.numpy() for name, tensor in model.state_dict().items()},
        num_workers=args.num_workers,
        max_sample_requests_in_flight_per_worker=8,  # The groups under way in each worker.
        train_batch_size=512,
        broadcast_interval=1,
        max_policy_lag=args.max_policy_lag,
        deterministic=args.deterministic,
        seed=args.seed,
    ) as stream:
        for batch in stream:
            optimiser.zero_grad()
            grpo_loss(model, headrace.to_torch(batch.padded())).backward()
            optimiser.step()
            if progress.finished(stream, target_return=TARGET_REWARD):
                break


if __name__ == "__main__":
    parser = learner_cli.make_parser(__doc__, max_steps=1_000_000)
    parser.add_argument("--max-policy-lag", type=int, default=2, help="the most versions by which a token may be old")
    learner_cli.run(parser, train)
