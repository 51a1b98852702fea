import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.address.labels import parse_components
from pytest_mailwoman.address.normalization import normalize_text
from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.api import Edit, Row, Transform, substitute
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.checks.metamorphic.relation import is_relation_satisfied
from pytest_mailwoman.checks.metamorphic.transform import generate_variants, load_transforms
from tests.support.relations import TransformHooks

BUILT_IN_TRANSFORMS = load_transforms()


def make_row(raw, country="US", **components):
    convention = "split" if country == "US" else "folded"
    return Row(raw, country, Parse(parse_components(raw, components).spans), street_convention=convention)


US_ROW = make_row(
    "12345 North Street, Fargo, North Dakota 58102",
    house_number="12345",
    street="North",
    street_suffix="Street",
    locality="Fargo",
    region="North Dakota",
    postcode="58102",
)
DE_ROW = make_row(
    "Hauptstraße 9, 50667 Köln", "DE", street="Hauptstraße", house_number="9", postcode="50667", locality="Köln"
)
GB_ROW = make_row("N1 9GU\n3 Mill Lane", "GB", postcode="N1 9GU", house_number="3", street="Mill Lane")


@pytest.mark.parametrize(
    ("name", "original", "text", "values"),
    [
        ("lowercase", DE_ROW, "hauptstraße 9, 50667 köln", "hauptstraße|9|50667|köln"),
        ("uppercase", DE_ROW, "HAUPTSTRASSE 9, 50667 KÖLN", "HAUPTSTRASSE|9|50667|KÖLN"),
        ("double_spaces", GB_ROW, "N1  9GU\n3  Mill  Lane", "N1  9GU|3|Mill  Lane"),
        ("tight_commas", DE_ROW, "Hauptstraße 9,50667 Köln", "Hauptstraße|9|50667|Köln"),
        ("drop_commas", DE_ROW, "Hauptstraße 9 50667 Köln", "Hauptstraße|9|50667|Köln"),
        ("line_breaks", DE_ROW, "Hauptstraße 9\n50667 Köln", "Hauptstraße|9|50667|Köln"),
        ("trailing_dot", DE_ROW, "Hauptstraße 9, 50667 Köln.", "Hauptstraße|9|50667|Köln"),
        ("quotes", DE_ROW, '"Hauptstraße 9, 50667 Köln"', "Hauptstraße|9|50667|Köln"),
        ("aside", GB_ROW, "N1 9GU\n3 Mill Lane (main entrance)", "N1 9GU|3|Mill Lane"),
        ("abbreviate", DE_ROW, "Hauptstr. 9, 50667 Köln", "Hauptstr.|9|50667|Köln"),
        ("abbreviate", US_ROW, "12345 North St, Fargo, North Dakota 58102", "12345|North|St|Fargo|North Dakota|58102"),
        ("nfd", DE_ROW, "Hauptstraße 9, 50667 Ko\u0308ln", "Hauptstraße|9|50667|Ko\u0308ln"),
        ("nfc", make_row("Bogota\u0301", locality="Bogota\u0301"), "Bogotá", "Bogotá"),
        ("drop_accents", DE_ROW, "Hauptstraße 9, 50667 Koln", "Hauptstraße|9|50667|Koln"),
        ("typo", DE_ROW, "Hauptxtraße 9, 50667 Köln", "Hauptxtraße|9|50667|Köln"),
        ("drop_postcode", US_ROW, "12345 North Street, Fargo, North Dakota", "12345|North|Street|Fargo|North Dakota"),
        ("drop_postcode", DE_ROW, "Hauptstraße 9, Köln", "Hauptstraße|9|Köln"),
        ("drop_postcode", GB_ROW, "3 Mill Lane", "3|Mill Lane"),
        ("add_unit", DE_ROW, "Hauptstraße 9, Wohnung 4, 50667 Köln", "Hauptstraße|9|Wohnung 4|50667|Köln"),
        ("add_unit", GB_ROW, "N1 9GU\nFlat 4\n3 Mill Lane", "N1 9GU|Flat 4|3|Mill Lane"),
        ("add_country", DE_ROW, "Hauptstraße 9, 50667 Köln, Deutschland", "Hauptstraße|9|50667|Köln|Deutschland"),
        ("change_house_number", DE_ROW, "Hauptstraße 1, 50667 Köln", "Hauptstraße|1|50667|Köln"),
    ],
)
def test_transform_maps_labels_to_new_text(name, original, text, values):
    transformed = BUILT_IN_TRANSFORMS[name].apply(original).to_row()
    assert transformed.raw == text
    assert [value for _, value in transformed.gold.values(text)] == values.split("|")


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("lowercase", make_row("3 mill lane", street="mill lane")),
        ("drop_commas", GB_ROW),
        ("trailing_dot", GB_ROW),
        ("nfc", DE_ROW),
        ("drop_accents", make_row("Йошкар-Ола", locality="Йошкар-Ола")),
        ("drop_postcode", make_row("12345 Mill Lane", house_number="12345", street="Mill Lane")),
        ("drop_postcode", make_row("58102", postcode="58102")),
        ("add_country", Row("Fargo, USA", "US", Parse((Span("locality", 0, 5),)), partial=True)),
        ("double_spaces", make_row("a " * 900, street="a")),
    ],
)
def test_apply_returns_none_if_transform_is_inapplicable(name, original):
    assert BUILT_IN_TRANSFORMS[name].apply(original) is None


@given(
    st.lists(st.text("abIİßé\u0301ŉ12한", min_size=1, max_size=7), min_size=4, max_size=4),
    st.lists(st.sampled_from([" ", ", ", ",", "\n", " ,  "]), min_size=4, max_size=4),
    st.permutations(["house_number", "street", "locality", "postcode"]),
)
def test_transforms_preserve_unrelated_labels(values, separators, tags):
    raw, spans = "", []
    for tag, value, separator in zip(tags, values, separators, strict=True):
        spans.append(Span(tag, len(raw), len(raw) + len(value) + 1))
        raw += f"o{value}{separator}"
    original = Row(raw, "GB", Parse(tuple(spans)))
    for name, transform in BUILT_IN_TRANSFORMS.items():
        if variant := transform.apply(original):
            transformed = variant.to_row()
            before, after = original.gold.components(raw), transformed.gold.components(transformed.raw)
            edited_tags = {edit.tag for edit in variant.component_edits}
            assert set(before) ^ set(after) == edited_tags - {"house_number"}
            if name not in ("typo", "uppercase"):
                assert all(
                    normalize_text(before[tag]) == normalize_text(after[tag]) for tag in set(before) - edited_tags
                )
            assert is_relation_satisfied(variant, original.gold, transformed.gold)


def test_changed_label_or_boundary_violates_relation():
    variant = BUILT_IN_TRANSFORMS["trailing_dot"].apply(DE_ROW)
    *rest, (_, start, end) = DE_ROW.gold.spans
    assert not is_relation_satisfied(variant, DE_ROW.gold, Parse((*rest, Span("region", start, end))))
    assert not is_relation_satisfied(variant, DE_ROW.gold, Parse((*rest, Span("locality", start, end + 1))))


def test_relation_accepts_parser_that_normalizes_values():
    variant = BUILT_IN_TRANSFORMS["abbreviate"].apply(GB_ROW)
    components = {"house_number": "3", "street": "Mill Lane"}
    assert is_relation_satisfied(
        variant, parse_components(GB_ROW.raw, components), parse_components(variant.text, components)
    )


def test_relation_uses_labels_to_disambiguate_equal_values():
    spans = (Span("postcode", 0, 4), Span("street", 5, 13), Span("house_number", 14, 18))
    original = Row("5003 Storgata 5003", "NO", Parse(spans))
    variant = BUILT_IN_TRANSFORMS["drop_postcode"].apply(original)
    before = parse_components(original.raw, original.gold.components(original.raw))
    assert is_relation_satisfied(
        variant, before, parse_components(variant.text, {"street": "Storgata", "house_number": "5003"})
    )


def test_generate_variants_samples_whole_groups_regardless_of_order():
    rows = [
        Row(f"{'Aa'[number % 2]} {number} {suffix}", "US", Parse(), group=str(number))
        for number in range(60)
        for suffix in "xy"
    ]
    apply = BUILT_IN_TRANSFORMS["lowercase"].apply
    sample = {variant.text for variant in generate_variants(apply, rows, 10).values()}
    random.Random(1).shuffle(rows)
    assert {variant.text for variant in generate_variants(apply, rows, 10).values()} == sample
    assert (len(sample), len({text.split()[1] for text in sample})) == (20, 10)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (Transform("mine", lambda row: row.raw.lower()), "list of `Edit`s"),
        (Transform("mine", lambda row: [Edit(0, 3, ""), Edit(2, 4, "")]), "overlaps"),
        (Transform("mine", lambda row: [Edit(0, 999, "")]), "outside the text"),
        (Transform("mine", lambda row: 1 / 0), "ZeroDivisionError"),
        (Transform("mine", substitute(",", ";"), kind="dir"), "needs an edit with a `tag`"),
        (Transform("mine", lambda row: [Edit(0, 0, "x", "zip")], kind="dir"), "zip is not a tag"),
        (Transform("mine", substitute(",", ";"), kind="band"), "Use 'inv' or 'dir'"),
        (Transform("My own", substitute(",", ";")), "cannot be named"),
        (Transform("lowercase", substitute(",", ";")), "two transforms are named"),
        (str.lower, "Return `Transform`s"),
    ],
)
def test_invalid_transform_raises_input_error(transform, message):
    with pytest.raises(InputError, match=message):
        load_transforms(TransformHooks([transform]))["mine"].apply(DE_ROW)
