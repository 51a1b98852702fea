"""Convert between `Row` and native, Mailwoman, Label Studio, doccano or Prodigy JSON. Bad input raises `ValueError`."""

import re
import sys
from itertools import pairwise
from typing import Any

import msgspec

from pytest_mailwoman.address.countries import NO_COUNTRY, parse_country_code
from pytest_mailwoman.address.labels import (
    EMPTY_LABEL_MAP,
    OTHER_TAG,
    LabelMap,
    SerializedSpan,
    parse_canonical_spans,
    parse_gold_components,
    parse_point,
    parse_spans,
    validate_address_text,
)
from pytest_mailwoman.address.spans import Parse, Point, map_utf16_to_code_point_offsets
from pytest_mailwoman.base.readers import Record
from pytest_mailwoman.collection.manifest import StreetConvention
from pytest_mailwoman.collection.rows import REASON_NO_LABELS, Row, find_unlabelled_words

ROW_RECORD_FIELDS = frozenset({
    "raw", "input", "country", "spans", "components", "gold", "span_starts", "span_ends", "span_tags", "id",
    "group", "source", "tasks", "adversarial", "partial", "street_convention", "lat", "lon", "region",
    "complete", "set_apart",
})  # fmt: skip
_BASIC_FIELDS = frozenset({"raw", "country", "spans", "components", "id", "group"})
_LABEL_FIELDS = {"spans", "components", "gold", "span_starts", "span_ends", "span_tags"}
_METADATA_FIELDS = ROW_RECORD_FIELDS - _LABEL_FIELDS - {"raw", "input"} | {"locale"}
_EXPORT_TEXT_FIELDS = ("text", "address", "raw")
_EXPORT_SPAN_FIELDS = ("spans", "entities", "label", "labels")
_PLACEHOLDER_POINT = Point(0, 0)
_BOOLEAN_BY_TEXT = dict.fromkeys(("true", "yes", "y", "1", "x"), True) | dict.fromkeys(
    ("false", "no", "n", "0", ""), False
)


class _FastPathRecord(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The most common shape of a record that `serialize_row` writes."""

    raw: str
    country: str
    spans: list[SerializedSpan]
    id: str = ""
    group: str = ""
    source: str = ""
    tasks: list[str] = []


_decode_fast_path_record = msgspec.json.Decoder(_FastPathRecord).decode


def try_decode_row(line: str) -> Row | None:
    """Decode a JSON line as a fast path for `parse_row_record`. Any other shape returns None or raises."""
    record = _decode_fast_path_record(line)
    if not record.spans or not (parsed := parse_canonical_spans(record.raw, record.spans)):
        return None
    country = parse_country_code(record.country)
    source = sys.intern(record.source.strip())
    tasks = _parse_tasks(record.tasks)
    return Row(record.raw, country, parsed[0], record.id.strip(), record.group.strip(), source, tasks)


def parse_row_record(record: Record, *, country: str | None = None, label_map: LabelMap = EMPTY_LABEL_MAP) -> Row:
    """Parse a native or Mailwoman record. `country` is the default for a record that names none."""
    extra = None
    has_optional_fields = not _BASIC_FIELDS.issuperset(record)
    if has_optional_fields and (unknown := record.keys() - ROW_RECORD_FIELDS):
        extra = {
            sys.intern(key): record[key] for key in sorted(unknown) if key.strip().lower() not in ROW_RECORD_FIELDS
        }
        record = record | {key.strip().lower(): record[key] for key in sorted(unknown)}
    get = record.get
    raw = validate_address_text(record["raw"] if "raw" in record else get("input"))
    gold, is_partial = _parse_gold_labels(raw, record, label_map)
    country = _coerce_text(get("country")) or country or _coerce_text(get("locale")).partition("-")[2]
    row = Row(raw, country if country == NO_COUNTRY else parse_country_code(country), gold, partial=is_partial)
    row.id, row.group = _coerce_text(get("id")), _coerce_text(get("group"))
    if has_optional_fields:
        row.extra = extra or None
        _copy_optional_fields_to_row(row, record)
    if not (row.partial or gold.spans or gold.unplaced):
        row.partial, row.label_fault = True, "" if row.point or row.placeholder else REASON_NO_LABELS
    return row


def _copy_optional_fields_to_row(row: Row, record: Record) -> None:
    get = record.get
    row.source = sys.intern(_coerce_text(get("source")))
    row.tasks = _parse_tasks(get("tasks"))
    if "source_id" in record and "id" not in record:
        row.id = f"{row.source}:{record['source_id']}".strip()
    row.group = row.group or _coerce_text(get("seed_source_id")).partition("+")[0]
    point = parse_point(record)
    row.placeholder = point == _PLACEHOLDER_POINT
    row.point = None if row.placeholder else point
    row.partial = row.partial or parse_boolean_field(get("partial"), "partial")
    row.label_fault = _coerce_text(get("set_apart")) if row.partial else ""
    row.street_convention = parse_street_convention(get("street_convention"))
    row.adversarial = parse_boolean_field(get("adversarial"), "adversarial")
    row.region = sys.intern(_coerce_text(get("region", get("state"))))
    row.complete = parse_boolean_field(get("complete"), "complete")


def serialize_row(row: Row) -> Record:
    """Return the native record of `row`. Labels given by value stay values, since their offsets are inferred."""
    record: Record = {"id": row.id, "raw": row.raw, "country": row.country}
    if row.gold.by_value:
        record["components"] = row.gold.all_values(row.raw)
    else:
        record["spans"] = [span._asdict() for span in row.gold.spans]
    optional_fields = ("group", "source", "tasks", "street_convention", "partial", "adversarial", "region")
    record |= {name: value for name in optional_fields if (value := getattr(row, name))}
    if row.label_fault:
        record["set_apart"] = row.label_fault
    if not row.partial and find_unlabelled_words(row):
        record["complete"] = True
    if point := _PLACEHOLDER_POINT if row.placeholder else row.point:
        record |= point._asdict()
    record |= row.extra or {}
    return record if row.id else {key: value for key, value in record.items() if key != "id"}


def parse_boolean_field(value: object, name: str) -> bool:
    flag = False if value is None else _BOOLEAN_BY_TEXT.get(str(value).strip().lower())
    if flag is None:
        raise ValueError(f"`{name}` must be true or false, not {value!r}.")
    return flag


def _parse_gold_labels(raw: str, record: Record, label_map: LabelMap) -> tuple[Parse, bool]:
    """Return the record's labels, and whether their form alone implies that they are partial."""
    spans = _parse_utf16_spans(raw, record) if "span_tags" in record else record.get("spans")
    if spans or (spans is not None and not record.get("components")):
        gold = parse_spans(raw, spans, label_map)
        for previous, span in pairwise(gold.spans):
            if previous.end > span.start:
                raise ValueError(f"the {previous.tag} and {span.tag} spans overlap. Correct their offsets.")
    elif (components := record.get("components", record.get("gold"))) is not None:
        gold = parse_gold_components(raw, components, label_map)
    elif "expected" in record or "expect" in record or "lat" in record:
        return parse_gold_components(raw, record.get("expected", record.get("expect", {})), label_map), True
    else:
        raise ValueError("the row has no labels. Give it `components` or `spans`.")
    return gold, any(span.tag == OTHER_TAG for span in gold.spans)


def _parse_utf16_spans(raw: str, record: Record) -> list[tuple[Any, ...]]:
    """Convert Mailwoman's three parallel lists, with UTF-16 offsets, to spans with code point offsets."""
    offsets = map_utf16_to_code_point_offsets(raw)
    try:
        spans = zip(record["span_tags"], record["span_starts"], record["span_ends"], strict=True)
        return [(tag, offsets[start], offsets[end]) for tag, start, end in spans]
    except KeyError, TypeError, ValueError:
        raise ValueError(
            "`span_tags`, `span_starts` and `span_ends` must be lists of one length, with UTF-16 offsets "
            "that fall between the characters of the address."
        ) from None


def _coerce_text(value: object) -> str:
    return "" if value is None else str(value).strip()


def _parse_tasks(value: object) -> tuple[str, ...]:
    """Return the sorted, distinct, lowercase task names in a list or a delimited string."""
    if not value:
        return ()
    names = value if isinstance(value, list) else re.split(r"[,;|\s]+", str(value))
    return tuple(sorted({sys.intern(_coerce_text(name).lower()) for name in names} - {""}))


def parse_street_convention(value: object) -> StreetConvention | None:
    match _coerce_text(value).lower():
        case "":
            return None
        case "split" | "folded" as convention:
            return convention
    raise ValueError(f"`street_convention` must be split or folded, not {value!r}.")


def parse_json_record(record: Record, *, country: str | None, label_map: LabelMap) -> Row:
    """Parse a record of any JSON rows file, including a labelling tool's export."""
    if "raw" not in record and {"raw", "input"}.isdisjoint(name.strip().lower() for name in record):
        if isinstance(record.get("data"), dict):
            record = _convert_label_studio_task(record)
        elif "text" in record:
            record = _convert_span_list_record(record)
    return parse_row_record(record, country=country, label_map=label_map)


def _convert_label_studio_task(task: Record) -> Record:
    """Convert a task to a native record, using its human `annotations` and ignoring its `predictions`."""
    data = task["data"]
    text = validate_address_text(next((data[name] for name in _EXPORT_TEXT_FIELDS if name in data), None))
    try:
        span_lists = [
            sorted(
                _parse_exported_span(text, result["value"])
                for result in annotation["result"]
                if "start" in result.get("value", ())
            )
            for annotation in task.get("annotations") or task.get("completions") or ()
            if not annotation.get("was_cancelled")
        ]
    except AttributeError, KeyError, TypeError:
        raise ValueError("the task is not as Label Studio writes it. Export it again as JSON.") from None
    if not span_lists:
        raise ValueError("the task has no annotation. Annotate it, or remove it from the export.")
    if any(spans != span_lists[0] for spans in span_lists):
        raise ValueError("the task's annotations disagree. Keep the correct one, and export it again.")
    return {"id": task.get("id")} | _extract_metadata(data) | {"raw": text, "spans": span_lists[0]}


def _convert_span_list_record(record: Record) -> Record:
    """Convert a doccano, Prodigy or Label Studio JSON-MIN record to a native record."""
    if (decision := str(record.get("answer", "accept")).strip().lower()) != "accept":
        raise ValueError(f"the row's `answer` is {decision!r}. Only accepted rows are read.")
    text = validate_address_text(record["text"])
    span_lists = [record[name] for name in _EXPORT_SPAN_FIELDS if isinstance(record.get(name), list)]
    if not span_lists:
        raise ValueError("the row has no labels. Annotate it, or put its address in `raw` and add them.")
    spans = [_parse_exported_span(text, item) for item in next(filter(None, span_lists), span_lists[0])]
    return _extract_metadata(record.get("meta")) | _extract_metadata(record) | {"raw": text, "spans": spans}


def _extract_metadata(fields: object) -> Record:
    """Return the row metadata that was uploaded with the text, such as its country and group."""
    if not isinstance(fields, dict):
        return {}
    return {name: value for name, value in fields.items() if name.strip().lower() in _METADATA_FIELDS}


def _parse_exported_span(text: str, item: Any) -> tuple[Any, Any, Any]:
    match item:
        case [start, end, label] | {"start_offset": start, "end_offset": end, "label": label}:
            return label, start, end
        case {"start": start, "end": end, "label": label} | {"start": start, "end": end, "tag": label}:
            return label, *_resolve_span_offsets(text, start, end, item.get("text"))
        case {"start": start, "end": end, "labels": [label]}:
            return label, *_resolve_span_offsets(text, start, end, item.get("text"))
    raise ValueError(f"a span needs a start, an end and one label, but this is {item!r:.200}. Correct it.")


def _resolve_span_offsets(text: str, start: Any, end: Any, quoted_text: object) -> tuple[Any, Any]:
    """Return the code point offsets that select `quoted_text`. The input may be in UTF-16 units, as in a browser."""
    if not isinstance(quoted_text, str) or type(start) is not int or type(end) is not int:
        return start, end
    offsets = map_utf16_to_code_point_offsets(text)
    for span_start, span_end in ((start, end), (offsets.get(start, start), offsets.get(end, end))):
        if text[span_start:span_end].split() == quoted_text.replace("\\n", "\n").split():
            return span_start, span_end
    raise ValueError(f"the span {start} to {end} is {text[start:end]!r}, not {quoted_text!r}. Label it again.")
