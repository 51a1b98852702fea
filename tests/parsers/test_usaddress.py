import sys
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.models import open_model
from pytest_mailwoman.parsers.usaddress import parse

MODEL = "python:pytest_mailwoman.parsers.usaddress:parse"
INTERSECTION = "intersection_a=N Oak St|intersection_b=Maple Ave|locality=Chicago|region=IL"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "12 N Oak Grove St., Apt 12,\nSan Jose, CA 95112",
            "house_number=12|street_prefix=N|street=Oak Grove|street_suffix=St.|unit=Apt 12|"
            "locality=San Jose|region=CA|postcode=95112",
        ),
        ("80 Main St #4, Boston, MA", "house_number=80|street=Main|street_suffix=St|unit=4|locality=Boston|region=MA"),
        ("PO Box 57, Houston, TX", "po_box=PO Box 57|locality=Houston|region=TX"),
        ("N Oak St and Maple Ave, Chicago, IL", INTERSECTION),
        ("N Oak St &amp; Maple Ave, Chicago, IL", INTERSECTION),
        (" , ", ""),
    ],
)
def test_usaddress_tokens_become_spans(text, expected):
    [prediction] = open_model(MODEL).parser.parse([text])
    assert "|".join(f"{tag}={value}" for tag, value in prediction.values(text)) == expected


@given(st.lists(st.sampled_from(["12", "Oak", "St", "a", "amp", "&amp;", "&#38;", *" ,;#&().\né🏠"])).map("".join))
def test_spans_are_ordered_and_within_text(text):
    spans = parse(text)
    assert all(0 <= start < end <= len(text) for _, start, end in spans)
    assert all(previous.end <= current.start for previous, current in pairwise(spans))


def test_missing_usaddress_error_names_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "usaddress", None)
    monkeypatch.delitem(sys.modules, "pytest_mailwoman.parsers.usaddress")
    with pytest.raises(InputError, match=r"^usaddress is not installed.*pip install usaddress$"):
        open_model(MODEL)
