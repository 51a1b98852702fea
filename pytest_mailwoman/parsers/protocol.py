"""The interfaces that every kind of model implements."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base import files


class ParserInput(NamedTuple):
    text: str
    country: str = ""
    """Selects the overlay, if there is one, and is passed to a parser that uses it."""


class Parser(Protocol):
    @property
    def cache_key(self) -> str | None:
        """A hash of everything but the input that can change a prediction. None disables caching."""

    def parse(self, texts: Sequence[str]) -> list[Parse]:
        """Return one prediction per text, in order. Raise `InputError` if one cannot be obtained."""


@runtime_checkable
class CountryAwareParser(Parser, Protocol):
    """A parser that accepts each text's country."""

    @property
    def uses_country(self) -> bool:
        """Whether the country can change a prediction."""

    def parse(self, texts: Sequence[str], countries: Sequence[str] = ()) -> list[Parse]: ...


def build_parser_inputs(texts: Sequence[str], countries: Sequence[str]) -> list[ParserInput]:
    return [ParserInput(*pair) for pair in zip(texts, countries or [""] * len(texts), strict=True)]


def strip_unused_countries(parser: Parser, inputs: Iterable[ParserInput]) -> list[ParserInput]:
    """Return `inputs`, without countries if `parser` ignores them, so that equal texts share a prediction."""
    if isinstance(parser, CountryAwareParser) and parser.uses_country:
        return list(inputs)
    return [ParserInput(parser_input.text) for parser_input in inputs]


def parse_inputs(parser: Parser, inputs: Sequence[ParserInput]) -> list[Parse]:
    texts = [parser_input.text for parser_input in inputs]
    if isinstance(parser, CountryAwareParser) and parser.uses_country:
        return parser.parse(texts, [parser_input.country for parser_input in inputs])
    return parser.parse(texts)


@runtime_checkable
class PortableParser(CountryAwareParser, Protocol):
    """A parser that is fully defined by its content and settings, so that another process or machine can run it.

    It may use a fast path, which it verifies as it runs. On a mismatch it disables the fast path and its
    `cache_key` changes: every prediction made under the old key is then invalid.
    """

    @property
    def uses_fast_path(self) -> bool: ...

    def disable_fast_path(self) -> None: ...

    def compute_fingerprint(self) -> str:
        """Return a hash that is equal on two machines only if their predictions are equal."""

    @property
    def content_key(self) -> str: ...

    def serialize_content(self) -> bytes: ...

    def serialize_settings(self) -> bytes: ...


@dataclass(frozen=True, eq=False)
class Model:
    """An opened MODEL argument, with the identity that a verdict records for it."""

    name: str
    kind: Literal["bundle", "recorded", "callable", "command", "service"]
    parser: Parser
    sha256: str | None
    """None for a callable, a command or a service, which only its predictions identify."""
    overlays: Mapping[str, Parser] = field(default_factory=dict)
    digests: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    approval_blockers: tuple[str, ...] = ()
    """The reasons why a run with this model cannot approve."""

    @property
    def parsers(self) -> list[Parser]:
        return list(dict.fromkeys([self.parser, *self.overlays.values()]))

    @property
    def onnx_sha256(self) -> str | None:
        """The hash of `model.onnx` alone, which identifies a model in Mailwoman's files."""
        return self.digests.get("model.onnx")

    def get_parser(self, country: str) -> Parser:
        return self.overlays.get(country, self.parser)

    def get_calibration_table(self) -> Sequence[tuple[float, float]] | None:
        """Return the model's (raw, calibrated) confidence pairs, if it has any."""
        return None


def hash_content_and_settings(content: str, **settings: object) -> str:
    """Return the hash `content`, combined with `settings` if any of them is set."""
    return files.hash_mapping({"content": content, **settings}) if any(settings.values()) else content
