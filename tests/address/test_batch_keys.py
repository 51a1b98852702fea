"""Keys computed for a batch of addresses must equal those computed for each address alone."""

from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.address import normalization
from pytest_mailwoman.address.normalization import (
    compute_component_keys,
    compute_place_keys,
    compute_street_line_keys,
    normalize_texts,
    normalize_tokens,
)
from pytest_mailwoman.base.arrays import RaggedArray

FRAGMENTS = (
    *("St", "ste", "Mt.", "Street", "Lindenstraße", "Storgata", "Møllevej", "Mu\u0308nchen", "USA", "Norge"),
    *("12", "8/47", "05672-1234", "12A", "½", "５", "٣", "東京都", "ΟΔΟΣ", "İ", "’", "–", "\u00ad", "\u0301", "\ud800"),
    *(" ", ", ", "|", "\n", "\r", "\0", "\u00a0", "\u2028", "\x85", "ÿ", "'"),
)
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.characters(), max_size=8).map("".join)
TEXT_LISTS = st.lists(TEXTS, max_size=6)


@given(TEXT_LISTS)
def test_batch_text_and_street_keys_match_single_value_keys(lines):
    assert normalize_texts(lines).to_lists() == [list(map(" ".join, normalize_tokens(line))) for line in lines]
    assert compute_street_line_keys(lines).to_lists() == [
        list(compute_component_keys("street", line, "")) for line in lines
    ]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["US", "NO"]),
            st.lists(st.tuples(st.sampled_from(sorted(normalization.PLACE_TAGS)), TEXTS), max_size=3),
        ),
        max_size=4,
    )
)
def test_compute_place_keys_matches_single_value_keys(addresses):
    keys = compute_place_keys(
        RaggedArray.from_lists([places for _, places in addresses]), [country for country, _ in addresses]
    )
    assert keys.to_lists() == [
        [key for tag, value in places for key in compute_component_keys(tag, value, country) if key]
        for country, places in addresses
    ]


KEY_LISTS = st.lists(st.sampled_from(["", "a", "8/47", "東"]), max_size=3)


@given(st.lists(st.tuples(KEY_LISTS, KEY_LISTS, KEY_LISTS)))
def test_ragged_array_operations_match_list_operations(rows):
    first, second, third = (RaggedArray.from_lists([row[index] for row in rows]) for index in range(3))
    assert (first + second).to_lists() == [row[0] + row[1] for row in rows]
    assert first.take_first(2).to_lists() == [row[0][:2] for row in rows]
    assert first.build_product_keys(second, third).to_lists() == [list(map(repr, product(*row))) for row in rows]
    assert RaggedArray.concatenate_rows([first, second]).to_lists() == first.to_lists() + second.to_lists()
