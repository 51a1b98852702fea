import logging
import socket
import threading

import pytest

from pytest_mailwoman.base.http import (
    MAX_RESPONSE_BYTES,
    JsonHttpClient,
    RequestError,
    RequestPolicy,
    RequestSkippedError,
    send_requests,
)
from pytest_mailwoman.base.redaction import redact_text
from tests.support.server import StubResponse, serve_http

NO_BACKOFF = RequestPolicy(initial_backoff=0)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://example.test:8080/api", "http://example.test:8080/api"),
        (
            "libpostal+https://me:secret@example.test/a?key=secret#secret",
            "libpostal+https://example.test/REDACTED-b730e231",
        ),
        ("http://me:se/cr@et@example.test", "http://REDACTED-b0f56e59"),
        ("http://example.test/?mail=me@example.test&key=secret", "http://example.test/?REDACTED-4d1b5165"),
        ("http://me:sec?ret@example.test", "http://REDACTED-08e1a553"),
        ("http://[::1]:80/x?secret", "http://[::1]:80/REDACTED-e02a87df"),
        ("me:secret@example.test", "REDACTED-4e298366"),
    ],
)
def test_redact_text_removes_credentials(url, expected):
    assert redact_text(url) == expected


def test_send_requests_returns_results_and_errors_in_order():
    def send(number):
        if number % 3 == 0:
            raise RequestError(f"no {number}")
        return number

    results = send_requests(send, range(60), RequestPolicy(concurrency=1))
    assert list(map(str, results)) == [str(number) if number % 3 else f"no {number}" for number in range(60)]


def test_send_requests_runs_up_to_concurrency_limit():
    barrier, thread_ids = threading.Barrier(3, timeout=10), set()

    def send(item):
        barrier.wait()
        thread_ids.add(threading.get_ident())
        return item

    assert send_requests(send, range(12), RequestPolicy(concurrency=3)) == list(range(12))
    assert len(thread_ids) == 3


@pytest.mark.parametrize(("status", "request_count"), [(503, 3), (429, 3), (404, 1), (401, 1)])
def test_send_requests_retries_only_transient_errors(status, request_count):
    with serve_http(lambda _: StubResponse(status)) as (url, requests), JsonHttpClient(url, NO_BACKOFF) as client:
        [error] = send_requests(client.request_json, ["/x"], NO_BACKOFF)
    assert f"HTTP {status}" in str(error)
    assert len(requests) == request_count


def test_send_requests_returns_result_of_successful_retry():
    responses = iter([StubResponse(503), {"fine": True}])
    with serve_http(lambda _: next(responses)) as (url, _), JsonHttpClient(url, NO_BACKOFF) as client:
        assert send_requests(client.request_json, ["/x"], NO_BACKOFF) == [{"fine": True}]


def test_send_requests_skips_items_after_consecutive_failures():
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))  # reserved by this test, and not listening
        with JsonHttpClient(f"http://127.0.0.1:{closed_port.getsockname()[1]}", NO_BACKOFF) as client:
            errors = send_requests(client.request_json, ["/x"] * 500, NO_BACKOFF)
    assert all("the connection failed" in str(error) for error in errors)
    assert sum(not isinstance(error, RequestSkippedError) for error in errors) < 20


def test_request_json_times_out_without_response():
    done = threading.Event()
    with serve_http(lambda _: done.wait(10)) as (url, _), JsonHttpClient(url, RequestPolicy(timeout=0.05)) as client:
        with pytest.raises(RequestError, match=r"no reply within 0\.05 s"):
            client.request_json()
        done.set()


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (StubResponse(302, headers={"Location": "/elsewhere"}), "redirects are not followed"),
        (StubResponse(content=b" " * MAX_RESPONSE_BYTES + b"[]"), "over the limit"),
        (StubResponse(content=b"<html>"), "not JSON"),
        (StubResponse(content=b'"\xff"'), "not JSON"),
        (StubResponse(content=b"[" * 100_000), "not JSON"),
    ],
    ids=["redirect", "large", "html", "encoding", "deep"],
)
def test_request_json_rejects_invalid_response(response, reason):
    with serve_http(lambda _: response) as (url, requests), JsonHttpClient(url, NO_BACKOFF) as client:
        [error] = send_requests(client.request_json, ["/x"], NO_BACKOFF)
    assert reason in str(error)
    assert [request.path for request in requests] == ["/x"]


def test_client_sends_credentials_without_logging_them(caplog):
    caplog.set_level(logging.INFO)
    with serve_http(lambda _: []) as (url, requests):
        with JsonHttpClient(url.replace("//", "//me:secret@") + "/base/?key=secret", NO_BACKOFF) as client:
            client.request_json("/search", query={"q": "a & b"})
        [request] = requests
    assert (request.path, request.query) == ("/base/search", {"key": "secret", "q": "a & b"})
    assert request.headers["Authorization"].startswith("Basic ")
    assert "secret" not in caplog.text


def test_client_ignores_proxy_for_loopback_host(monkeypatch):
    with serve_http(lambda _: "proxy") as (proxy, _), serve_http(lambda _: "service") as (url, _):
        for name, value in {"http_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}.items():
            monkeypatch.setenv(name, value)
        with JsonHttpClient(url, NO_BACKOFF) as client:
            assert client.request_json() == "service"


@pytest.mark.parametrize("url", ["http://me:secret@example.test:port", "ftp://example.test", "http://"])
def test_client_rejects_malformed_url(url):
    with pytest.raises(RequestError, match=r"^the URL (is malformed|needs .* a host)$"):
        JsonHttpClient(url, NO_BACKOFF)
