"""Recorded predictions: the output of any parser, as JSON Lines."""

import re
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress
from operator import not_
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from pytest_mailwoman.address.alignment import fold_for_comparison
from pytest_mailwoman.address.countries import parse_country_code
from pytest_mailwoman.address.labels import (
    BUILTIN_LABEL_MAPS,
    LabelMap,
    SerializedSpan,
    parse_canonical_spans,
    parse_point,
    parse_predicted_components,
    parse_spans,
    validate_address_text,
)
from pytest_mailwoman.address.spans import TAGS, Parse
from pytest_mailwoman.base import files
from pytest_mailwoman.base.arrays import to_object_array
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import JsonLinesFile, Record
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.parsers.protocol import ParserInput, build_parser_inputs

_STREET_LINE_FIELDS = {"house_number", "street"}
_STREET_LINE_OR_POINT_FIELDS = _STREET_LINE_FIELDS | {"lat", "lon"}
_PREDICTION_FIELDS = ("spans", "components")
_GOLD_FIELD_PATTERN = re.compile("gold|expect|truth|true|target|reference|correct|^span_", re.IGNORECASE)
_GENERIC_LABELS = {"country", "region", "state", "category", "level", "null"}
_DISTINCTIVE_LABELS = TAGS.union(*BUILTIN_LABEL_MAPS.values()) - _GENERIC_LABELS
"""The labels that a record's other data is unlikely to use as field names."""
_COPIED_LABELS_HINT = "One of them may be the row's own labels. Record only `raw` and the model's prediction."


class _CanonicalRecord(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A prediction as `mw-eval parse` writes it."""

    raw: str
    spans: list[SerializedSpan]
    components: dict[str, str] | msgspec.UnsetType = msgspec.UNSET
    country: str = ""
    id: str | int = ""


_decode_canonical_record = msgspec.json.Decoder(_CanonicalRecord).decode


def _read_canonical_record(line: str) -> tuple[_CanonicalRecord, Parse] | None:
    """Decode `line` on the fast path. Return None if it needs the general `read_prediction`."""
    record = _decode_canonical_record(line)
    parsed = parse_canonical_spans(record.raw, record.spans)
    if parsed and record.components in (msgspec.UNSET, parsed[1]):
        return record, parsed[0]
    return None


class RecordedParser:
    """Looks up recorded predictions by text, and also by country if the file has any that differ by country."""

    cache_key = None

    def __init__(self, path: Path, label_map: LabelMap):
        self.path = path
        records = JsonLinesFile(path)
        self._predictions_by_input: dict[ParserInput, Parse] = {}
        with files.wrap_memory_errors(path):
            line_numbers, texts, countries, parses = self._read_records(records, label_map)
            # Only hashes are kept: passing a million texts between processes takes longer than reading them.
            self._text_hashes, first_indices = np.unique(_hash_texts(texts), return_index=True)
            self._predictions = to_object_array(parses)[first_indices]
            if len(first_indices) < len(texts):
                self._index_duplicate_texts(zip(line_numbers, texts, countries, parses, strict=True))
        self.sha256 = records.sha256

    def _read_records(
        self, records: JsonLinesFile, label_map: LabelMap
    ) -> tuple[Sequence[int], list[str], list[str], list[Parse]]:
        """Return the line numbers, texts, countries and parses. Raise `InputError` at the first invalid record."""
        line_numbers, texts, countries, parses = array("l"), [], [], []
        seen_fills_both: set[bool] = set()  # for records with both prediction fields: are both non-null?
        numbered_records = records if label_map else records.iter_with_fast_path(_read_canonical_record, '"spans"')
        for line_number, record in numbered_records:
            if isinstance(record, tuple):
                canonical, parse = record
                raw, country = canonical.raw, canonical.country and _normalize_country_code(canonical.country)
                fills_both = True if canonical.components is not msgspec.UNSET else None
            else:
                try:
                    raw, parse = read_prediction(record, label_map)
                except ValueError as error:
                    raise InputError(str(error), self.path, line_number) from None
                country, fills_both = _get_record_country(record), None
                if "spans" in record and "components" in record:
                    fills_both = record["spans"] is not None and record["components"] is not None
            if fills_both is not None and fills_both not in seen_fills_both and not parse.is_empty:
                if seen_fills_both:
                    cause = "some predictions fill both `spans` and `components`, and others leave one null."
                    raise InputError(f"{cause} {_COPIED_LABELS_HINT}", self.path, line_number)
                seen_fills_both.add(fills_both)
            line_numbers.append(line_number)
            texts.append(raw)
            countries.append(country)
            parses.append(parse)
        return line_numbers, texts, countries, parses

    def _index_duplicate_texts(self, predictions: Iterable[tuple[int, str, str, Parse]]) -> None:
        """Reject conflicting predictions for one input. Enable lookup by country if a text's predictions differ."""
        first_by_text: dict[str, Parse] = {}
        by_input: dict[ParserInput, Parse] = {}
        for line_number, raw, country, parse in predictions:
            if by_input.setdefault(ParserInput(raw, country), parse) != parse:
                raise InputError(
                    f"{raw!r} has a different prediction on an earlier line. Keep one of them, or add the "
                    "input's `country` to both.",
                    self.path,
                    line_number,
                )
            if first_by_text.setdefault(raw, parse) != parse:
                self._predictions_by_input = by_input

    @property
    def uses_country(self) -> bool:
        return bool(self._predictions_by_input)

    @property
    def has_points(self) -> bool:
        return any(parse.point for parse in self._predictions)

    def parse(self, texts: Sequence[str], countries: Sequence[str] = ()) -> list[Parse]:
        """Look up the prediction of each text. Raise `InputError` if any is not recorded."""
        hashes = _hash_texts(texts)
        order = np.argsort(hashes)  # `searchsorted` is much faster on sorted values
        indices = np.empty_like(order)
        indices[order] = self._text_hashes.searchsorted(hashes[order])
        is_recorded = indices < len(self._text_hashes)
        is_recorded[is_recorded] = self._text_hashes[indices[is_recorded]] == hashes[is_recorded]
        if is_recorded.all() and not self.uses_country:
            return list(self._predictions[indices].tolist())
        inputs = build_parser_inputs(texts, countries)
        has_prediction = map(self._predictions_by_input.__contains__, inputs) if self.uses_country else is_recorded
        if missing := list(dict.fromkeys(compress(inputs, map(not_, has_prediction)))):
            text, country = missing[0]
            country_suffix = f" in {country or 'no country'}" if is_recorded[texts.index(text)] else ""
            raise InputError(
                f"no prediction for {format_count(len(missing), 'input')}, such as {text!r}{country_suffix}. "
                "`mw-eval inputs SPEC` lists every text to record, except those of your own tests.",
                self.path,
            )
        return [self._predictions_by_input[parser_input] for parser_input in inputs]


def _hash_texts(texts: Sequence[str]) -> NDArray[np.int64]:
    """Hash each text with its length. `hash` alone covers only the internal bytes, equal for `NY` and `奎`."""
    hashes, lengths = (np.fromiter(map(function, texts), np.int64, len(texts)) for function in (hash, len))
    return hashes ^ lengths


def _get_record_country(record: Record) -> str:
    country = record.get("country") or record.get("Country") or record.get("COUNTRY")
    return _normalize_country_code(country) if isinstance(country, str) else ""


@lru_cache(maxsize=1024)
def _normalize_country_code(country: str) -> str:
    """Return the code of `country`, or `country` stripped and in upper case if it is not recognized."""
    try:
        return parse_country_code(country)
    except ValueError:
        return country.strip().upper()


def read_parser_inputs(path: Path) -> list[ParserInput]:
    """Read the inputs in a JSON Lines file, such as a collection or the output of `mw-eval inputs`."""
    inputs = []
    for line_number, record in JsonLinesFile(path):
        fields = {key.lower(): value for key, value in record.items()}
        try:
            text = validate_address_text(fields.get("raw", fields.get("input")))
        except ValueError as error:
            raise InputError(str(error), path, line_number) from None
        inputs.append(ParserInput(text, _get_record_country(fields)))
    return inputs


def build_prediction_record(text: str, parse: Parse, country: str = "", *, with_confidence: bool = True) -> Record:
    """Return a prediction as `mw-eval parse` writes it. Offsets that came from span alignment are omitted."""
    record: Record = {"raw": text, "country": country} if country else {"raw": text}
    if parse.by_value:
        record["components"] = parse.all_values(text)
        if parse.normalised:
            record["normalised"] = True
    else:
        spans = [span._asdict() for span in parse.spans]
        for span, confidence in zip(spans, parse.confidences if with_confidence else (), strict=False):
            span["confidence"] = confidence
        record |= {"spans": spans, "components": parse.components(text)}
    return record | (parse.point._asdict() if parse.point else {})


def read_prediction(record: Record, label_map: LabelMap) -> tuple[str, Parse]:
    """Return the record's text and parse. Raise `ValueError` if it is invalid or holds two different parses."""
    if "raw" not in record:
        record = {key.lower(): value for key, value in record.items()}
    raw = validate_address_text(record.get("raw"))
    spans, components = record.get("spans"), record.get("components")
    if spans == [] and components:
        raise ValueError("`spans` is empty, but `components` is not. Leave `spans` out, or fill it.")
    if spans is not None:
        field, parse = "spans", parse_spans(raw, spans, label_map)
    elif components is not None:
        field, parse = "components", parse_predicted_components(raw, components, label_map)
        if record.get("normalised") is True:
            parse = msgspec.structs.replace(parse, normalised=True)
    else:
        raise ValueError('the prediction has neither `spans` nor `components`. For an empty parse, write "spans": [].')
    for name, value in record.items():
        if name == field or type(value) is str or (type(value) is dict and value == parse.components(raw)):
            continue
        if _is_prediction_field(name, value) and not _matches_parse(raw, parse, value, label_map):
            raise ValueError(f"`{field}` and `{name}` are different parses of {raw!r}. {_COPIED_LABELS_HINT}")
    if _STREET_LINE_OR_POINT_FIELDS.isdisjoint(record):
        return raw, parse
    top_level_tags = {tag: value for tag, value in record.items() if tag in TAGS and tag != "country" and value}
    if top_level_tags.keys() & _STREET_LINE_FIELDS:
        top_level_values = _fold_and_sort_values((tag, str(value)) for tag, value in top_level_tags.items())
        if not set(top_level_values).issubset(_fold_and_sort_values(parse.values(raw))):
            raise ValueError(f"`{field}` and the top-level tags are different parses of {raw!r}. {_COPIED_LABELS_HINT}")
    point = parse_point(record)
    return raw, msgspec.structs.replace(parse, point=point) if point else parse


def _is_prediction_field(name: str, value: object) -> bool:
    """Return whether the field may hold the prediction, in which case the parsed field may hold gold labels."""
    if not isinstance(value, dict | list):
        return False
    if name.lower() in _PREDICTION_FIELDS:
        return True
    return not _GOLD_FIELD_PATTERN.search(name) and _contains_tag_name(value)


def _contains_tag_name(value: object, depth: int = 3) -> bool:
    """Return whether a tag occurs as a key, as a `tag` or `label`, or in a pair. A flat list (`tasks`) has none."""
    if not depth or not isinstance(value, dict | list):
        return False
    if isinstance(value, dict):
        names, children = [*value, value.get("tag"), value.get("label")], list(value.values())
    else:
        names, children = [name for item in value if isinstance(item, list) for name in item], value
    if any(isinstance(name, str) and name.lower() in _DISTINCTIVE_LABELS for name in names):
        return True
    return any(_contains_tag_name(item, depth - 1) for item in children)


def _matches_parse(raw: str, parse: Parse, field_value: object, label_map: LabelMap) -> bool:
    """Return whether `field_value` equals `parse`. As in `mw-eval parse`, a tag may list only its leftmost span."""
    for parse_field in (parse_spans, parse_predicted_components):
        try:
            field_components = _fold_and_sort_values(parse_field(raw, field_value, label_map).values(raw))
        except ValueError:
            continue
        return field_components in map(_fold_and_sort_values, (parse.values(raw), parse.components(raw).items()))
    return False


def _fold_and_sort_values(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return sorted((tag, fold_for_comparison(value)) for tag, value in pairs)
