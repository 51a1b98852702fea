"""Plan and render the `metamorphic:` checks: one for each threshold of a relation, and the counterexample search."""

from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from dataclasses import dataclass

import msgspec

from pytest_mailwoman.base.errors import format_suggestion
from pytest_mailwoman.checks.metamorphic.counterexamples import (
    CounterexampleSearchCheck,
    CounterexampleSearchDetails,
    MinimalExample,
)
from pytest_mailwoman.checks.metamorphic.relation import (
    ParsePair,
    RelationCase,
    RelationEvaluator,
    RelationSpec,
    find_undetected_tags,
    list_transform_dependencies,
)
from pytest_mailwoman.checks.metamorphic.transform import (
    REPEAT_RELATION,
    RowVariant,
    is_user_defined_relation,
    load_transforms,
)
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.collection.slicing import Slice
from pytest_mailwoman.evaluation.check import Check, Context, Kind, Measurement
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.evaluation.thresholds import ThresholdTest
from pytest_mailwoman.parsers.protocol import ParserInput
from pytest_mailwoman.report.html import render_template
from pytest_mailwoman.report.parses import SerializedParse, format_parse_comparison, get_tag_values, serialize_parse
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.rows import AnnotatedParse, MissedRow, subtract_parse
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.spec.fields import CheckName

_MAX_VIOLATIONS_SHOWN = 3
_MAX_STORED_VIOLATIONS = {"new": 5, "shared": 3, "fixed": 2}


class ViolationParses(msgspec.Struct):
    """One model's parse of the original text, and the expected and actual parses of the transformed text."""

    before: SerializedParse
    expected: SerializedParse
    after: SerializedParse
    unfound: list[str]
    """The tags that the transform removes or replaces, but that `before` lacks."""


class RelationViolation(msgspec.Struct):
    change: str
    """`new`, `shared` or `fixed`."""
    id: str
    country: str
    raw: str
    text: str
    candidate: ViolationParses
    baseline: ViolationParses


class MetamorphicRelationDetails(msgspec.Struct):
    new: int
    shared: int
    fixed: int
    sampled: bool
    examples: list[RelationViolation]

    @property
    def violation_summary(self) -> str:
        return f"Violations: {self.new:,} new, {self.shared:,} shared, {self.fixed:,} fixed."


def format_terminal_lines(result: CheckResult) -> Iterator[str]:
    """Yield a search's examples, or a relation's first violations: only one new one unless it is unmet."""
    if search := result.details_as(CounterexampleSearchDetails):
        for example in search.examples:
            yield from _format_minimal_example(example)
    elif relation := result.details_as(MetamorphicRelationDetails):
        shown = [violation for violation in relation.examples if violation.change == "new"][:1]
        if result.outcome in ("fail", "insufficient_evidence"):
            yield relation.violation_summary
            shown = [violation for violation in relation.examples if violation.change != "fixed"]
        for violation in shown[:_MAX_VIOLATIONS_SHOWN]:
            yield from _format_violation(violation)


def render_html_section(results: Sequence[CheckResult]) -> str:
    return render_template(
        "checks/metamorphic/section.html",
        relations=[(check, details) for check in results if (details := check.details_as(MetamorphicRelationDetails))],
        searches=[(check, search) for check in results if (search := check.details_as(CounterexampleSearchDetails))],
        unmeasured=[check for check in results if not check.details],
    )


def _format_minimal_example(example: MinimalExample) -> Iterator[str]:
    """Yield the example's YAML, then its parses as a YAML comment, so that the whole output can be pasted."""
    yield from example.yaml.split("\n")
    parses = {"expected": example.expected, "baseline": example.baseline, "candidate": example.candidate}
    columns = {name: get_tag_values(parse) for name, parse in parses.items()}
    for line in format_parse_comparison(columns, example.missed):
        yield f"  # {line}"


def _format_violation(violation: RelationViolation) -> Iterator[str]:
    """Yield both texts, and a table of the parses that is limited to the tags that differ, if any do."""
    candidate = violation.candidate
    differing = set(get_tag_values(candidate.expected)) ^ set(get_tag_values(candidate.after))
    tags = {tag for tag, _ in differing}.union(candidate.unfound)
    parses = {
        "candidate before": candidate.before,
        "candidate after": candidate.after,
        "baseline after": violation.baseline.after,
    }
    yield f"{violation.raw!r} -> {violation.text!r}"
    yield from format_parse_comparison(
        {
            name: [(tag, value) for tag, value in get_tag_values(parse) if tag in tags or not tags]
            for name, parse in parses.items()
        }
    )
    for tag in candidate.unfound:
        yield f"   the {tag} was not found before the change"


@dataclass(frozen=True, kw_only=True)
class RelationCheck(Check):
    """A check on the rate of rows for which a relation holds."""

    evaluator: RelationEvaluator

    @property
    def has_unhashed_inputs(self) -> bool:
        return is_user_defined_relation(self.evaluator.name)  # it may read a file that the spec does not name

    def select_slice(self, collection: Collection) -> Slice:
        return self.evaluator.select_slice(collection)

    def find_unmet_precondition(self, collection: Collection) -> str | None:
        if not self.evaluator.get_variants(collection):
            return "It applies to no row of the collection. Add some, or remove the relation."
        return super().find_unmet_precondition(collection)

    def iter_inputs(self, collection: Collection) -> Iterable[ParserInput]:
        return self.evaluator.list_extra_inputs(collection)

    def find_nonempty_parses(self, evaluation: Evaluation) -> PairedOutcomes:
        return self.evaluator.measure(evaluation).nonempty_parses

    def measure(self, evaluation: Evaluation) -> Measurement | CheckResult:
        if self.evaluator.name == REPEAT_RELATION and evaluation.has_recorded_model:
            reason = "Recorded predictions cannot be inferred twice. Run the models themselves."
            return self.build_result("insufficient_evidence", reason)
        paired, _, violations = self.evaluator.measure(evaluation)
        limits = _MAX_STORED_VIOLATIONS.items()
        examples = [_build_violation(change, case) for change, limit in limits for case in violations[change][:limit]]
        details = MetamorphicRelationDetails(
            new=len(violations["new"]),
            shared=len(violations["shared"]),
            fixed=len(violations["fixed"]),
            sampled=self.evaluator.is_sampled,
            examples=examples,
        )
        return Measurement(paired, details)

    def decide(self, measurement: Measurement, threshold_test: ThresholdTest) -> CheckResult:
        """Decide as usual. On a pass, new violations become the reason, and make a report a finding."""
        result, details = super().decide(measurement, threshold_test), measurement.details
        assert isinstance(details, MetamorphicRelationDetails)
        if result.outcome != "pass":
            return result
        if self.id != self.evaluator.id:  # the relation's other check shows the examples
            return result.with_details(replace(details, examples=[]))
        if details.new:
            return replace(result, reason=details.violation_summary, outcome="pass" if result.decides else "finding")
        return result

    def find_missed_rows(self, evaluation: Evaluation) -> Iterator[MissedRow]:
        for change, violations in self.evaluator.measure(evaluation).violations.items():
            for variant, candidate, baseline, row_index in violations:
                role, (before, after) = ("baseline", baseline) if change == "fixed" else ("candidate", candidate)
                lines = (
                    AnnotatedParse.from_parse("original", variant.row.raw, before),
                    AnnotatedParse.from_parse(
                        "rewritten", variant.text, after, subtract_parse(after, variant.map_parse(before)), "wrong"
                    ),
                )
                caption = f"{self.evaluator.id} · the {role}'s parses"
                yield MissedRow(variant.row, row_index, change == "fixed", change == "new", caption, lines)


def plan_checks(relations: dict[str, RelationSpec], context: Context) -> Iterator[Check]:
    """Yield a check for each threshold of each relation, then the search. Reject an unknown relation name."""
    transforms, evaluators = load_transforms(context.hooks, relations), []
    for name, relation in relations.items():
        if name.lower() not in (valid_names := [*transforms, REPEAT_RELATION]):
            message = f"no relation is named {name!r}. {format_suggestion(name, valid_names)}"
            raise context.spec.error(message, "metamorphic", name)
        evaluator = RelationEvaluator(name.lower(), transforms.get(name.lower()), relation)
        evaluators.append(evaluator)
        for threshold_fields in relation.thresholds(evaluator.id):
            yield RelationCheck(**threshold_fields, role=relation.role, evaluator=evaluator)
    yield CounterexampleSearchCheck(id="search::smallest", role="report", evaluators=evaluators)


def pytest_mailwoman_checks() -> list[Kind]:
    return [
        Kind(
            "metamorphic",
            plan_checks,
            dict[CheckName, RelationSpec],
            files=list_transform_dependencies,
            terminal=format_terminal_lines,
            page=render_html_section,
        )
    ]


def _build_violation(change: str, case: RelationCase) -> RelationViolation:
    variant, row = case.variant, case.variant.row
    candidate, baseline = (_build_violation_parses(variant, pair) for pair in (case.candidate, case.baseline))
    return RelationViolation(change, row.id, row.country, row.raw, variant.text, candidate, baseline)


def _build_violation_parses(variant: RowVariant, pair: ParsePair) -> ViolationParses:
    return ViolationParses(
        before=serialize_parse(variant.row.raw, pair.before),
        expected=serialize_parse(variant.text, variant.map_parse(pair.before)),
        after=serialize_parse(variant.text, pair.after),
        unfound=find_undetected_tags(variant, pair.before),
    )
