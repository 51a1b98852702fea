"""Draw a seeded sample of labelled rows from registers and collections in bounded memory, and summarize it."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from random import Random
from typing import NamedTuple

import msgspec
import numpy as np

from pytest_mailwoman.address.location_keys import LocationKeys
from pytest_mailwoman.address.normalization import compute_component_keys, compute_name_keys
from pytest_mailwoman.base.arrays import Mask, RaggedArray
from pytest_mailwoman.base.concurrency import map_batches
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import normalize_filename
from pytest_mailwoman.base.text import format_columns, format_count
from pytest_mailwoman.collection.corpus import Corpus
from pytest_mailwoman.collection.fingerprints import FingerprintQuery, Fingerprints
from pytest_mailwoman.collection.formats.records import serialize_row
from pytest_mailwoman.collection.grouping import assign_groups, find_shared_groups, partition_linked_rows
from pytest_mailwoman.collection.loading import load_collection
from pytest_mailwoman.collection.manifest import DRAWN_SOURCE_PREFIX, MANIFEST_FILENAME, NOT_RECORDED, SourceMetadata
from pytest_mailwoman.collection.overlap import find_overlap
from pytest_mailwoman.collection.rows import Row
from pytest_mailwoman.registers.cleaning import UnusableRecordError, clean_record, resolve_country_code
from pytest_mailwoman.registers.records import (
    ColumnMap,
    ReadProgressCallback,
    RecordOrigin,
    RegisterAddress,
    RegisterReader,
)
from pytest_mailwoman.registers.rendering import render_address

REGISTER_LABELLED_BY = "From the register's fields."
REASON_NO_COUNTRY = "no country"

_RANK_COUNT = 1 << 64
_FILTER_BATCH_SIZE = 250  # items; the exclusion filter is faster on batches
_RESERVOIR_SIZE_FACTOR = 4
_MIN_RESERVOIR_SIZE = 5_000
_LOCATION_TAGS = ("locality", "postcode")

AddressSortKey = tuple[int, str]
"""An address's rank, and a tie-breaker between its duplicates."""
_SampleItem = Row | tuple[RegisterAddress, str]
"""A collection's row, or an address and the name of its source."""


def compute_hash_rank(seed: int, text: str) -> int:
    return int.from_bytes(blake2b(f"{seed} {text}".encode(), digest_size=8).digest())


class StreetReservoir[T]:
    """A bottom-k sample of streets, which is independent of the order of the records.

    A street's rank is a seeded hash of its name and town. The reservoir keeps the lowest-ranked streets, each with its
    lowest-ranked item. It is thus a uniform sample, and `rank_threshold` gives the sampling rate.
    """

    def __init__(self, capacity: int, mask_eligible: Callable[[list[T]], list[bool]]):
        self._capacity, self._mask_eligible = capacity, mask_eligible
        self._pending: list[tuple[int, AddressSortKey, T]] = []
        self._best_by_street: dict[int, tuple[AddressSortKey, T]] = {}
        self._excluded_streets: set[int] = set()
        self.rank_threshold = _RANK_COUNT
        """Streets of this rank or higher are rejected."""

    def offer_item(self, street_rank: int, sort_key: AddressSortKey, item: T) -> None:
        """Keep `item` if it is eligible, its street is in the sample, and its `sort_key` is the street's lowest."""
        if self._should_keep(street_rank, sort_key):
            self._pending.append((street_rank, sort_key, item))
            if len(self._pending) == _FILTER_BATCH_SIZE:
                self._flush_pending()

    def list_items(self) -> list[tuple[int, int, T]]:
        """Return the street's rank, the item's rank and the item for each street in the sample, in order of rank."""
        self._flush_pending()
        self._trim_to_capacity()
        return [(rank, sort_key[0], item) for rank, (sort_key, item) in sorted(self._best_by_street.items())]

    def exclude_street(self, street_rank: int) -> None:
        del self._best_by_street[street_rank]
        self._excluded_streets.add(street_rank)

    def finalize_sample(self) -> tuple[list[tuple[int, T]], int, float]:
        """Return the (rank, item) pairs, the number of excluded streets in the sample, and the sampling rate."""
        items = [(rank, item) for _, rank, item in self.list_items()]
        excluded_count = sum(
            rank < self.rank_threshold and rank not in self._best_by_street for rank in self._excluded_streets
        )
        return items, excluded_count, self.rank_threshold / _RANK_COUNT

    def _should_keep(self, street_rank: int, sort_key: AddressSortKey) -> bool:
        return street_rank < self.rank_threshold and (
            street_rank not in self._best_by_street or sort_key < self._best_by_street[street_rank][0]
        )

    def _flush_pending(self) -> None:
        batch, self._pending = self._pending, []
        eligible_mask = self._mask_eligible([item for _, _, item in batch])
        for (street_rank, sort_key, item), is_eligible in zip(batch, eligible_mask, strict=True):
            if not is_eligible:
                self._excluded_streets.add(street_rank)
            elif self._should_keep(street_rank, sort_key):
                self._best_by_street[street_rank] = sort_key, item
                if len(self._best_by_street) > self._capacity * 1.25:
                    self._trim_to_capacity()

    def _trim_to_capacity(self) -> None:
        if surplus_ranks := sorted(self._best_by_street)[self._capacity :]:
            self.rank_threshold = surplus_ranks[0]
            for rank in surplus_ranks:
                del self._best_by_street[rank]


def _compute_location_keys(rows: Sequence[Row]) -> RaggedArray:
    """Return keys that rows on one street or at one PO box share, whatever their groups and omitted components."""
    countries = [row.country for row in rows]
    values = [[*row.gold.values(row.raw), *((tag, row.stated(tag)) for tag in _LOCATION_TAGS)] for row in rows]
    locations = LocationKeys(values, countries)
    keys = locations.compute_street_keys() + locations.compute_address_keys().filter_rows(~locations.has_street)
    return RaggedArray.from_scalars(countries).build_product_keys(keys)


class ExclusionFilter:
    """Excludes from a draw the groups of `rows`, and those whose fingerprints are in `ledgers`."""

    def __init__(self, rows: Sequence[Row] = (), ledgers: Sequence[Fingerprints] = ()):
        self._rows, self._ledger_fingerprints = list(rows), ledgers
        keys = RaggedArray.concatenate_rows(map_batches(_compute_location_keys, rows))
        self._location_keys = set(keys.values.tolist())

    def __bool__(self) -> bool:
        return bool(self._rows or self._ledger_fingerprints)

    def mask_allowed_rows(self, rows: Sequence[Row]) -> Mask:
        """Mask the rows that are not excluded. It uses only labels, so it is fast enough to call while streaming."""
        keys = _compute_location_keys(rows)
        is_excluded = keys.reduce_any(np.array([key in self._location_keys for key in keys.values.tolist()], bool))
        if self._ledger_fingerprints:
            is_excluded |= np.any(list(map(FingerprintQuery(rows).match_rows, self._ledger_fingerprints)), axis=0)
        return ~is_excluded

    def filter_rows(self, rows: list[Row]) -> list[Row]:
        """Return those of one country's grouped `rows` that `collection check` would find in no other collection."""
        excluded_rows = [row for row in self._rows if rows and row.country == rows[0].country]
        shared_groups = {row.group for row in find_shared_groups(rows, excluded_rows)} if excluded_rows else set()
        return [row for row in itertools.compress(rows, self.mask_allowed_rows(rows)) if row.group not in shared_groups]


@dataclass(frozen=True)
class DrawConfig:
    groups_per_country: int = 2_000
    countries: Sequence[str] = ()
    """If set, only these countries are drawn. A single one is also the default for records without a country."""
    seed: int = 0
    exclusions: ExclusionFilter = field(default_factory=ExclusionFilter)
    corpora: Sequence[Corpus] = ()
    """Training corpora. An address that an audit would find in one is excluded."""
    columns: ColumnMap = field(default_factory=dict)
    encoding: str | None = None
    source: str | None = None
    licence: str | None = None
    credit: str | None = None


class CountryDrawCounts(NamedTuple):
    """The numbers of one country's groups that were drawn, excluded and left over."""

    drawn: int
    excluded: int
    remaining: int
    is_estimated: bool
    """Whether the reservoir overflowed, so that `excluded` and `remaining` are extrapolated from a sample."""
    eligible: int
    """The number of groups in the sample that were not excluded."""


@dataclass
class DrawResult:
    rows: list[Row] = field(default_factory=list)
    sources: dict[str, SourceMetadata] = field(default_factory=dict)
    counts_by_country: dict[str, CountryDrawCounts] = field(default_factory=dict)
    usable_count: int = 0
    """The number of records that could have been drawn."""
    unusable_counts: Counter[str] = field(default_factory=Counter)
    """The number of other records, by reason."""
    first_location_by_reason: dict[str, str] = field(default_factory=dict)
    """The `path:line` of each reason's first record."""
    skipped_files: list[Path] = field(default_factory=list)

    def record_unusable(self, reason: str, path: Path | str, line: int) -> None:
        if reason not in self.first_location_by_reason:
            self.first_location_by_reason[reason] = f"{path}:{line}"
        self.unusable_counts[reason] += 1


def draw_rows(
    paths: Sequence[Path], config: DrawConfig, progress: ReadProgressCallback = lambda *_: None
) -> DrawResult:
    """Sample one row per street from the registers and collections at `paths`, counting unusable records."""
    capacity = max(_MIN_RESERVOIR_SIZE, _RESERVOIR_SIZE_FACTOR * config.groups_per_country)
    while True:
        result = _draw_with_capacity(paths, config, capacity, progress)
        # A corpus is matched after sampling, so it may exclude too much of a reservoir that overflowed.
        if not config.corpora or not any(
            counts.is_estimated and 0 < counts.eligible < config.groups_per_country
            for counts in result.counts_by_country.values()
        ):
            return result
        capacity *= _RESERVOIR_SIZE_FACTOR


def _draw_with_capacity(
    paths: Sequence[Path], config: DrawConfig, capacity: int, progress: ReadProgressCallback
) -> DrawResult:
    sampler = _RowSampler(config, capacity)
    result = sampler.result

    def reject(cause: str, path: Path, line: int) -> None:
        result.record_unusable("too many cells, or broken JSON", path, line)

    reader = RegisterReader(config.columns, config.encoding, reject, progress, result.skipped_files)
    for path in paths:
        if path.name == MANIFEST_FILENAME or (path / MANIFEST_FILENAME).is_file():
            sampler.sample_collection(path)
        else:
            sampler.sample_register(path, reader)
    if config.corpora:
        sampler.exclude_corpus_items()
    for done_count, country in enumerate(sorted(sampler.reservoirs)):
        progress("Choosing each country's rows", done_count, len(sampler.reservoirs))
        sampler.select_country_rows(country)
    result.sources = {name: result.sources[name] for name in sorted({row.source for row in result.rows})}
    return result


class _RowSampler:
    def __init__(self, config: DrawConfig, capacity: int):
        self.config, self._capacity = config, capacity
        self.result = DrawResult()
        self.reservoirs: dict[str, StreetReservoir[_SampleItem]] = {}

    def sample_register(self, path: Path, reader: RegisterReader) -> None:
        config, result = self.config, self.result
        default = config.countries[0] if len(config.countries) == 1 else ""
        last_origin, source = None, ""
        for origin, line, record in reader.read_records(path):
            if origin is not last_origin:
                last_origin, source = origin, self._register_origin(origin, path)
            record.region = record.region or origin.region
            try:
                country = resolve_country_code(record.country) or resolve_country_code(origin.country) or default
                reservoir = self.reservoirs.get(country) or self._create_reservoir(country)
                address = clean_record(record, country)
            except UnusableRecordError as error:
                result.record_unusable(str(error), origin.path, line)
                continue
            result.usable_count += 1
            street_rank = _compute_street_rank(config.seed, address.street or address.po_box, address.locality)
            if street_rank < reservoir.rank_threshold:
                sort_key = compute_hash_rank(config.seed, address.identity_key), f"{address.lat} {address.lon} {source}"
                reservoir.offer_item(street_rank, sort_key, (address, source))

    def sample_collection(self, path: Path) -> None:
        collection, seed = load_collection(path), self.config.seed
        sources = collection.manifest.sources if collection.manifest else {}
        for row in collection.rows:
            try:
                reservoir = self.reservoirs.get(row.country) or self._create_reservoir(row.country)
                if row.partial or row.adversarial:
                    raise UnusableRecordError("labels that are partial or adversarial")
            except UnusableRecordError as error:
                self.result.record_unusable(str(error), row.file, row.line)
                continue
            self.result.usable_count += 1
            self._register_source(row.source, sources.get(row.source, SourceMetadata(NOT_RECORDED, NOT_RECORDED)))
            sort_key = compute_hash_rank(seed, row.raw), repr(serialize_row(row))
            reservoir.offer_item(compute_hash_rank(seed, row.group), sort_key, row)

    def exclude_corpus_items(self) -> None:
        """Stream the corpora once, and remove from the reservoirs each item that they contain."""
        rows, street_by_group = [], {}
        for country, reservoir in self.reservoirs.items():
            for street_rank, seed, item in reservoir.list_items():
                street_by_group[group := f"{country} {street_rank}"] = reservoir, street_rank
                renderings = (_render_canonical_row(item), _render_variant_row(seed, item))
                rows += [msgspec.structs.replace(row, group=group) for row in renderings]
        for group in find_overlap(rows, itertools.chain.from_iterable(map(Corpus.iter_rows, self.config.corpora))):
            reservoir, street_rank = street_by_group[group]
            reservoir.exclude_street(street_rank)

    def select_country_rows(self, country: str) -> None:
        """Finalize the country's reservoir, and add its selected rows and its counts to `result`."""
        config = self.config
        items, excluded_count, sampling_rate = self.reservoirs[country].finalize_sample()
        rows = _deduplicate_streets(items)
        eligible = config.exclusions.filter_rows(rows)
        selected = eligible[: config.groups_per_country]  # they are in order of rank, so this is a uniform sample
        excluded_count += len(rows) - len(eligible)
        if selected or excluded_count:
            remaining_count = round(len(eligible) / sampling_rate) - len(selected)
            self.result.counts_by_country[country] = CountryDrawCounts(
                len(selected), round(excluded_count / sampling_rate), remaining_count, sampling_rate < 1, len(eligible)
            )
        self.result.rows += selected

    def _create_reservoir(self, country: str) -> StreetReservoir[_SampleItem]:
        """Add the country's reservoir. Raise `UnusableRecordError` if `country` is empty or not configured."""
        if not country:
            raise UnusableRecordError(REASON_NO_COUNTRY)
        if self.config.countries and country not in self.config.countries:
            raise UnusableRecordError("a country that was not asked for")
        return self.reservoirs.setdefault(country, StreetReservoir(self._capacity, self._mask_eligible))

    def _mask_eligible(self, items: list[_SampleItem]) -> list[bool]:
        if not (exclusions := self.config.exclusions):
            return [True] * len(items)
        return list(exclusions.mask_allowed_rows(list(map(_render_canonical_row, items))))

    def _register_origin(self, origin: RecordOrigin, path: Path) -> str:
        """Add the origin's source to the result, and return the source's name."""
        config, register_format = self.config, origin.format
        name = config.source or register_format.name or normalize_filename(path.resolve()).stem
        source = SourceMetadata(
            licence=config.licence or register_format.licence or NOT_RECORDED,
            labelled_by=REGISTER_LABELLED_BY,
            description=f"{DRAWN_SOURCE_PREFIX}{config.seed} and written in OpenCage's layouts.",
            credit=config.credit or register_format.credit,
        )
        self._register_source(name, source)
        return name

    def _register_source(self, name: str, source: SourceMetadata) -> None:
        """Add `source` to the result. Raise `InputError` if `name` already has another licence or credit."""
        existing = self.result.sources.setdefault(name, source)
        if (existing.licence, existing.credit) != (source.licence, source.credit):
            raise InputError(
                f"two sources are named {name!r} and differ in licence or credit. Draw from them one at a time, "
                "or give each a distinct name with `--source`."
            )


@lru_cache(maxsize=1 << 16)
def _compute_street_rank(seed: int, street: str, town: str) -> int:
    return compute_hash_rank(seed, f"{compute_component_keys('street', street, '')[0]} {compute_name_keys(town)[0]}")


def _deduplicate_streets(items: list[tuple[int, _SampleItem]]) -> list[Row]:
    """Render one row per street. Full addresses are compared, since a street may have two spellings or two towns."""
    canonical_rows = [_render_canonical_row(item) for _, item in items]
    for index, row in enumerate(canonical_rows):
        row.group = row.group or str(index)
    rows = [_render_variant_row(*items[indices[0]]) for indices in partition_linked_rows(canonical_rows)]
    assign_groups(rows)
    return list({row.group: row for row in rows}.values())


def _render_canonical_row(item: _SampleItem) -> Row:
    return item if isinstance(item, Row) else render_address(item[0])


def _render_variant_row(seed: int, item: _SampleItem) -> Row:
    if isinstance(item, Row):
        return item
    address, source = item
    row = render_address(address, Random(seed))
    row.id, row.source = f"{address.country.lower()}-{seed:016x}", source
    return row


def format_record_summary(result: DrawResult) -> Iterator[str]:
    """Yield the sampling summary, whose counts add up to the number of records read."""
    yield f"Read {format_count(result.usable_count + result.unusable_counts.total(), 'record')}:"
    table = [
        [f"{len(result.rows):,}", "drawn"],
        [f"{result.usable_count - len(result.rows):,}", "on the street of another, excluded, or not needed"],
    ]
    for reason, count in sorted(result.unusable_counts.items(), key=lambda item: (-item[1], item[0])):
        table.append([f"{count:,}", f"with {reason} (first at {result.first_location_by_reason[reason]})"])
    width = max(len(count) for count, _ in table)
    yield from (f"  {count:>{width}} {description}" for count, description in table)
    if result.skipped_files:
        file_count = format_count(len(result.skipped_files), "file")
        yield f"Passed over {file_count} of another kind, such as {result.skipped_files[0]}."
    if REASON_NO_COUNTRY in result.unusable_counts:
        yield "Give `--country` for records that name none."


def format_group_summary(result: DrawResult, config: DrawConfig) -> Iterator[str]:
    table = [["", "groups drawn", "excluded", "groups left"]]
    for country, counts in result.counts_by_country.items():
        cells = [_format_estimated_count(count, counts.is_estimated) for count in (counts.excluded, counts.remaining)]
        table.append([country, f"{counts.drawn:,}", *cells])
    yield from format_columns(table, left_aligned_count=1)
    if missing := [country for country in config.countries if country not in result.counts_by_country]:
        yield f"No address could be drawn in {', '.join(missing)}."
    if missing_point_count := sum(row.point is None for row in result.rows):
        yield f"No coordinate could be read for {format_count(missing_point_count, 'row')}."
    if unlicensed := [name for name, source in result.sources.items() if source.licence == NOT_RECORDED]:
        yield f"No licence is recorded for {', '.join(unlicensed)}. `--licence` and `--credit` record the terms."


def _format_estimated_count(count: int, is_estimated: bool) -> str:
    return f"about {round(count, 2 - len(str(count))):,}" if is_estimated and count else f"{count:,}"
