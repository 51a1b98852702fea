import pytest

from pytest_mailwoman.collection.grouping import find_shared_groups
from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.collection.rows import partition_by_country
from tests.support.project import make_address, make_addresses, write_jsonl


@pytest.fixture
def run_split(working_directory, mw_eval):
    vermont = [make_address(number, region="VT") for number in range(100, 110)]
    write_jsonl(working_directory / "rows.jsonl", make_addresses(20) + vermont)
    return lambda *options: mw_eval("collection", "split", "rows.jsonl", *options)


def test_split_stratifies_by_country_and_holds_out_region(run_split, working_directory):
    assert run_split("--out", "v1", "--selection", 0.25, "--hold-out", "us:vt").ret == 0
    holdout, selection = load_collection(working_directory / "v1"), load_collection(working_directory / "v1/selection")
    assert {code: len(rows) for code, rows in partition_by_country(selection.rows).items()} == {"NO": 5, "US": 5}
    assert (len(holdout.rows), sum(row.region == "VT" for row in holdout.rows)) == (40, 10)
    assert not find_shared_groups(holdout.rows, selection.rows)


def test_split_depends_only_on_seed(run_split, working_directory):
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        run_split("--out", name, "--seed", seed)
    first, same_seed, other_seed = (load_collection(working_directory / name).sha256 for name in "abc")
    assert first == same_seed != other_seed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--hold-out US:VY", "Did you mean 'US:VT'"),
        ("--selection 30", "write 0.3"),
        ("--selection 0", "selection set would be empty"),
    ],
)
def test_split_reports_invalid_option(options, message, run_split):
    assert message in run_split("--out", "v1", *options.split()).err
