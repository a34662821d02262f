import random

from headrace.core.interfaces import Part, Snapshot
from headrace.weights.snapshot import MemoryChannel


def test_a_channel_gives_exactly_the_parts_that_changed_after_a_version():
    rng = random.Random(0)
    channel = MemoryChannel()
    newest = {}
    for version in range(60):
        mentioned = rng.sample([("weights", name) for name in "abcdef"], 3)
        newest |= {key: Part(version, None) for key in mentioned if key not in newest or rng.random() < 0.5}
        channel.publish(Snapshot(version, {key: newest[key] for key in mentioned}))
        for known in range(-1, version):
            lacking = {key: part for key, part in newest.items() if part.changed_at > known}
            assert channel.newer_than(known) == (version, lacking)
        assert channel.newer_than(version) is None
