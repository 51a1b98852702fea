"""Spec keys that determine the evaluated rows: collection lists, `select`, `not`, `tags` and `street_convention`."""

import pytest

from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.gate.inputs import RunConfig
from tests.support.pipeline import GateRunner
from tests.support.project import make_address, make_addresses, make_predictions, match_every_nth

BASE_SPEC = "format: 1\nconfidence: 0.95\nbaseline: old.jsonl\ncollection: rows.jsonl\n"


def build_runner(project, extra_yaml="", focus=None, **overrides):
    project.write_spec(extra_yaml, text=BASE_SPEC, **overrides)
    return GateRunner(RunConfig("spec.yaml", "new.jsonl", focus=focus, cwd=project.path))


@pytest.fixture
def project_with_probes(project):
    """Add 50 US rows with the source `Probe`, which the candidate parses incorrectly, to the default rows."""
    probes = [make_address(number, source="Probe") for number in range(201, 251)]
    project.rows([*make_addresses(), *probes], is_candidate_incorrect=lambda row: "source" in row)
    return project


@pytest.mark.parametrize(
    "exclusions", ["{source: probe}", "[{has: venue}, {source: probe}]", "{source: probe, not: {has: venue}}"]
)
def test_not_selector_excludes_rows_from_country_and_overall_scores(project_with_probes, exclusions):
    select = f"select: {{not: {exclusions}}}"
    spec = f"countries: {{US: {{minimum: 0.9, {select}}}}}\noverall: {{improvement: 0, {select}}}"
    verdict = build_runner(project_with_probes, spec).build_verdict()
    assert [(check.rows, check.candidate) for check in verdict.checks[:2]] == [(100, 1), (100, 1)]
    assert (verdict.approved, {score.id: score.rows for score in verdict.scores}["country::US"]) == (True, 100)


def test_unknown_name_in_not_selector_is_insufficient_evidence(project_with_probes):
    spec = "countries: {US: {minimum: 0.1, select: {not: {source: prob}}}}"
    check = build_runner(project_with_probes, spec).run_checks()["country::US"]
    assert (check.outcome, "`not` names the source prob" in check.reason) == ("insufficient_evidence", True)


def test_focus_keeps_task_selector_and_tags(project_with_probes):
    spec = "tasks: {t: {select: {not: {country: NO}}, tags: street}}"
    result = build_runner(project_with_probes, spec, focus="task::t").run_checks()["focus::difference"]
    assert (result.rows, result.candidate) == (150, 1)
    assert any(line.startswith("    select: {not: [{country: NO}, {lacks: ") for line in result.lines)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("countries: {US: {select: {country: FR}}}", "countries.US.select: the countries are already given"),
        ("overall: {select: {not: {}}}", "overall.select.not: this would exclude every row"),
        ("overall: {select: {not: }}", "`not` has no value"),
        ("overall: {select: {not: {sorce: a}}}", "overall.select.not: unknown key 'sorce'"),
        ("selection: []", "selection"),
        ("tasks: {t: {tags: []}}", "tasks.t.tags"),
        ("tasks: {t: {tags: zip}}", "unknown tag 'zip'"),
    ],
)
def test_invalid_selector_or_tags_is_rejected(project, spec, message):
    with pytest.raises(InputError, match=f"spec.yaml:5: .*{message}"):
        build_runner(project, spec)


@pytest.mark.parametrize(("tags", "scores"), [("postcode", (0.5, 0.8)), ("[locality, street]", (1, 1))])
def test_task_compares_only_listed_tags(project, tags, scores):
    project.rows(make_addresses(), is_candidate_incorrect=match_every_nth(2))
    check = build_runner(project, f"tasks: {{t: {{select: {{country: US}}, tags: {tags}}}}}").run_checks()["task::t"]
    assert (check.candidate, check.baseline) == scores


def test_street_part_tag_compares_whole_street_when_folded(project):
    project.write_jsonl(
        "new.jsonl", [{"raw": row["raw"], "components": {"street": "Mill"}} for row in make_addresses()]
    )
    runner = build_runner(project, "tasks: {t: {select: {country: US}, tags: street_suffix}}")
    assert runner.run_checks()["task::t"].candidate == 0


def test_collection_list_is_evaluated_as_one_collection(project, mw_eval):
    project.write_jsonl("one.jsonl", make_addresses()[:120])
    project.write_jsonl("two.jsonl", make_addresses()[90:])
    spec = "countries: {US: {minimum: 0.8}, NO: {minimum: 0.8}}\noverall: {improvement: 0}"
    expected = build_runner(project, spec).run_checks()
    assert build_runner(project, spec, collection="[two.jsonl, {path: one.jsonl}]").run_checks() == expected
    pins = dict(line.split()[1::2] for line in mw_eval("hash", "spec.yaml").out.splitlines()[1:])
    pinned_collections = "".join(f"\n- {{path: {name}, sha256: {pin}}}" for name, pin in pins.items())
    assert build_runner(project, spec, collection=pinned_collections).run_checks() == expected
    project.write_jsonl("two.jsonl", make_addresses()[91:])
    with pytest.raises(InputError, match=r"spec.yaml:\d: the collection is not the one that the spec pins"):
        build_runner(project, spec, collection=pinned_collections).run_checks()


def test_audit_overlap_propagates_across_collections(project, mw_eval):
    project.write_jsonl("one.jsonl", [make_address(1), make_address(2)])
    project.write_jsonl("two.jsonl", [make_address(3, group="US-house-1"), make_address(4)])
    project.write_jsonl("corpus.jsonl", [{"raw": make_address(1)["raw"]}])
    assert mw_eval("collection", "audit", "one.jsonl", "corpus.jsonl").ret == 0
    runner = build_runner(project, collection="[{path: one.jsonl, audit: audit.json}, two.jsonl]")
    collection = runner.evaluation.collection
    assert ([row.overlap for row in collection.rows], collection.is_audited) == ([True, False, True, False], False)


def test_collections_may_reuse_group_name_in_different_countries(project):
    project.write_jsonl("one.jsonl", [make_address(1, group="1"), make_address(2, group="1")])
    project.write_jsonl("two.jsonl", [make_address(1, "NO", group="1")])
    rows = build_runner(project, collection="[one.jsonl, two.jsonl]").evaluation.collection.rows
    assert sorted(row.group for row in rows) == ["NO:1", "US:1", "US:1"]


def test_overriding_collection_list_with_one_member_blocks_approval(project):
    project.write_jsonl("two.jsonl", make_addresses()[:5])
    project.write_spec(collection="[rows.jsonl, two.jsonl]")
    assert "not the spec's own" in project.run("--mw-collection=rows.jsonl").verdict["limits"][0]


@pytest.mark.parametrize("declared", ["{}", "{US: split, 'source:OSM': folded}"])
def test_street_convention_applies_per_source(project, declared):
    split_rows = [make_address(number, source="tiger") for number in range(1, 101)]
    for row in split_rows:
        row["components"] |= {"street": row["raw"].split()[1], "street_suffix": "Lane"}
    project.rows([*split_rows[:60], *(make_address(number, source="osm") for number in range(61, 101))])
    project.write_jsonl("new.jsonl", make_predictions(split_rows))
    project.write_jsonl("old.jsonl", make_predictions(make_addresses()))
    collection = f"{{path: rows.jsonl, street_convention: {declared}}}"
    check = build_runner(project, "countries: {US: {minimum: 0.8}}", collection=collection).run_checks()["country::US"]
    assert (check.candidate, check.baseline) == (1, 0.4)


def test_suggested_threshold_uses_task_tags(project, mw_eval):
    project.write_spec("tasks: {t: {select: {country: US}, tags: street}}")
    assert "The baseline scores 100.0%" in mw_eval("plan", "spec.yaml", "--suggest").out
