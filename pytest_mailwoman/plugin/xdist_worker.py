"""An xdist worker: it parses the controller's chunks, then runs its tests. See `xdist_controller.py`."""

import socket
from typing import TYPE_CHECKING, Any

import msgspec
import pytest

from pytest_mailwoman import __version__
from pytest_mailwoman.base.concurrency import count_usable_cores
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle import deserialize_bundle_parser
from pytest_mailwoman.parsers.protocol import ParserInput, PortableParser, parse_inputs
from pytest_mailwoman.plugin import FIXTURE_PROVIDER_KEY, disable_assertion_rewriting
from pytest_mailwoman.plugin.items import CheckItemPlugin, SessionResults

if TYPE_CHECKING:
    from pytest_mailwoman.plugin.fixtures import FixtureProvider


class WorkerPlugin:
    @classmethod
    def register_plugins(cls, config: pytest.Config) -> None:
        worker_input = config.workerinput["mailwoman"]  # type: ignore[attr-defined]
        item_plugin = CheckItemPlugin(config, worker_input["plan"], worker_input.get("fixture_tests", {}))
        config.pluginmanager.register(item_plugin, "mailwoman-suite")
        config.stash[FIXTURE_PROVIDER_KEY] = lambda: _build_fixture_provider(config, item_plugin)
        config.pluginmanager.register(cls(item_plugin, worker_input["channel"]), "mailwoman-worker")

    def __init__(self, item_plugin: CheckItemPlugin, channel: Any):
        self._item_plugin = item_plugin
        self._channel = channel

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Serve inference before reporting the collected tests to xdist, so that a lost worker loses no tests."""
        handshake = __version__, socket.gethostname(), count_usable_cores(), tuple(self._item_plugin.selection)
        self._channel.send(("ok", handshake))
        with disable_assertion_rewriting(session.config):
            self._serve_requests(_InferenceHandler())

    def _serve_requests(self, handler: _InferenceHandler) -> None:
        for method, *arguments in self._channel:
            if method == "results":
                self._item_plugin.results = msgspec.json.decode(arguments[0], type=SessionResults)
                return
            try:
                reply = "ok", getattr(handler, method)(*arguments)
            except InputError as error:
                reply = "input", str(error)
            self._channel.send(reply)


class _InferenceHandler:
    """Handles the controller's requests. Contents are keyed by hash, and parsers by the controller's cache key."""

    def __init__(self) -> None:
        self._contents: dict[str, bytes] = {}
        self._parsers: dict[str, PortableParser] = {}

    def store_content(self, key: str, content: bytes) -> None:
        self._contents[key] = content

    def load_parser(self, key: str, content_key: str, settings: bytes, thread_count: int) -> str | None:
        """Build a parser from stored content, keep it under `key`, and return its cache key on this machine."""
        self._parsers[key] = deserialize_bundle_parser(self._contents[content_key], settings, thread_count)
        return self._parsers[key].cache_key

    def compute_fingerprint(self, key: str) -> str:
        return self._parsers[key].compute_fingerprint()

    def parse_chunk(self, key: str, chunk: bytes) -> bytes:
        """Parse MessagePack inputs with the parser under `key`. Return MessagePack `(parses, uses_fast_path)`."""
        parser = self._parsers[key]
        parses = parse_inputs(parser, msgspec.msgpack.decode(chunk, type=list[ParserInput]))
        return msgspec.msgpack.encode((parses, parser.uses_fast_path))


def _build_fixture_provider(config: pytest.Config, item_plugin: CheckItemPlugin) -> FixtureProvider:
    """Return a provider that loads the spec and the models only if a user test requests one."""
    from pytest_mailwoman.gate.inputs import ModelPair, load_plan, open_models
    from pytest_mailwoman.gate.public_types import Run
    from pytest_mailwoman.parsers.predictor import Predictor
    from pytest_mailwoman.plugin.controller import read_plugin_options
    from pytest_mailwoman.plugin.fixtures import FixtureProvider
    from pytest_mailwoman.plugin.hooks import ProjectHooks
    from pytest_mailwoman.results.rows import ScoredRow

    def get_run() -> Run | None:
        verdict, rows = item_plugin.results.verdict, item_plugin.results.rows
        return Run(verdict, lambda: msgspec.json.decode(rows, type=list[ScoredRow])) if verdict else None

    def load_models() -> tuple[ModelPair, Predictor]:
        run_config = read_plugin_options(config).run_config
        spec = load_plan(run_config, ProjectHooks(config)).spec
        return open_models(spec, run_config), Predictor(use_cache=run_config.use_cache)

    return FixtureProvider(config, load_models, get_run)
