"""Every evaluation on the holdout set is counted, and the k-th look is tested at alpha / k²."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache

import numpy as np
import pytest
from scipy.special import betaincinv

from pytest_mailwoman.api import InputError, evaluate
from pytest_mailwoman.collection.fingerprints import FingerprintQuery
from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.gate.history import History
from pytest_mailwoman.gate.inputs import RunConfig
from pytest_mailwoman.gate.ledger import Ledger
from pytest_mailwoman.parsers.models import open_model
from pytest_mailwoman.results.verdict import EarlierLook
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.stats.intervals import compute_bootstrap_cdf
from tests.support.pipeline import GateRunner
from tests.support.project import (
    load_spec,
    make_address,
    make_addresses,
    make_predictions,
    match_every_nth,
)
from tests.support.real_data import REPOSITORY_ROOT
from tests.support.synthetic import make_synthetic_rows

ALL_ROWS = make_addresses(300)


@pytest.fixture
def run_candidate(project):
    """Return a function that gates the distinct candidate `number`, which has predictions for `ALL_ROWS`."""
    project.write_jsonl("old.jsonl", make_predictions(ALL_ROWS, match_every_nth(5)))

    def run(number, is_incorrect=lambda row: False, **options):
        predictions = make_predictions(ALL_ROWS, is_incorrect)
        for prediction in predictions[300::100]:  # each candidate is incorrect on a few Norwegian rows, in its own way
            prediction["components"]["venue"] = f"candidate {number}"
        project.write_jsonl(f"{number}.jsonl", predictions)
        gate = GateRunner(RunConfig("spec.yaml", f"{number}.jsonl", cwd=project.path, **options))
        return gate.publish_verdict()

    return run


def test_alpha_shrinks_for_new_candidates_but_not_for_repeats(run_candidate):
    verdicts = [run_candidate(number) for number in (1, 2, 3, 1)]
    looks = [(verdict.look.number, verdict.look.unread_groups) for verdict in verdicts]
    assert looks == [(1, 200), (2, 0), (3, 0), (1, 200)]
    lower_bounds = [betaincinv(100, 1, 0.05 / k**2) for k in (1, 2, 3, 1)]
    assert [verdict.checks[0].lower for verdict in verdicts] == pytest.approx(lower_bounds, abs=1e-6)
    assert len({verdict.checks[0].plain for verdict in verdicts} | {verdicts[0].checks[0].plain}) == 1


def test_every_output_shows_look_number(project, run_candidate, mw_eval):
    run_candidate(1)
    outputs = [
        project.run().stdout.str(),
        mw_eval("verify", "mw-report", "--candidate=new.jsonl", "--spec=spec.yaml").out,
    ]
    outputs += [(project.path / "mw-report" / name).read_text() for name in ("summary.md", "report.html")]
    assert all("Look 2 at the deciding rows, judged at level 0.0125; 0 of 200" in output for output in outputs)


def test_record_look_exempts_only_configured_baseline(project, run_candidate):
    assert project.run(candidate="old.jsonl").verdict["look"]["number"] == 0
    assert run_candidate(1, baseline="1.jsonl").look.number == 1
    assert run_candidate(2).look.number == 2


@pytest.mark.parametrize(("shared_count", "number"), [(5, 1), (6, 2)])
def test_look_counts_if_it_shares_over_five_percent_of_required_country(project, run_candidate, shared_count, number):
    run_candidate(1)
    project.write_jsonl(
        "rows.jsonl", [*map(make_address, range(101 - shared_count, 201 - shared_count)), *ALL_ROWS[500:]]
    )
    assert (run_candidate(2).look.number, run_candidate(2).look.unread_groups) == (number, 200 - shared_count)


def test_fingerprints_match_reworded_regrouped_and_relabelled_rows(project, run_candidate):
    run_candidate(1)
    reworded = [
        row | {"raw": f"{row['raw'].upper()}, {row['country']}", "group": f"g{index}", "complete": True}
        for index, row in enumerate(make_addresses())
    ]
    project.write_jsonl("rows.jsonl", reworded)
    for name in ("old.jsonl", "new.jsonl"):
        project.write_jsonl(
            name, make_predictions(reworded, match_every_nth(5) if name == "old.jsonl" else match_every_nth(999))
        )
    assert project.run().verdict["look"]["number"] == 2
    fingerprints = Ledger.of(load_spec("spec.yaml")).read_all_fingerprints()
    collection = load_collection(project.write_jsonl("two.jsonl", [make_address(100), make_address(101)]))
    assert FingerprintQuery(collection.rows).match_rows(fingerprints).tolist() == [True, False]


def test_selection_runs_count_only_once_their_rows_become_holdout(project, run_candidate):
    project.write_jsonl("selection.jsonl", [*ALL_ROWS[200:300], *ALL_ROWS[500:]])
    project.write_spec(selection="selection.jsonl", ledger="looks.jsonl")
    assert [run_candidate(number, is_selection_run=True).look for number in (1, 2)] == [None, None]
    assert run_candidate(3).look.number == 1
    project.write_spec(collection="selection.jsonl")
    assert [run_candidate(number).look.number for number in (4, 1)] == [3, 4]


@pytest.mark.parametrize(
    "blocker",
    [
        "evidence: {require_audit: true}",
        "selection: rows.jsonl",
        "evidence: {smoke: {log: absent.csv}}",
        "geocoding: {resolver: down.jsonl, min_rows: 9, claims: {all: {within_km: 1, minimum: 0.5}}}",
    ],
)
def test_unmet_precondition_shows_no_score_and_records_no_look(project, run_candidate, blocker):
    project.write_jsonl("rows.jsonl", [row | {"lat": 1, "lon": 1} for row in make_addresses()])
    project.write_jsonl("down.jsonl", [{"raw": row["raw"], "error": "HTTP 503"} for row in make_addresses()])
    project.write_spec(blocker)
    run = project.run()
    assert (run.ret, run.verdict["scores"], {check["estimate"] for check in run.verdict["checks"]}) == (1, [], {None})
    assert "no look was spent" in run.stdout.str() and not (project.path / "mw-report/outcomes.jsonl").exists()
    project.write_spec()
    assert run_candidate(1).look.number == 1


def test_prediction_error_records_no_look(project, run_candidate):
    project.write_jsonl("new.jsonl", make_predictions(make_addresses(99)))
    assert (project.run().ret, run_candidate(1).look.number) == (4, 1)


@pytest.mark.parametrize(
    ("before", "after", "expected_message"),
    [
        (
            "tasks: {t: {select: {country: US}, minimum: 0.99}}",
            "tasks: {t: {select: {country: US}, minimum: 0.5}}",
            "`tasks.t.minimum` went from 0.99 to 0.5",
        ),
        ("tasks: {t: {select: {country: US}, minimum: 0.95}}", "", "`tasks.t.minimum` was removed"),
        (
            "tasks: {t: {select: {country: US}, minimum: 0.9}}",
            "tasks: {t: {select: {country: NO}, minimum: 0.9}}",
            "`tasks.t.select.country` was changed",
        ),
    ],
)
def test_relaxing_spec_after_look_requires_new_version(project, run_candidate, before, after, expected_message):
    project.write_spec(before)
    assert not run_candidate(1, match_every_nth(10, "US")).approved
    project.write_spec(after)
    repeated, new = run_candidate(1, match_every_nth(10, "US")), run_candidate(2)
    assert expected_message in repeated.limits[0] and expected_message in new.limits[0] and new.look is None
    project.write_spec(after, version="v2")
    repeated, new = run_candidate(1, match_every_nth(10, "US")), run_candidate(2)
    assert repeated.approved and f"{expected_message} since demo v1" in repeated.look.loosened
    assert [miss.spec for miss in repeated.look.misses] == ["demo v1"]
    assert (new.approved, new.look.loosened, new.look.misses) == (True, (), ())


def test_misses_since_last_approval_count_on_new_rows(project, run_candidate):
    def run_on_draw(draw_index, number, *arguments):
        project.write_jsonl(
            "rows.jsonl", [row for start in (0, 300) for row in ALL_ROWS[start:][100 * draw_index :][:100]]
        )
        return run_candidate(number, *arguments)

    first, second = run_on_draw(0, 1, match_every_nth(2)), run_on_draw(1, 2)
    assert (first.approved, second.approved, second.look.number, second.look.unread_groups) == (False, True, 2, 200)
    assert second.look.counted == (EarlierLook(first.candidate.sha256[:16], "demo v1", False),)
    third = run_on_draw(2, 3)
    assert (third.look.number, third.look.approved_candidates) == (1, (second.candidate.sha256[:16],))
    assert run_on_draw(1, 2).look == second.look


def test_same_predictions_in_another_order_are_same_look_and_candidate(project, mw_eval):
    project.write_spec("evidence: {max_candidates: 1}")
    project.run()
    project.write_jsonl("again.jsonl", make_predictions(make_addresses())[::-1])
    verdict = project.run(candidate="again.jsonl").verdict
    assert (verdict["approved"], verdict["look"]["number"], verdict["look"]["approved_candidates"]) == (True, 1, [])
    assert mw_eval("verify", "mw-report", "--candidate=again.jsonl", "--spec=spec.yaml").ret == 0
    assert mw_eval("plan", "spec.yaml", "--candidate=again.jsonl").ret == 0
    assert mw_eval("plan", "spec.yaml").ret == 1


@pytest.mark.parametrize("baseline", ["old.jsonl", "new.jsonl"])
def test_each_resolver_is_a_look(project, baseline):
    def write_points(name, is_incorrect):
        project.write_jsonl(name, [{"raw": row["raw"], "lat": 9 if is_incorrect(row) else 1, "lon": 1} for row in rows])

    project.rows(rows := [row | {"lat": 1, "lon": 1} for row in make_addresses()])
    write_points("before.jsonl", match_every_nth(2))
    resolvers = "resolver: after.jsonl, baseline_resolver: before.jsonl"
    claims = "min_rows: 9, claims: {all: {within_km: 1, max_loss: 0}}"
    project.write_spec(f"geocoding: {{{resolvers}, {claims}}}", baseline=baseline, overall="{improvement: -0.1}")
    assert project.run("-k", "US").verdict["look"]["number"] == (baseline == "old.jsonl")
    verdicts = []
    for nth in (50, 60, 50):
        write_points("after.jsonl", match_every_nth(nth))
        verdicts.append(project.run().verdict)
    assert [(verdict["approved"], verdict["look"]["number"]) for verdict in verdicts] == [
        (True, 1),
        (True, 2),
        (True, 1),
    ]


def test_legacy_history_candidates_are_migrated(project, run_candidate):
    shutil.copy(REPOSITORY_ROOT / "tests/formats/1/history.sqlite", History().path)
    addresses_hash = load_collection(project.path / "rows.jsonl").addresses_sha256
    with closing(sqlite3.connect(History().path)) as database, database:
        model_hashes = ["a" * 64, open_model("old.jsonl").sha256, "b" * 64]
        database.executemany(
            "INSERT INTO readers VALUES (?, ?)", [(addresses_hash, model_hash) for model_hash in model_hashes]
        )
    project.write_spec(ledger="looks.jsonl")
    assert [run_candidate(number).look.number for number in (1, 1, 2)] == [3, 3, 4]
    shutil.rmtree(History().path.parent)
    project.write_jsonl("rows.jsonl", make_addresses()[1:])
    assert run_candidate(3).look.number == 5


def test_concurrent_runs_get_distinct_look_numbers(project, run_candidate):
    project.write_spec(ledger="looks.jsonl")
    with ThreadPoolExecutor(6) as executor:
        verdicts = list(executor.map(run_candidate, range(6)))
    assert sorted(verdict.look.number for verdict in verdicts) == [1, 2, 3, 4, 5, 6]
    assert all(verdict.checks[0].lower == pytest.approx(verdict.look.level**0.01) for verdict in verdicts)
    assert "Mill" not in (project.path / "looks.jsonl").read_text()


@pytest.mark.parametrize(
    ("ledger", "message"),
    [("rows.jsonl", "rows.jsonl:1: not a line of a ledger"), ("rows.jsonl/looks", "cannot be recorded")],
)
def test_unwritable_ledger_raises_input_error(project, ledger, message):
    project.write_spec(ledger=ledger)
    with pytest.raises(InputError, match=message):
        evaluate("spec.yaml", "new.jsonl")


def test_false_approval_rate_is_bounded_over_ten_redraws(project):
    """The look numbers come from ten real runs on disjoint rows, and are applied to 2,000 simulated releases."""
    rows, look_numbers = make_addresses(200, ["US"]), []
    project.rows(rows, match_every_nth(2), match_every_nth(3))
    for start in range(0, 200, 20):
        project.write_jsonl("rows.jsonl", rows[start : start + 20])
        look_numbers.append(
            GateRunner(RunConfig("spec.yaml", "new.jsonl", cwd=project.path)).publish_verdict().look.number
        )
    assert look_numbers == list(range(1, 11))
    paired = PairedOutcomes.from_rows(make_synthetic_rows(2_000), [True] * 2_000, np.arange(2_000) >= 200)

    @cache
    def is_approved(wins, losses, look_number):
        if wins <= losses + 10:  # far from any pass
            return False
        outcomes = paired.replace_outcomes(
            np.isin(range(2_000), range(wins, 200 + losses), invert=True), paired.baseline
        )
        sample = ThresholdTest(0.05, 1).build_sample(outcomes, outcomes.difference, -1, False)
        return compute_bootstrap_cdf(sample, 0) <= 0.05 / look_number**2

    def compute_approval_rate(numbers):
        return np.mean([any(map(is_approved, wins, losses, numbers, strict=True)) for wins, losses in releases])

    rng = np.random.default_rng(0)
    releases = [rng.binomial(2_000, 0.05, (2, 10)).tolist() for _ in range(2_000)]
    assert compute_approval_rate(look_numbers) <= 0.083 < 0.25 < compute_approval_rate([1] * 10)


def test_false_approval_rate_is_bounded_over_twenty_candidates():
    """Each candidate fixes half of the baseline's errors and adds as many. An unadjusted alpha is the control."""
    rng, rows = np.random.default_rng(0), make_synthetic_rows(600)
    paired = PairedOutcomes.from_rows(rows, [True] * 600, np.arange(600) >= 60)
    approval_cache = {}

    def is_approved(wins, losses, look_number):
        if (wins, losses, look_number) not in approval_cache:
            indices = np.arange(600)
            is_correct = (indices < wins) | (indices >= 60 + losses)
            result = ThresholdTest(0.05, 1, look_number=look_number).evaluate_difference(
                "gain", paired.replace_outcomes(is_correct, paired.baseline), 0
            )
            approval_cache[wins, losses, look_number] = result.outcome == "pass"
        return approval_cache[wins, losses, look_number]

    adjusted_count = unadjusted_count = 0
    for _ in range(400):
        draws = zip(rng.binomial(60, 0.5, 20), rng.binomial(540, 30 / 540, 20), strict=True)
        false_passes = [
            (*draw, look_number)
            for look_number, draw in enumerate(draws, 1)
            if draw[0] - draw[1] > 8 and is_approved(*draw, 1)
        ]
        adjusted_count += any(is_approved(*draw) for draw in false_passes)
        unadjusted_count += bool(false_passes)
    assert adjusted_count / 400 <= 0.083 and unadjusted_count / 400 > 0.25
    assert is_approved(50, 5, 20)
