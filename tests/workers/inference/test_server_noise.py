"""A server draws noise of its own."""

import numpy as np
import pytest

import headrace


class SeedsItsProcess(headrace.RandomPolicy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        np.random.seed(0)

    def compute_actions(self, obs, state=(), **options):
        actions, state, extras = super().compute_actions(obs, state, **options)
        return actions, state, {**extras, "noise": np.random.random(len(actions))}


@pytest.mark.slow
def test_a_constructor_that_seeds_the_process_gives_no_two_servers_the_same_noise(ray_cluster):
    with headrace.sample_stream("CartPole-v1", SeedsItsProcess, num_workers=1, inference="central") as stream:
        noise = stream.next_batch(timeout=120)["noise"]
    assert not np.isin(noise.astype(np.float32)[:20], np.random.RandomState(0).random(1000).astype(np.float32)).any()
