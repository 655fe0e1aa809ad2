import socket

from traffic import bytes_sent


def test_bytes_count_when_written_however_late_the_peer_reads():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        client.setblocking(False)
        before = bytes_sent()
        written = client.send(bytes(2**24))
        assert bytes_sent() - before == written
