"""The two ends of a PolicyMap's swap: the folder that states go to, and what builds a policy for them to return to."""

import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from headrace.core.errors import OptionTypeError, StorageError
from headrace.policies.calling import close_policy, seed_policy
from headrace.policies.factory import create_policy_for_framework, live_state, validate_policy_id
from headrace.policies.spec import PolicySpec
from headrace.policies.storage.state_file import write_state


class SpillFolder:
    """A private folder. It is removed by `close()`, or else when it is collected or the process exits."""

    def __init__(self, parent: str | os.PathLike[str] | None) -> None:
        if not isinstance(parent, str | os.PathLike | None):
            raise OptionTypeError(f"path must be the path of a folder, not {parent!r}.")
        try:
            if parent is not None:
                Path(parent).mkdir(parents=True, exist_ok=True)
            self._path = Path(tempfile.mkdtemp(prefix="headrace-policies-", dir=parent)).absolute()
        except OSError as error:
            raise StorageError(f"The PolicyMap cannot make its folder under path={parent!r}: {error}") from error
        self._numbers = count()
        self.close = weakref.finalize(self, shutil.rmtree, self._path, ignore_errors=True)

    @property
    def closed(self) -> bool:
        return not self.close.alive

    def write(self, policy_id: str, policy: Any) -> Path:
        """No fsync: the file is of no use after a crash."""
        file = self._path / f"{next(self._numbers)}.safetensors"
        try:
            write_state(file, live_state(policy), f"The state of policy {policy_id!r}")
        except BaseException:
            file.unlink(missing_ok=True)
            raise
        return file


@dataclass
class Builder:
    """Gives each policy a seed of its own, and another each time that it comes back."""

    worker_index: int
    session_creator: Callable[[], Any] | None
    seed: int | None

    @contextmanager
    def building(self, policy_id: str, recipe: PolicySpec, restores: int) -> Iterator[Any]:
        """Yields a new policy, and closes it if the block fails."""
        validate_policy_id(policy_id)
        seed = None
        if self.seed is not None:
            occasion = f"{self.seed}/{self.worker_index}/{policy_id}/{restores}"
            seed = int.from_bytes(hashlib.blake2s(occasion.encode(), digest_size=4).digest())
        has_own_seed = (recipe.config or {}).get("seed") is not None
        policy = create_policy_for_framework(
            policy_id,
            recipe.policy_class,
            recipe.config,
            recipe.observation_space,
            recipe.action_space,
            self.worker_index,
            self.session_creator,
            None if has_own_seed else seed,
        )
        try:
            if restores and has_own_seed:
                seed_policy(policy, seed)
            yield policy
        except BaseException:
            close_policy(policy)
            raise
