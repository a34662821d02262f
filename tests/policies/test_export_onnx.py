"""An exported file acts as `compute_batch_actions` does, with ONNX Runtime alone."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from torch import distributions as td
from torch import nn

import headrace
from headrace import HeadraceError, MLPPolicy, RandomPolicy, TorchPolicy, connectors
from headrace.core import nest
from headrace.policies import worker_specs
from headrace.policies.torch.compiling.onnx_network import import_runtime
from tests.policies.networks import AutoRegressive, Headed, Squashed

pytestmark = pytest.mark.slow

VECTOR = Box(0, 9, (3,))
ROWS = 50


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.core, self.start = nn.GRUCell(10, 4), nn.Parameter(torch.ones(4))

    def initial_state(self, rows):
        return self.start.expand(rows, -1)

    def forward(self, obs, state):
        state = self.core(obs.view(len(obs), -1), state)
        return state[:, :2], None, state


def behind_every_connector():
    listed = [connectors.NormalizeObservations(), connectors.PreviousActionAndReward(), connectors.StackFrames(2)]
    config = {"connectors": [*listed, connectors.RescaleActions(-0.2, 0.2)]}
    return TorchPolicy(VECTOR, Box(3, 5, (1,)), config, module=Remembering())


def mlp_with_a_mask_in_its_observation():
    space = Dict(x=VECTOR, room=Tuple([MultiDiscrete([2, 3], start=[1, 4])]), action_mask=MultiBinary(5))
    return MLPPolicy(space, MultiDiscrete([2, 3], start=[0, 7]), {"connectors": [connectors.NormalizeObservations()]})


def nested_with_own_distributions():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.force, self.pair = Squashed(), AutoRegressive()

        def forward(self, obs):
            return {"force": self.force(obs / 9), "pair": self.pair(obs), "on": td.Bernoulli(logits=obs[:, :2] - 4)}

    actions = Dict(force=Box(-2, 2, (1,)), pair=Tuple([Discrete(3), Discrete(3)]), on=MultiBinary(2))
    return TorchPolicy(VECTOR, actions, module=Both())


def by_name(name, value):
    leaves, structure = nest.flatten(value)
    return {".".join(map(str, (name, *path))): leaf for path, leaf in zip(nest.paths(structure), leaves, strict=True)}


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (behind_every_connector, {"obs", "state", "rewards"}),
        (mlp_with_a_mask_in_its_observation, {"obs.x", "obs.room.0", "obs.action_mask"}),
        (nested_with_own_distributions, {"obs", "action_mask.on", "action_mask.pair.0", "action_mask.pair.1"}),
    ],
)
def test_the_file_chooses_the_policys_likeliest_actions(tmp_path, make, inputs):
    torch.manual_seed(0)
    policy, rng = make(), np.random.default_rng(0)
    space = policy.connectors.env_spaces[0] if policy.connectors else VECTOR
    observations = RandomPolicy(space, space, {"seed": 0})
    if policy.connectors:
        policy.connectors.begin(observations.compute_actions(np.zeros(ROWS)).actions, ROWS, learn=True)
    has_mask = "action_mask.on" in inputs
    headrace.export_onnx(policy, tmp_path / "policy.onnx", mask_input=has_mask)
    assert [file.name for file in tmp_path.iterdir()] == ["policy.onnx"]
    session = import_runtime().InferenceSession(tmp_path / "policy.onnx")
    shapes = {each.name: each.shape for each in session.get_inputs()}
    assert shapes.keys() == inputs
    state = None
    vector = np.zeros((ROWS, shapes.get("state", (0, 0))[1]), np.float32)
    for _ in range(6):
        obs = observations.compute_actions(np.zeros(ROWS)).actions
        rewards, starts = rng.normal(size=ROWS).astype(np.float32), rng.random(ROWS) < 0.3
        mask = {"on": rng.random((ROWS, 4)) < 0.7, "pair": tuple(rng.random((2, ROWS, 3)) < 0.7)} if has_mask else None
        actions, state, _ = headrace.compute_batch_actions(
            policy, obs, state, explore=False, rewards=rewards, episode_starts=starts, action_mask=mask
        )
        vector[starts] = 0
        given = by_name("obs", obs) | by_name("action_mask", mask) | {"state": vector, "rewards": rewards}
        found = session.run(None, {name: given[name] for name in inputs})
        found = dict(zip([each.name for each in session.get_outputs()], found, strict=True))
        vector = found.pop("next_state", vector)
        torch.testing.assert_close(found, by_name("actions", actions), atol=1e-4, rtol=1e-4)
    assert all(len(np.unique(leaf)) > 1 for leaf in found.values())


class Doubling(connectors.ObservationConnector):
    def observe(self, obs, state, prev_actions, prev_rewards, *, learn):
        return 2 * obs, state


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RandomPolicy(VECTOR, Discrete(2)), "not a RandomPolicy"),
        (lambda: MLPPolicy(VECTOR, Discrete(2), {"connectors": [Doubling()]}), "its connector Doubling"),
        (lambda: TorchPolicy(VECTOR, Discrete(12), module=Headed(lambda x: x + torch.randn(12))), "random numbers"),
        (
            lambda: TorchPolicy(VECTOR, Box(-9, 9, (6,)), module=Headed(lambda x: -x if x.shape[0] == 1 else x)),
            "other actions",
        ),
    ],
)
def test_what_cannot_be_exported_is_named_and_leaves_no_file(tmp_path, make, message):
    with pytest.raises(HeadraceError, match=message):
        headrace.export_onnx(make(), tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_nested_actions_plain_distributions_several_values_and_extras_compile():
    def head(x):
        parts = {"pick": td.Categorical(logits=x[:, :3]), "push": td.Normal(x[:, 3:5], x[:, 5:7].exp())}
        return parts, x[:, 7:10], {"guess": x[:, 10:]}

    policy = TorchPolicy(VECTOR, Dict(pick=Discrete(3), push=Box(-1, 1, (2,))), {"compile": True}, module=Headed(head))
    compiled, obs = worker_specs.for_workers(policy, policy), np.eye(3, dtype=np.float32)
    for each in (policy, compiled):
        each.seed(0)
    torch.testing.assert_close(tuple(compiled.compute_actions(obs)), tuple(policy.compute_actions(obs)))


def test_a_distribution_that_cannot_be_compiled_is_named():
    policy = TorchPolicy(VECTOR, Box(-2, 2, (1,)), {"compile": True}, module=Squashed())
    with pytest.raises(HeadraceError, match=r"Squashed cannot be compiled: .* TransformedDistribution"):
        policy.compiled_factory()


class Reader(nn.Module):
    def __init__(self, reads_text):
        super().__init__()
        self.layer = nn.Linear(3, 4)
        self.reads_text = reads_text

    def forward(self, obs):
        return self.layer(obs["place"]) * (len(obs["mission"][0]) if self.reads_text else 1)


@pytest.mark.filterwarnings("ignore:Flattening leaves out the text")
def test_text_that_the_policy_does_not_read_is_no_input(tmp_path):
    observations = Dict(mission=Text(5), place=Box(-9, 9, (3,)))
    actions = Discrete(4)
    obs = {"mission": np.array(["go"] * 50), "place": np.random.default_rng(0).normal(size=(50, 3)).astype("f")}
    config = {"connectors": [connectors.NormalizeObservations()], "seed": 0}
    module_config = config | {"module_class": Reader, "module_kwargs": {"reads_text": False}}
    path = tmp_path / "policy.onnx"
    for policy in (MLPPolicy(observations, actions, config), TorchPolicy(observations, actions, module_config)):
        headrace.export_onnx(policy, path)
        (found,) = import_runtime().InferenceSession(path).run(None, {"obs.place": obs["place"]})
        assert found.tolist() == headrace.compute_batch_actions(policy, obs, explore=False)[0].tolist()
    with pytest.raises(headrace.OptionError, match=r"must not read \['mission'\]"):
        headrace.export_onnx(TorchPolicy(observations, actions, module=Reader(True)), path)
