"""An HTTP service as a model: `libpostal+http://HOST:PORT` or `mailwoman+https://HOST`."""

import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import replace
from functools import partial
from typing import Literal

import msgspec

from pytest_mailwoman.address.labels import BUILTIN_LABEL_MAPS, LabelMap, parse_predicted_components, parse_spans
from pytest_mailwoman.address.normalization import normalize_text
from pytest_mailwoman.address.spans import Parse, map_utf16_to_code_point_offsets
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.http import (
    MIN_REQUESTS_PER_SECOND,
    JsonHttpClient,
    RequestError,
    RequestPolicy,
    RequestSkippedError,
    send_requests,
)
from pytest_mailwoman.base.redaction import redact_text, reject_placeholders

RESUME_ENV_VAR = "MW_RESUME"
_SOURCE_PATTERN = re.compile(r"(libpostal|mailwoman)\+(https?://.*)", re.IGNORECASE)
_ENDPOINT_PATTERN = re.compile(r"(?<!/)(/v1)?/parser?/?(?=[?#]|$)")
_RATE_PATTERN = re.compile(r"rate=([0-9]*\.?[0-9]+)", re.IGNORECASE)
_DEFAULT_POLICY = RequestPolicy()
_MAX_UTF16_UNITS = 1024
_RESUME_RECHECK_INTERVAL = 10
_UNSUPPORTED_DIALECT_STATUSES = (400, 404, 405, 422)
_LIBPOSTAL_DIALECTS: list[Callable[[JsonHttpClient, str], object]] = [
    lambda client, text: client.request_json("/parse", query={"address": text}),  # Pelias's libpostal-service
    lambda client, text: client.request_json("/parser", body={"query": text}),  # libpostal-rest
    lambda client, text: client.request_json("/parse", query={"query": text}),
]


class _LibpostalComponent(msgspec.Struct):
    label: str
    value: str


class _ParseTreeNode(msgspec.Struct):
    tag: str
    value: str
    start: int
    end: int
    confidence: float | None = None
    children: list[_ParseTreeNode] = []


class _ParseTree(msgspec.Struct):
    roots: list[_ParseTreeNode]


class _MailwomanResponse(msgspec.Struct):
    tree: _ParseTree


class ResumeState:
    """A service's predictions so far, saved on failure so that the user can resume the run.

    The model behind a URL can change undetected. Saved predictions are therefore used only with the resume code
    that the failure printed, only once, and never for an approval. Texts are stored only as hashes.
    """

    def __init__(self, service_identity: Mapping[str, object]):
        """`service_identity` holds every known setting that can change a prediction."""
        self._key = files.hash_mapping(service_identity)
        self._path = files.get_cache_directory() / "interrupted" / self._key
        self._predictions: dict[str, Parse] = {}
        self._resumed_predictions: dict[str, Parse] = {}
        if code := os.environ.get(RESUME_ENV_VAR):
            with suppress(OSError, msgspec.DecodeError):
                if _compute_resume_code(data := self._path.read_bytes()) == code.strip().lower():
                    _, self._resumed_predictions = msgspec.msgpack.decode(data, type=tuple[str, dict[str, Parse]])
        self.resumed_count = len(self._resumed_predictions)

    def __len__(self) -> int:
        return len(self._predictions)

    def get_resumed_prediction(self, text: str) -> Parse | None:
        return self._resumed_predictions.get(self._hash_text(text)) if self._resumed_predictions else None

    def add_predictions(self, parses: Mapping[str, Parse]) -> None:
        """Keep `parses` in memory by text hash, until `save_predictions` writes them."""
        self._predictions.update((self._hash_text(text), parse) for text, parse in parses.items())

    def delete_saved_predictions(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def save_predictions(self) -> str:
        """Save the predictions. Return instructions for resuming, or an empty string if nothing was saved."""
        if not (predictions := self._resumed_predictions | self._predictions):
            return ""
        data = msgspec.msgpack.encode((uuid.uuid4().hex, predictions))  # the nonce makes every resume code unique
        try:
            files.write_atomic(self._path, data)
        except InputError:
            return ""
        return (
            f" Its answers so far ({len(predictions):,}) are kept: if the same model is behind it then, run "
            f"again with {RESUME_ENV_VAR}={_compute_resume_code(data)} to ask only for the rest."
        )

    def _hash_text(self, text: str) -> str:
        return files.hash_bytes((self._key + text).encode())[:32]


def _compute_resume_code(data: bytes) -> str:
    return files.hash_bytes(data)[:12]


class ServiceParser:
    cache_key = None  # the model behind a URL can change at any time

    def __init__(
        self, source: str, label_map: LabelMap, *, input_mode: Literal["fragmented", "formatted"] = "fragmented"
    ):
        reject_placeholders(source)
        self.name = redact_text(source)
        if not (match := _SOURCE_PATTERN.fullmatch(source)):
            raise InputError(
                f"{self.name} names no known protocol. Write libpostal+http://HOST:PORT for libpostal's "
                "/parse, or mailwoman+http://HOST:PORT for Mailwoman's /v1/parse; https works too."
            )
        url, _, option = match[2].partition("#")
        self._url = _ENDPOINT_PATTERN.sub("", url, count=1)
        self._policy = replace(_DEFAULT_POLICY, requests_per_second=self._parse_rate_option(option) if option else None)
        self._is_mailwoman = match[1].lower() == "mailwoman"
        self._label_map = label_map if self._is_mailwoman else {**BUILTIN_LABEL_MAPS["libpostal"], **label_map}
        self._input_mode = input_mode
        self._dialects = _LIBPOSTAL_DIALECTS
        self._resume_state = ResumeState({"url": match[1] + url, "labels": dict(label_map), "mode": input_mode})
        self.notes = (f"{self.name} is asked in {input_mode} mode",) if self._is_mailwoman else ()
        self.approval_blockers: tuple[str, ...] = ()
        if self._resume_state.resumed_count:
            self.approval_blockers = (
                f"{self.name} was resumed: up to {self._resume_state.resumed_count:,} of its answers are from an "
                f"earlier run, and so perhaps another model. To approve, run without {RESUME_ENV_VAR}.",
            )

    def parse(self, texts: Sequence[str]) -> list[Parse]:
        """Request each text's prediction, saving progress on failure. Of resumed texts, only a sample is rechecked."""
        self._resume_state.delete_saved_predictions()
        resumed = {
            text: parse for text in texts if (parse := self._resume_state.get_resumed_prediction(text)) is not None
        }
        requested_texts = [*list(resumed)[::_RESUME_RECHECK_INTERVAL], *(text for text in texts if text not in resumed)]
        results = dict(zip(requested_texts, self._request_predictions(requested_texts), strict=True))
        parses = {text: result for text, result in results.items() if isinstance(result, Parse)}
        if any(resumed.get(text, parse) != parse for text, parse in parses.items()):
            raise InputError(
                f"{self.name} has changed since the run that was to be resumed. Run again without {RESUME_ENV_VAR}."
            )
        self._resume_state.add_predictions(parses)
        for text, result in results.items():
            if isinstance(result, RequestError) and not isinstance(result, RequestSkippedError):
                raise InputError(
                    f"{self.name} returned no parse of {text!r:.200}: {result}. Check that the service is "
                    f"running at that URL and implements that protocol.{self._resume_state.save_predictions()}"
                )
        return [parses[text] if text in parses else resumed[text] for text in texts]

    def _parse_rate_option(self, option: str) -> float:
        match = _RATE_PATTERN.fullmatch(option)
        if not match or float(match[1]) < MIN_REQUESTS_PER_SECOND:
            raise InputError(
                f"the URL fragment of {self.name} is not a valid rate limit. For at most five requests per second, "
                f"write #rate=5; the minimum is {MIN_REQUESTS_PER_SECOND}."
            )
        return float(match[1])

    def _request_predictions(self, texts: Sequence[str]) -> list[Parse | RequestError]:
        """Return a parse or error per text, skipping the rest after a failure. A malformed URL is an `InputError`."""
        try:
            with JsonHttpClient(self._url, self._policy) as client:
                request = partial(self._request_prediction, client)
                return send_requests(
                    request, texts, self._policy, max_consecutive_failures=1, success_count=len(self._resume_state)
                )
        except RequestError as error:
            raise InputError(f"{self.name} cannot be used: {error}. Correct it.") from None

    def _request_prediction(self, client: JsonHttpClient, text: str) -> Parse:
        """Request one parse. A blank text, or one over Mailwoman's length limit, is not sent: its parse is empty."""
        if not text.strip():
            return Parse()  # there is nothing to label, and services reject it
        try:
            if self._is_mailwoman:
                if not is_within_mailwoman_length_limit(text):
                    return Parse()
                response = client.request_json("/v1/parse", body={"address": text, "input_mode": self._input_mode})
                return _read_parse_tree(text, msgspec.convert(response, _MailwomanResponse).tree, self._label_map)
            components = msgspec.convert(self._query_libpostal(client, text), list[_LibpostalComponent])
            pairs = [(component.label, component.value) for component in components]
            return parse_predicted_components(text, pairs, self._label_map)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise RequestError(f"its response cannot be read ({str(error).rstrip('.')})") from None

    def _query_libpostal(self, client: JsonHttpClient, text: str) -> object:
        """Try each dialect and return the first response. Later requests use only the accepted dialect."""
        errors = []
        for dialect in self._dialects:
            try:
                response = dialect(client, text)
            except RequestError as error:
                if error.status_code not in _UNSUPPORTED_DIALECT_STATUSES:
                    raise
                errors.append(error)
            else:
                self._dialects = [dialect]
                return response
        raise errors[0]


def is_within_mailwoman_length_limit(text: str) -> bool:
    """Return whether Mailwoman's API accepts an address of this length. Its users get no parse of a longer one."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2 <= _MAX_UTF16_UNITS


def _read_parse_tree(text: str, tree: _ParseTree, label_map: LabelMap) -> Parse:
    """Convert every node, at any depth, to a span. A node's value must match the text at its UTF-16 offsets."""
    offsets = map_utf16_to_code_point_offsets(text)
    spans, pending = [], list(tree.roots)
    while pending:
        node = pending.pop()
        pending += node.children
        start, end = offsets.get(node.start), offsets.get(node.end)
        if start is None or end is None or normalize_text(text[start:end]) != normalize_text(node.value):
            raise ValueError(f"{node.value!r:.80} is not at UTF-16 offsets {node.start} to {node.end}")
        spans.append({"tag": node.tag, "start": start, "end": end, "confidence": node.confidence})
    return parse_spans(text, spans, label_map)
