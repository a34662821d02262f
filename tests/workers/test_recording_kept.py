"""`save()` and SIGTERM leave every delivered step in a finished file."""

import pytest

import headrace
from headrace.testing import CountingEnv

WAYS = {
    "inline": {"num_workers": 0},
    "channel": {"num_workers": 2},
    "tree over ray": {"num_workers": 2, "num_aggregation_workers": 1, "transport": "ray"},
}


def steps_in(batches):
    return {step for batch in batches for step in zip(batch["eps_id"].tolist(), batch["t"].tolist(), strict=True)}


@pytest.mark.parametrize("way", ["inline", *[pytest.param(way, marks=pytest.mark.slow) for way in list(WAYS)[1:]]])
def test_save_returns_once_every_delivered_step_is_in_a_file(request, tmp_path, way):
    if way != "inline":
        request.getfixturevalue("ray_cluster")
    with headrace.sample_stream(CountingEnv, output=tmp_path / "steps", **WAYS[way]) as stream:
        delivered = set()
        for _ in range(2):
            delivered |= steps_in(stream.next_batch() for _ in range(3))
            stream.save(tmp_path / "state")
            assert delivered <= steps_in(headrace.read_recording(tmp_path / "steps"))
    assert len(delivered) == 3000
