import contextlib
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.base import limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.yaml import read_yaml
from pytest_mailwoman.collection.formats.records import parse_row_record
from pytest_mailwoman.collection.rows import FacetIndex
from pytest_mailwoman.gate.plan import find_spec
from pytest_mailwoman.spec.selector import Selector
from tests.support.project import DEFAULT_SPEC, load_spec, make_address


@pytest.fixture
def load_content(tmp_path):
    def load_content(content):
        data = content if isinstance(content, bytes) else textwrap.dedent(content).lstrip().encode()
        (tmp_path / "spec.yaml").write_bytes(data)
        return load_spec(tmp_path / "spec.yaml")

    return load_content


def test_scalars_are_parsed_by_field_type(load_content, tmp_path):
    spec = load_content("""
        format: 1
        version: 1.10
        collection: ../rows.jsonl
        overall: {countries: [NO, us], improvement: 1e-3}
        countries: {NO: {minimum: 85%}}
        tasks:
          zip: {select: {source: 02142, region: ON}}
    """)
    assert (spec.version, spec.overall.countries, spec.overall.improvement) == ("1.10", ("NO", "US"), 0.001)
    assert spec.countries["NO"].minimum == 0.85
    assert (spec.tasks["zip"].select.source, spec.tasks["zip"].select.region) == (("02142",), ("ON",))
    assert spec.collection[0].path == tmp_path.parent / "rows.jsonl"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("countries:\n  US:\n    minumum: 0.8", r"spec.yaml:4: countries.US: unknown key 'minumum'. Did you mean 'minimum'"),
        ("name: a\nconfidance: 0.9", r"spec.yaml:3: unknown key 'confidance'. Did you mean 'confidence'"),
        ("countries:\n  US: {}\n  us: {}", r"spec.yaml:4: 'us' repeats line 3"),
        ("countries:\n  USA: {minimum: 0.8}", r"spec.yaml:3: .*not a country code"),
        ("countries:\n  US: {minimum: 80}", r"spec.yaml:3: countries.US.minimum: should be less than or equal to 1"),
        ("countries:\n  US: {minimum: .nan}", r"spec.yaml:3: .*valid number"),
        ("countries:\n  US: {minimum: nan}", r"spec.yaml:3: .*finite"),
        ("countries:\n  US: {minimum: 0,85}", r"spec.yaml:3: .*decimal point"),
        ("countries:\n  US: 0.8", r"spec.yaml:3: countries.US: expected `key: value`"),
        ("countries:\n  US: {minimum: 0.8, max_loss: }", r"spec.yaml:3: .*`max_loss` has no value"),
        ("tasks:\n  a: {select: {has: []}}", r"spec.yaml:3: .*at least"),
        ("countries:\n  US: {max_loss: 1}", r"spec.yaml:3: .*write 0.01 or 1%"),
        ("version: é😀\r\nname: 12 Main St #4, Stowe", r"spec.yaml:3: .*`#` for a comment"),
        ("confidence: 0.05", r"spec.yaml:2: confidence: should be greater"),
        ("overall: {countries: [US, US]}", r"spec.yaml:2: .*US is listed twice"),
        ("tasks:\n  box:\n    select: {has: [pobox]}", r"spec.yaml:4: .*Did you mean 'po_box'"),
        ("tasks:\n  a b: {}", r"spec.yaml:3: .*cannot name a test"),
        ("baseline: {sha256: abc}", r"spec.yaml:2: baseline: `model` is missing"),
        ("baseline: {model: a, sha256: abc}", r"spec.yaml:2: .*64 hexadecimal"),
        ("countries:\n\tUS: {}", r"spec.yaml:3: not valid YAML"),
        ("---\nname: b", r"spec.yaml:2: a second document"),
        ("name: " + "[" * 50 + "]" * 50, r"nested past the limit"),
    ],
    ids=lambda value: value[:30],
)  # fmt: skip
def test_invalid_spec_reports_line_and_cause(load_content, lines, message):
    with pytest.raises(InputError, match=message):
        load_content(f"format: 1\n{lines}\n".encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "`format` is missing"), ("format: 2\nnovelty: 1", "Upgrade"), ("- a", "expected `key: value`")],
)
def test_non_spec_document_is_rejected(load_content, content, message):
    with pytest.raises(InputError, match=message):
        load_content(content)


def test_oversized_spec_and_alias_expansion_are_rejected(load_content):
    with pytest.raises(InputError, match="over the limit"):
        load_content("#" * (limits.MAX_YAML_BYTES + 1))
    levels = [f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 12)]
    with pytest.raises(InputError, match="aliases expand"):
        load_content("\n".join(["a0: &a0 x", *levels]))


def test_yaml_anchors_share_requirement(load_content):
    spec = load_content("format: 1\ncountries:\n  US: &usual {minimum: 0.8}\n  FR: {<<: *usual, max_loss: 0.1}")
    assert (spec.countries["FR"].minimum, spec.countries["FR"].max_loss) == (0.8, 0.1)


@pytest.mark.parametrize(
    "content",
    [
        DEFAULT_SPEC.replace("\n", "\r\n").encode("utf-8-sig"),
        DEFAULT_SPEC.encode("utf-16"),
        f"# Release\n\n---{DEFAULT_SPEC}\n\n...\n".encode(),
        DEFAULT_SPEC.replace("minimum", "Minimum").replace("US", "us").encode(),
    ],
    ids=["windows", "utf-16", "title", "letter-case"],
)
def test_spec_ignores_encoding_comments_and_key_case(load_content, content):
    assert load_content(content).model_dump() == load_content(DEFAULT_SPEC).model_dump()


def test_non_utf8_spec_reports_encoding(load_content):
    with pytest.raises(InputError, match=r"spec.yaml:2: the encoding is not UTF-8"):
        load_content("format: 1\nname: Lozère".encode("cp1252"))


@given(st.integers(0, len(DEFAULT_SPEC)), st.integers(0, 9), st.text(" \n\t:-[]{},&*!|>'\"#%<?a1\0é", max_size=6))
def test_fuzzed_spec_raises_only_input_error(tmp_path_factory, offset, deleted_count, inserted):
    path = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    path.write_text(DEFAULT_SPEC[:offset] + inserted + DEFAULT_SPEC[offset + deleted_count :], encoding="utf-8")
    with contextlib.suppress(InputError):
        assert load_spec(path).sha256 == read_yaml(path).sha256


def test_find_spec_prefers_working_directory_then_release_specs_then_packaged(tmp_path):
    assert find_spec("unregistered.yaml", tmp_path).is_packaged
    for path in (tmp_path / "release_specs" / "unregistered.yaml", tmp_path / "unregistered.yaml"):
        path.parent.mkdir(exist_ok=True)
        path.touch()
        assert find_spec("unregistered.yaml", tmp_path) == (path, False)
    with pytest.raises(InputError, match=r"Did you mean 'unregistered\.yaml'"):
        find_spec("unregistred.yaml", tmp_path)


@pytest.mark.parametrize(
    ("select", "is_match"),
    [
        ({}, True),
        ({"country": ["fr", "us"], "task": "Rural", "source": "register", "region": "vt"}, True),
        ({"country": "FR"}, False),
        ({"task": "unit"}, False),
        ({"source": "other"}, False),
        ({"region": "NH"}, False),
        ({"has": ["street", "postcode"], "lacks": "unit"}, True),
        ({"has": ["street", "unit"]}, False),
        ({"lacks": ["unit", "street"]}, False),
        ({"order": "house_number street locality postcode", "case": "mixed", "script": "ascii"}, True),
        ({"first": "house_number", "separators": "commas", "length": "medium"}, True),
        ({"case": "lower"}, False),
    ],
)
def test_selector_mask_matches_row(select, is_match):
    row = parse_row_record(make_address(7, tasks=["rural"], source="Register", region="VT"))
    assert Selector.model_validate(select).mask(FacetIndex([row])).tolist() == [is_match]
