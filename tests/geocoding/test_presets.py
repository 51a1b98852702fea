import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.geocoding.suites import read_cases
from tests.support.geography import (
    VERMONT_CLAIM,
    configure_geocoding_project,
    make_town_predictions,
    match_locality,
    run_geocoding_checks,
)

PRESET_ROW = {"raw": "Alderton, VT", "components": {"locality": "Alderton", "region": "VT"}}


def configure_preset_project(project, extra_fields="", *, candidate_omits, baseline_omits):
    """Configure a claim and one preset. Each model omits the region from the rows that its predicate matches."""
    rows = configure_geocoding_project(
        project, VERMONT_CLAIM, f"presets: [{{raw: 'Alderton, VT', country: US, lat: 44, lon: -72{extra_fields}}}]"
    )
    project.write_jsonl("new.jsonl", make_town_predictions([*rows, PRESET_ROW], candidate_omits))
    project.write_jsonl("old.jsonl", make_town_predictions([*rows, PRESET_ROW], baseline_omits))


def is_preset_row(row):
    return row is PRESET_ROW


def test_optional_preset_regression_alerts_without_failing(project):
    configure_preset_project(project, candidate_omits=is_preset_row, baseline_omits=match_locality("Birchby"))
    run = project.run()
    assert (run.ret, run.checks["geocode::presets"]["outcome"]) == (0, "finding")
    run.stdout.fnmatch_lines(["*it improves (75.0% to 100.0%), while 'Alderton, VT' moves 555 km and gets worse."])


def test_required_preset_miss_fails(project):
    configure_preset_project(project, ", required: true", candidate_omits=is_preset_row, baseline_omits=is_preset_row)
    result = run_geocoding_checks(project)["geocode::presets::required"]
    assert (result.outcome, result.decides, result.alert) == ("fail", True, "")


@pytest.mark.parametrize(
    ("candidate_omits", "baseline_omits", "expected_alert"),
    [
        (match_locality("Alderton"), lambda row: False, None),
        (
            match_locality("Birchby"),
            is_preset_row,
            "it falls (100.0% to 75.0%), while 'Alderton, VT' moves 555 km and gets better",
        ),
    ],
)
def test_preset_alert_requires_disagreement_with_aggregate(project, candidate_omits, baseline_omits, expected_alert):
    configure_preset_project(project, candidate_omits=candidate_omits, baseline_omits=baseline_omits)
    alert = run_geocoding_checks(project)["geocode::presets"].alert
    assert expected_alert in alert if expected_alert else not alert


def test_cases_report_why_they_are_unchecked(project):
    rows = configure_geocoding_project(project, "cases: cases.csv")
    (project.path / "cases.csv").write_text(
        "Query;lat;lon;expected_city;expected_street;expected_coordinate\n"
        "Alderton, VT;;;Alderton;;44.01,-72,2000\n"
        "Alderton, VT;;;Alderton;;44.01,-72,500\n"
        "Alderton, VT;;;Birchby;;\n"
        "Alderton, VT;;;Alderton;Mill Lane;\n"
        "Mill Lane;44;-72;Alderton;;\n",
        encoding="utf-8",
    )
    for name in ("new.jsonl", "old.jsonl"):
        project.write_jsonl(name, make_town_predictions([*rows, PRESET_ROW]))
    result = run_geocoding_checks(project)["geocode::presets"]
    assert result.reason == "Of 5 presets, 2 missed and 2 unchecked."
    assert [line.rpartition(": ")[2] for line in result.lines] == [
        "Alderton, Vermont, 1.11 km off",
        "the locality is Alderton, not Birchby",
        "the resolver gives no street",
        "it needs a search bias, which this kind of resolver cannot be given",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("address,city\na,b\n", "a `query` column"),
        ("query,expected_city\n", "contains no test cases"),
        ("query,expected_city\na,\n", "csv:2: the case expects nothing"),
        ('query,expected_coordinate\na,"44,-72"\n', "latitude,longitude,metres"),
        ('query,expected_coordinate\na,"-122,44,100"\n', "not on Earth"),
    ],
)
def test_read_cases_rejects_invalid_csv(tmp_path, content, message):
    (tmp_path / "cases.csv").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_cases(tmp_path / "cases.csv")
