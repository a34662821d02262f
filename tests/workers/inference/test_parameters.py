import numpy as np
import pytest

from headrace import HeadraceError, ParameterServer


def test_a_reader_that_has_the_newest_version_gets_no_payload():
    server = ParameterServer()
    assert [server.set_weights("s", "p", {"w": value}) for value in (10, 11)] == [0, 1]
    assert server.get_weights("s", "p") == server.get_weights("s", "p", newer_than=0) == (1, {"w": 11})
    assert server.get_weights("s", "p", newer_than=1) is None


def test_each_policy_of_each_spec_has_its_own_versions_which_only_rise():
    server = ParameterServer()
    assert server.set_weights("s", "p", 1, version=7) == 7
    assert (server.set_weights("s", "q", 2), server.set_weights("t", "p", 3)) == (0, 0)
    with pytest.raises(HeadraceError, match="version must rise"):
        server.set_weights("s", "p", 4, version=7)
    assert server.get_weights("s", "p") == (7, 1)


def test_published_weights_are_a_snapshot():
    server, weights = ParameterServer(), np.zeros(3)
    server.set_weights("s", "p", weights)
    weights += 1
    assert not server.get_weights("s", "p").weights.any()


def test_unpublished_weights_are_an_error():
    with pytest.raises(HeadraceError, match="policy 'p' of spec 's'"):
        ParameterServer().get_weights("s", "p")
