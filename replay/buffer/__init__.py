"""The replay buffer of a learner that draws for itself. It shares nothing with a stream's replay."""

from headrace.replay.buffer.replay_buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
