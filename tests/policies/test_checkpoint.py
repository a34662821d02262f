import json
import pickle
import subprocess
import sys
import threading
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Space, Text

import headrace
from headrace import HeadraceError, MLPPolicy, PolicyMap, PolicySpec, connectors, save_policies
from headrace import load_policies_from_checkpoint as load
from headrace import parse_policy_specs_from_checkpoint as parse
from headrace.core.errors import StorageError
from headrace.policies.storage.checkpoint import describe_checkpoint
from headrace.policies.storage.manifest import is_checkpoint

SPACES = Box(-1, 1, (2,)), Discrete(3)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1"


class Holder:
    def __init__(self, observation_space=None, action_space=None, config=None, state=None):
        self.state = state

    def compute_actions(self, obs, state, *, explore=True, action_mask=None):
        return obs, (), {}

    def get_weights(self):
        return {}

    def set_weights(self, weights):
        pass

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


class Scale(connectors.ActionConnector):
    def __init__(self, factor):
        self.factor = factor

    def act(self, actions):
        return actions * self.factor


def save_states(path, **states):
    policies = {name: Holder(state=state) for name, state in states.items()}
    save_policies(path, policies, specs=dict.fromkeys(states, PolicySpec(Holder, *SPACES)))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest.pop("crc32", None)
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def saved(tmp_path):
    save_policies(tmp_path / "saved", {"a": MLPPolicy(*SPACES)})
    return tmp_path / "saved"


def test_every_kind_of_state_comes_back_as_it_was(tmp_path):
    grid = np.arange(12.0).reshape(3, 4)
    state = {
        "scalars": [1, 2.5, True, None, "é", b"\0", float("nan"), -np.inf, np.float32(2), np.float64(3), np.True_],
        "rng": np.random.default_rng(0).bit_generator.state,
        "keys": {1: (), (2, "a"): [], None: {}, "$tuple": ((1,), [2])},
        "lookalike": {"$array": 1},
        "views": [grid, grid, grid.T, grid[::-1, ::2], np.broadcast_to(grid[0], (2, 4))],
        "odd": [np.zeros((0, 3), np.int8), np.array(4), np.array([1j]), np.array(["ab"]), np.array([1], ">i4")],
    }
    save_states(tmp_path, a=state, b=None)
    loaded = load(tmp_path, policy_classes=[Holder])
    assert repr(loaded["a"].state) == repr(state) and loaded["b"].state is None
    assert all(array.flags.writeable for array in loaded["a"].state["views"])


def test_torch_tensors_come_back_as_tensors(tmp_path):
    torch = pytest.importorskip("torch")
    state = [torch.rand(2, 3, requires_grad=True).T * 2, torch.rand(3).bfloat16(), torch.tensor(4)]
    save_states(tmp_path, a=state)
    torch.testing.assert_close(load(tmp_path, policy_classes=[Holder])["a"].state, state, rtol=0, atol=0)


def test_a_torch_policy_is_stored_by_its_module_class(tmp_path):
    linear = pytest.importorskip("torch").nn.Linear
    config = {"module_class": linear, "module_kwargs": {"in_features": 2, "out_features": 3}, "device": "cpu"}
    policy = headrace.create_policy_for_framework("a", headrace.TorchPolicy, config, *SPACES)
    save_policies(tmp_path, {"a": policy})
    loaded = load(tmp_path, policy_classes=[linear])["a"]
    np.testing.assert_equal(loaded.get_weights(), policy.get_weights())
    assert "device" not in loaded.policy_spec.config


@pytest.mark.parametrize("name", ["checkpoint_v1", "checkpoint_v1_sealed"])
def test_the_checkpoint_of_version_1_still_opens(name):
    policies = load(FIXTURE.with_name(name))
    assert type(policies["random"]) is headrace.RandomPolicy
    assert policies["main"].policy_spec.observation_space == Dict(cell=Discrete(2), speed=Box(-9, 9, (1,)))
    steps = [{"cell": 0, "speed": [3.0]}, {"cell": 1, "speed": [-1.0]}]
    outputs = [headrace.local_policy_inference(policies["main"], 0, 0, obs, 1.0, explore=False) for obs in steps]
    np.testing.assert_allclose([output.actions[0] for (output,) in outputs], [4.16361, 4.149369], rtol=1e-5)


def test_a_class_from_a_script_loads_elsewhere_without_ray_or_torch(tmp_path):
    script = """
import sys, gymnasium, headrace
class Holder:
    def __init__(self, *arguments): pass
    def compute_actions(self, obs, state, **options): pass
    def get_weights(self): return [1, 2]
    def set_weights(self, weights): assert weights == [1, 2]
policy = headrace.create_policy_for_framework("a", Holder, {}, None, gymnasium.spaces.Discrete(2))
headrace.save_policies("out", {"a": policy})
headrace.load_policies_from_checkpoint("out", policy_classes=[Holder])
assert not {"ray", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
    assert load(tmp_path / "out", policy_classes=[Holder])["a"].state == [1, 2]


def test_only_the_callers_classes_are_built(tmp_path):
    mine = MLPPolicy(SPACES[0], SPACES[0], {"connectors": [Scale(3)]})
    save_policies(tmp_path, {"mine": mine, "plain": MLPPolicy(*SPACES)})
    with pytest.raises(HeadraceError, match=r"Scale.*policy_classes"):
        load(tmp_path)
    assert list(load(tmp_path, ["plain"])) == ["plain"]
    assert parse(tmp_path)[1]["mine"].serialize() == mine.policy_spec.serialize()
    assert load(tmp_path, policy_classes=[Scale])["mine"].connectors.act(2) == 6


def test_a_stored_name_imports_nothing(saved, tmp_path, monkeypatch):
    (tmp_path / "old_home.py").write_text("Policy = dict")
    monkeypatch.syspath_prepend(tmp_path)
    edit_manifest(saved, lambda data: data["policies"]["a"]["spec"].update(policy_class={"$class": "old_home:Policy"}))
    with pytest.raises(HeadraceError, match="policy_classes"):
        load(saved)
    assert parse(saved)[1]["a"].policy_class.name == "old_home:Policy" and "old_home" not in sys.modules
    assert type(load(saved, policy_classes={"old_home:Policy": MLPPolicy})["a"]) is MLPPolicy


def test_a_lambda_that_makes_a_shipped_policy_can_be_saved(tmp_path):
    policy = headrace.create_policy_for_framework(
        "a", lambda o, a, c: MLPPolicy(o, a, {"hidden_sizes": []}), {"connectors": [connectors.StackFrames(3)]}, *SPACES
    )
    save_policies(tmp_path, {"a": policy})
    np.testing.assert_equal(load(tmp_path)["a"].get_weights(), policy.get_weights())


def test_a_map_is_saved_without_evicting_anything(tmp_path):
    with PolicyMap(capacity=1, policy_config={"hidden_sizes": [4]}) as league:
        weights = {key: league.create_policy(key, MLPPolicy, *SPACES).get_weights() for key in "abc"}
        save_policies(tmp_path, league)
        assert league.stats()["spills"] == 2
    config, specs, states = parse(tmp_path)
    assert config == {"hidden_sizes": [4]} and specs["b"] == PolicySpec(MLPPolicy, *SPACES, config)
    np.testing.assert_equal(states, weights)
    described = describe_checkpoint(tmp_path)
    assert described["bytes"] == sum(map(len, contents(tmp_path).values())) and described["format_version"] == 1
    assert (described["policies"]["a"]["class"], described["policies"]["a"]["parameters"]) == ("headrace.MLPPolicy", 27)


def test_saving_again_replaces_the_checkpoint_and_nothing_else(saved):
    (saved / "model.safetensors").write_text("mine")
    save_states(saved, b=1)
    assert parse(saved)[2] == {"b": 1} and len(contents(saved)) == 3 and contents(saved)["model.safetensors"] == b"mine"
    assert len({file.stat().st_mode for file in saved.iterdir()}) == 1


def test_a_foreign_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(HeadraceError, match="not a checkpoint's"):
        save_states(tmp_path, a=1)
    assert contents(tmp_path) == {"manifest.json": b"{}"} and not is_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda path: save_policies(path, {"a": MLPPolicy(*SPACES), "b": Holder()}), "'b' has no spec"),
        (lambda path: save_policies(path, {"b": Holder()}, specs={"b": PolicySpec(lambda: 0)}), "needs a class"),
        (lambda path: save_policies(path, {"b": MLPPolicy(*SPACES, {"f": lambda: 0})}), r"'b': config\['f'\]"),
        (lambda path: save_policies(path, {"../b": MLPPolicy(*SPACES)}), "policy id"),
        (lambda path: save_policies(path, MLPPolicy(*SPACES)), "mapping"),
        (lambda path: save_states(path, a=1, b={"x": np.array([None])}), r"'b'\['x'\] cannot be stored"),
    ],
)
def test_a_failed_save_changes_nothing(saved, save, cause):
    before = contents(saved)
    for path in (saved, saved / "new"):
        with pytest.raises(HeadraceError, match=cause):
            save(path)
    assert contents(saved) == before


def test_a_reader_gets_one_whole_checkpoint_while_another_is_saved(tmp_path):
    save_states(tmp_path, a=0, b=0)
    saver = threading.Thread(target=save_states, args=[tmp_path], kwargs={"a": 1, "b": 1})

    def interrupting(*arguments):
        if saver.ident is None:
            saver.start()
            saver.join()
        return Holder()

    name = describe_checkpoint(tmp_path)["policies"]["a"]["class"]
    assert [policy.state for policy in load(tmp_path, policy_classes={name: interrupting}).values()] == [1, 1]


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("*.safetensors", lambda data: data[:-9], "truncated"),
        ("*.safetensors", lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        ("*.json", lambda data: data[:-9], "damaged"),
        ("*.json", lambda data: b"[" * 100_000, "damaged"),
        ("*.json", lambda data: data + b" " * (32 << 20), "too large"),
        ("*.json", lambda data: data.replace(b'"format_version": 1', b'"format_version": 2'), "Upgrade"),
        ("*.json", lambda data: data.replace(b'"policy-', b'"../saved/policy-'), "not the name of a state file"),
        ("*.json", lambda data: data.replace(b'"n": 2', b'"n": 3').replace(b'"start": 0', b'"start": 1'), "checksum"),
        ("*.json", lambda data: data.replace(b'"Box"', b'"Ball"'), "damaged"),
        ("*.json", lambda data: data.replace(b'"crc32"', b'"crc"'), "damaged"),
    ],
)
def test_damage_gets_a_clear_error(saved, pattern, damage, cause):
    (file,) = saved.glob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    for read in (load, parse):
        with pytest.raises(HeadraceError, match=cause):
            read(saved)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda spec: spec.update(config={"hidden_sizes": [5]}), "Policy 'a' in .* is damaged"),
        (lambda spec: spec["observation_space"]["$space"]["arguments"].update(shape=[1 << 30]), "512 MiB at most"),
    ],
)
def test_a_manifest_without_a_checksum_that_cannot_be_right_is_a_storage_error(saved, change, cause):
    edit_manifest(saved, lambda data: change(data["policies"]["a"]["spec"]))
    with pytest.raises(StorageError, match=cause):
        load(saved)


def test_the_checksum_of_a_manifest_is_of_its_values_and_not_of_their_spelling(saved):
    file = saved / "manifest.json"
    text = json.dumps(json.loads(file.read_text()), indent=4)
    file.write_text(text, "utf-8-sig", newline="\r\n")
    assert list(load(saved)) == ["a"]
    file.write_text(text.replace('"start": 0', '"start": 1'))
    with pytest.raises(StorageError, match="checksum fails"):
        load(saved)


def test_what_is_no_checkpoint_gets_a_clear_error(saved, tmp_path):
    with pytest.raises(HeadraceError, match="does not exist"):
        load(tmp_path / "absent")
    with pytest.raises(HeadraceError, match=r"names \['b'\].*holds \['a'\]"):
        load(saved, ["b"])
    (tmp_path / "algorithm_state.pkl").write_bytes(pickle.dumps({}))
    for path in (tmp_path, tmp_path / "algorithm_state.pkl"):
        with pytest.raises(HeadraceError, match="pickled checkpoint"):
            load(path)


class OwnArguments(headrace.MLPPolicy):
    def __init__(self, width):
        super().__init__(Box(-1, 1, (width,)), Discrete(2))


def test_a_subclass_that_could_not_be_built_again_is_not_stored(tmp_path):
    with pytest.raises(ValueError, match="OwnArguments must take the arguments"):
        headrace.save_policies(tmp_path, {"a": OwnArguments(3)})
    with headrace.PolicyMap() as league, pytest.raises(ValueError, match="OwnArguments must take the arguments"):
        league["a"] = OwnArguments(3)


Moments = namedtuple("Moments", "count mean")


def test_named_tuples_come_back_as_their_classes_and_none_of_their_code_runs(tmp_path):
    class Strict(namedtuple("Strict", "inner")):
        def __new__(cls, *values):
            raise AssertionError

    state = [(1,), {"a": tuple.__new__(Strict, [((), Moments(2, (3,)))])}]
    save_states(tmp_path, a=state)
    plain, named = load(tmp_path, policy_classes=[Holder])["a"].state
    assert [plain, named] == state
    tuples = plain, named["a"], named["a"].inner, named["a"].inner[1], named["a"].inner[1].mean
    assert list(map(type, tuples)) == [tuple, Strict, tuple, Moments, tuple]


def test_a_stored_named_tuple_is_never_imported():
    """The fixture holds a `Moments` from a module that has since moved, and a `Colour` from the module `this`."""
    with pytest.warns(UserWarning, match="this:Colour.*plain tuples"):
        state = load(FIXTURE.with_name("checkpoint_v1_named_tuples"), policy_classes=[Holder])["a"].state
    assert state == (Moments(3, 0.5), (1, 2))
    assert list(map(type, state)) == [Moments, tuple]
    assert "this" not in sys.modules


def stacking(mix):
    class Stacking(MLPPolicy):
        def __init__(self, observation_space, action_space, config=None):
            own = [connectors.FlattenObservations(), connectors.NormalizeObservations(), connectors.StackFrames(2)]
            assert isinstance(observation_space, Dict)
            super().__init__(
                observation_space, action_space, {"connectors": mix(own, (config or {}).get("connectors"))}
            )

    return Stacking


@pytest.mark.parametrize("given", [None, [connectors.StackFrames(3)]])
@pytest.mark.parametrize("mix", [lambda own, given: own, lambda own, given: own + (given or [])])
def test_a_subclass_that_adds_connectors_of_its_own_loads(tmp_path, mix, given):
    kind, obs = stacking(mix), {"x": np.float32([0.5, -1])}
    policy = kind(Dict(x=SPACES[0]), SPACES[1], {"connectors": given})
    policy.connectors.observe({"x": np.eye(2)}, policy.connectors.initial_state(2), learn=True)
    save_policies(tmp_path, {"a": policy})
    loaded = load(tmp_path, policy_classes=[kind])["a"]
    assert loaded.observation_space == policy.observation_space
    np.testing.assert_equal(*(headrace.local_policy_inference(p, 0, 0, obs, explore=False) for p in (loaded, policy)))


def test_a_subclass_that_adds_connectors_is_built_once_if_it_says_so_and_else_twice(tmp_path):
    built_for = []

    class Appending(MLPPolicy):
        def __init__(self, observation_space, action_space, config):
            built_for.append(observation_space.shape)
            listed = [*config.get("connectors", ()), connectors.StackFrames(2)]
            super().__init__(observation_space, action_space, {"connectors": listed})

    save_policies(tmp_path, {"a": Appending(*SPACES, {"connectors": [connectors.StackFrames(3)]})})
    raw = SPACES[0].shape
    for Appending.adds_connectors, shapes in ((False, [(2, 3, *raw), raw]), (True, [raw])):
        built_for.clear()
        assert load(tmp_path, policy_classes=[Appending])["a"].observation_space.shape == (2, 3, *raw)
        assert built_for == shapes


def test_a_constructor_that_fails_behind_connectors_which_it_does_not_add_raises_its_own_error():
    class Raw(MLPPolicy):
        def __init__(self, observation_space, action_space, config):
            super().__init__(observation_space["x"], action_space, config)

    config = {"connectors": [connectors.FlattenObservations()]}
    with pytest.raises(TypeError, match="not subscriptable"):
        headrace.create_policy_for_framework("a", Raw, config, Dict(x=SPACES[0]), SPACES[1])


def test_a_config_cannot_ask_a_subclass_for_connectors_that_it_would_drop():
    class Fixed(MLPPolicy):
        def __init__(self, observation_space, action_space, config):
            super().__init__(observation_space, action_space, {"connectors": [connectors.StackFrames(2)]})

    with pytest.raises(HeadraceError, match="brings its own connectors"):
        headrace.create_policy_for_framework("a", Fixed, {"connectors": [connectors.StackFrames(3)]}, *SPACES)


def test_a_text_space_keeps_the_order_of_its_characters():
    stored = PolicySpec(observation_space=Text(3, charset="cab")).serialize()
    assert PolicySpec.deserialize(stored).observation_space.character_list == ("c", "a", "b")


def test_a_checksum_whose_key_is_damaged_does_not_lapse(tmp_path):
    save_policies(tmp_path, {"main": MLPPolicy(*SPACES)})
    file = tmp_path / "manifest.json"
    file.write_bytes(file.read_bytes().replace(b', "crc32": "', b', "czc32": "'))
    with pytest.raises(StorageError, match="checksum fails"):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore:Flattening leaves out")
def test_a_policy_for_minigrid_is_saved_with_its_missions_and_samples_again(tmp_path):
    env = "minigrid:MiniGrid-Empty-5x5-v0"
    save_policies(tmp_path, {"main": (policy := MLPPolicy(*headrace.env_spaces(env)))})
    logps = []
    for one in (policy, load(tmp_path)["main"]):
        with headrace.sample_stream(env, one, num_workers=0, seed=0, train_batch_size=50) as stream:
            logps.append(stream.next_batch()["action_logp"].tolist())
    assert logps[0] == logps[1]


def test_a_space_of_the_users_own_is_refused_with_advice(tmp_path):
    policy = MLPPolicy(*SPACES, {"goal": type("Odd", (Space,), {})()})
    with pytest.raises(StorageError, match=r"\['goal'\] is .* a space that Gymnasium does not define"):
        save_policies(tmp_path, {"main": policy})
