import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.base.arrays import explode, factorize, find_unique_values, group_rows_by_value


@given(st.lists(st.integers(0, 9)) | st.lists(st.integers(-5, 10**12)))
def test_find_unique_values_returns_sorted_distinct_values(numbers):
    assert find_unique_values(np.array(numbers, np.intp)).tolist() == sorted(set(numbers))


@given(st.lists(st.frozensets(st.sampled_from("abcde")).map(tuple)))
def test_group_rows_by_value_lists_rows_containing_each_value(rows):
    lists, codes = factorize(rows)
    actual = {value: indices.tolist() for value, indices in group_rows_by_value(*explode(codes, lists)).items()}
    assert actual == {value: [index for index, row in enumerate(rows) if value in row] for value in set().union(*rows)}
