"""Fuzz targets for what passes between the processes of a stream."""

import json
import pickle
import socket
import struct

import numpy as np
from gymnasium import spaces

from headrace import HeadraceError
from headrace.aggregator import wire
from headrace.aggregator.serving.packing import Packer
from headrace.cluster.channel import Connection
from headrace.core import nest
from headrace.core.codec import codec
from headrace.core.codec.layout import layout_from_text
from headrace.core.errors import BatchError
from headrace.core.report import Report
from headrace.workers.inference.frames import DataFrame, ObsReader, read_frame
from tests.fuzz.mutations import NUMBERS, garble, mutate
from tests.replay.recordings.conftest import Steps
from tests.support import assert_same


def batches():
    stacks = Steps(num_envs=2).fragment(2)
    stacks["frames"] = np.arange(4 * 4 * 20_000).reshape(4, 4, -1).astype(np.uint8)
    return [Steps("nested").fragment(3), Steps("large image").fragment(3), stacks]


def payloads(folder):
    """A compressed chunk has a checksum. Raw bytes have none, so there only the shapes are certain."""
    seeds = [(packed := batch.pack(batch.unroll_length), codec.unpack([packed.whole])) for batch in batches()]

    def case(rng):
        packed, expected = rng.choice(seeds)
        chunked = [position for position, place in enumerate(packed.places) if not isinstance(place, int)]
        is_exact = False
        if chunked and rng.random() < 0.5:
            places = list(packed.places)
            spans = places[position := rng.choice(chunked)].copy()
            spans.flat[rng.randrange(spans.size)] = rng.choice([*NUMBERS[:-2], rng.randrange(len(packed.payload))])
            places[position] = spans
            packed = packed._replace(places=places)
        elif chunked and rng.random() < 0.5:  # The small, raw arrays come first.
            raw_size = min(int(packed.places[position].min()) for position in chunked)
            payload = packed.payload[:raw_size] + garble(rng, packed.payload[raw_size:])
            packed, is_exact = packed._replace(payload=payload), True
        else:
            packed = packed._replace(payload=garble(rng, packed.payload))
        found = codec.unpack([rng.choice([packed, codec.take(packed, [packed.whole[1:]])]).whole])
        assert_same(*(x if is_exact else nest.map_leaves(np.zeros_like, x) for x in (found, expected)))

    return case, BatchError


def layouts(folder):
    seeds = [batch.pack(batch.unroll_length).layout for batch in batches()]

    def case(rng):
        seed = rng.choice(seeds)
        garbled = garble(rng, seed.text.encode()).decode("latin-1")
        layout = layout_from_text(garbled if rng.random() < 0.3 else json.dumps(mutate(rng, json.loads(seed.text))))
        layout.difference(seed)
        assert len(nest.leaves(nest.unflatten(layout.structure, range(len(layout.leaves))))) == len(layout.leaves)

    return case, BatchError


def reports(folder):
    """The pickle is made anew: spoiling its bytes would test Python's parser, and could call anything."""
    seeds = [wire.dumps(Report([Packer("w", 3).pack(batch, 0)], ["w"], {"n": 1})) for batch in batches()]

    def case(rng):
        data = rng.choice(seeds)
        cut = data[: rng.randrange(len(data))]
        wire.loads(cut if rng.random() < 0.2 else pickle.dumps(mutate(rng, pickle.loads(data))))

    return case, BatchError


def channel_frames(folder):
    """However the bytes are cut up on their way, and wherever they stop, the whole messages come and no others."""

    def case(rng):
        sent = [rng.randbytes(rng.choice([0, 1, 7, 8, 9, 300, 65_528, 70_000])) for _ in range(rng.randrange(5))]
        data = b"".join(struct.pack("<Q", len(message)) + message for message in sent)
        stop = rng.choice([len(data), rng.randint(0, len(data))])
        ours, theirs = socket.socketpair()
        connection, found, place = Connection(ours), [], 0
        with ours, theirs:
            while place < stop:
                place += theirs.send(data[place : min(place + rng.choice([1, 3, 8, 5000, 66_000]), stop)])
                found += connection.receive()
        ends = np.cumsum([8 + len(message) for message in sent])
        assert list(map(bytes, found)) == sent[: np.count_nonzero(ends <= stop)]

    return case, ()


def inference_frames(folder):
    observations = spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Tuple([spaces.Discrete(3)]))
    reader, actions = ObsReader(observations), spaces.Discrete(2)
    data = {"obs": {"a": [[0.0, 1.0], [0.5, 0.5]], "b": ([0, 2],)}, "terminateds": [False, True], "dones": [0, 0]}
    data |= {"action_mask": [[1, 1], [0, 1]], "policy_id": ["p", "q"], "state": {"h": np.zeros((2, 3))}}
    data |= {"info": {"x": [1, 2], "_x": [True, False], "y": {"z": [3, 4]}}}

    def case(rng):
        parts = [data, rng.choice([{}, {"env_num": 2}])]
        place = rng.random() < 0.1
        parts[place] = mutate(rng, parts[place])
        inputs = read_frame(DataFrame("agent", *parts), reader, actions)
        columns = [inputs.obs, inputs.restarted, inputs.mask, inputs.state, inputs.policy_ids]
        assert all(len(leaf) == inputs.count for leaf in nest.leaves(columns) if leaf is not None), parts

    return case, HeadraceError


TARGETS = {target.__name__: target for target in (payloads, layouts, reports, channel_frames, inference_frames)}
