"""A stub HTTP server on a free loopback port, with responses that the test defines."""

import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit


class RecordedRequest(NamedTuple):
    path: str
    query: dict
    body: Any
    headers: dict
    method: str


class StubResponse(NamedTuple):
    status: int = 200
    content: bytes = b""
    headers: dict = {}


@contextmanager
def serve_http(handle_request):
    """Yield the server's URL and its request log. `handle_request` returns a `StubResponse` or JSON data."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            query, body = dict(parse_qsl(url.query)), json.loads(body or "null")
            request = RecordedRequest(url.path, query, body, self.headers, self.command)
            requests.append(request)
            response = handle_request(request)
            if not isinstance(response, StubResponse):
                response = StubResponse(200, json.dumps(response).encode(), {"Content-Type": "application/json"})
            with suppress(ConnectionError):  # the client may have disconnected
                self.send_response(response.status)
                for name, value in {"Content-Length": len(response.content), **response.headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(response.content)

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server_process(command, port, **options):
    """Start `command`, wait up to 120 seconds for it to listen on `port`, and terminate it on exit."""
    with subprocess.Popen(command, **options) as process:
        try:
            for _ in range(1200):
                assert process.poll() is None, f"{command[0]} exited before listening on port {port}"
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield
        finally:
            process.terminate()
