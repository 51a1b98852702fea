"""Parse YAML with every scalar as a string (`NO` is Norway, `02142` a postcode) and a line number for every value."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.base.redaction import redact_text

_NULL_LITERALS = ("", "~", "null", "Null", "NULL")
_UNIT_NUMBER_PATTERN = re.compile(r" +#([A-Za-z]?\d|[A-Z]\b)")  # as in `12 Main St #4, Stowe`
_KeyPath = tuple[str, ...]


class Section(BaseModel):
    """A YAML mapping with fixed keys. An unknown key is an error that suggests the closest valid key."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, use_attribute_docstrings=True
    )

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Convert a shorthand value to the mapping that it stands for."""
        return value

    @classmethod
    def _find_key_error(cls, key: str, item: object) -> str | None:
        if key.isdigit():  # {minimum: 0,85} is `minimum: 0` and a key named 85
            return f"unknown key {key!r}. Write numbers with a decimal point, not a comma."
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        if key.lower() not in fields:
            return f"unknown key {redact_text(key)!r}. {format_suggestion(key, fields)}"
        if item is None and fields[key.lower()].default not in ({}, ""):  # ignoring it could drop a safeguard
            return f"`{key}` has no value. Give it one, or remove it."
        return None

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, value: Any) -> Any:
        """Expand shorthand, reject an unknown or empty key, then lowercase the keys and drop null values."""
        value = {} if value is None else cls.expand(value)
        if not isinstance(value, dict):
            return value
        for key, item in value.items():
            if problem := cls._find_key_error(key, item):
                raise PydanticCustomError("key", "{problem}", {"key": key, "problem": problem})
        return {key.lower(): item for key, item in value.items() if item is not None}


@dataclass(frozen=True)
class YamlDocument:
    path: Path
    sha256: str
    value: Any
    line_numbers: Mapping[_KeyPath, int]

    def get_line_number(self, *location: object) -> int:
        """Return the line of the value at key path `location`, or of its closest ancestor that is in the file."""
        key_path: _KeyPath = ()
        for key in location:
            if (child_path := (*key_path, str(key).lower())) in self.line_numbers:
                key_path = child_path
        return self.line_numbers.get(key_path, 1)

    def validate_as[M: BaseModel](self, model: type[M]) -> M:
        """Validate the document as `model`. Validators get its directory as their context, to resolve paths."""
        try:
            return model.model_validate(self.value, context=self.path.parent)
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
        location = _to_source_key_path([key for key in error["loc"] if key != "[key]"], self.value)
        message = error["msg"].removeprefix("Value error, ")
        shown_input = redact_text(repr(error["input"]))[:60]
        if error["type"] == "missing":
            message = f"`{location.pop()}` is missing. Add it."
        elif error["type"] in ("model_type", "dict_type"):
            message = f"expected `key: value` lines, not {shown_input}."
        elif error["type"] not in ("key", "value_error"):
            message = f"{message.replace('Input should', 'should')}, not {shown_input}."
        line = self.get_line_number(*location, error.get("ctx", {}).get("key"))
        section = ".".join(map(str, location))
        raise InputError(f"{section}: {message}" if section else message, self.path, line)


def _to_source_key_path(location: list[str | int], value: Any) -> list[str | int]:
    """Return `location` without list indices where the file has a single value as shorthand for a list."""
    key_path: list[str | int] = []
    for step in location:
        if isinstance(step, str):
            keys = value if isinstance(value, dict) else {}
            value = next((item for key, item in keys.items() if key.lower() == step.lower()), None)
        elif isinstance(value, list):
            value = value[step]
        else:
            continue
        key_path.append(step)
    return key_path


def read_yaml(path: Path, *, case_sensitive_keys: bool = False) -> YamlDocument:
    """Parse a YAML file. Keys that differ only in case are duplicates, unless `case_sensitive_keys` is set."""
    data = files.read_file_bytes(path, limits.MAX_YAML_BYTES)
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    text = files.decode_text(data, path)
    builder = _DocumentBuilder(path, text, yaml.parse(text, loader), case_sensitive_keys)
    try:
        value = builder.build_document()
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        hint = "Indent with spaces, and put quotes around text that contains `: ` or starts with a symbol."
        raise InputError(f"not valid YAML: {problem}. {hint}", path, mark.line + 1 if mark else 1) from None
    return YamlDocument(path, files.hash_bytes(data), value, builder.line_numbers)


class _DocumentBuilder:
    """Builds plain values from the parser's events, so that limits apply before any large value is allocated."""

    def __init__(self, path: Path, text: str, events: Iterator[Any], case_sensitive_keys: bool):
        self.case_sensitive_keys = case_sensitive_keys
        self.text = text
        self.path = path
        self.events = events
        self.line_numbers: dict[_KeyPath, int] = {}
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.value_count = 0

    def build_document(self) -> Any:
        """Return the value of the only nonempty document, or None. Raise `InputError` if there are several."""
        starts = (event for event in self.events if isinstance(event, yaml.DocumentStartEvent))
        documents = [(start, self._build_value(next(self.events), ())) for start in starts]
        nonempty = [(start, value) for start, value in documents if value is not None]
        if len(nonempty) > 1:
            raise self._build_error("a second document starts here. Keep one per file.", nonempty[1][0])
        return nonempty[0][1] if nonempty else None

    def _build_value(self, event: Any, location: _KeyPath) -> Any:
        self.line_numbers.setdefault(location, event.start_mark.line + 1)
        initial_count = self.value_count
        self.value_count += 1
        if len(location) > limits.MAX_YAML_DEPTH:
            raise self._build_error(f"nested past the limit of {limits.MAX_YAML_DEPTH} levels.", event)
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(event)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            if not event.style and _UNIT_NUMBER_PATTERN.match(self.text, event.end_mark.index):  # type: ignore[union-attr]
                raise self._build_error("YAML takes the `#` for a comment. Put quotes around the whole value.", event)
            value = None if not event.style and event.value in _NULL_LITERALS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            children = enumerate(self._iter_child_events())
            value = [self._build_value(child, (*location, str(index))) for index, child in children]
        else:
            value = self._build_mapping(location)
        if event.anchor:
            self.anchors[event.anchor] = value, self.value_count - initial_count
        return value

    def _resolve_alias(self, event: Any) -> Any:
        if event.anchor not in self.anchors:
            raise self._build_error(f"no anchor is named {event.anchor!r}. Put quotes around a plain `*`.", event)
        value, size = self.anchors[event.anchor]
        self.value_count += size
        if self.value_count > limits.MAX_YAML_VALUES:
            raise self._build_error(f"aliases expand past the limit of {limits.MAX_YAML_VALUES:,} values.", event)
        return value

    def _build_mapping(self, location: _KeyPath) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key in self._iter_child_events():
            if not isinstance(key, yaml.ScalarEvent):
                raise self._build_error("a key must be plain text.", key)
            key_path = (*location, key.value.lower())
            if key.value in mapping or (key_path in self.line_numbers and not self.case_sensitive_keys):
                message = f"{key.value!r} repeats line {self.line_numbers[key_path]}. Keep one of them."
                raise self._build_error(message, key)
            self.line_numbers[key_path] = key.start_mark.line + 1  # type: ignore[union-attr]
            value = self._build_value(next(self.events), key_path)
            if key.value == "<<" and isinstance(value, dict):
                merged = value
            else:
                mapping[key.value] = value
        return merged | mapping

    def _iter_child_events(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def _build_error(self, message: str, event: Any) -> InputError:
        return InputError(message, self.path, event.start_mark.line + 1)
