"""The units that travel from a worker to the learner."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace.core import codec

NEVER_STALE = 2**62


class Unroll(NamedTuple):
    """A packed unroll, with all that the aggregator must know without decoding it."""

    packed: codec.Packed
    steps: int
    """The rows that are not padding."""
    versions: bytes
    """Each row's weights version, as int64."""
    oldest: int
    """The version that the lag bound judges."""
    flat: bool
    """Whether these rows are a whole fragment that could not be cut."""
    policy_id: str | None
    """None unless multi-agent."""
    source: str
    fragment: int
    """Counts the fragments of `source`."""
    episodes: Sequence[tuple[float, int]]
    """Return and length of each episode that ends here."""
    replayed: bool

    def as_replay(self) -> "Unroll":
        return Unroll(self.packed, self.steps, self.versions, NEVER_STALE, self.flat, self.policy_id, "", 0, (), True)


class Fragment(NamedTuple):
    unrolls: Sequence[Unroll]
    nbytes: int
    raw_bytes: int

    @classmethod
    def of(cls, unrolls: Sequence[Unroll]) -> "Fragment":
        packed = [unroll.packed for unroll in unrolls]
        return cls(unrolls, codec.packed_bytes(packed), codec.raw_bytes(packed))

    def __reduce__(self) -> tuple[Any, ...]:
        # Field by field, since pickling each named tuple would call back into Python twice.
        packed, *others = zip(*self.unrolls, strict=True) if self.unrolls else [()]
        return _fragment_from_fields, (list(zip(*packed, strict=True)), others, self.nbytes, self.raw_bytes)


def _fragment_from_fields(packed: list[Any], others: list[Any], nbytes: int, raw_bytes: int) -> Fragment:
    return Fragment(codec.from_fields(Unroll, codec.from_fields(codec.Packed, *packed), *others), nbytes, raw_bytes)


def fresh_steps(unrolls: Sequence[Unroll]) -> int:
    return sum([unroll.steps for unroll in unrolls if not unroll.replayed])
