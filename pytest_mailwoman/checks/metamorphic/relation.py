"""Define the spec of a metamorphic relation, and evaluate the relation on both models."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from pydantic import PositiveInt

from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.base.arrays import IndexArray
from pytest_mailwoman.checks.metamorphic.transform import (
    TRANSFORMS_HOOK,
    RowVariant,
    Transform,
    generate_variants,
    is_user_defined_relation,
)
from pytest_mailwoman.collection.rows import Collection, Row
from pytest_mailwoman.collection.slicing import RequiredRowData, Slice, select_slice
from pytest_mailwoman.evaluation.check import Context, Dependency, ExemptDependency
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.parsers.protocol import ParserInput
from pytest_mailwoman.results.check import CheckRole
from pytest_mailwoman.scoring.exact_match import fold_streets, is_exact_match, is_same_parse
from pytest_mailwoman.scoring.outcomes import PairedOutcomes
from pytest_mailwoman.spec.fields import OptionalCheck
from pytest_mailwoman.spec.model import Requirement
from pytest_mailwoman.spec.selector import ALL_ROWS_SELECTOR, Selector

_DEFAULT_SAMPLE_DIVISOR = 50
_MIN_SAMPLE_GROUPS = 50


class RelationSpec(Requirement, OptionalCheck):
    """With neither `minimum` nor `max_loss`, the relation is only reported."""

    select: Selector | None = None
    """The rows to change. By default, all of them."""
    sample: PositiveInt | None = None
    """How many groups to try. By default all if the relation decides, and one in 50 if not."""
    search: bool = False
    """Shrink a violation even if the baseline shares it, and combine this with others so marked."""

    @property
    def decides(self) -> bool:
        return self.minimum is not None or self.max_loss is not None

    @property
    def role(self) -> CheckRole:
        return "requirement" if self.decides else "report"

    def _format_loss_id(self, id: str) -> str:
        """Return `id` unchanged unless the relation has both thresholds, and therefore two checks."""
        return id if self.minimum is None else super()._format_loss_id(id)


def list_transform_dependencies(relations: Mapping[str, RelationSpec], context: Context) -> list[Dependency]:
    """Return the source files of the user-defined transforms, as exempt unless one of their relations decides."""
    user_relations = [relation for name, relation in relations.items() if is_user_defined_relation(name)]
    paths = context.hooks.list_source_files(TRANSFORMS_HOOK) if user_relations else ()
    return list(paths if any(relation.decides for relation in user_relations) else map(ExemptDependency, paths))


def is_relation_satisfied(variant: RowVariant, before: Parse, after: Parse) -> bool:
    """Return whether `after`, the parse of the variant, is what `before` maps to. An empty parse never is.

    A parse that becomes correct is no violation. Otherwise a model's gains on some rows would hide losses on others.
    """
    if after.is_empty:
        return False
    if not before.is_empty and _matches_mapped_parse(variant, before, after):
        return True
    return bool(variant.edits) and not variant.row.partial and is_exact_match(variant.to_row(), after)


def _matches_mapped_parse(variant: RowVariant, before: Parse, after: Parse) -> bool:
    """Return whether `after` equals `before` mapped through the edits, and `before` has every edited component."""
    row = variant.row
    if before.by_value:
        if not variant.component_edits and sorted(before.values(row.raw)) == sorted(after.values(variant.text)):
            return True  # a parser that normalizes its values returns the same ones for both spellings
        if is_exact_match(row, before):  # the labels disambiguate equal values
            before = msgspec.structs.replace(row.gold, by_value=True)
    if find_undetected_tags(variant, before):
        return False
    expected = variant.map_parse(before)
    if expected.spans == after.spans and expected.unplaced == after.unplaced:
        return True
    return is_same_parse(variant.text, expected, after, folded=row.folded)


def find_undetected_tags(variant: RowVariant, before: Parse) -> list[str]:
    """Return the tags of the components that `variant` removes or replaces, but that `before` lacks."""
    row = variant.row
    return [
        tag
        for start, end, _, tag in variant.component_edits
        if start < end
        and (span := Span(tag, start, end)) not in before.spans
        and not (row.folded and span in fold_streets(row.raw, before.spans))
    ]


def make_identity_variant(row: Row) -> RowVariant:
    return RowVariant(row, row.raw, ())


class ParsePair(NamedTuple):
    """One model's parses of the original text and of the transformed text."""

    before: Parse
    after: Parse

    @property
    def has_both_parses(self) -> bool:
        return not (self.before.is_empty or self.after.is_empty)


class RelationCase(NamedTuple):
    variant: RowVariant
    candidate: ParsePair
    baseline: ParsePair
    row_index: int


class RelationMeasurement(NamedTuple):
    outcomes: PairedOutcomes
    nonempty_parses: PairedOutcomes
    """Whether each model's parses of both texts are non-empty."""
    violations: dict[str, list[RelationCase]]
    """The cases under the keys `new`, `shared` and `fixed`, shortest text first."""


class _GeneratedVariants(NamedTuple):
    collection: Collection
    row_slice: Slice
    variants: list[RowVariant]
    row_indices: IndexArray
    """The collection index of each variant's row."""


class VariantGenerator:
    """A relation's slice and its transformed rows, computed once for all the relation's checks."""

    def __init__(self, transform: Transform | None, relation: RelationSpec, needs: RequiredRowData = "text"):
        self.transform = transform
        """None for the `repeat` relation, which leaves the text unchanged."""
        self.relation = relation
        self._required_data = needs
        self._cached_variants: _GeneratedVariants | None = None

    def select_slice(self, collection: Collection) -> Slice:
        return self._generate_variants(collection).row_slice

    def get_variants(self, collection: Collection) -> list[RowVariant]:
        return self._generate_variants(collection).variants

    def get_row_indices(self, collection: Collection) -> IndexArray:
        return self._generate_variants(collection).row_indices

    def get_sample_size(self, rows: list[Row]) -> int | None:
        """Return the number of groups to sample from `rows`, or None for all."""
        return self.relation.sample

    def _generate_variants(self, collection: Collection) -> _GeneratedVariants:
        """Transform the selected rows, or a sample of them. The result is cached for the last collection."""
        if self._cached_variants is None or self._cached_variants.collection is not collection:
            variants: dict[int, RowVariant] = {}

            def transform_rows(row_indices: IndexArray) -> IndexArray:
                rows = collection.index.get_rows(row_indices)
                apply = self.transform.apply if self.transform else make_identity_variant
                for position, variant in generate_variants(apply, rows, self.get_sample_size(rows)).items():
                    variants[int(row_indices[position])] = variant
                return np.fromiter(variants, np.intp)

            selector = self.relation.select or ALL_ROWS_SELECTOR
            row_slice = select_slice(collection, selector, self._required_data, transform_rows)
            self._cached_variants = _GeneratedVariants(
                collection, row_slice, list(variants.values()), np.fromiter(variants, np.intp)
            )
        return self._cached_variants


class RelationEvaluator(VariantGenerator):
    """Evaluates a relation on both models' parses, and caches the measurement."""

    def __init__(self, name: str, transform: Transform | None, relation: RelationSpec):
        super().__init__(transform, relation)
        self.name = name
        self.id = f"{transform.kind if transform else 'inv'}::{name}"
        self.is_sampled = relation.sample is not None or not relation.decides
        self._cached_measurement: tuple[Evaluation, RelationMeasurement] | None = None

    def get_sample_size(self, rows: list[Row]) -> int | None:
        if self.is_sampled and self.relation.sample is None:
            return max(len({row.group for row in rows}) // _DEFAULT_SAMPLE_DIVISOR, _MIN_SAMPLE_GROUPS)
        return self.relation.sample

    def list_extra_inputs(self, collection: Collection) -> list[ParserInput]:
        """Return the inputs needed besides the completely labelled rows, which every run infers."""
        variants = self.get_variants(collection) if self.transform else []
        partly_labelled = [variant for variant in variants if variant.row.partial]
        return _list_transformed_inputs(variants) + _list_original_inputs(partly_labelled)

    def measure(self, evaluation: Evaluation) -> RelationMeasurement:
        """Evaluate both models, once per `evaluation`. The `repeat` relation bypasses the prediction cache."""
        if self._cached_measurement is None or self._cached_measurement[0] is not evaluation:
            variants, is_repeat = self.get_variants(evaluation.collection), self.transform is None
            before = evaluation.predict(_list_original_inputs(variants), bypass_cache=is_repeat)
            after = evaluation.predict(_list_transformed_inputs(variants), bypass_cache=is_repeat)
            pairs = (map(ParsePair, first, second, strict=True) for first, second in zip(before, after, strict=True))
            row_indices = self.get_row_indices(evaluation.collection).tolist()
            cases = list(map(RelationCase, variants, *pairs, row_indices, strict=True))
            self._cached_measurement = evaluation, _evaluate_cases(cases)
        return self._cached_measurement[1]


def _list_original_inputs(variants: Sequence[RowVariant]) -> list[ParserInput]:
    return [ParserInput(variant.row.raw, variant.row.country) for variant in variants]


def _list_transformed_inputs(variants: Sequence[RowVariant]) -> list[ParserInput]:
    return [ParserInput(variant.text, variant.row.country) for variant in variants]


def _evaluate_cases(cases: Sequence[RelationCase]) -> RelationMeasurement:
    candidate = [is_relation_satisfied(case.variant, *case.candidate) for case in cases]
    baseline = [is_relation_satisfied(case.variant, *case.baseline) for case in cases]
    violations: dict[str, list[RelationCase]] = {"new": [], "shared": [], "fixed": []}
    for case, candidate_passes, baseline_passes in zip(cases, candidate, baseline, strict=True):
        if not (candidate_passes and baseline_passes):
            violations["new" if baseline_passes else "fixed" if candidate_passes else "shared"].append(case)
    for failed_cases in violations.values():
        failed_cases.sort(key=lambda case: (len(case.variant.text), case.variant.text))
    row_indices = np.array([case.row_index for case in cases], np.intp)
    paired = PairedOutcomes.from_rows(
        [case.variant.row for case in cases], candidate, baseline, row_indices=row_indices
    )
    nonempty_parses = paired.replace_outcomes(
        (case.candidate.has_both_parses for case in cases), (case.baseline.has_both_parses for case in cases)
    )
    return RelationMeasurement(paired, nonempty_parses, violations)
