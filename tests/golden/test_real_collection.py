"""`golden/v2` and the release spec that uses it."""

from collections import Counter

from pytest_mailwoman.collection.manifest import NOT_RECORDED
from pytest_mailwoman.gate.input_source import SpecInputSource
from tests.support import real_data
from tests.support.project import load_spec

SPEC_PATH = real_data.REPOSITORY_ROOT / "release_specs/spec-v2.yaml"


def test_pinned_collection_has_expected_counts_and_credits():
    spec = load_spec(SPEC_PATH)
    holdout = SpecInputSource(spec).open_collection()
    selection = SpecInputSource(spec).open_collection(is_selection_run=True)
    group_counts = Counter(country for country, _ in {(row.country, row.group) for row in holdout.rows})
    assert group_counts == {"DE": 2_000, "IS": 2_000, "US": 3_050}
    assert sum(row.region == "VT" and bool(row.point) for row in holdout.rows) == 1_050
    assert not any(row.region == "VT" for row in selection.rows)
    assert all(source.credit and source.licence != NOT_RECORDED for source in holdout.manifest.sources.values())


def test_splits_pass_collection_check(mw_eval):
    directory = real_data.REPOSITORY_ROOT / "golden/v2"
    result = mw_eval("collection", "check", directory, directory / "selection")
    assert result.ret == 0, result.out
