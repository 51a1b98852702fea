"""The controller's side of using xdist's workers as an inference pool. `xdist_worker.py` is the other side.

Each worker has its own channel. Between collecting and running its tests it parses chunks of text, and then
receives every check's result. Workers therefore need no spec, rows or shared disk, nothing is inferred twice,
and a very large country is distributed like any other.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import execnet
import msgspec
import pytest

from pytest_mailwoman import __version__
from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.predictor import InputChunk, parse_chunks_locally
from pytest_mailwoman.parsers.protocol import Parser, PortableParser
from pytest_mailwoman.plugin.items import CheckItemPlugin, ItemSelection, SessionResults

_REPLY_TIMEOUT_SECONDS = 600
_CONNECTION_ERRORS = (EOFError, OSError, execnet.RemoteError, execnet.TimeoutError)

_ParseReply = tuple[list[Parse], bool]
"""A chunk's predictions, and whether the worker's parser still uses its fast path."""


class _WorkerLostError(Exception):
    """The worker is unusable, and its chunk must be reassigned."""


@dataclass(eq=False)
class _WorkerConnection:
    node: Any
    channel: execnet.Channel
    host: str = ""
    thread_count: int = 1
    content_keys: set[str] = field(default_factory=set)
    parser_keys: set[str | None] = field(default_factory=set)

    def send_request(self, *request: object) -> Any:
        try:
            self.channel.send(request)
        except _CONNECTION_ERRORS:
            raise _WorkerLostError("was lost") from None
        return self.receive_reply()

    def receive_reply(self) -> Any:
        """Wait for a reply. Raise `InputError` if the worker reports one, and `_WorkerLostError` if none comes."""
        for _ in range(_REPLY_TIMEOUT_SECONDS * 5):
            try:
                status, value = self.channel.receive(timeout=0.2)
            except execnet.TimeoutError:
                if self.node.channel.isclosed():
                    break
            except _CONNECTION_ERRORS:
                break
            else:
                if status != "ok":
                    raise InputError(value)
                return value
        raise _WorkerLostError("was lost")


class WorkerPool:
    def __init__(self, get_item_plugin: Callable[[], CheckItemPlugin], add_note: Callable[[str], None]):
        """Take callbacks, because the pool is created before the check items and the predictor."""
        self.approval_blockers: list[str] = []
        self._get_item_plugin = get_item_plugin
        self._add_note = add_note
        self._workers: list[_WorkerConnection] = []
        self._active_workers: list[_WorkerConnection] = []
        self._dropped_nodes: set[Any] = set()
        self._encoded_results: bytes | None = None
        self._fingerprint_lock = threading.Lock()

    @property
    def has_workers(self) -> bool:
        return bool(self._workers)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        channel, item_plugin = node.gateway.newchannel(), self._get_item_plugin()
        tests = {"plan": list(item_plugin.check_ids), "fixture_tests": dict(item_plugin.fixture_tests)}
        node.workerinput["mailwoman"] = {**tests, "channel": channel}
        self._workers.append(_WorkerConnection(node, channel))
        if self._encoded_results is not None:  # a replacement worker can receive only after its first message
            channel.setcallback(lambda _: channel.send(("results", self._encoded_results)))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if not error:
            return
        if node not in self._dropped_nodes:
            self.approval_blockers.append(f"Worker {node.gateway.id} died while running tests. Run again.")
        if not node.gateway.spec.popen:  # xdist would try to reach the lost host again, and crash if it cannot
            node.gateway.spec = execnet.XSpec("execmodel=main_thread_only//popen")

    def wait_for_collection(self) -> ItemSelection:
        """Wait for the workers to collect, and return what they selected."""
        selection = ItemSelection(self._get_item_plugin().check_ids, needs_run_fixture=False)
        cores_by_host: dict[str, int] = {}
        for worker in self._workers:
            try:
                version, worker.host, cores_by_host[worker.host], selection = worker.receive_reply()
                if version != __version__:
                    raise _WorkerLostError(f"has pytest-mailwoman {version}, not {__version__}")
                self._active_workers.append(worker)
            except _WorkerLostError as error:
                self._drop_worker(worker, error)
        worker_counts = Counter(worker.host for worker in self._active_workers)
        for worker in self._active_workers:
            worker.thread_count = max(1, cores_by_host[worker.host] // worker_counts[worker.host])
        return ItemSelection(*selection)

    def parse_chunks(self, parser: Parser, chunks: Sequence[InputChunk]) -> Iterator[tuple[InputChunk, list[Parse]]]:
        """Distribute `chunks` over the workers. Parse locally if `parser` is not portable or no worker remains."""
        pending = dict(enumerate(chunks))
        while pending and self._active_workers and isinstance(parser, PortableParser):
            idle_workers: SimpleQueue[_WorkerConnection] = SimpleQueue()
            for worker in self._active_workers:
                idle_workers.put(worker)
            executor = ThreadPoolExecutor(len(self._active_workers))
            try:
                futures = {
                    executor.submit(self._parse_on_worker, idle_workers, parser, chunk): index
                    for index, chunk in pending.items()
                }
                for future in as_completed(futures):
                    if (reply := future.result()) is None:
                        break  # a worker was lost: redistribute the pending chunks
                    yield pending.pop(futures.pop(future)), _apply_parse_reply(parser, reply)
            finally:
                executor.shutdown(cancel_futures=True)
            for future, index in futures.items():
                if not future.cancelled() and (reply := future.result()) is not None:
                    yield pending.pop(index), _apply_parse_reply(parser, reply)
        yield from parse_chunks_locally(parser, list(pending.values()))

    def send_results(self, results: SessionResults) -> None:
        """Send `results` to every worker, which then starts its tests."""
        self._encoded_results = msgspec.json.encode(results)
        self._active_workers = []
        for worker in self._workers:
            with suppress(*_CONNECTION_ERRORS):
                worker.channel.send(("results", self._encoded_results))

    def _parse_on_worker(
        self, idle_workers: SimpleQueue[_WorkerConnection], parser: PortableParser, chunk: InputChunk
    ) -> _ParseReply | None:
        """Parse `chunk` on the next idle worker. Return None if that worker is lost."""
        worker = idle_workers.get()
        try:
            if worker not in self._active_workers:
                return None
            if parser.cache_key not in worker.parser_keys:
                self._load_parser(worker, parser)
            reply = worker.send_request("parse_chunk", parser.cache_key, msgspec.msgpack.encode(chunk))
            return msgspec.msgpack.decode(reply, type=_ParseReply)
        except _WorkerLostError as error:
            self._active_workers.remove(worker)
            self._drop_worker(worker, error)
            return None
        finally:
            idle_workers.put(worker)

    def _load_parser(self, worker: _WorkerConnection, parser: PortableParser) -> None:
        """Send `parser` to `worker`. Raise `_WorkerLostError` if the worker's predictions would differ."""
        content_key, key = parser.content_key, parser.cache_key
        if content_key not in worker.content_keys:
            worker.send_request("store_content", content_key, parser.serialize_content())
            worker.content_keys.add(content_key)
        settings = parser.serialize_settings()
        worker_key = worker.send_request("load_parser", key, content_key, settings, worker.thread_count)
        if worker_key != key:  # another runtime or CPU, which may change the predictions
            with self._fingerprint_lock:
                local_fingerprint = parser.compute_fingerprint()
            if worker.send_request("compute_fingerprint", key) != local_fingerprint:
                raise _WorkerLostError("has a runtime or CPU that gives other answers than this machine's")
        worker.parser_keys.add(key)

    def _drop_worker(self, worker: _WorkerConnection, error: _WorkerLostError) -> None:
        """Note that `worker` does no more inference, and exempt its later crash from the approval blockers."""
        self._dropped_nodes.add(worker.node)
        self._add_note(f"worker {worker.node.gateway.id} {error}, so its share was inferred elsewhere")


def _apply_parse_reply(parser: PortableParser, reply: _ParseReply) -> list[Parse]:
    """Return the reply's parses, and disable the fast path of `parser` if the worker disabled its own."""
    parses, worker_uses_fast_path = reply
    if parser.uses_fast_path and not worker_uses_fast_path:
        parser.disable_fast_path()
    return parses
