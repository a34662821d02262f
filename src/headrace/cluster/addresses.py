"""Which Ray an `address` means."""

import os
import socket

from headrace.core.errors import OptionError

LOCAL = "local"
_LOOPBACK = {"127.0.0.1", "::1"}


def check_address(address: str | None, name: str = "address") -> None:
    if address and "://" in address:
        raise OptionError(
            f"{name} must be 'local', 'auto' or a head node's 'host:port', not {address!r}: "
            "the learner has to run on a node of the cluster. address='local' starts a Ray of its own."
        )


def chosen_address(address: str | None) -> str:
    """As in Ray, RAY_ADDRESS stands in for no address and for "auto"."""
    if address in (None, "auto") and (variable := os.environ.get("RAY_ADDRESS")):
        check_address(variable, "RAY_ADDRESS")
        return variable
    return address or LOCAL


def same_cluster(address: str, other: str, node_ip: str) -> bool:
    """Whether two `host:port` name one head node. As in Ray, localhost stands for this node's own address."""
    host, _, port = address.rpartition(":")
    other_host, _, other_port = other.rpartition(":")
    if port != other_port:
        return False
    return host == other_host or bool(_ips(host, node_ip) & _ips(other_host, node_ip))


def _ips(host: str, node_ip: str) -> set[str]:
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(host.strip("[]"), None)}
    except (OSError, UnicodeError):
        return set()
    if found & _LOOPBACK:
        found.add(node_ip)
    return found
