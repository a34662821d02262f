"""How the relay updates and replaces an actor, on a clock that the tests set."""

import math

import pytest
import ray

from headrace import WorkerError
from headrace.weights.relay import ActorName, Health, Keeper, Limits, Recipient
from headrace.weights.snapshot import MemoryChannel, Snapshotter

DIED = ray.exceptions.RayActorError(error_msg="no memory")


class Rig:
    def __init__(self, **limits):
        self.now = 0
        self.killed = []
        self.sent = []
        self.given_up = []
        self.shortage = None
        self.weights = MemoryChannel()
        recipient = Recipient(
            ActorName("", "server"),
            launch=lambda life: f"life {life}",
            update=self.update,
            find_room=lambda is_slow: self.shortage,
            give_up=lambda life, error: self.given_up.append(life),
        )
        self.keeper = Keeper(recipient, Limits(60, 300, **limits), lambda: self.now, self.killed.append)

    def update(self, actor, snapshot, version):
        self.sent.append((actor, snapshot and [name for _, name in snapshot.parts]))
        return "a call"

    def publish(self, name):
        self.weights.publish(Snapshotter().take({("weights", name): 0}, self.weights.version + 1))

    def after(self, seconds, reply=None):
        self.now += seconds
        self.keeper.send(self.weights)
        if isinstance(reply, Health):
            self.keeper.note_reply(reply)
        elif reply:
            self.keeper.note_error(reply)
        self.keeper.check_deadlines()


def test_an_actor_gets_only_the_parts_that_it_lacks_and_its_replacement_gets_all(caplog):
    rig = Rig()
    rig.after(0, Health())
    for name in "ab":
        rig.publish(name)
        rig.after(0, Health())
    rig.after(1, DIED)
    rig.after(1, Health())
    rig.after(0, Health())
    assert rig.sent == [
        *[("life 0", parts) for parts in (None, ["a"], ["b"], None)],
        *[("life 1", parts) for parts in (None, ["a", "b"])],
    ]
    assert rig.killed == ["life 0"]
    assert caplog.messages == ["Restart 1 of 5 in 0.1 s: server died (no memory)."]


@pytest.mark.parametrize("limit", [0, 2, 5])
def test_an_actor_that_keeps_dying_before_it_serves_is_given_up(limit):
    rig = Rig(max_restarts=limit)
    for _ in range(limit):
        rig.after(10, Health(has_served=False))
        rig.after(1, DIED)
    with pytest.raises(WorkerError, match=f"(?s)no memory.*used up its {limit} restarts"):
        rig.after(10, DIED)
    assert rig.given_up == [limit + 1]


def test_the_faults_of_an_actor_that_serves_in_between_never_add_up():
    rig = Rig()
    for _ in range(20):
        rig.after(1, Health())
        rig.after(1, DIED)
    assert len(rig.killed) == 20


def test_silence_counts_only_once_an_actor_is_ready():
    rig = Rig()
    rig.after(90)
    rig.after(0, Health(is_ready=False))
    rig.after(90)
    rig.after(0, Health())
    rig.after(59)
    assert not rig.killed
    rig.after(2)
    assert rig.killed == ["life 0"]


def test_an_actor_that_replies_is_replaced_if_one_pass_never_ends():
    rig = Rig()
    for began_at in range(10):
        rig.after(50, Health(busy_since=began_at))
    rig.after(50, Health(busy_since=9))
    assert not rig.killed
    rig.after(50, Health(busy_since=9))
    assert rig.killed == ["life 0"]


def test_missing_resources_are_named_in_one_warning_and_then_in_the_error(caplog):
    rig = Rig(shortage_s=100)
    rig.shortage = "it needs 1 GPU"
    rig.after(5)
    rig.after(5)
    assert caplog.messages == ["server cannot start: it needs 1 GPU."]
    with pytest.raises(WorkerError, match="it needs 1 GPU"):
        rig.after(100)


def test_only_an_actor_that_waits_for_resources_is_started_again_after_the_start_timeout():
    rig = Rig(shortage_s=math.inf)
    rig.shortage = "it needs 1 GPU"
    rig.after(301)
    rig.shortage = None
    rig.after(1)
    assert rig.sent[-1] == ("life 1", None)
    with pytest.raises(WorkerError, match="did not start in 300 s"):
        rig.after(301)
