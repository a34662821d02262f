import os
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from torch import nn

import headrace
from headrace import HeadraceError, PolicyMap, PolicySpec, RandomPolicy, TorchPolicy
from headrace.connectors import NormalizeObservations, StackFrames
from headrace.core import nest
from headrace.policies import worker_specs
from headrace.policies.torch.compiling import compiler
from headrace.policies.torch.compiling.onnx_network import import_runtime

pytestmark = pytest.mark.slow

VECTOR = Box(-3e38, 3e38, (3,))
UNIT = Box(-1, 1, (3,))
TWO = Discrete(2)
IMAGE = Box(0, 255, (2, 8, 8), np.uint8)
NESTED = Dict([("z", Box(-1, 1, (2,), np.float64)), ("a", Tuple([Discrete(3, start=1), MultiBinary(2)]))])
Memory = namedtuple("Memory", "hidden cell")


class Plain(nn.Module):
    def __init__(self, inputs=3, scale=1.0):
        super().__init__()
        self.layer, self.scale = nn.Linear(inputs, 2), scale

    def forward(self, obs):
        return self.layer(obs.flatten(1)) * self.scale


class Convolutional(nn.Module):
    """Has all that an exporter likes to fold."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Dropout())
        self.hidden = nn.utils.parametrizations.weight_norm(nn.Linear(288, 4))
        self.first, self.second, self.value = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.second.weight = self.first.weight
        self.temperature = nn.Parameter(torch.ones(()))
        self.register_buffer("order", torch.arange(4))
        self.register_buffer("offset", torch.randn(4), persistent=False)

    def forward(self, obs):
        features = self.body(obs / 255)
        hidden = self.first(self.hidden(features.view(len(obs), -1))).tanh()
        return self.second(hidden)[:, self.order] / self.temperature.exp() + self.offset, self.value(hidden)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.core, self.head = nn.Embedding(4, 2), nn.LSTMCell(6, 5), nn.Linear(5, 5)
        self.start = nn.Parameter(torch.zeros(5))

    def initial_state(self, rows):
        return {"core": Memory(self.start.expand(rows, -1), torch.zeros(rows, 5)), "t": torch.zeros(rows).long()}

    def forward(self, obs, state):
        vector, (choice, flags) = obs.values()
        hidden, cell = self.core(torch.cat([vector.mul_(2), self.embedding(choice), flags], 1), state["core"])
        output = self.head(hidden)
        return (
            output[:, :4],
            output[:, 4].view(len(output)) + state["t"],
            {"core": Memory(hidden, cell), "t": state["t"] + 1},
        )


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.core = nn.LSTM(3, 4, num_layers=2)

    def initial_state(self, rows):
        return torch.zeros(rows, 2, 4), torch.zeros(rows, 2, 4)

    def forward(self, obs, state):
        output, state = self.core(obs[None], tuple(part.transpose(0, 1).contiguous() for part in state))
        return output[0], None, tuple(part.transpose(0, 1) for part in state)


CASES = {
    "plain": (Plain, UNIT, Discrete(2)),
    "large": (lambda: nn.Sequential(nn.Linear(3, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 2)), UNIT, TWO),
    "double": (lambda: Plain().double(), UNIT, Box(-1, 1, (1,))),
    "convolutional": (Convolutional, IMAGE, Discrete(4)),
    "recurrent": (Recurrent, NESTED, MultiDiscrete([2, 2])),
    "layered": (Layered, UNIT, Box(-1, 1, (2,))),
}


def eager(module, observation_space=UNIT, action_space=TWO, **config):
    return TorchPolicy(observation_space, action_space, {"compile": True, "emit_logits": True} | config, module=module)


def compiled(policy):
    return pickle.loads(pickle.dumps(worker_specs.for_workers(policy, policy)))


@pytest.fixture(scope="module", params=CASES)
def pair(request):
    torch.manual_seed(0)
    make, *spaces = CASES[request.param]
    policy = eager(make(), *spaces)
    return policy, compiled(policy)


def play(policy, space, rows, **options):
    """Two steps of an episode."""
    policy.seed(0)
    observations = RandomPolicy(space, space, {"seed": 0})
    outputs = [(None, policy.get_initial_state(rows), None)]
    for _ in range(2):
        obs = observations.compute_actions(np.zeros(rows)).actions
        outputs.append(tuple(policy.compute_actions(obs, outputs[-1][1], **options)))
    return nest.flatten((outputs[0][1], outputs[1:]))


def assert_alike(policy, twin, rows=4, **options):
    (expected, structure), (found, same) = (play(p, policy.observation_space, rows, **options) for p in (policy, twin))
    assert structure == same
    for ours, theirs in zip(expected, found, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(theirs, ours, atol=1e-4, rtol=1e-4)
    return np.concatenate([leaf.ravel() for leaf in found])


@pytest.mark.parametrize("rows", [1, 3, 100])
@pytest.mark.parametrize("explore", [True, False])
def test_it_acts_as_the_eager_policy_at_any_batch_size(pair, rows, explore):
    assert_alike(*pair, rows, explore=explore)


@pytest.mark.parametrize("pair", ["recurrent"], indirect=True)
def test_it_goes_back_and_forth_between_many_batch_sizes(pair):
    policy, twin = pair[0], pickle.loads(pickle.dumps(pair[1]))
    for rows in (*range(1, 40), 2, 39, 1):
        assert_alike(policy, twin, rows)


@pytest.mark.parametrize("pair", ["convolutional", "recurrent"], indirect=True)
def test_it_takes_masks(pair):
    assert_alike(*pair, action_mask=np.array([[1, 0, 0, 1], [0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]], bool))


def test_no_new_weight_is_missed(pair):
    policy, twin = pair
    rng, before = np.random.default_rng(0), assert_alike(policy, twin)
    unread = []
    for name, array in policy.get_weights().items():
        changed = np.roll(array, 1) if array.dtype.kind == "i" else array * 1.1 + rng.uniform(0, 0.02, array.shape)
        for each in pair:
            each.set_weights(twin.get_weights() | {name: changed})
        after, before = before, assert_alike(policy, twin)
        if np.allclose(before, after, atol=1e-4):
            unread.append(name)
    assert set(unread) <= {"body.1.num_batches_tracked", "first.weight"}  # Of tied weights, the last name counts.


@pytest.mark.parametrize(("pair", "sessions"), [("plain", 0), ("large", 1), ("convolutional", 1)], indirect=["pair"])
def test_new_weights_cost_a_small_network_no_session_and_any_other_one(pair, sessions, monkeypatch):
    policy, twin = pair
    assert_alike(policy, twin)
    runtime, made = import_runtime(), []
    session = runtime.InferenceSession
    monkeypatch.setattr(runtime, "InferenceSession", lambda *args, **kw: made.append(1) or session(*args, **kw))
    for _ in range(3):
        twin.set_weights(policy.get_weights())
    assert_alike(policy, twin)
    assert len(made) == sessions


def test_the_runtimes_telemetry_is_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    import_runtime()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_weights_are_copied_both_ways_and_checked():
    policy = eager(Plain())
    twin, weights = compiled(policy), policy.get_weights()
    twin.set_weights(dict(policy.module.named_parameters()))
    twin.set_weights(weights)
    weights["layer.bias"] += 1
    twin.get_weights()["layer.bias"] += 1
    for bad in (np.zeros(3), ["a", "b"]):
        with pytest.raises(HeadraceError, match=r"'layer\.bias'"):
            twin.set_weights({"layer.weight": np.zeros((2, 3)), "layer.bias": bad})
    assert_alike(policy, twin)
    buffers = []
    pickled = pickle.dumps(twin, 5, buffer_callback=buffers.append)
    twin = pickle.loads(pickled, buffers=map(bytes, buffers))  # Read-only, as from Ray.
    assert_alike(policy, twin)
    for each in (policy, twin):
        each.set_weights(weights)
    assert_alike(policy, twin)


def test_compiling_leaves_the_learners_module_and_torchs_generator_alone(tmp_path):
    policy = TorchPolicy(IMAGE, Discrete(4), {"module_class": Convolutional, "compile": True})
    weights, parameters, generator = policy.get_weights(), list(policy.module.parameters()), torch.get_rng_state()
    compiled(policy)
    assert policy.module.training and torch.equal(generator, torch.get_rng_state())
    assert all(a is b and a.requires_grad for a, b in zip(parameters, policy.module.parameters(), strict=True))
    headrace.save_policies(tmp_path, {"p": policy})
    loaded = headrace.load_policies_from_checkpoint(tmp_path, policy_classes=[Convolutional])["p"]
    assert type(loaded) is TorchPolicy and loaded.policy_spec.config["compile"]
    np.testing.assert_equal(loaded.get_weights(), weights)


def test_any_other_policy_travels_as_it_was_given():
    spec = PolicySpec(RandomPolicy)
    for own in (eager(Plain(), compile=False), RandomPolicy(UNIT, UNIT)):
        assert worker_specs.for_workers(spec, own) is spec and worker_specs.spec_for_workers(spec, own) is spec


def test_modules_that_differ_only_in_their_weights_share_one_export(monkeypatch):
    exported, export = [], compiler.export
    monkeypatch.setattr(compiler, "export", lambda *args: exported.append(args) or export(*args))
    for scale, count in ((2.0, 1), (2.0, 1), (2.0001, 2)):
        policy = eager(Plain(scale=scale), VECTOR)
        twin = compiled(policy)
        assert len(exported) == count
    np.testing.assert_equal(twin.get_weights(), policy.get_weights())


def test_a_buffer_outside_the_weights_is_each_modules_own():
    for _ in range(2):
        policy = eager(Convolutional(), IMAGE, Discrete(4))
        assert_alike(policy, compiled(policy))


@pytest.mark.parametrize("form", ["instance", "class"])
def test_it_swaps_through_a_policy_map_with_its_connectors(form):
    config = {"compile": True, "connectors": [NormalizeObservations(), StackFrames(2)]}
    if form == "instance":
        policy = TorchPolicy(UNIT, Discrete(2), config, module=Plain(6))
    else:
        config |= {"module_class": Plain, "module_kwargs": {"inputs": 6}}
        policy = headrace.create_policy_for_framework("p", TorchPolicy, config, UNIT, Discrete(2))
    spec = worker_specs.spec_for_workers(worker_specs.rebuilding_spec(policy, (UNIT, Discrete(2))), policy)
    policy.connectors.observe(np.eye(3), policy.connectors.initial_state(3), learn=True)
    with PolicyMap(capacity=1) as league:
        for policy_id in "ab":
            league.add_from_state(policy_id, *worker_specs.pack(policy, spec))
        assert_alike(policy, league["a"])
        np.testing.assert_equal(league["a"].connectors.get_state(), policy.connectors.get_state())
        assert league.stats()["loads"] == 1


class Custom(Plain):
    def __init__(self, forward):
        super().__init__()
        self.custom, self.aliases, self.calls = forward, [], []
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.aliases.append(self.count)

    def forward(self, obs):
        return self.custom(self, self.layer(obs))


class Caching(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("doubled", 2 * self.layer.bias.detach(), persistent=False)

    def load_state_dict(self, weights):
        super().load_state_dict(weights)
        self.doubled = 2 * self.layer.bias.detach()

    def forward(self, obs):
        return self.layer(obs) + self.doubled


class Numbering(Layered):
    def initial_state(self, rows):
        return [part + torch.arange(rows)[:, None, None] for part in super().initial_state(rows)]


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: Custom(lambda self, x: x if x.sum() > 0 else -x), "branches on the values.*test_compiled.py"),
        (lambda: Custom(lambda self, x: x if self.count < 1000 else -x), "branches on the values.*test_compiled.py"),
        (lambda: Custom(lambda self, x: x if x.shape[0] < 50 else -x), "size of the batch"),
        (lambda: Custom(lambda self, x: -x if x.shape[0] == 1 else x), "other outputs .* for a batch of 1"),
        (lambda: Custom(lambda self, x: torch.from_numpy(x.numpy())), "numpy"),
        (lambda: Custom(lambda self, x: x + 1e-9 * torch.randn_like(x)), "random numbers"),
        (lambda: Custom(lambda self, x: x + 0 * self.count.add_(1)), "changes its own 'count'"),
        (lambda: Custom(lambda self, x: self.calls.append(1) or x * len(self.calls)), "two answers"),
        (lambda: Custom(lambda self, x: x + self.aliases[0]), "'count' through a second reference"),
        (lambda: Custom(lambda self, x: x[:, :1]), "logits must be a tensor of shape"),
        (Caching, "once the weights change"),
        (lambda: Plain().bfloat16(), "half precision"),
    ],
)
def test_a_module_that_cannot_be_compiled_is_told_why(make, why):
    with pytest.raises(HeadraceError, match=f"cannot be compiled: .*{why}"):
        compiled(eager(make()))


class Greedy(TorchPolicy):
    def compute_actions(self, obs, state=(), *, explore=True, action_mask=None):
        return super().compute_actions(obs, state, explore=False, action_mask=action_mask)


def made_from_spec(**config):
    policy = eager(Plain())
    spec = worker_specs.spec_for_workers(PolicySpec(TorchPolicy, UNIT, Discrete(2)), policy)
    return spec.policy_class(UNIT, Discrete(2), config)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: eager(Plain(), compile="yes"), "compile must be True or False"),
        (lambda: compiled(eager(Plain(), Text(3))), "arrays of numbers"),
        (lambda: compiled(eager(Numbering(), UNIT, Discrete(4))), "another initial state for a batch of 2"),
        (lambda: compiled(Greedy(UNIT, Discrete(2), {"compile": True}, module=Plain())), "own compute_actions"),
        (lambda: compiled(eager(Plain())).compute_actions(np.zeros((2, 4))), r"obs with .* \[3\].*\[2, 4\]"),
        (lambda: compiled(eager(Plain())).compute_actions({"x": np.zeros((2, 3))}), "compiled for obs"),
        (lambda: compiled(eager(Layered(), UNIT, Discrete(4))).compute_actions(np.zeros((2, 3))), r"for state\[0\]"),
        (lambda: made_from_spec(device="cuda"), "acts on the CPU"),
        (lambda: made_from_spec().compute_actions(np.zeros((2, 3))), "no weights yet"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(HeadraceError, match=message):
        call()
