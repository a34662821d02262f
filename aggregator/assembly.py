"""Chooses the items of each train batch. No Ray, no threads, no clock."""

import math
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from headrace.aggregator.config import AggregatorConfig
from headrace.core.codec.items import Items, fresh_steps
from headrace.core.codec.layout import Layout
from headrace.core.errors import OptionError, WorkerError
from headrace.replay.mixer import ReplayMixer
from headrace.replay.ring import ReplayRing, RingState

_FRAGMENTS_REMEMBERED = 200


@dataclass(eq=False, slots=True)
class _Arrival:
    """A fresh fragment, from when it comes in until the last batch that holds any of it is delivered."""

    fragment: Items
    waiting: list[Items]
    """Its pieces that are neither in a plan nor dropped."""
    num_planned: int = 0
    """How many of its pieces are in plans, delivered ones included."""
    dropped: list[bool] = field(default_factory=list)
    """Marks its items that must stay out of replay. It is empty while there are none."""

    def mark_dropped(self, piece: Items) -> None:
        self.dropped = self.dropped or [False] * self.fragment.stop
        self.dropped[piece.start : piece.stop] = [True] * (piece.stop - piece.start)


@dataclass(eq=False, slots=True)
class Plan:
    """The items of one train batch, and all that it takes to undo their choice."""

    owed_before: float
    """The replayed steps that the mixer owed when this plan began."""
    items: list[Items] = field(default_factory=list)
    steps: int = 0
    rows: int = 0
    """Padding included. They are counted only under `max_train_batch_size`, the *ceiling*."""
    is_at_ceiling: bool = False
    num_fragments: int = 0
    """The fresh fragments of which this is the first batch to hold any."""
    usual_fresh_steps: int = 0
    """The fresh steps that it held when it was first full, before a lag bound made it grow."""
    fresh: list[tuple[_Arrival, Items]] = field(default_factory=list)
    """Its fresh pieces, each with the arrival that it came from."""
    used_up: list[tuple[_Arrival, Items | None, list[Items]]] = field(default_factory=list)
    """Each arrival that was used up during the plan, with what entered the ring and what that pushed out."""

    def has_older_than(self, version: int) -> bool:
        return any(piece.older_than(version) for piece in self.items)

    def newest_version(self) -> int:
        """The highest version at which any of its fresh items was begun."""
        return max((max(piece.oldest[piece.start : piece.stop]) for _, piece in self.fresh), default=0)


class SizeFairShuffle:
    """Orders the items that compete for the last batch that may hold them, so that every size has the same chance.

    A plain shuffle would favour large items: a batch is full at a number of steps, and what stands before a large item
    is on average smaller than what stands before a small one. So a size that was taken less often moves forward.
    """

    def __init__(self, generator: random.Random) -> None:
        self._random = generator
        self._offered: Counter[int] = Counter()
        self._taken: Counter[int] = Counter()

    def order(self, sizes: Sequence[int]) -> list[int]:
        """The indices of these items, in the order in which to take them. Call `note_taken` for each one taken."""
        self._offered.update(sizes)
        places = list(range(len(sizes)))
        self._random.shuffle(places)
        taken = self._taken.copy()
        shares = {}
        for place in places:
            size = sizes[place]
            shares[place] = (taken[size] + self._random.random()) / self._offered[size]
            taken[size] += 1
        return sorted(places, key=shares.__getitem__)

    def note_taken(self, size: int) -> None:
        self._taken[size] += 1


class Assembler:
    """Plans batches from fragments, in order of arrival. A *piece* is a run of one fragment's items.

    An item is planned or dropped whole. A fragment enters the ring once none of it is waiting, without its dropped
    items. Plans are delivered in order or undone newest first, ring included, so nothing is replayed before it was
    fresh.

    `on_drop` gets the items that are dropped, and whether that is for their age.
    """

    def __init__(self, config: AggregatorConfig, on_drop: Callable[[Items, bool], None]) -> None:
        self.layouts: dict[str | None, Layout] = {}
        """Each policy's first fresh layout. All batches get its order of keys, which a stored fragment may lack."""
        self.is_ragged = False
        """Whether sequences of any length have come, so that none is cut into unrolls."""
        self.waiting_steps = 0
        """The fresh steps that are in no plan."""
        self._size = config.train_batch_size
        """The steps at which a plan is full. Under a ceiling and a lag bound it follows `_largest_lately`."""
        self._config = config
        self._largest_lately: deque[int] = deque(maxlen=_FRAGMENTS_REMEMBERED)
        """The rows of each recent fragment's largest item."""
        self._unroll_lengths: dict[str | None, int | None] = {}
        self._ceiling = config.max_train_batch_size
        self._mixer = make_mixer(config)
        self._proportion = config.replay_proportion
        self._on_drop = on_drop
        self._random = random.Random(config.seed)
        self._fair_shuffle = SizeFairShuffle(self._random)
        self._has_dropped_stale = False
        self._oldest_allowed = 0
        self._retired_serials: dict[str | None, int] = {}
        """By policy, the highest serial whose rows are no longer wanted. `LeagueFacts` explains serials."""
        self._first_layouts: dict[str | None, tuple[Layout, str]] = {}
        """By policy, the layout that all others must match, and where it came from."""
        self._arrivals: deque[_Arrival] = deque()
        self._open = Plan(0.0)
        """The plan that is being filled."""

    @property
    def fresh_steps(self) -> int:
        """The fresh steps that are waiting, or in the open plan."""
        return self.waiting_steps + fresh_steps(self._open.items)

    @property
    def fresh_steps_needed(self) -> int:
        """About how many fresh steps the open plan lacks."""
        return 0 if self._is_full() else math.ceil((self._size - self._open.steps) / (1 + self._proportion))

    @property
    def replay_bytes(self) -> int:
        return self._mixer.ring.nbytes if self._mixer else 0

    # Admission

    def would_become_ragged(self, fragment: Items) -> bool:
        """Whether this is the first fragment without the stream's unrolls. If so, call `stop_cutting` before `add`."""
        if self.is_ragged:
            return False
        for policy in fragment.policies:
            length = policy.packed.unroll_length
            if length is None or self._unroll_lengths.setdefault(policy.policy_id, length) != length:
                return True
        return False

    def add(self, fragment: Items) -> None:
        self._check_columns(fragment, is_stored=False)
        if self.is_ragged and fragment.was_cut:
            fragment = fragment.uncut()
        if self._ceiling is not None:
            self._check_size(fragment)
            if self.is_ragged and self._config.max_policy_lag is not None:
                self._leave_room_for(fragment, self._ceiling)
        arrival = _Arrival(fragment, [fragment])
        self._arrivals.append(arrival)
        self.waiting_steps += fragment.steps
        if self._retired_serials or self._oldest_allowed > 0:
            self._drop_unwanted(arrival)

    def _check_columns(self, fragment: Items, is_stored: bool, source: str | None = None) -> None:
        """Refuses a fragment whose columns differ from those seen before."""
        source = source or fragment.source
        for policy in fragment.policies:
            layout = policy.packed.layout
            first = self._first_layouts.get(policy.policy_id)
            if first and layout is first[0]:
                continue
            if policy.serial <= self._retired_serials.get(policy.policy_id, -1):  # These rows will be dropped.
                continue
            if self._first_layouts and (policy.policy_id is None) != (None in self._first_layouts):
                raise WorkerError(f"{source} mixes single-agent and multi-agent fragments into one stream.")
            first = self._first_layouts.setdefault(policy.policy_id, (layout, source))
            if problem := layout.difference(first[0]):
                raise WorkerError(f"A fragment from {source} does not match one from {first[1]}: {problem}.")
            if not is_stored and self.layouts.setdefault(policy.policy_id, layout) is layout:
                self._first_layouts[policy.policy_id] = layout, source

    def _check_size(self, fragment: Items, source: str | None = None) -> None:
        if self._ceiling is None or fragment.rows <= self._ceiling:
            return
        largest = max(item.rows for item in fragment.singly())
        if largest > self._ceiling:
            raise OptionError(
                f"{source or fragment.source} gave {largest} rows that must stay together, as an episode, a group, a "
                f"team or an unroll does, and max_train_batch_size is {self._ceiling}. Raise it, or shorten them."
            )

    def _leave_room_for(self, fragment: Items, ceiling: int) -> None:
        """Makes a plan end while the largest recent item would still fit under the ceiling.

        What a plan leaves over may be dropped, and ending only at an item that does not fit would leave over long
        items more often than short ones.
        """
        self._largest_lately.append(max(item.rows for item in fragment.singly()))
        self._size = min(self._config.train_batch_size, ceiling - max(self._largest_lately) + 1)

    def _drop_unwanted(self, arrival: _Arrival) -> None:
        if self._retired_serials:
            self._drop_marked(arrival, lambda piece: piece.retired(self._retired_serials), for_age=False)
        if self._oldest_allowed > 0:
            self._drop_marked(arrival, lambda piece: piece.older_than(self._oldest_allowed), for_age=True)

    def _drop_marked(self, arrival: _Arrival, marks_of: Callable[[Items], list[bool] | None], for_age: bool) -> None:
        for piece in _split_off(arrival, marks_of):
            del arrival.waiting[_place_of(piece, arrival)]
            arrival.mark_dropped(piece)
            self.waiting_steps -= piece.steps
            self._has_dropped_stale |= for_age
            self._on_drop(piece, for_age)

    # Planning

    def fill(self) -> Plan | None:
        """The open plan once it is full, or None until more has arrived. It stays open until `finish`."""
        while not self._is_full():
            if self._mixer:
                self._replay_what_is_owed(self._size)
                if self._is_full():
                    break
            self._store_used_up()
            if not self._arrivals:
                return None
            arrival = self._arrivals[0]
            steps = self._size - self._open.steps
            if self._mixer:
                steps = min(steps, self._mixer.fresh_steps_until_owed())
            if self._has_dropped_stale and not arrival.num_planned and arrival.waiting[0].steps > steps:
                self._begin_anywhere(arrival)
            piece = arrival.waiting[0]
            self._take(arrival, piece, piece.stop_reaching(steps))
        self._open.usual_fresh_steps = self._open.usual_fresh_steps or fresh_steps(self._open.items)
        return self._open

    def _is_full(self) -> bool:
        return self._open.steps >= self._size or self._open.is_at_ceiling

    def _store_used_up(self) -> None:
        """Moves the oldest arrivals into the ring, up to the first that still has a piece waiting."""
        while self._arrivals and not self._arrivals[0].waiting:
            arrival = self._arrivals.popleft()
            stored = None
            pushed_out = []
            if self._mixer:
                stored = arrival.fragment.for_replay(arrival.dropped)
                if stored and self.is_ragged:
                    stored = self._uncut_if_it_fits(stored)
                if stored:
                    pushed_out = self._mixer.ring.add(stored)
            # An arrival that was dropped whole is forgotten, or a plan could collect any number of them.
            if arrival.num_planned:
                self._open.used_up.append((arrival, stored, pushed_out))

    def _begin_anywhere(self, arrival: _Arrival) -> None:
        """Starts a fragment at a random item. Its last items are the likeliest to grow too old, and must not always
        be those of the same envs.
        """
        piece = arrival.waiting[0]
        start = self._random.randrange(piece.start, piece.stop)
        if start > piece.start:
            arrival.waiting[:1] = [piece.between(start, piece.stop), piece.between(piece.start, start)]

    def _replay_what_is_owed(self, size: float) -> None:
        """Plans the replayed items that the mixer owes, until the plan has `size` steps or is at the ceiling."""
        mixer = self._mixer
        plan = self._open
        while mixer and plan.steps < size and not plan.is_at_ceiling:
            item = mixer.item_owed()
            if item is None:
                return
            if self._ceiling is not None and plan.rows + item.rows > self._ceiling:
                plan.is_at_ceiling = True
            else:
                mixer.note_replayed(self._append(item))

    def _take(self, arrival: _Arrival, piece: Items, stop: int) -> None:
        """Plans the items of a waiting piece up to `stop`, as far as they fit under the ceiling."""
        plan = self._open
        if self._ceiling is not None:
            stop_that_fits = piece.stop_within(self._ceiling - plan.rows)
            plan.is_at_ceiling = stop_that_fits < stop
            stop = min(stop, stop_that_fits)
            if stop == piece.start:
                return
        place = 0 if piece is arrival.waiting[0] else _place_of(piece, arrival)
        if stop == piece.stop:
            del arrival.waiting[place]
        else:
            arrival.waiting[place] = piece.between(stop, piece.stop)
            piece = piece.between(piece.start, stop)
        plan.fresh.append((arrival, piece))
        if not arrival.num_planned:
            plan.num_fragments += 1
        arrival.num_planned += 1
        steps = self._append(piece)
        self.waiting_steps -= steps
        if self._mixer:
            self._mixer.note_fresh(steps)

    def _append(self, piece: Items) -> int:
        """Adds the piece to the open plan, and returns its steps."""
        steps = piece.steps
        self._open.items.append(piece)
        self._open.steps += steps
        if self._ceiling is not None:
            self._open.rows += piece.rows
        return steps

    def make_room_for_older_than(self, version: int) -> None:
        """Plans the full, open batch again with the items from before `version` first. The next is too late for them.

        A batch of unrolls keeps its size. Any other grows to hold them all, up to the ceiling. If they cannot all
        fit, they are taken in random order, so that neither an item's place nor its length decides.
        """
        if self._has_waiting_older_than(version):
            self._empty_open_plan()
            self._take_older_than(version)
            self.fill()

    def put_oldest_first(self) -> Plan | None:
        """Plans the full, open batch again if it has passed over an item of a lower version. Returns as `fill` does."""
        if self._has_waiting_older_than(self._open.newest_version()):
            self._empty_open_plan()
            pieces = [piece for arrival in self._arrivals for piece in arrival.waiting]
            versions = {oldest for piece in pieces for oldest in piece.oldest[piece.start : piece.stop]}
            for version in sorted(versions):
                if not self._is_full():
                    self._take_older_than(version + 1)
        return self.fill()

    def _has_waiting_older_than(self, version: int) -> bool:
        return any(piece.older_than(version) for arrival in self._arrivals for piece in arrival.waiting)

    def _empty_open_plan(self) -> None:
        usual_fresh_steps = self._open.usual_fresh_steps
        self.undo([])
        self._open.usual_fresh_steps = usual_fresh_steps
        self._store_used_up()

    def _take_older_than(self, version: int) -> None:
        urgent = [
            (arrival, piece)
            for arrival in self._arrivals
            for piece in _split_off(arrival, lambda piece: piece.older_than(version))
        ]
        room: float = self._size - self._open.steps
        if self.is_ragged:
            room = math.inf if self._ceiling is None else self._ceiling - max(self._largest_lately, default=0)
        if sum(piece.rows for _, piece in urgent) * (1 + self._proportion) > room:
            self._take_at_random(urgent, room)
        else:
            for arrival, piece in urgent:
                self._take_urgent(arrival, piece)

    def _take_at_random(self, urgent: Sequence[tuple[_Arrival, Items]], room: float) -> None:
        """Takes single items until the plan is full or, for sequences of any length, has more rows than `room`."""
        singles = []
        for arrival, piece in urgent:
            place = _place_of(piece, arrival)
            items = list(piece.singly())
            arrival.waiting[place : place + 1] = items
            singles += [(arrival, item) for item in items]
        for place in self._fair_shuffle.order([item.steps for _, item in singles]):
            if self.is_ragged and self._open.fresh and self._open.rows > room:
                self._open.is_at_ceiling = True
                return
            arrival, item = singles[place]
            self._take_urgent(arrival, item)
            if self._open.items and self._open.items[-1] is item:
                self._fair_shuffle.note_taken(item.steps)

    def _take_urgent(self, arrival: _Arrival, piece: Items) -> None:
        size = math.inf if self.is_ragged else self._size
        self._replay_what_is_owed(size)
        if self._open.steps < size and not self._open.is_at_ceiling:
            stop = piece.stop if self.is_ragged else piece.stop_reaching(self._size - self._open.steps)
            self._take(arrival, piece, stop)

    def finish(self) -> Plan:
        """Ends the open plan."""
        plan = self._open
        self._open = Plan(self._mixer.owed if self._mixer else 0.0)
        return plan

    # Changes. The caller must first undo the finished plans that a change concerns.

    def undo(self, plans: Iterable[Plan], drop_first: bool = False) -> None:
        """Undoes the open plan and the newest finished ones, given oldest first.

        With `drop_first`, the fresh items of the first do not wait again. The caller counts them as dropped.
        """
        undone = [*plans, self._open]
        for plan in reversed(undone):
            self.take_out_of_ring(plan)
            for arrival, piece in reversed(plan.fresh):
                if drop_first and plan is undone[0]:
                    arrival.mark_dropped(piece)
                    continue
                arrival.waiting.insert(0, piece)
                arrival.num_planned -= 1
                self.waiting_steps += piece.steps
        if self._mixer:
            self._mixer.rewind(undone[0].owed_before)
        self.finish()
        for arrival in self._arrivals:
            self._drop_unwanted(arrival)

    def take_out_of_ring(self, plan: Plan) -> None:
        """Undoes only what the plan did to the ring, once all later plans are undone. The next plan does it again."""
        for arrival, stored, pushed_out in reversed(plan.used_up):
            self._arrivals.appendleft(arrival)
            if self._mixer and stored:
                self._mixer.ring.undo_add(pushed_out)
        plan.used_up.clear()

    def drop_older_than(self, version: int) -> None:
        """From now on no fresh item has a row from before that version."""
        self._oldest_allowed = version
        if self._open.has_older_than(version):
            self.undo([])
        for arrival in self._arrivals:
            self._drop_unwanted(arrival)

    def retire(self, policy_id: str, serial: int) -> None:
        """From now on no item, fresh or replayed, has rows of the policy up to that serial."""
        self._retired_serials[policy_id] = serial
        self.undo([])
        # The next policy of that id may have other columns.
        self._first_layouts.pop(policy_id, None)
        self.layouts.pop(policy_id, None)
        for arrival in self._arrivals:  # The policy's items that were already delivered must stay out of the ring too.
            for is_retired, piece in arrival.fragment.runs(arrival.fragment.retired(self._retired_serials) or ()):
                if is_retired:
                    arrival.mark_dropped(piece)
        if self._mixer:
            self._mixer.pause()
            if any(fragment.retired(self._retired_serials) for fragment in self._mixer.ring.state().fragments):
                self._mixer.ring.rewrite(lambda stored: stored.for_replay(stored.retired(self._retired_serials) or ()))

    def stop_cutting(self) -> None:
        """Makes one item again of each fragment that was cut into unrolls, unless a part of it has gone already."""
        self.undo([])
        self.is_ragged = True
        for arrival in self._arrivals:
            if arrival.fragment.was_cut and not (arrival.num_planned or arrival.dropped):
                whole = arrival.fragment.uncut()
                self._check_size(whole)
                arrival.fragment = whole
                arrival.waiting = [whole]
        if self._mixer and any(fragment.was_cut for fragment in self._mixer.ring.state().fragments):
            self._mixer.ring.rewrite(self._uncut_if_it_fits)

    def _uncut_if_it_fits(self, stored: Items) -> Items | None:
        if not stored.was_cut:
            return stored
        return stored.uncut() if self._ceiling is None or stored.rows <= self._ceiling else None

    # The ring

    def load_replay(self, state: RingState, source: str) -> None:
        assert self._mixer
        for fragment in (*state.kept, *state.fragments):
            self._check_columns(fragment, True, source)
            self._check_size(fragment, source)
        self.undo([])
        self._mixer.ring.load(state)
        if self.is_ragged or not all(fragment.has_unrolls for fragment in state.fragments):
            self.stop_cutting()

    def replay_state(self, undelivered: Iterable[Plan]) -> RingState | None:
        """The ring without the fragments that are yet to be delivered, which a resumed stream has dropped."""
        if self._mixer is None:
            return None
        plans = [*undelivered, self._open]
        on_their_way = {arrival for plan in plans for arrival, _ in plan.fresh}
        stored_early = set()
        fragments: list[Items] = []
        for plan in plans:
            for arrival, stored, pushed_out in plan.used_up:
                fragments += pushed_out  # Fragments that the plan pushed out take the slots of those that are left out.
                if arrival in on_their_way:
                    stored_early.add(id(stored))
        state = self._mixer.ring.state()
        fragments = [fragment for fragment in (*fragments, *state.fragments) if id(fragment) not in stored_early]
        surplus = max(len(fragments) - len(state.fragments), 0)
        return state._replace(fragments=fragments[surplus:])


def _place_of(piece: Items, arrival: _Arrival) -> int:
    for place, waiting in enumerate(arrival.waiting):
        if waiting is piece:
            return place
    raise LookupError("The piece is not waiting.")


def _split_off(arrival: _Arrival, marks_of: Callable[[Items], list[bool] | None]) -> list[Items]:
    """Cuts the waiting pieces so that marked items have pieces of their own, and returns those."""
    pieces, marked = [], []
    for piece in arrival.waiting:
        marks = marks_of(piece)
        for is_marked, run in piece.runs(marks) if marks else [(False, piece)]:
            pieces.append(run)
            if is_marked:
                marked.append(run)
    arrival.waiting = pieces
    return marked


def make_mixer(config: AggregatorConfig) -> ReplayMixer | None:
    """None if nothing is replayed."""
    if not config.replay_proportion:
        return None
    seed = None if config.seed is None else f"{config.seed}/0"
    ring = ReplayRing(config.replay_buffer_num_slots, config.replay_buffer_max_bytes, seed)
    return ReplayMixer(ring, config.replay_proportion, config.train_batch_size)
