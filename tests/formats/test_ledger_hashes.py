"""A ledger knows rows only by their hashes. Were those to change, rows that have been read would count as new."""

from pytest_mailwoman.collection.fingerprints import Fingerprints
from pytest_mailwoman.gate.ledger import Ledger
from tests.support.project import load_spec

ADDRESSES = [
    ("US", {"house_number": "12A", "street": "St. Mary's Street", "locality": "Mt Holly", "postcode": "05758-1234", "country": "USA"}),
    ("US", {"po_box": "PO Box 7", "locality": "Stowe"}),
    ("US", {"intersection_a": "Oak Ave", "intersection_b": "5th St"}),
    ("NO", {"country": "Norge", "street": "Møllergata", "house_number": "8/47", "postcode": "0179", "locality": "Bodø"}),
    ("DE", {"street": "Lindenstraße", "house_number": "7½", "locality": "München"}),
    ("JP", {"municipality": "千代田区", "district": "丸の内", "block": "１丁目"}),
]  # fmt: skip
WRITTEN_BY_0_2_0 = (
    "f98b066f45abb7d9",
    "eJwBaQCW//RXB+uLqI9HZS+SLvYO86OiFWPQYuT5ydfOM9RHUvl7OdGzgONf5Nz1LuBMrf0bmnktQQuThWjHTNdAp19uWtuSS7/8PHb3UG9ib1Z0uUPyFQT5BAIWDgMLAwUEAQADADcxAQEKHwEEE2CsLaA=",
)


def test_rows_have_the_id_and_the_fingerprints_that_release_0_2_0_gave_them(project):
    rows = [{"raw": ", ".join(own.values()), "country": code, "components": own} for code, own in ADDRESSES]
    project.rows(
        [*rows, rows[1] | {"raw": "Stowe PO Box 7", "adversarial": True}], lambda row: True, lambda row: False
    )
    project.run()
    (read,) = Ledger.of(load_spec("spec.yaml")).read().rows.values()
    id, packed = WRITTEN_BY_0_2_0
    assert (read.id, Fingerprints.unpacked(read.fingerprints).packed()) == (
        id,
        Fingerprints.unpacked(packed).packed(),
    )
