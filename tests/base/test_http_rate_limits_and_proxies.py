"""Retry-After, rate limits and proxies. Waits advance a fake clock."""

import re
import socket
import socketserver
import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest

from pytest_mailwoman.base import http
from pytest_mailwoman.base.http import JsonHttpClient, RequestError, RequestPolicy, send_requests
from tests.support.server import StubResponse, serve_http

NO_BACKOFF = RequestPolicy(concurrency=1, initial_backoff=0)


class FakeClock:
    now = 0.0

    def wait(self, seconds):
        self.now += seconds

    def open_client(self, url, policy):
        client = JsonHttpClient(url, policy)
        client._closed = SimpleNamespace(wait=self.wait, set=lambda: None)
        return client


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(http, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: 0))
    monkeypatch.setattr(http, "_RATE_LIMITERS", {})
    return clock


@pytest.mark.parametrize("status", [429, 503])
def test_client_waits_for_retry_after(clock, status):
    def respond(_):
        return clock.now if clock.now >= 30 else StubResponse(status, headers={"Retry-After": "30"})

    with serve_http(respond) as (url, requests), clock.open_client(url, NO_BACKOFF) as client:
        assert (send_requests(client.request_json, ["/a", "/b"], NO_BACKOFF), len(requests)) == ([30, 30], 3)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("Wed, 21 Oct 2015 07:28:40 GMT", 40),
        ("1.5", 1.5),
        ("soon", 0),
        ("-3", 0),
        ("nan", 0),
        ("1 Jan 99999999999 00:00 GMT", 0),
    ],
)
def test_parse_retry_after_accepts_seconds_or_server_date(value, seconds):
    headers = {"Retry-After": value, "Date": "Wed, 21 Oct 2015 07:28:00 GMT"}
    assert http._parse_retry_after(httpx.Response(429, headers=headers)) == seconds


def test_client_sends_no_request_after_excessive_retry_after(clock):
    with serve_http(lambda _: StubResponse(429, headers={"Retry-After": "3600"})) as (url, requests):
        for _ in range(2):
            with clock.open_client(url, NO_BACKOFF) as client:
                errors = send_requests(client.request_json, ["/a", "/b"], NO_BACKOFF)
    assert (set(map(str, errors)), len(requests)) == ({"its Retry-After header blocks requests for 3,600 s more"}, 1)


def test_rate_limit_is_shared_by_clients_of_one_server(clock):
    policy, times = RequestPolicy(concurrency=1, requests_per_second=2), []
    with serve_http(lambda _: clock.now) as (url, _):
        for path in ("/one", "/other"):
            with clock.open_client(url + path, policy) as client:
                times += send_requests(client.request_json, ["/a", "/b"], policy)
    assert times == [0, 0.5, 1, 1.5]


def test_closing_client_aborts_rate_limit_wait(monkeypatch):
    monkeypatch.setattr(http, "_RATE_LIMITERS", {})
    with serve_http(lambda _: 1) as (url, requests):
        with JsonHttpClient(url, RequestPolicy(requests_per_second=0.01)) as client:
            client.request_json()
        with pytest.raises(RequestError, match="not asked"):
            client.request_json()
    assert len(requests) == 1


def test_attempt_limit_grows_with_success_count():
    attempts = Counter()

    def send(number):
        attempts[number] += 1
        if number in (0, 999) and attempts[number] <= 6:
            raise RequestError("down", is_transient=True)
        return number

    assert send_requests(send, range(1, 1000), NO_BACKOFF) == list(range(1, 1000))
    attempts.clear()
    assert send_requests(send, [999], NO_BACKOFF, success_count=998) == [999]
    attempts.clear()
    send_requests(send, range(1000), NO_BACKOFF)
    assert (attempts[0], attempts[999]) == (3, 3), "the attempt limit must not grow once an item has failed"


@pytest.fixture
def set_proxy(monkeypatch):
    """Return a function that sets the proxy URL. The client treats the test's loopback server as remote."""
    monkeypatch.setattr(http, "_LOOPBACK_HOST_PATTERN", re.compile("(?!)"))
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return lambda url: monkeypatch.setenv("all_proxy", url)


@contextmanager
def serve_socks_proxy(service_url, greeting=b"\5\0"):
    """Serve a SOCKS 5 proxy that forwards one request per connection to `service_url`, whatever its target."""
    connections = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            client = self.request
            client.recv(512)
            client.sendall(greeting)
            if greeting == b"\5\0" and client.recv(512):
                connections.append(True)
                client.sendall(b"\5\0\0\1" + bytes(6))
                with socket.create_connection(("127.0.0.1", urlsplit(service_url).port)) as server:
                    server.sendall(client.recv(65536))
                    while chunk := server.recv(65536):
                        client.sendall(chunk)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{proxy.server_address[1]}", connections
        finally:
            proxy.shutdown()


@pytest.mark.parametrize("scheme", ["socks5", "socks5h"])
def test_client_uses_socks_proxy(set_proxy, scheme):
    with serve_http(lambda _: "service") as (url, _), serve_socks_proxy(url) as (proxy, connections):
        set_proxy(f"{scheme}://{proxy}")
        with JsonHttpClient(url, NO_BACKOFF) as client:
            assert (client.request_json(), connections) == ("service", [True])


@pytest.mark.parametrize(
    "setting", ["socks://me:secret@{}", "socks4://me:secret@{}", "socks5://{}", "http://me:secret@{}x"]
)
def test_client_fails_instead_of_bypassing_invalid_proxy(set_proxy, setting):
    with serve_http(lambda _: 1) as (url, requests), serve_socks_proxy(url, b"nonsense") as (proxy, _):
        set_proxy(setting.format(proxy))
        with pytest.raises(RequestError, match="proxy") as caught, JsonHttpClient(url, NO_BACKOFF) as client:
            client.request_json()
    assert ("secret" in str(caught.value), requests) == (False, [])
