"""MultiAgentBatch: one SampleBatch a policy."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Self

from headrace.core.batch.sample_batch import SampleBatch, split
from headrace.core.batch.selection import Indices, Randomness
from headrace.core.batch.teams import line_up
from headrace.core.errors import BatchError
from headrace.core.nest import Nest


class MultiAgentBatch(MutableMapping[str, SampleBatch]):
    """What a PettingZoo env's stream yields: a mapping from a policy's id to a SampleBatch of the steps that it played.

    Each has two more columns than for one agent. `agent_id` names the agent, which is the same throughout an unroll.
    `valid` is false in the rows that pad an unroll at its end, so leave those out of a loss. The policies' numbers of
    rows differ and vary, and a policy that has no step is absent.

    Args:
        policy_batches: The batches by policy id. They are not copied.
    """

    def __init__(self, policy_batches: Mapping[str, SampleBatch]) -> None:
        self._batches: dict[str, SampleBatch] = {}
        self._counted: dict[str, int] = {}
        self.update(policy_batches)

    def __getitem__(self, policy_id: str) -> SampleBatch:
        return self._batches[policy_id]

    def __setitem__(self, policy_id: str, batch: SampleBatch) -> None:
        if not isinstance(batch, SampleBatch):
            raise BatchError(f"Policy {policy_id!r} needs a SampleBatch, not a {type(batch).__name__}.")
        self._batches[policy_id] = batch
        self._counted.pop(policy_id, None)

    def __delitem__(self, policy_id: str) -> None:
        del self._batches[policy_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def __repr__(self) -> str:
        return f"MultiAgentBatch({self._batches})"

    def _valid_steps(self, policy_id: str) -> int:
        batch = self[policy_id]
        if batch.is_compressed and policy_id in self._counted:
            return self._counted[policy_id]
        return int(batch["valid"].sum()) if "valid" in batch else batch.count

    @property
    def count(self) -> int:
        """The agent steps of all policies, without padding. `len(batch)` is the number of policies."""
        return sum(map(self._valid_steps, self))

    @property
    def nbytes(self) -> int:
        """The bytes that all the policies' batches hold now: fewer after `compress()`."""
        return sum(batch.nbytes for batch in self.values())

    def unrolls(self) -> dict[str, dict[str, Nest]]:
        """By policy id, the `[B, T, ...]` views of `SampleBatch.unrolls`. Each policy has its own B."""
        return {policy_id: batch.unrolls() for policy_id, batch in self.items()}

    def time_major(self) -> dict[str, dict[str, Nest]]:
        """By policy id, the `[T, B, ...]` views of `SampleBatch.time_major`. Each policy has its own B."""
        return {policy_id: batch.time_major() for policy_id, batch in self.items()}

    def padded(self) -> dict[str, dict[str, Nest]]:
        """By policy id, the `[T, B, ...]` arrays of `SampleBatch.padded`. Each policy has its own T and B."""
        return {policy_id: batch.padded() for policy_id, batch in self.items()}

    def teams(self, agents: Sequence[Hashable] | None = None) -> dict[str, Nest]:
        """Lines up a batch from `keep_agents_together=True` as new `[T, B, A, ...]` arrays: rounds, teams and agents.

        A team is the unrolls of all the agents of one env over the same T rounds. A round holds at most one step of
        each agent; in a parallel env it is one step of the env. Where an agent had no step, `valid` is false and the
        rest is zero, but `eps_id` is -1 and `action_mask` allows everything.

        It has the columns that all of those agents' policies have, and also `new_obs` and `policy_id`. `team` is `[B]`,
        `agent_id` is `[A]`, and `initial_state` is `[B, A, ...]`, from before each agent's first step. `state` and
        `new_state` are `[T, B, ...]`: in a turn-based env, those of the first of `agents` that has a step in the round.

        Args:
            agents: The agents on the axis A, in order. By default they are those in this batch, sorted. Pass
                `env.possible_agents` for a shape that stays the same when some are absent.

        Raises:
            BatchError: If the batch was sampled without `keep_agents_together`, or is flat; if none of `agents` has a
                step in it; or if their columns differ in shape, as when their spaces differ.
        """
        return line_up(self, agents)

    def select(self, indices: Mapping[str, Indices]) -> "MultiAgentBatch":
        """A new batch of the policies that `indices` names. It shares no memory with this.

        Args:
            indices: By policy id, the sequences to take, in any form that `SampleBatch.select` takes.

        Raises:
            BatchError: If the batch lacks one of the policies, or an index is out of range.
        """
        if not isinstance(indices, Mapping):
            raise BatchError(f"A MultiAgentBatch selects by policy: pass a dict of indices for any of {list(self)}.")
        if unknown := [policy_id for policy_id in indices if policy_id not in self]:
            raise BatchError(f"This batch has no policy {unknown[0]!r}, only {list(self)}.")
        return MultiAgentBatch({policy_id: self[policy_id].select(chosen) for policy_id, chosen in indices.items()})

    def minibatches(
        self, num_minibatches: int, rng: Randomness = None, *, flat: bool = False
    ) -> list["MultiAgentBatch"]:
        """As `SampleBatch.minibatches`, with each policy's steps spread evenly. One with too few is absent from some.

        Sequences that share a `group` or a `team` stay together, whichever policies played them.
        """
        by_policy = split(list(self.values()), num_minibatches, rng, flat)
        return [
            MultiAgentBatch({policy_id: part for policy_id, part in zip(self, parts, strict=True) if part.count})
            for parts in zip(*by_policy, strict=True)
        ]

    def compress(self) -> Self:
        """Compresses each policy's batch in place, and returns this one. `count` does not decompress them."""
        self._counted = {policy_id: self._valid_steps(policy_id) for policy_id in self}
        for batch in self.values():
            batch.compress()
        return self

    def decompress_if_needed(self) -> Self:
        """Undoes `compress()` in place, and returns the batch. Reading a column does so for its policy."""
        for batch in self.values():
            batch.decompress_if_needed()
        return self

    def copy(self) -> "MultiAgentBatch":
        """A batch that shares nothing writable with this one."""
        twin = MultiAgentBatch({policy_id: batch.copy() for policy_id, batch in self.items()})
        twin._counted = dict(self._counted)
        return twin

    @staticmethod
    def concat_samples(batches: Iterable["MultiAgentBatch"]) -> "MultiAgentBatch":
        """A new batch in which each policy has its steps from all of them, joined by `SampleBatch.concat_samples`."""
        by_policy: dict[str, list[SampleBatch]] = {}
        for batch in batches:
            for policy_id, part in batch.items():
                by_policy.setdefault(policy_id, []).append(part)
        return MultiAgentBatch({key: SampleBatch.concat_samples(parts) for key, parts in by_policy.items()})
