import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.checks.metamorphic.transform import Transform
from pytest_mailwoman.collection.formats.records import parse_row_record


def test_transform_exception_is_reported_with_source_line():
    def raise_key_error(row):
        raise KeyError("unit")

    row = parse_row_record({"raw": "Stowe", "components": {"locality": "Stowe"}}, country="US", label_map={})
    with pytest.raises(InputError, match=rf"errors.py:{raise_key_error.__code__.co_firstlineno + 1}: the transform"):
        Transform("mine", raise_key_error).apply(row)
