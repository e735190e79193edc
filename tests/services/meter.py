"""Counts the requests and the bytes that pass between clients and a server on loopback."""

import contextlib
import re
import socket
import socketserver
import threading


class Meter(socketserver.ThreadingTCPServer):
    """Clients use its `endpoint` in place of the server's, within a `with` block."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port = port
        self.endpoint = f"127.0.0.1:{self.server_address[1]}"
        self.requests = []  # Each is a method and a path.
        self.sizes = []  # These are of the pieces of the answers.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def url(self, path):
        return f"s3://{path}?endpoint_override={self.endpoint}&scheme=http&region=us-east-1"

    def note_requests(self, data):
        self.requests += re.findall(r"(GET|HEAD) (\S+) HTTP/", data.decode("latin-1"))

    def note_answers(self, data):
        self.sizes.append(len(data))


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as upstream:
            back = (upstream, self.request, self.server.note_answers)
            threading.Thread(target=_copy, args=back, daemon=True).start()
            _copy(self.request, upstream, self.server.note_requests)


def _copy(source, sink, note):
    with contextlib.suppress(OSError):
        # Otherwise the relay would hold small answers back.
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 20):
            note(data)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
