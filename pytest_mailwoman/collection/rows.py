"""Define `Row` and `Collection`, index rows by facet, and detect incomplete labels."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np

from pytest_mailwoman.address.normalization import compute_region_keys, tokenize_text
from pytest_mailwoman.address.spans import Parse, Point
from pytest_mailwoman.base import files
from pytest_mailwoman.base.arrays import IndexArray, Mask, factorize_codes, find_unique_values
from pytest_mailwoman.collection.features import MULTI_VALUED_FEATURES, SINGLE_VALUED_FEATURES, Spans
from pytest_mailwoman.collection.manifest import CollectionManifest, LabelRevision, RowCounts, StreetConvention

REASON_VALUE_NOT_IN_TEXT = "a value that is not in the text"
REASON_NO_LABELS = "no labels"
REASON_UNLABELLED_WORDS = "unlabelled words"
REASON_PLACEHOLDER_COORDINATE = "a placeholder coordinate"

_INTERSECTION_CONNECTORS = frozenset(
    tokenize_text(
        "and at the corner cnr of intersection junction x et angle de du des y con esquina e angolo und ecke "
        "en hoek og och i róg"
    )
)
_CARE_OF_CONNECTORS = frozenset(tokenize_text("c/o attn"))
_CONNECTORS_BY_TAG = {
    "intersection_a": _INTERSECTION_CONNECTORS,
    "attention": _CARE_OF_CONNECTORS,
    "venue": _CARE_OF_CONNECTORS,
}


class Row(msgspec.Struct, gc=False):
    raw: str
    country: str
    gold: Parse
    id: str = ""
    group: str = ""
    """Rows of one group are not independent evidence. In a `Collection`, every row has one."""
    source: str = ""
    tasks: tuple[str, ...] = ()
    street_convention: StreetConvention | None = None
    """Whether street parts have separate labels. In a `Collection`, every row has one."""
    partial: bool = False
    """Whether the labels are incomplete, which excludes the row from exact parse."""
    adversarial: bool = False
    overlap: bool = False
    """Whether an audit found the row's group in the training corpus or, with a `provenance`, did not clear it."""
    point: Point | None = None
    region: str = ""
    extra: dict[str, Any] | None = None
    """The record's unrecognized fields, unchanged."""
    file: str = ""
    line: int = 0
    given_groups: tuple[str, ...] = ()
    """The groups that the file named for the row and its duplicates. They may have been merged into `group`."""
    other_sources: tuple[str, ...] = ()
    """The sources of the row's duplicates."""
    complete: bool = False
    """Whether any unlabelled words are intentionally unlabelled."""
    label_fault: str = ""
    """The reason why the row is partial, unless the user declared it partial."""
    placeholder: bool = False
    """Whether the record's coordinate was 0,0, in which case `point` is None."""
    provenance: str = ""
    """The row's provenance class, if an audit classifies every row."""
    penalized: bool = False
    """Whether a look read the row before an audit found it. It stays in the holdout set, as the candidate's error."""
    drawn: bool = False
    """Whether the row was drawn at random from a register, which makes it independent of its town's other rows."""

    def stated(self, tag: str) -> str:
        """Return the row's true locality, region or postcode, whether or not its text contains it."""
        expected = self.extra.get("expected", self.extra.get("expect")) if self.extra else None
        if isinstance(expected, dict) and (value := expected.get(tag)):
            return str(value[0] if isinstance(value, list) else value)
        if tag == "region" and self.region and self.region != self.country:
            return self.region
        for span_tag, start, end in self.gold.spans:  # several times faster than `Parse.components`
            if span_tag == tag:
                return self.raw[start:end]
        return self.gold.components(self.raw).get(tag, "") if self.gold.unplaced else ""

    @property
    def decides(self) -> bool:
        """Whether the row is in the holdout set. Adversarial and overlapping rows are reported separately."""
        return not (self.adversarial or (self.overlap and not self.penalized))

    @property
    def seen_in_training(self) -> bool:
        return self.overlap and self.provenance in ("", "known_overlap")

    @property
    def folded(self) -> bool:
        """Whether street parts are scored as one `street`, as they are unless the convention is `split`."""
        return self.street_convention != "split"

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"


def _get_non_holdout_reasons(row: Row) -> Iterable[str]:
    if row.overlap and not row.penalized:
        return ("seen in training" if row.seen_in_training else "not shown to be unseen",)
    return ("adversarial",) if row.adversarial else ()


def _get_missing_point_reasons(row: Row) -> Iterable[str]:
    if row.point:
        return ()
    return (REASON_PLACEHOLDER_COORDINATE,) if row.placeholder else ("no coordinate",)


def _get_region_keys(row: Row) -> Iterable[Hashable]:
    region = row.stated("region")
    return [(row.country, key) for key in compute_region_keys(region, row.country)] if region else ()


def _build_single_valued_facet(feature: Callable[[str, Spans], str]) -> Callable[[Row], Iterable[str]]:
    return lambda row: (feature(row.raw, row.gold.spans),)


def _build_multi_valued_facet(feature: Callable[[str, Spans], Iterable[str]]) -> Callable[[Row], Iterable[str]]:
    return lambda row: feature(row.raw, row.gold.spans)


FACETS: dict[str, Callable[[Row], Iterable[Hashable]]] = {
    "country": lambda row: (row.country,),
    "region": _get_region_keys,
    "source": lambda row: map(str.lower, (row.source, *row.other_sources)),
    "task": lambda row: row.tasks,
    "tag": lambda row: map(itemgetter(0), row.gold.spans + row.gold.unplaced),
    "role": _get_non_holdout_reasons,
    "provenance": lambda row: (row.provenance,),
    "penalized provenance": lambda row: (row.provenance,) if row.penalized else (),
    "lacking labels": lambda row: (row.label_fault or "partial labels",) if row.partial else (),
    "lacking point": _get_missing_point_reasons,
    **{name: _build_single_valued_facet(feature) for name, feature in SINGLE_VALUED_FEATURES.items()},
    **{name: _build_multi_valued_facet(feature) for name, feature in MULTI_VALUED_FEATURES.items()},
}
"""By facet name, a function that returns a row's values for the facet."""


class FacetIndex:
    """An inverted index of rows by facet value, shared by all selectors. A facet is indexed on first use."""

    def __init__(self, rows: list[Row]):
        self._rows = np.fromiter(rows, object, len(rows))
        self._indices_by_facet: dict[str, dict[Hashable, IndexArray]] = {}

    def build_full_mask(self) -> Mask:
        return np.ones(len(self._rows), bool)

    def get_rows(self, indices_or_mask: Mask | IndexArray) -> list[Row]:
        return list(self._rows[indices_or_mask].tolist())

    def list_values(self, facet: str) -> list[str]:
        return sorted(map(str, self._get_indices_by_value(facet)))

    def build_mask(self, facet: str, values: Iterable[Hashable]) -> Mask:
        """Mask the rows that have any of `values` for `facet`."""
        mask = np.zeros(len(self._rows), bool)
        indices_by_value = self._get_indices_by_value(facet)
        for value in values:
            if value in indices_by_value:
                mask[indices_by_value[value]] = True
        return mask

    def build_masks_by_value(self, facet: str) -> dict[str, Mask]:
        return {value: self.build_mask(facet, [value]) for value in self.list_values(facet)}

    def _get_indices_by_value(self, facet: str) -> dict[Hashable, IndexArray]:
        if facet not in self._indices_by_facet:
            postings: dict[Hashable, list[int]] = {}
            for index, values in enumerate(map(FACETS[facet], self._rows.tolist())):
                for value in values:
                    postings.setdefault(value, []).append(index)
            self._indices_by_facet[facet] = {value: np.array(indices, np.intp) for value, indices in postings.items()}
        return self._indices_by_facet[facet]


@dataclass(frozen=True)
class Collection:
    name: str
    sha256: str
    rows: list[Row]
    """The rows in canonical order, independent of their order in the files."""
    manifest: CollectionManifest | None = None
    notes: tuple[str, ...] = ()
    """Notes on what was excluded, merged or assumed during loading."""
    is_audited: bool = False
    member_manifests: tuple[CollectionManifest, ...] = ()
    """The manifests of the collections that it combines."""

    @property
    def version(self) -> str:
        """The manifest's version, or else a prefix of the content hash."""
        return self.manifest.version if self.manifest else self.sha256[:12]

    @property
    def manifests(self) -> tuple[CollectionManifest, ...]:
        """Its own manifest, or those of the collections that it combines."""
        return (self.manifest,) if self.manifest else self.member_manifests

    @property
    def revisions(self) -> list[LabelRevision]:
        return [revision for manifest in self.manifests for revision in manifest.revisions]

    @cached_property
    def addresses_sha256(self) -> str:
        """A hash of the distinct addresses alone, independent of their order, labels and file format."""
        return files.hash_bytes(msgspec.json.encode(sorted({f"{row.country}{row.raw}" for row in self.rows})))

    @cached_property
    def group_ids(self) -> IndexArray:
        """An integer id for each row's group."""
        return factorize_codes([row.group for row in self.rows])

    @property
    def size(self) -> RowCounts:
        return self.compute_size(np.arange(len(self.rows)))

    def compute_size(self, row_indices: IndexArray) -> RowCounts:
        return RowCounts(len(row_indices), len(find_unique_values(self.group_ids[row_indices])))

    @cached_property
    def index(self) -> FacetIndex:
        return FacetIndex(self.rows)

    @cached_property
    def slice_cache(self) -> dict[object, Any]:
        """The memoized results of `select_slice`."""
        return {}

    @cached_property
    def complete_rows(self) -> list[Row]:
        """The rows that exact parse can score."""
        return [row for row in self.rows if not row.partial]


def find_first_row(rows: list[Row]) -> Row:
    """Return the row with the smallest (file, line), whatever the order of `rows`."""
    return min(rows, key=lambda row: (row.file, row.line))


def count_rows_and_groups(rows: list[Row]) -> RowCounts:
    return RowCounts(len(rows), len({row.group for row in rows}))


def partition_by_country(rows: list[Row]) -> dict[str, list[Row]]:
    """Return the rows of each country in their given order, with the countries sorted."""
    rows_by_country: dict[str, list[Row]] = {}
    for row in rows:
        rows_by_country.setdefault(row.country, []).append(row)
    return dict(sorted(rows_by_country.items()))


def mark_incomplete_rows(rows: Iterable[Row], *, assume_complete: bool = False) -> None:
    """Mark rows with incomplete labels as partial, since a correct parse would be scored as incorrect.

    Importing and loading both call this. `assume_complete` declares that unlabelled words are intentional.
    """
    for row in rows:
        if row.label_fault or not row.partial:
            row.complete |= assume_complete
            row.label_fault = _find_incomplete_reason(row)
            row.partial = bool(row.label_fault)


def _find_incomplete_reason(row: Row) -> str:
    if row.gold.unplaced:
        return REASON_VALUE_NOT_IN_TEXT
    if not row.gold.spans:
        return REASON_NO_LABELS
    return REASON_UNLABELLED_WORDS if not row.complete and find_unlabelled_words(row) else ""


def find_unlabelled_words(row: Row) -> list[str]:
    """Return the normalized words outside all spans, except connectors that Mailwoman leaves unlabelled."""
    raw, remainder, offset = row.raw, "", 0
    for _, start, end in row.gold.spans:
        remainder += raw[offset:start] + " "
        offset = end
    remainder = (remainder + raw[offset:]).strip(" ,")
    if not remainder:
        return []
    connectors = frozenset[str]().union(*(_CONNECTORS_BY_TAG.get(span.tag, ()) for span in row.gold.spans))
    return [word for word in tokenize_text(remainder) if word not in connectors]
