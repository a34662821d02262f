"""A stream inside a Ray Tune trial."""

import pytest

import headrace

pytestmark = [pytest.mark.interop, pytest.mark.usefixtures("ray_cluster")]


def test_a_trial_samples_on_the_bundles_that_it_reserved_and_says_when_it_has_none(tmp_path):
    from ray import tune

    def trial(config):
        with headrace.sample_stream("CartPole-v1", num_workers=config["workers"], num_cpus=7) as stream:
            tune.report({"steps": stream.next_batch(timeout=120).count})

    reserving = tune.with_resources(trial, tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 7}, {"CPU": 7}]))
    space, run = {"workers": tune.grid_search([2, 3])}, tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    results = {
        result.config["workers"]: result for result in tune.Tuner(reserving, param_space=space, run_config=run).fit()
    }
    assert results[2].metrics["steps"] == 500
    assert "PlacementGroupFactory" in str(results[3].error)
