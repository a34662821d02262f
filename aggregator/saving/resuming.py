"""Fits a saved state to the stream that resumes from it, and refuses to lose any of it unasked."""

from collections.abc import Callable, Iterator

from headrace.aggregator.assembly import make_mixer
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.decoding import decode
from headrace.aggregator.saving.state import State
from headrace.aggregator.serving.packing import Packer
from headrace.core.batch.columns import TEAM
from headrace.core.batch.next_masks import NEW_ACTION_MASK, with_new_masks
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.codec.items import Items, PolicyRows
from headrace.core.errors import OptionError
from headrace.core.interfaces import EnvWorkers, FleetSpec, LeagueFacts
from headrace.replay.ring import RingState


def resumable_state(saved: State, config: AggregatorConfig, spec: FleetSpec, env_workers: EnvWorkers | None) -> State:
    """The state without what `resume_without` gives up."""
    if saved.episodes_lack and "episodes" not in config.resume_without:
        raise OptionError(
            f"resume_from lacks part of the episodes that were not yet popped: {saved.episodes_lack} "
            "To go on without that part, pass resume_without=['episodes']."
        )
    settings = {name: value for name, value in saved.settings.items() if name not in config.resume_without}
    if settings and env_workers is None:
        raise OptionError(
            "resume_from holds settings of a WorkerSet's envs, which Headrace cannot give to your own workers. "
            f"To go on without them, pass resume_without={list(settings)}."
        )
    return saved._replace(ring=_resumable_ring(saved, config, spec, env_workers), settings=settings)


def _resumable_ring(
    saved: State, config: AggregatorConfig, spec: FleetSpec, env_workers: EnvWorkers | None
) -> RingState:
    def give_up(problem: str) -> None:
        """Raises unless the caller accepts the loss, which the next save to the same path would make final."""
        if "replay" not in config.resume_without:
            raise OptionError(
                f"{problem} Resume with the options of the saved run, or pass resume_without=['replay'] to go on "
                "without the replay that does not fit."
            )

    ring = saved.ring
    if _count(ring) and not config.replay_proportion:
        give_up(f"resume_from holds {_count(ring)} fragments of replay, but replay_proportion is 0.")
        return RingState()

    # Sequences of another kind would change the shape of every batch.
    lengths = {policy.packed.unroll_length for policy in _policies(ring)}
    length = None if spec.whole_episodes else spec.unroll_length
    others = lengths - {length}
    if others and (spec.whole_episodes or spec.sets_unroll_length):
        wanted = "batch_mode is 'episodes'" if length is None else f"rollout_fragment_length is {length}"
        other = others.pop()
        found = f"unrolls of {other}" if other else "whole episodes"
        give_up(f"{wanted}, but resume_from holds replay in {found}.")
        return RingState()

    if env_workers:
        policy_ids = {policy.policy_id for policy in _policies(ring) if policy.policy_id is not None}
        gone = sorted(policy_id for policy_id in policy_ids if not env_workers.delivers(policy_id))
        if gone:
            give_up(
                f"resume_from holds replay of the policies {gone}, which are not among `policies`, or are frozen "
                "while deliver_frozen=False."
            )
            retired_serials: dict[str | None, int] = dict.fromkeys(gone, 0)
            ring = _changed(ring, lambda fragment: fragment.for_replay(fragment.retired(retired_serials) or ()))
        ring = _changed(ring, _with_new_masks)

    ceiling = config.max_train_batch_size
    if ceiling is not None and _largest_item(ring) > ceiling:
        largest = _largest_item(ring)
        give_up(f"resume_from holds {largest} rows that must stay together, but max_train_batch_size is {ceiling}.")
        ring = _changed(ring, lambda fragment: fragment.for_replay([item.rows > ceiling for item in fragment.singly()]))

    count = _count(ring)
    slots = config.replay_buffer_num_slots
    if count > slots:
        give_up(f"resume_from holds {count} fragments of replay, but replay_buffer_num_slots is {slots}.")

    # Only a tighter byte limit counts as a loss. Under the same limit, a fragment that is evicted now would have been
    # the next to be evicted anyway.
    limit = config.replay_buffer_max_bytes
    is_tighter = limit is not None and (saved.replay_max_bytes is None or limit < saved.replay_max_bytes)
    if count and is_tighter and _count(_as_loaded(ring, config)) < count:
        give_up(f"resume_from holds {count} fragments of replay, but replay_buffer_max_bytes={limit} holds fewer.")
    return ring


def _count(ring: RingState) -> int:
    """The slots that the ring's fragments take, pinned ones included."""
    return len(ring.fragments) + len(ring.kept)


def _policies(ring: RingState) -> Iterator[PolicyRows]:
    for fragment in (*ring.fragments, *ring.kept):
        yield from fragment.policies


def _largest_item(ring: RingState) -> int:
    return max((item.rows for fragment in (*ring.fragments, *ring.kept) for item in fragment.singly()), default=0)


def _changed(ring: RingState, change: Callable[[Items], Items | None]) -> RingState:
    """Without the fragments for which `change` gives None."""
    fragments = list(filter(None, map(change, ring.fragments)))
    kept = list(filter(None, map(change, ring.kept)))
    return ring._replace(fragments=fragments, kept=kept)


def _with_new_masks(fragment: Items) -> Items | None:
    """A state of format 1 lacks the column `new_action_mask`, which a rollout worker's fragments have."""
    names = [policy.packed.layout.column_names for policy in fragment.policies]
    if not any("action_mask" in own and NEW_ACTION_MASK not in own for own in names):
        return fragment
    batch = decode([fragment])
    for part in [batch] if isinstance(batch, SampleBatch) else batch.values():
        with_new_masks(part)
    repacked = Packer("", 1).pack(batch, 0, league=LeagueFacts(in_teams=TEAM in names[0]))
    return repacked and repacked.for_replay()


def _as_loaded(ring: RingState, config: AggregatorConfig) -> RingState:
    """What a ring with the stream's limits would keep of this one."""
    mixer = make_mixer(config)
    assert mixer
    mixer.ring.load(ring)
    return mixer.ring.state()
