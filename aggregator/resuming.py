"""Fits a saved state to the stream that resumes from it, and refuses to lose any of it unasked."""

from collections.abc import Iterator, Sequence

from headrace.aggregator.assembly import make_mixer
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.state import State
from headrace.core.errors import OptionError
from headrace.core.fragment import Selection, without_retired
from headrace.core.interfaces import Fleet
from headrace.replay.ring import RingState, deal


def fitted(saved: State, config: AggregatorConfig, fleet: Fleet, num_rings: int) -> State:
    """The state with `num_rings` rings, and without what `resume_without` gives up."""
    if saved.episodes_lack and "episodes" not in config.resume_without:
        raise OptionError(
            f"resume_from lacks part of the episodes that were not yet popped: {saved.episodes_lack} "
            "To go on without that part, pass resume_without=['episodes']."
        )
    settings = {name: value for name, value in saved.settings.items() if name not in config.resume_without}
    return saved._replace(rings=_fitted_rings(saved, config, fleet, num_rings), settings=settings)


def _fitted_rings(saved: State, config: AggregatorConfig, fleet: Fleet, num_rings: int) -> list[RingState]:
    def give_up(problem: str) -> None:
        """The next save to the same path would make the loss final."""
        if "replay" not in config.resume_without:
            raise OptionError(
                f"{problem} Resume with the options of the saved run, or pass resume_without=['replay'] to go on "
                "without the replay that does not fit."
            )

    rings = list(saved.rings)
    count = _count(rings)
    if count and not config.replay_proportion:
        give_up(f"resume_from holds {count} fragments of replay, but replay_proportion is 0.")
        rings = []

    length = fleet.spec.unroll_length
    other_lengths = {selection.unrolls.packed.layout.length for selection in _selections(rings)} - {length}
    if length and other_lengths:  # Unrolls of two lengths would make every batch flat.
        give_up(
            f"rollout_fragment_length is {length}, but resume_from holds replay in unrolls of {min(other_lengths)}."
        )
        rings = []

    policy_ids = {selection.unrolls.policy_id for selection in _selections(rings)}
    gone = sorted(policy_id for policy_id in policy_ids if policy_id is not None and not fleet.delivers(policy_id))
    if gone:
        give_up(
            f"resume_from holds replay of the policies {gone}, which are not among `policies`, or are frozen while "
            "deliver_frozen=False."
        )
        rings = [_without_policies(ring, gone) for ring in rings]

    count = _count(rings)
    rings = _shared_among(rings, num_rings)
    if count > config.replay_buffer_num_slots:
        slots = config.replay_buffer_num_slots
        give_up(f"resume_from holds {count} fragments of replay, but replay_buffer_num_slots is {slots}.")

    # Under the limit that the rings were filled under, a fragment that goes now was the next to go anyway.
    limit = config.replay_buffer_max_bytes
    is_tighter = limit is not None and (saved.replay_max_bytes is None or limit < saved.replay_max_bytes)
    if count and is_tighter and _count(_as_loaded(rings, config)) < _count(rings):
        give_up(f"resume_from holds {count} fragments of replay, but replay_buffer_max_bytes={limit} holds fewer.")
    return rings


def _count(rings: Sequence[RingState]) -> int:
    """A ring's kept fragments take slots too."""
    return sum(len(ring.fragments) + len(ring.kept) for ring in rings)


def _selections(rings: Sequence[RingState]) -> Iterator[Selection]:
    for ring in rings:
        for fragment in (*ring.fragments, *ring.kept):
            yield from fragment.selections


def _without_policies(ring: RingState, policy_ids: Sequence[str]) -> RingState:
    retired: dict[str | None, int] = dict.fromkeys(policy_ids, 0)
    rests = [without_retired(fragment, retired) for fragment in ring.fragments]
    return ring._replace(fragments=[rest for rest in rests if rest])


def _shared_among(rings: Sequence[RingState], count: int) -> list[RingState]:
    """The rings as they were, or their fragments dealt out anew if there were more or fewer."""
    if len(rings) == count:
        return list(rings)
    fragments = [fragment for ring in rings for fragment in ring.fragments]
    kept = [fragment for ring in rings for fragment in ring.kept]
    share = rings[0].share if rings else None
    kept_hands = deal(kept, count, to_each=bool(share))
    hands = deal(fragments, count, first=sum(map(len, kept_hands)))
    return [RingState(hand, kept_hand, share=share) for hand, kept_hand in zip(hands, kept_hands, strict=True)]


def _as_loaded(rings: Sequence[RingState], config: AggregatorConfig) -> list[RingState]:
    """What the stream's rings would hold of these."""
    loaded = []
    for index, ring in enumerate(rings):
        mixer = make_mixer(config, index, len(rings))
        assert mixer
        mixer.ring.load(ring)
        loaded.append(mixer.ring.state())
    return loaded
