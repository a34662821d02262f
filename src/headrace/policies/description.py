"""A policy's spaces and connectors as JSON, for the header of a recording."""

from collections.abc import Collection, Mapping
from typing import Any

from headrace.core.interfaces import Policy
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.policy_spaces import PolicySpaces, Spaces, spaces_for
from headrace.policies.storage.class_names import KnownClasses
from headrace.policies.storage.config_encoding import decode_config, describe_connector, encode_or_text
from headrace.policies.storage.encoding import reading

_SPACES = ("observation_space", "action_space", "env_observation_space", "env_action_space")


def describe_policy(policy: Policy, agents: Collection[Spaces]) -> dict[str, object]:
    """`agents` are the spaces of each agent of the env. Where those differ, only the policy can say which it plays."""
    first, *others = agents
    policy_spaces = PolicySpaces.of(policy)
    connectors = connectors_of(policy)
    if any(spaces != first for spaces in others):
        if policy_spaces.observations is None or policy_spaces.actions is None:
            return {"connectors": []}
        first = policy_spaces.observations, policy_spaces.actions
    seen = (connectors.observation_space, connectors.action_space) if connectors else spaces_for(policy, first)
    described = {name: encode_or_text(space, repr(space)) for name, space in zip(_SPACES, (*seen, *first), strict=True)}
    listed = connectors.listed if connectors else []
    return described | {"connectors": [describe_connector(connector) for connector in listed]}


def in_words(described: Mapping[str, Any]) -> dict[str, object]:
    """A header's description for a person to read, without the env's spaces if they are the same. It builds nothing."""
    with reading("The header"):
        known = KnownClasses(strict=False)
        words = {name: str(decode_config(described[name], known)) for name in _SPACES if name in described}
        names = [x if isinstance(x, str) else x["$connector"]["name"] for x in described.get("connectors", ())]
    changed = {name: text for name, text in words.items() if text != words.get(name.partition("env_")[2])}
    return changed | {"connectors": names}
