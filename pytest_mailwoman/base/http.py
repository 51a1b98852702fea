"""A JSON HTTP client with bounded concurrency, retries and per-host rate limiting."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Self

import httpx
import msgspec
import socksio

from pytest_mailwoman import __version__
from pytest_mailwoman.base import limits

MAX_RESPONSE_BYTES = 4 * limits.MIB
MAX_RETRY_AFTER_SECONDS = 300
"""If `Retry-After` is longer, requests fail instead of waiting."""
MIN_REQUESTS_PER_SECOND = 0.01
_MAX_BACKOFF_SECONDS = 60
_MAX_CONSECUTIVE_FAILURES = 8
_RETRYABLE_STATUS_CODES = {408, 429, 500, 502, 503, 504}
_LOOPBACK_HOST_PATTERN = re.compile(r"localhost|127(\.\d+){3}|::1")


class RequestError(Exception):
    """A failed request. The message is a clause that contains no credentials."""

    def __init__(self, reason: str, *, is_transient: bool = False, status_code: int | None = None):
        super().__init__(reason)
        self.is_transient = is_transient
        self.status_code = status_code


class RequestSkippedError(RequestError):
    """The request was never sent, because earlier ones had failed."""


@dataclass(frozen=True)
class RequestPolicy:
    concurrency: int = 4
    timeout: float = 20.0
    """Seconds for one attempt."""
    max_attempts: int = 3
    initial_backoff: float = 0.25
    """Seconds before the second attempt. It doubles for each later one."""
    requests_per_second: float | None = None
    """The rate limit, or None for no limit."""

    def compute_attempt_limit(self, success_count: int) -> int:
        """Return `max_attempts`, plus one after 100 successes and one more for each doubling up to 6,400."""
        return self.max_attempts + min((success_count // 100).bit_length(), 7)


def send_requests[ItemT, ResultT](
    send: Callable[[ItemT], ResultT],
    items: Sequence[ItemT],
    policy: RequestPolicy,
    *,
    max_consecutive_failures: int = _MAX_CONSECUTIVE_FAILURES,
    success_count: int = 0,
) -> list[ResultT | RequestError]:
    """Call `send` on each item concurrently, and return its result or `RequestError` for each item, in order.

    Transient errors are retried. Until an item fails, the attempt limit grows with the number of successes that a
    failure would waste; `success_count` counts those of earlier calls. After `max_consecutive_failures`, the
    remaining items get a `RequestSkippedError`. `send` must enforce `policy.timeout`, as `JsonHttpClient` does.
    """
    stopped, lock = threading.Event(), threading.Lock()
    failures: list[RequestError] = []  # since the last success
    has_failed = False

    def send_with_retries(item: ItemT) -> ResultT | RequestError:
        attempt = 1
        while True:
            try:
                return send(item)
            except RequestError as error:
                attempt_limit = policy.compute_attempt_limit(0 if has_failed else success_count)
                if not error.is_transient or attempt >= attempt_limit:
                    return error
                if stopped.wait(min(policy.initial_backoff * 2 ** (attempt - 1), _MAX_BACKOFF_SECONDS)):
                    return error
            attempt += 1

    def send_unless_stopped(item: ItemT) -> ResultT | RequestError:
        nonlocal success_count, has_failed
        if stopped.is_set():
            return RequestSkippedError(
                f"not asked after earlier failures ({failures[-1]})" if failures else "not asked"
            )
        result = send_with_retries(item)
        with lock:
            if isinstance(result, RequestError):
                failures.append(result)
                has_failed = True
            elif not stopped.is_set():
                failures.clear()
                success_count += 1
            if len(failures) >= max_consecutive_failures:
                stopped.set()
        return result

    pool = ThreadPoolExecutor(policy.concurrency)
    try:
        return list(pool.map(send_unless_stopped, items))
    finally:
        stopped.set()
        pool.shutdown(wait=False)  # after an interrupt, closing the client ends any wait on the rate limiter


class _RateLimiter:
    """The request schedule of one server, shared by all of its clients."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_request_time = self._blocked_until = -math.inf

    def block_requests(self, seconds: float) -> None:
        with self._lock:
            self._blocked_until = max(self._blocked_until, time.monotonic() + seconds)

    def acquire_permit(self, rate: float | None, closed: threading.Event) -> None:
        """Wait until `rate` per second allows a request. Raise `RequestError` on `closed` or too long a wait."""
        while True:
            with self._lock:
                now = time.monotonic()
                delay = max(self._blocked_until, self._last_request_time + (1 / rate if rate else 0)) - now
                if delay <= 0:
                    self._last_request_time = now
                    return
            if delay > MAX_RETRY_AFTER_SECONDS:
                raise RequestError(f"its Retry-After header blocks requests for {delay:,.0f} s more")
            if closed.wait(delay):
                raise RequestSkippedError("not asked")


_RATE_LIMITERS: dict[bytes, _RateLimiter] = {}


class JsonHttpClient:
    """A client for the JSON service at `url`, whose credentials and query are sent with every request.

    Redirects are not followed and a loopback host is never reached through a proxy, so that addresses go only
    to the configured host. A malformed `url` raises `RequestError`.
    """

    def __init__(self, url: str, policy: RequestPolicy):
        logging.getLogger("httpx").setLevel(logging.WARNING)  # below that, it logs whole URLs
        try:
            self._url = httpx.URL(url)
        except httpx.InvalidURL:
            raise RequestError("the URL is malformed") from None
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise RequestError("the URL needs http:// or https:// and a host")
        self._timeout = policy.timeout
        self._requests_per_second = policy.requests_per_second
        self._rate_limiter = _RATE_LIMITERS.setdefault(self._url.netloc, _RateLimiter())
        self._closed = threading.Event()
        try:
            self._httpx_client = httpx.Client(
                timeout=policy.timeout,
                headers={"User-Agent": f"pytest-mailwoman/{__version__}", "Accept-Encoding": "identity"},
                trust_env=not _LOOPBACK_HOST_PATTERN.fullmatch(self._url.host),
            )
        except ValueError, httpx.InvalidURL:  # their messages quote the proxy's URL
            raise RequestError(
                "HTTP_PROXY, HTTPS_PROXY, ALL_PROXY or NO_PROXY is malformed; a proxy's URL starts with "
                "http://, https://, socks5:// or socks5h://"
            ) from None
        except OSError:
            raise RequestError("SSL_CERT_FILE or SSL_CERT_DIR names no certificates") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._httpx_client.close()

    def request_json(self, path: str = "", *, query: Mapping[str, str] | None = None, body: object = None) -> Any:
        """GET `path` under the client's URL, or POST `body`, once the rate limit allows. Raise `RequestError`."""
        url = self._url.copy_with(path=self._url.path.rstrip("/") + path or "/").copy_merge_params(query or {})
        self._rate_limiter.acquire_permit(self._requests_per_second, self._closed)
        try:
            with self._httpx_client.stream("GET" if body is None else "POST", url, json=body) as response:
                if response.status_code in _RETRYABLE_STATUS_CODES:
                    self._rate_limiter.block_requests(_parse_retry_after(response))
                _check_status(response)
                return msgspec.json.decode(self._read_body_within_limits(response))
        except httpx.TimeoutException:
            raise RequestError(f"no reply within {self._timeout:g} s", is_transient=True) from None
        except httpx.HTTPError as error:
            raise RequestError(f"the connection failed ({error})", is_transient=True) from None
        except socksio.SOCKSError:
            raise RequestError("the proxy in the environment does not support SOCKS 5") from None
        except httpx.InvalidURL:
            raise RequestError("the reply contains a malformed URL") from None
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            raise RequestError("the reply is not JSON") from None

    def _read_body_within_limits(self, response: httpx.Response) -> bytearray:
        body, deadline = bytearray(), time.monotonic() + self._timeout
        for chunk in response.iter_raw():
            body += chunk
            if len(body) > MAX_RESPONSE_BYTES:
                raise RequestError(f"the reply is over the limit of {MAX_RESPONSE_BYTES // limits.MIB} MiB")
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("")
        return body


def _check_status(response: httpx.Response) -> None:
    """Raise `RequestError` unless the status is 200. The response's text is omitted, as it may echo credentials."""
    code = response.status_code
    if code != httpx.codes.OK:
        status = f"HTTP {code} {httpx.codes.get_reason_phrase(code)}".strip()
        reason = f"it answered {status}" + (", and redirects are not followed" if response.is_redirect else "")
        raise RequestError(reason, is_transient=code in _RETRYABLE_STATUS_CODES, status_code=code)


def _parse_retry_after(response: httpx.Response) -> float:
    """Return `Retry-After` in seconds, or 0 if it is invalid. A date is compared with the server's `Date` header."""
    value = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    retry_date, server_date = parsedate_tz(value), parsedate_tz(response.headers.get("Date", ""))
    try:
        return mktime_tz(retry_date) - (mktime_tz(server_date) if server_date else time.time()) if retry_date else 0
    except OverflowError, ValueError:
        return 0
