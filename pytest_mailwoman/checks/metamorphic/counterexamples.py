"""Shrink violations into small regression examples with Hypothesis. No rate includes the cases that it tries.

Only booleans are drawn: Hypothesis seeds other types with constants from whichever modules are loaded, and
caches those in the working directory.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import replace
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base import files
from pytest_mailwoman.base.text import format_count
from pytest_mailwoman.checks.metamorphic.relation import RelationEvaluator, make_identity_variant
from pytest_mailwoman.checks.metamorphic.transform import Transform, apply_edits, build_removal_edits, generate_variants
from pytest_mailwoman.checks.regression import RegressionExample
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.collection.slicing import select_slice
from pytest_mailwoman.evaluation.check import Check
from pytest_mailwoman.evaluation.context import Evaluation, iter_inputs
from pytest_mailwoman.report.parses import SerializedParse, collect_values_by_tag, serialize_parse
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.scoring.exact_match import fold_streets, is_exact_match
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_MAX_DRAWS = 100
_MAX_ATTEMPTS = 150
"""The limit on distinct cases evaluated in one search, shrinking included."""
_MAX_UNREQUESTED_SEARCHES = 3
_MAX_SEED_ROWS = 20
_COMBINED_SEARCH_GROUP_COUNT = 16


class Counterexample(NamedTuple):
    """A `row` that the candidate parses correctly, and the `example` made by `transforms` that it fails."""

    row: Row
    transforms: Sequence[Transform]
    example: RegressionExample
    candidate: Parse
    baseline: Parse

    @property
    def is_new(self) -> bool:
        """Whether the baseline passes the example."""
        return self.example.status == "pass"


def find_counterexample(row: Row, transforms: Sequence[Transform], evaluation: Evaluation) -> Counterexample | None:
    """Return a counterexample if the candidate parses `row` correctly, but not after `transforms` in order."""
    transformed = row
    for transform in transforms:
        if (variant := transform.apply(transformed)) is None:
            return None
        transformed = variant.to_row()
    if row.gold.unplaced or not transformed.gold.spans:
        return None
    predict = evaluation.predictor.predict
    before, candidate = predict(evaluation.candidate, iter_inputs([row, transformed]))
    if not is_exact_match(row, before):
        return None
    if not _build_regression_example(row, transforms, transformed, candidate).find_mismatched_tags(candidate):
        return None
    (baseline,) = predict(evaluation.baseline, iter_inputs([transformed]))
    example = _build_regression_example(row, transforms, transformed, candidate, baseline)
    if example.find_mismatched_tags(baseline):
        example = replace(example, status="known_fail")
    return Counterexample(row, transforms, example, candidate, baseline)


def shrink_counterexample(seed: Counterexample, evaluation: Evaluation) -> Counterexample:
    """Remove components from the row of `seed` for as long as it remains a counterexample, and a new one stays new."""

    def try_subset(keep_mask: tuple[bool, ...]) -> Counterexample | None:
        if not any(keep_mask):
            return None
        result = _find_joint_counterexample(_filter_components(seed.row, keep_mask), seed.transforms, evaluation)
        return result if result and (result.is_new or not seed.is_new) else None

    component_count = len(fold_streets(seed.row.raw, seed.row.gold.spans))
    return _find_minimal_counterexample(_build_bits_strategy(component_count), try_subset) or seed


def find_combined_counterexample(
    rows: Sequence[Row], transforms: Sequence[Transform], evaluation: Evaluation
) -> Counterexample | None:
    """Search for two or three transforms that make the candidate fail together, although none does alone."""
    from hypothesis import strategies

    def try_combination(case: tuple[tuple[int, ...], int]) -> Counterexample | None:
        combination = [transforms[index] for index in dict.fromkeys(case[0])]
        return _find_joint_counterexample(rows[case[1]], combination, evaluation) if len(combination) > 1 else None

    index_lists = strategies.lists(_build_index_strategy(len(transforms)), min_size=2, max_size=3).map(tuple)
    seed = _find_minimal_counterexample(
        strategies.tuples(index_lists, _build_index_strategy(len(rows))), try_combination
    )
    return shrink_counterexample(seed, evaluation) if seed else None


def _find_joint_counterexample(
    row: Row, transforms: Sequence[Transform], evaluation: Evaluation
) -> Counterexample | None:
    """Return the result of `find_counterexample`, or None if one of several `transforms` suffices alone."""
    result = find_counterexample(row, transforms, evaluation)
    single_results = (find_counterexample(row, [transform], evaluation) for transform in transforms)
    return None if result and len(transforms) > 1 and any(single_results) else result


def _find_minimal_counterexample[T](
    cases: SearchStrategy[T], try_case: Callable[[T], Counterexample | None]
) -> Counterexample | None:
    """Return the counterexample of the smallest case for which `try_case` finds one, or None."""
    import hypothesis

    results: dict[T, Counterexample | None] = {}

    def is_counterexample(case: T) -> bool:
        if case not in results and len(results) < _MAX_ATTEMPTS:
            results[case] = try_case(case)
        return results.get(case) is not None

    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),  # not whichever profile the user's tests have loaded
        max_examples=_MAX_DRAWS,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        verbosity=hypothesis.Verbosity.quiet,
        database=None,
        deadline=None,
    )
    try:
        return results[hypothesis.find(cases, is_counterexample, settings=settings, random=Random(0))]
    except hypothesis.errors.NoSuchExample:
        return None


def _build_bits_strategy(size: int) -> SearchStrategy[tuple[bool, ...]]:
    from hypothesis import strategies

    return strategies.tuples(*[strategies.booleans()] * size)


def _build_index_strategy(size: int) -> SearchStrategy[int]:
    bit_tuples = _build_bits_strategy((size - 1).bit_length())
    return bit_tuples.map(lambda bits: sum(bit << index for index, bit in enumerate(bits)) % size)


def _filter_components(row: Row, keep_mask: Sequence[bool]) -> Row:
    """Return `row` with only the components that `keep_mask` selects. A street counts as one component."""
    components = fold_streets(row.raw, row.gold.spans)
    for index in reversed(range(len(keep_mask))):
        if not keep_mask[index]:  # last component first, so that earlier offsets stay valid
            row = apply_edits(row, build_removal_edits(row.raw, components[index])).to_row()
    return row


def _build_regression_example(
    row: Row, transforms: Sequence[Transform], transformed: Row, *parses: Parse
) -> RegressionExample:
    """Return an example that expects the labels of `transformed`, and forbids any other tag in `parses`."""
    text, gold = transformed.raw, transformed.gold
    if row.folded:
        gold = replace(gold, spans=fold_streets(text, gold.spans))
    names = [transform.name for transform in transforms]
    example = RegressionExample(
        id="-".join([row.country.lower(), *names, files.hash_bytes(text.encode())[:6]]),
        raw=text,
        country=row.country,
        expect=collect_values_by_tag(gold.values(text)),
        reason=f"What {' and '.join(names)} made of {row.raw!r}.",
    )
    parsed_tags = {tag for parse in parses for tag, _ in example.extract_normalized_values(parse)}
    return replace(example, absent=sorted(parsed_tags.difference(example.expect)))


class MinimalExample(msgspec.Struct):
    transforms: list[str]
    raw: str
    text: str
    expected: SerializedParse
    baseline: SerializedParse
    candidate: SerializedParse
    missed: list[str]
    yaml: str


class CounterexampleSearchDetails(msgspec.Struct, forbid_unknown_fields=True):
    examples: list[MinimalExample]


@dataclass(frozen=True, kw_only=True)
class CounterexampleSearchCheck(Check):
    """The search for minimal examples. It declares no inputs, since each prediction determines the next."""

    evaluators: Sequence[RelationEvaluator]

    def measure(self, evaluation: Evaluation) -> CheckResult:
        """Return a finding with the distinct minimal examples, if any. An exception is insufficient evidence."""
        if evaluation.has_recorded_model:
            reason = "Recorded predictions cannot answer the texts that a search makes."
            return self.build_result("insufficient_evidence", reason)
        try:
            by_id = {failure.example.id: failure for failure in self._iter_counterexamples(evaluation)}
        except Exception as error:  # a parser may reject a fragment, which must not affect the verdict
            return self.build_result("insufficient_evidence", f"The search stopped: {error}")
        result = self.build_result("pass")
        if by_id:
            reason = f"{format_count(len(by_id), 'example')} to paste under `examples:` in a regressions file."
            result = self.build_result("finding", reason)
        return result.with_details(CounterexampleSearchDetails(list(map(_build_minimal_example, by_id.values()))))

    def _iter_counterexamples(self, evaluation: Evaluation) -> Iterator[Counterexample]:
        """Yield shrunk counterexamples: a few new ones, one per `search` relation, and one combining those."""
        evaluators = [evaluator for evaluator in self.evaluators if evaluator.transform]
        requested = [evaluator for evaluator in evaluators if evaluator.relation.search]
        unrequested = sorted(
            (evaluator for evaluator in evaluators if not evaluator.relation.search),
            key=lambda evaluator: (
                not evaluator.relation.decides,
                -len(evaluator.measure(evaluation).violations["new"]),
            ),
        )
        seeds = [seed for evaluator in unrequested if (seed := _find_seed_counterexample(evaluator, evaluation))]
        requested_seeds = (_find_seed_counterexample(evaluator, evaluation) for evaluator in requested)
        for seed in (*seeds[:_MAX_UNREQUESTED_SEARCHES], *filter(None, requested_seeds)):
            yield shrink_counterexample(seed, evaluation)
        if len(requested) > 1:
            rows = select_slice(evaluation.collection, ALL_ROWS_SELECTOR).rows
            variants = generate_variants(make_identity_variant, rows, _COMBINED_SEARCH_GROUP_COUNT)
            sample = [variant.row for variant in variants.values()]
            transforms = [evaluator.transform for evaluator in requested if evaluator.transform]
            if sample and (counterexample := find_combined_counterexample(sample, transforms, evaluation)):
                yield counterexample


def _find_seed_counterexample(evaluator: RelationEvaluator, evaluation: Evaluation) -> Counterexample | None:
    """Return a short violation that the labels confirm, or None. It must be new unless `search` is set."""
    assert evaluator.transform
    violations = evaluator.measure(evaluation).violations  # all their texts are already inferred
    for change in ("new", "shared") if evaluator.relation.search else ("new",):
        rows = [
            variant.row
            for variant, candidate, _, _ in violations[change]
            if not variant.row.partial and is_exact_match(variant.row, candidate.before)
        ]
        for row in rows[:_MAX_SEED_ROWS]:
            seed = find_counterexample(row, [evaluator.transform], evaluation)
            if seed and (seed.is_new or evaluator.relation.search):
                return seed
    return None


def _build_minimal_example(counterexample: Counterexample) -> MinimalExample:
    example = counterexample.example
    return MinimalExample(
        transforms=[transform.name for transform in counterexample.transforms],
        raw=counterexample.row.raw,
        text=example.raw,
        expected=serialize_parse(example.raw, example.expected_parse),
        baseline=serialize_parse(example.raw, example.normalize_parse(counterexample.baseline)),
        candidate=serialize_parse(example.raw, example.normalize_parse(counterexample.candidate)),
        missed=example.find_mismatched_tags(counterexample.candidate),
        yaml="\n".join(example.to_yaml_lines()),
    )
