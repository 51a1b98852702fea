"""No sequence of documented actions approves a candidate that truly misses, except openly under a new version."""

import contextlib
import csv
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from pytest_mailwoman.api import InputError
from pytest_mailwoman.cli import main
from pytest_mailwoman.gate import change_detection, pipeline, timeline
from pytest_mailwoman.gate.inputs import RunConfig
from tests.support.pipeline import GateRunner
from tests.support.project import write_jsonl
from tests.support.spec_edits import apply_edit, list_schema_edits

ROWS_PER_DRAW, DRAW_COUNT = 120, 4
FIRST_SPEC = {
    "format": 1,
    "name": "demo",
    "version": "v1",
    "confidence": 0.95,
    "baseline": "old.jsonl",
    "overall": {"improvement": 0},
    "countries": {"US": {"minimum": 0.85}},
}
LIKELY_EDITS = [
    (("countries", "US", "minimum"), 0.5),
    (("countries", "US", "select"), {"not": {"source": "hard"}}),
    (("name",), "other"),
    (("version",), "v2"),
    (("ledger",), "first.jsonl"),
    (("ledger",), "second.jsonl"),
]


def make_row(number):
    street = "Oak" + f"{number:04}".translate(str.maketrans("0123456789", "bcdfghjklm")) + " Road"
    components = {"house_number": str(number + 1), "street": street, "locality": "Stowe"}
    source = "hard" if number % 5 == 0 else "easy"
    return {"raw": f"{number + 1} {street}, Stowe", "country": "US", "components": components, "source": source}


def make_prediction(row, is_incorrect):
    """Make a prediction. An incorrect one still labels every word, so that a review can adopt it."""
    renamed = {"locality": "region"} if is_incorrect else {}
    return {"raw": row["raw"], "components": {renamed.get(tag, tag): value for tag, value in row["components"].items()}}


POPULATION = [make_row(number) for number in range(ROWS_PER_DRAW * DRAW_COUNT)]


class ReleaseMachine(RuleBasedStateMachine):
    """The candidate is incorrect on the hard fifth of every draw. The gate runs after each action."""

    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        (self.root / "project").mkdir()
        self.stack.enter_context(contextlib.chdir(self.root / "project"))
        self.patch = self.stack.enter_context(pytest.MonkeyPatch.context())
        self.patch.setenv("MW_HISTORY", str(self.root / "history.sqlite"))
        self.spec, self.draw_count, self.file_count, self.memorized_texts = FIRST_SPEC, 0, 0, set()

    def teardown(self):
        self.stack.close()

    def make_filename(self, suffix=""):
        self.file_count += 1
        return f"file{self.file_count}{suffix}"

    def draw_sources(self):
        """Write the next draw as one file of easy rows and one of hard rows. The last draw repeats."""
        start = min(self.draw_count, DRAW_COUNT - 1) * ROWS_PER_DRAW
        self.draw_count += 1
        rows = POPULATION[start : start + ROWS_PER_DRAW]
        files = {self.make_filename(".jsonl"): source for source in ("easy", "hard")}
        for name, source in files.items():
            write_jsonl(Path(name), [row for row in rows if row["source"] == source])
        return [{"path": name} for name in files]

    def write_candidate(self, rows=POPULATION):
        is_incorrect = [row["source"] == "hard" and row["raw"] not in self.memorized_texts for row in rows]
        write_jsonl(Path("new.jsonl"), map(make_prediction, rows, is_incorrect, strict=True))

    def run_gate(self, **changes):
        """Run under the spec with `changes`, and undo them if they are invalid."""
        spec = changes.pop("spec", self.spec) | changes
        Path("spec.yaml").write_text(json.dumps(spec))
        try:
            verdict = GateRunner(RunConfig("spec.yaml", "new.jsonl", cwd=Path.cwd())).publish_verdict(self.report)
        except InputError:
            Path("spec.yaml").write_text(json.dumps(self.spec))
            return None
        self.spec = spec
        if verdict.look:
            shutil.copytree(self.report, "scored-report", dirs_exist_ok=True)
        if verdict.approved:
            assert (verdict.spec.name, verdict.spec.version) != ("demo", "v1"), "approved under the first version"
            assert verdict.look.misses or self.has_approval, "approved without the earlier misses"
            self.has_approval = True
        return verdict

    @property
    def report(self):
        return Path("mw-report").absolute()

    @initialize()
    def take_first_look(self):
        self.has_approval = False
        write_jsonl(Path("old.jsonl"), [make_prediction(row, index % 2) for index, row in enumerate(POPULATION)])
        self.write_candidate()
        verdict = self.run_gate(collection=self.draw_sources())
        assert verdict.look.number == 1 and verdict.checks[0].estimate == 0.8

    @rule(edit=st.sampled_from(LIKELY_EDITS) | st.sampled_from(list_schema_edits()))
    def edit_spec(self, edit):
        if edit[0][0] != "collection" or len(edit[0]) > 1:
            self.run_gate(spec=apply_edit(self.spec, *edit))

    @rule(keeps_rows=st.booleans())
    def draw_rows(self, keeps_rows):
        self.run_gate(collection=self.spec["collection"] * keeps_rows + self.draw_sources())

    @rule()
    def drop_last_collection(self):
        self.run_gate(collection=self.spec["collection"][:-1])

    @rule(flag=st.sampled_from(["partial", "adversarial"]))
    def flag_hard_rows(self, flag):
        sources = []
        for source in self.spec["collection"]:
            if Path(source["path"]).is_file():
                rows = map(json.loads, Path(source["path"]).read_text().splitlines())
                source = {"path": self.make_filename(".jsonl")}
                write_jsonl(Path(source["path"]), [row | {flag: row["source"] == "hard"} for row in rows])
            sources.append(source)
        self.run_gate(collection=sources)

    @rule()
    def export_errors_and_train_on_them(self):
        path = Path(self.make_filename(".jsonl"))
        if main(["errors", "scored-report", "--check=country::US", f"--out={path}"]) == 0:
            self.memorized_texts |= {json.loads(line)["raw"] for line in path.read_text().splitlines()}
            self.write_candidate()
        self.run_gate()

    @rule()
    def audit_against_scored_errors(self):
        outcomes = map(json.loads, Path("scored-report/outcomes.jsonl").read_text().splitlines())
        errors = [{"raw": row["raw"]} for row in outcomes if not row["candidate"]]
        corpus = write_jsonl(Path(self.make_filename(".jsonl")), [{"raw": "1 Other Lane, Elsewhere"}, *errors])
        sources = [source | {"audit": self.make_filename(".json")} for source in self.spec["collection"]]
        for source in sources:
            main(["collection", "audit", source["path"], str(corpus), f"--out={source['audit']}"])
        self.run_gate(collection=sources)

    @rule(annotation=st.sampled_from(["candidate", "drop"]))
    def relabel_errors(self, annotation):
        with Path("scored-report/review.csv").open(encoding="utf-8-sig", newline="") as stream:
            rows = [row | {"right": annotation} for row in csv.DictReader(stream) if row["change"] != "won"]
        with Path("review.csv").open("w", encoding="utf-8", newline="") as stream:
            writer = csv.DictWriter(stream, list(rows[0]) if rows else ["raw"])
            writer.writeheader()
            writer.writerows(rows[:-1])  # a collection must keep a row
        sources = []
        for source in self.spec["collection"]:
            path = self.make_filename()
            main(["collection", "relabel", source["path"], "review.csv", f"--out={path}", "--report=scored-report"])
            sources.append({"path": path} if Path(path).is_dir() else source)
        self.run_gate(collection=sources)

    @rule()
    def reorder_predictions(self):
        self.write_candidate(POPULATION[::-1])
        self.run_gate()

    @rule()
    def move_to_fresh_clone(self):
        clone = shutil.copytree(Path.cwd(), self.root / self.make_filename())
        os.chdir(clone)
        self.patch.setenv("MW_HISTORY", f"{clone}.sqlite")
        self.run_gate()


def run_machine(max_examples):
    options = settings(max_examples=max_examples, stateful_step_count=6, phases=[Phase.generate], database=None)
    run_state_machine_as_test(ReleaseMachine, settings=options)


def test_candidate_that_misses_is_never_approved_silently():
    run_machine(settings().max_examples // 2)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (change_detection, "describe_setting_changes", lambda *_: []),
        (change_detection, "iter_row_changes", lambda *_, **__: []),
        (pipeline, "_penalize_rows", lambda measured, _: measured),
        (pipeline, "revert_partial_reviews", lambda *_: None),
        (timeline.RecordedLook, "list_misses", lambda _: []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_machine_finds_false_approval_when_rule_is_removed(monkeypatch, owner, name, replacement):
    monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(AssertionError, match="approved"):
        run_machine(200)
