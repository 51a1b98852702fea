import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.collection.fingerprints import FingerprintQuery, Fingerprints
from pytest_mailwoman.collection.formats.records import parse_row_record
from pytest_mailwoman.collection.grouping import compute_stored_group_names, find_shared_groups
from pytest_mailwoman.collection.importing import split_holdout_and_selection
from pytest_mailwoman.collection.loading import prepare_rows
from pytest_mailwoman.collection.rows import count_rows_and_groups


def make_record(number="7", street="Mill Lane", town="Stowe", postcode="05672", **fields):
    components = {"house_number": number, "street": street, "locality": town, "postcode": postcode}
    return {"raw": f"{number} {street}, {town} {postcode}", "country": "US", "components": components} | fields


def prepare_records(*records):
    return prepare_rows([parse_row_record(record) for record in records])[0]


@pytest.mark.parametrize(
    ("other_record", "group_count"),
    [
        (make_record(street="MILL LN."), 1),
        (make_record(postcode=""), 1),
        (make_record(town=""), 1),
        (make_record(raw="Stowe 05672, Mill Lane 7"), 1),
        (make_record(), 1),
        (make_record(number="8"), 1),
        (make_record(number="8", street="MILL LN", postcode=""), 1),
        (make_record(street="Elm Street"), 2),
        (make_record(town="Barre", postcode="05641"), 2),
        (make_record(country="CA"), 2),
    ],
)
@pytest.mark.parametrize("names", [("", ""), ("a", ""), ("a", "b"), ("US-0123456789abcdef", "US-fedcba9876543210")])
def test_grouping_merges_address_variants_and_same_street(other_record, group_count, names):
    records = make_record(group=names[0]), other_record | {"group": names[1]}
    rows, other_rows = map(prepare_records, records)
    assert count_rows_and_groups(prepare_records(*records)).groups == group_count
    assert len(find_shared_groups(rows, other_rows)) == 2 - group_count
    assert FingerprintQuery(rows).match_rows(Fingerprints.from_rows(other_rows)).sum() == 2 - group_count


def test_grouping_merges_variants_of_seed_record():
    rows = prepare_records(make_record(seed_source_id="a+upper"), make_record(street="Elm St", seed_source_id="a"))
    assert {row.group for row in rows} == {"a"}


def test_find_shared_groups_matches_name_of_merged_group():
    merged = prepare_records(make_record(group="a"), make_record(street="MILL LANE", group="b"))
    assert len(find_shared_groups(merged, prepare_records(make_record(street="Elm St", group="b")))) == 1


def test_stored_group_names_keep_given_names_on_one_street():
    rows = prepare_records(make_record("1", group="a"), make_record("2", group="b"))
    assert ([row.group for row in rows], compute_stored_group_names(rows)) == (["a", "a"], ["a", "b"])


def test_grouping_rejects_group_in_two_countries():
    with pytest.raises(InputError, match="group 'a' is in CA and US"):
        prepare_records(make_record(group="a"), make_record(group="a", country="CA"))


RECORDS = st.lists(
    st.builds(
        make_record,
        st.sampled_from("123"),
        st.sampled_from(["Mill Lane", "MILL LN", "Elm St"]),
        st.sampled_from(["Stowe", "Barre", ""]),
        st.sampled_from(["05672", "05641", ""]),
        group=st.sampled_from(["", "", "a", "b", "c"]),
    ),
    min_size=1,
    max_size=10,
)


@given(RECORDS, st.data())
def test_prepare_rows_ignores_order_and_duplicates(records, data):
    with_duplicates = records + data.draw(st.lists(st.sampled_from(records), max_size=5))
    assert prepare_records(*data.draw(st.permutations(with_duplicates))) == prepare_records(*records)


@given(RECORDS)
def test_named_groups_only_add_links(records):
    group_by_text = {row.raw: row.group for row in prepare_records(*records)}
    unnamed_rows = prepare_records(*(record | {"group": ""} for record in records))
    assert (
        len({(row.group, group_by_text[row.raw]) for row in unnamed_rows}) == count_rows_and_groups(unnamed_rows).groups
    )


@given(RECORDS)
def test_renamed_duplicates_add_no_rows_or_groups(records):
    renamed = [record | {"id": index, "group": f"new{index}"} for index, record in enumerate(records)]
    expected = count_rows_and_groups(prepare_records(*records))
    assert count_rows_and_groups(prepare_records(*records, *renamed)) == expected


@given(RECORDS, st.integers(0, 9))
def test_split_shares_no_group_and_keeps_every_row(records, seed):
    rows = prepare_records(*records, make_record("98", "Far Road"), make_record("99", "Near Road"))
    holdout, selection = split_holdout_and_selection(rows, 0.5, (), seed)
    assert not find_shared_groups(holdout, selection)
    assert len(holdout) + len(selection) == len(rows)
