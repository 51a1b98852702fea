"""The fast path for canonical lines of rows and predictions must give the general path's results and errors."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_mailwoman.address import labels
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.formats import ReadOptions, read_rows_file, records
from pytest_mailwoman.parsers import recorded
from pytest_mailwoman.parsers.recorded import RecordedParser

TEXTS = ("7 Mill Lane, Stowe", "7 Mølle\u00adveien\u00a0 Oslo", " 7 Mill Lane Stowe ", "7 Mill Lane " * 200)
RANGES = [(0, 1), (2, 6), (2, 11), (7, 11), (13, 18), (12, 17)]
TAGS = st.sampled_from(["street", "street", "locality", "house_number", "Street", "other", "road"])
INVALID_VALUES = st.sampled_from([None, True, 2.0, "2", -1, 99, [], {}, ""])


def mix_strategies(common, rare=INVALID_VALUES):
    """Return a strategy that draws from `rare` about one time in 20, and otherwise from `common`."""
    return st.integers(0, 19).flatmap(lambda number: rare if number == 19 else common)


@st.composite
def json_lines(draw, optional):
    raw = draw(st.sampled_from(TEXTS))
    ranges = draw(st.lists(st.sampled_from(RANGES), max_size=3, unique=True))
    spans = [
        {"tag": draw(TAGS), "start": start, "end": end}
        for start, end in draw(mix_strategies(st.just(sorted(ranges)), st.just(ranges)))
    ]
    components = {span["tag"]: raw[span["start"] : span["end"]] for span in reversed(spans)}
    for span in spans:
        span |= draw(
            mix_strategies(
                st.just({}), st.dictionaries(st.sampled_from(["start", "end", "confidence"]), INVALID_VALUES)
            )
        )
    optional_fields = {
        "components": mix_strategies(st.just(components), INVALID_VALUES | st.just(components | {"unit": "7"}))
    }
    optional_fields |= {name: mix_strategies(st.sampled_from(values)) for name, values in optional.items()}
    record = {"raw": raw, "spans": spans, "country": draw(mix_strategies(st.sampled_from(["US", " no ", "ZZ", "UK"])))}
    return json.dumps(record | draw(st.fixed_dictionaries({}, optional=optional_fields)))


def read_with_both_paths(read):
    def try_read():
        try:
            return read()
        except InputError as error:
            return str(error)

    fast = try_read()
    with pytest.MonkeyPatch.context() as patch:
        for module in (labels, records, recorded):
            patch.setattr(module, "parse_canonical_spans", lambda *_: None)
        return fast, try_read()


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(json_lines({"id": [" a "], "group": ["g ", ""], "source": [" S"], "tasks": [["B", "a "], "a b"]}))
def test_fast_path_matches_general_path_for_rows(tmp_path, line):
    (path := tmp_path / "rows.jsonl").write_text(f"{line}\n")
    fast, general = read_with_both_paths(lambda: read_rows_file(path, ReadOptions()))
    assert fast == general


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(json_lines({"id": ["a", 7]}), min_size=1, max_size=2))
def test_fast_path_matches_general_path_for_predictions(tmp_path, lines):
    (path := tmp_path / "new.jsonl").write_text("\n".join(lines))

    def read():
        parser = RecordedParser(path, {})
        return parser.uses_country, parser.parse([json.loads(line)["raw"] for line in lines], ["US"] * len(lines))

    fast, general = read_with_both_paths(read)
    assert fast == general


def test_recorded_parser_distinguishes_texts_with_same_internal_bytes(tmp_path):
    (path := tmp_path / "new.jsonl").write_text('{"raw": "NY", "components": {"region": "NY"}}')
    with pytest.raises(InputError, match="no prediction for 1 input"):
        RecordedParser(path, {}).parse(["奎"])
