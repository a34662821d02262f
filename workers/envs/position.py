"""Says where an env was when it failed, so that the user can take it there again."""

from headrace.core.nest import Nest
from headrace.core.process.context import worker_context
from headrace.workers.envs.interfaces import News

_OPENING = "It happened in "
_LONGEST_ACTION = 1000
"""In characters."""


class Position:
    """One env's latest seed, its episodes since that seed, and the steps of its present episode.

    Its owner keeps it up to date, and makes a text of it only after an error.
    """

    __slots__ = ("_episode", "_name", "_seed", "news", "steps")

    def __init__(self, env: int) -> None:
        self._name = f"env {env} of worker {worker_context().worker_index}"
        self._seed: int | None = None
        self._episode = -1
        self.steps = 0
        self.news: News | None = None
        """For an env behind an adapter, its last news. That names the agents whom the next actions are for."""

    def note_reset(self, seed: int | None) -> None:
        """Call it before each reset."""
        self.steps = 0
        if seed is None:
            self._episode += 1
        else:
            self._seed = seed
            self._episode = 0

    def _episode_text(self) -> str:
        origin = "since it was made" if self._seed is None else f"after reset(seed={self._seed})"
        return f"episode {self._episode} {origin}"

    def in_reset(self) -> str:
        return f"{self._name}, in the reset for {self._episode_text()}"

    def in_step(self, action: Nest) -> str:
        """With `news`, `action` is the adapter's list of actions."""
        if self.news is not None:
            action = _by_agent(self.news, action)
        return f"{self._name}, in step {self.steps} of {self._episode_text()}, with the action {_shown(action)}"


def in_vector_step(seed: int, steps: int, actions: Nest) -> str:
    """For a vector env with a `step` of its own, which does not say which of its envs failed."""
    return f"{_vector_name()}, in step {steps} after reset(seed={seed}), with the actions {_shown(actions)}"


def in_vector_reset(seed: int) -> str:
    return f"{_vector_name()}, in reset(seed={seed})"


def add_position(error: BaseException, position: str) -> None:
    """Adds a note to the error, unless code nearer to the env has already."""
    if not any(str(note).startswith(_OPENING) for note in getattr(error, "__notes__", ())):
        error.add_note(f"{_OPENING}{position}.")


def _vector_name() -> str:
    return f"the vector env of worker {worker_context().worker_index}"


def _by_agent(news: News, actions: Nest) -> Nest:
    flags = zip(news.agents, news.terminateds, news.truncateds, strict=True)
    acting = [agent for agent, terminated, truncated in flags if not (terminated or truncated)]
    by_agent = dict(zip(acting, actions, strict=False))
    return by_agent.get(None, by_agent)


def _shown(action: Nest) -> str:
    """As Python's own numbers, since NumPy prints too few digits to repeat a step."""
    text = repr(_as_lists(action))
    return text if len(text) <= _LONGEST_ACTION else f"{text[:_LONGEST_ACTION]}..."


def _as_lists(value: Nest) -> Nest:
    if isinstance(value, dict):
        return {key: _as_lists(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_as_lists, value))
    return value.tolist() if hasattr(value, "tolist") else value
