"""Absurd sizes are refused before any memory is spent on them."""

import sys

import pytest

from tests.support import run_script


@pytest.mark.skipif(sys.platform != "linux", reason="It needs /proc, and an RLIMIT_AS that is enforced.")
def test_absurd_sizes_are_refused_under_a_memory_cap_and_before_ray_starts(tmp_path):
    program = """
        import resource, sys
        from functools import partial
        from pathlib import Path
        from headrace import OptionError, ReplayBuffer, RolloutWorker, sample_stream

        worker, buffer = RolloutWorker("CartPole-v1"), ReplayBuffer(100)
        buffer.add(worker.sample())
        stream = partial(sample_stream, "CartPole-v1")
        calls = [
            partial(stream, num_workers=10**6),
            partial(stream, num_aggregation_workers=10**6),
            partial(stream, inference="central", num_inference_servers=10**6),
            partial(stream, num_envs_per_worker=10**9),
            partial(stream, num_workers=10**4, num_envs_per_worker=10**5),
            partial(stream, rollout_fragment_length=10**12),
            partial(stream, num_envs_per_worker=10**5, rollout_fragment_length=10**6),
            partial(stream, fragments_per_request=10**9),
            partial(stream, fragments_per_request=10**4, rollout_fragment_length=10**6),
            partial(stream, max_sample_requests_in_flight_per_worker=10**9),
            partial(stream, train_batch_size=10**12),
            partial(worker.sample, num_timesteps=10**12),
            partial(buffer.sample, 10**12),
        ]
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, in_use + 2**29))
        for call in calls:
            try:
                call()
            except OptionError as error:
                assert "at most" in str(error) or "limit" in str(error), error
                print("refused")
        assert "ray" not in sys.modules
    """
    assert run_script(tmp_path, program).split() == ["refused"] * 13
