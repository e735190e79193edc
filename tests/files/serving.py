"""A web server on loopback that serves ranges of files, and that a test can make fail."""

import contextlib
import http.server
import threading
import zlib


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", etag=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        if etag is not None:
            self.send_header("ETag", f'"{etag}"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        self.server.requests.append(self)
        found = self.server.respond(self)
        if isinstance(found, int):
            self.answer(found)
        elif asked := self.headers.get("Range"):
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            self.answer(206, found[first : last + 1], zlib.crc32(found))
        else:
            self.answer(200, found, zlib.crc32(found))

    do_HEAD = do_POST = do_GET


@contextlib.contextmanager
def serving(respond):
    """`respond` takes a request, and gives the whole file or the status of a failure."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.respond = respond
        server.requests = []
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
