"""JAX starts threads that a later fork could deadlock on, so these checks share one process of their own."""

import json

import numpy as np
import pytest

from tests.support import run_script

pytestmark = pytest.mark.slow

SCRIPT = """
    import json, warnings
    import jax, jax.numpy as jnp, numpy as np
    from headrace import HeadraceError, gae, next_values, vtrace

    warnings.simplefilter("error")
    rng, found = np.random.default_rng(0), {}

    def rollout(estimator, steps):
        names = ["rewards", "values", "next_values"] + ["behaviour_logp", "target_logp"] * (estimator is vtrace)
        arrays = {name: rng.normal(size=(steps, 3)).astype(np.float32) for name in names}
        flags = {name: rng.random((steps, 3)) < 0.15 for name in ("terminateds", "truncateds")}
        return arrays | flags | {"valid": np.arange(steps)[:, None] < [steps, 4, 1]}

    def error(call):
        try:
            call()
        except HeadraceError as raised:
            return str(raised)

    for estimator in (gae, vtrace):
        own = found[estimator.__name__] = {"gaps": [], "kinds": []}
        for steps in (1, 9):
            given = rollout(estimator, steps) | {"gamma": 0.9} | ({"rho_bar": 2.0} if estimator is vtrace else {})
            results = [
                estimator(**jax.device_put(given)),
                jax.jit(estimator)(**given),
                jax.jit(lambda gamma: estimator(**given | {"gamma": gamma}))(0.9),
                jax.jit(lambda gamma: estimator(**given | {"gamma": gamma}))(np.full(given["values"].shape, 0.9)),
                jax.vmap(lambda rewards: estimator(**given | {"rewards": rewards}))(given["rewards"][None]),
            ]
            expected = np.ravel(estimator(**given))
            own["gaps"] += [float(np.abs(np.ravel(result) - expected).max()) for result in results]
            own["kinds"] += [[isinstance(x, jax.Array), x.dtype.name] for result in results for x in result]
        floats = {name: value for name, value in given.items() if np.asarray(value).dtype.kind == "f"}
        gradients = jax.grad(lambda floats: sum(estimator(**given | floats)).sum())(floats)
        own["gradient"] = any(gradient.any() for gradient in gradients.values())
        spoilt = given | {name: np.where(given["valid"], x, np.nan) for name, x in floats.items() if np.ndim(x)}
        spoilt["truncateds"] = given["truncateds"] | (np.arange(9)[:, None] == 4)
        wanted = np.stack(estimator(**given | {"truncateds": spoilt["truncateds"]}))
        spoilt["rewards"][5:] = np.nan
        gaps = np.abs(np.stack(jax.jit(estimator)(**spoilt)) - wanted)[:, :5]
        own["leak"] = float(gaps[:, given["valid"][:5]].max())
        sizes = [len(jax.make_jaxpr(estimator)(**rollout(estimator, steps)).eqns) for steps in (9, 2048)]
        own["growth"] = sizes[1] - sizes[0]
        own["errors"] = [
            error(lambda: estimator(**jax.device_put(given | {"gamma": 1.5}))),
            error(lambda: jax.jit(lambda values: estimator(**given | {"values": values, "gamma": 2}))(given["values"])),
            error(lambda: jax.jit(estimator)(**given | {"rewards": given["rewards"][:, :1]})),
            error(lambda: jax.jit(estimator)(**given | {"gamma": np.ones(3)})),
        ]
        own["dtypes"] = [estimator(**given | {"values": jnp.asarray(given["values"], "bfloat16")})[0].dtype.name]
        wide = given | {"values": given["values"].astype(np.float64)}
        own["dtypes"].append(jax.jit(lambda x: estimator(**wide | {"rewards": x}))(given["rewards"])[0].dtype.name)
        with jax.enable_x64():
            own["dtypes"].append(jax.jit(estimator)(**wide)[0].dtype.name)

    values, last = jnp.arange(4.0).reshape(2, 2), jnp.array([8.0, 9.0])
    padded = jnp.array([7.0, 6.0]), (np.array([0, 2]), np.array([1, 0]))
    found["next_values"] = [
        next_values(values, last, [7.0], (np.array([0]), np.array([1]))).tolist(),
        jax.jit(next_values)(values, last, *padded).tolist(),
    ]
    found["outside"] = [
        error(lambda: next_values(values, last, *jax.device_put(padded))),
        error(lambda: jax.jit(lambda values: next_values(values, last, *padded))(values)),
    ]
    print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return json.loads(run_script(tmp_path_factory.mktemp("jax"), SCRIPT))


@pytest.fixture(params=["gae", "vtrace"])
def estimator(found, request):
    return found[request.param]


def test_jax_gives_numpys_results_eagerly_and_under_jit_and_vmap(estimator):
    np.testing.assert_array_less(estimator["gaps"], 1e-5)
    assert estimator["kinds"] == [[True, "float32"]] * 20


def test_nan_in_padding_or_in_the_next_episode_changes_no_target(estimator):
    assert estimator["leak"] < 1e-5


def test_no_gradient_flows_through_the_targets(estimator):
    assert estimator["gradient"] is False


def test_the_compiled_program_does_not_grow_with_the_unroll(estimator):
    assert estimator["growth"] == 0


def test_the_precision_is_single_unless_jax_has_64_bits_and_the_values_use_them(estimator):
    assert estimator["dtypes"] == ["float32", "float32", "float64"]


def test_concrete_numbers_and_all_shapes_are_checked(estimator):
    beginnings = ["gamma must be between", "gamma must be between", "rewards has shape [9, 1]", "gamma has shape [3]"]
    assert [error[: len(start)] for error, start in zip(estimator["errors"], beginnings, strict=True)] == beginnings


def test_next_values_skips_traced_padding_and_refuses_a_concrete_index_that_is_outside(found):
    assert found["next_values"] == [[[2, 7], [8, 9]]] * 2
    assert all("final_index does not fit" in error for error in found["outside"])
