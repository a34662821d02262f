from types import SimpleNamespace

from headrace.aggregator.serving.lease import LeaseServer
from headrace.cluster.channel import Connection, Listener
from tests.support import eventually


def test_nothing_is_sampled_for_a_channel_that_can_carry_no_answer():
    served = []
    session = SimpleNamespace(serve=lambda report, *request: served.append(request) or report)
    server = LeaseServer(Listener(), session, SimpleNamespace(close=lambda: None), deterministic=False)
    client = Connection.to(server.listener.address)
    try:
        client.send(b"")
        eventually(lambda: server.lease(b"12345678") or served)
        client.send(b"")
        (connection,) = server.listener.connections
        connection._hang_up()
        server.lease(b"12345678")
        assert len(served) == 1
    finally:
        client.close()
        server.close()
