"""Represent a bundle's validated files, its hash and the settings that affect its predictions."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

import msgspec

from pytest_mailwoman.address.spans import Span
from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError, format_suggestion
from pytest_mailwoman.parsers.bundle.card import (
    CHANNELS,
    AddressSystems,
    ModelCard,
    PackageManifest,
    decode_bundle_json,
    parse_model_card,
    validate_card_labels,
)

MODEL_FILENAME = "model.onnx"
TOKENIZER_FILENAME = "tokenizer.model"
CARD_FILENAME = "model-card.json"
MANIFEST_FILENAME = "package.json"
CALIBRATION_FILENAME = "calibration.json"

_DATA_FILENAME_PATTERN = re.compile(
    r"model\.onnx|tokenizer\.model|model-card\.json|\w[\w-]*-lexicon[\w.-]*\.json|calibration[\w-]*\.json"
    r"|(postcode|pair-index|fst)-[\w-]+\.bin|char-vocab\.json"
)
_METADATA_FILENAME_PATTERN = re.compile(r"package\.json|(?i:(readme|licen[cs]e)(\.\w+)?)")

_Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]

_sha256_by_md5: dict[str, str] = {}

DecoderVersion = Literal["2026-08", "2026-11"]


class _CalibrationBin(msgspec.Struct):
    center: _Probability
    calibrated: _Probability


class _CalibrationFile(msgspec.Struct):
    table: Annotated[list[_CalibrationBin], msgspec.Meta(min_length=1)]


class Bundle(msgspec.Struct, frozen=True):
    """A bundle in memory. It holds the bytes that were hashed, so editing a file during a run has no effect."""

    source: str
    """The MODEL as the user wrote it, for messages."""
    sha256: str
    """Covers every data file and the locale. It is the same for a directory, a tarball and an npm package."""
    locale: str
    labels: tuple[str, ...]
    digests: dict[str, str]
    """The SHA-256 of each file, `package.json`, README and licence included. The model is `model.onnx`."""
    files: dict[str, bytes]
    """The content of the files that inference and calibration use."""
    notes: tuple[str, ...] = ()
    address_systems: AddressSystems | None = None
    """From the card, or from the base bundle if an overlay's card has none."""
    uses_baseline_files: bool = False
    """Whether this is a bare ONNX file combined with the baseline's data files."""

    def __repr__(self) -> str:
        return f"Bundle({self.source!r}, sha256={self.sha256!r})"

    @property
    def country(self) -> str:
        return _get_locale_country(self.locale)

    @property
    def card(self) -> ModelCard:
        return parse_model_card(self.files[CARD_FILENAME])

    def read_calibration(self) -> tuple[tuple[float, float], ...] | None:
        """Return the (center, calibrated) pairs of `calibration.json` sorted by center, or None without that file."""
        if CALIBRATION_FILENAME not in self.files:
            return None
        with prefix_input_errors(self.source):
            table = decode_bundle_json(self.files[CALIBRATION_FILENAME], CALIBRATION_FILENAME, _CalibrationFile).table
        return tuple(sorted((row.center, row.calibrated) for row in table))


@contextmanager
def prefix_input_errors(source: str) -> Iterator[None]:
    """Prefix any `InputError` with `source`, since the models of one run have the same file names."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(f"{source}: "):
            raise
        raise InputError(str(error), source) from None


def is_data_file(name: str) -> bool:
    """Return whether a file with this name can change a prediction, in this package or in production."""
    return bool(_DATA_FILENAME_PATTERN.fullmatch(name))


def select_bundle_filenames(names: Iterable[str], manifest: bytes | None) -> list[str]:
    """Return the `names` that are data files, metadata files, or listed in `manifest` (a `package.json`)."""
    listed = decode_bundle_json(manifest, MANIFEST_FILENAME, PackageManifest).files if manifest else ()
    return [
        name for name in names if is_data_file(name) or _METADATA_FILENAME_PATTERN.fullmatch(name) or name in listed
    ]


def parse_package_manifest(contents: Mapping[str, bytes]) -> PackageManifest:
    return decode_bundle_json(contents.get(MANIFEST_FILENAME, b"{}"), MANIFEST_FILENAME, PackageManifest)


def require_bundle_files(contents: Mapping[str, bytes], *names: str) -> None:
    if missing := [name for name in names if name not in contents]:
        raise InputError(
            f"the bundle is incomplete: it lacks {' and '.join(missing)}. Add the missing files, or put "
            "the ONNX file in a separate directory to run it with the baseline's files."
        )


def build_base_bundle(source: str, contents: Mapping[str, bytes]) -> Bundle:
    """Validate `contents`, which maps file names to bytes, and return it as a bundle that is not an overlay."""
    card = parse_model_card(contents.get(CARD_FILENAME, b"{}"))  # first, since a character model has no tokenizer
    require_bundle_files(contents, TOKENIZER_FILENAME, CARD_FILENAME)
    require_bundle_files(contents, *filter(is_data_file, card.files_md5.keys() - {MODEL_FILENAME}))
    return _build_validated_bundle(source, contents, _resolve_locale(contents, card), card.labels, card.address_systems)


def apply_overlay(base: Bundle, source: str, contents: Mapping[str, bytes]) -> Bundle:
    """Combine an overlay's `contents` with only the model and tokenizer of `base`, and its card if they lack one."""
    if MODEL_FILENAME in contents:
        raise InputError("is a complete bundle that contains model.onnx. Specify an overlay, which has no model.")
    if not any(map(is_data_file, contents)):
        raise InputError("contains no overlay files. Check the path.")
    card = parse_model_card(contents.get(CARD_FILENAME, b"{}"))
    if card.labels and card.labels != base.labels:
        raise InputError(f"its card's labels differ from those of {base.source}. Use an overlay built for that base.")
    merged = {
        CARD_FILENAME: base.files[CARD_FILENAME],
        **contents,
        MODEL_FILENAME: base.files[MODEL_FILENAME],
        TOKENIZER_FILENAME: base.files[TOKENIZER_FILENAME],
    }
    systems = card.address_systems or base.address_systems
    locale = _resolve_locale(contents, card)
    return _build_validated_bundle(f"{source} on {base.source}", merged, locale, base.labels, systems)


def replace_onnx_model(baseline: Bundle, source: str, model: bytes) -> Bundle:
    """Return a bundle that runs the bare ONNX file `model` with the data files of `baseline`."""
    digests = {name: digest for name, digest in baseline.digests.items() if is_data_file(name)}
    digests[MODEL_FILENAME] = files.hash_bytes(model)
    return msgspec.structs.replace(
        baseline,
        source=source,
        sha256=_compute_bundle_hash(digests, baseline.locale, baseline.labels, baseline.address_systems),
        digests=digests,
        files={**baseline.files, MODEL_FILENAME: model},
        uses_baseline_files=True,
        notes=(f"{source} is a bare ONNX file: it runs with the baseline's tokenizer, card and lexicons",),
    )


def _get_locale_country(locale: str) -> str:
    return locale.rpartition("-")[2]


def _resolve_locale(contents: Mapping[str, bytes], card: ModelCard) -> str:
    """Return the locale. It selects the postcode and pair-index files, so is optional only if there are none."""
    locale = parse_package_manifest(contents).locale or card.locale.lower().replace("_", "-")
    if not locale and any(name.startswith(("postcode-", "pair-index-")) for name in contents):
        raise InputError('the bundle does not specify its locale. Add one to its card, as in "locale": "en-us".')
    return locale


def _compute_bundle_hash(
    digests: Mapping[str, str], locale: str, labels: tuple[str, ...], systems: AddressSystems | None
) -> str:
    data_digests = {name: digest for name, digest in digests.items() if is_data_file(name)}
    parts: dict[str, object] = {"files": data_digests, "locale": locale, "labels": labels}
    if systems:
        parts["address_systems"] = msgspec.to_builtins(systems)
    return files.hash_mapping(parts)


def _build_validated_bundle(
    source: str, contents: Mapping[str, bytes], locale: str, labels: tuple[str, ...], systems: AddressSystems | None
) -> Bundle:
    """Validate labels, channel files and checksums. Hash all `contents`, but keep only the files that are used."""
    validate_card_labels(labels)
    card = parse_model_card(contents[CARD_FILENAME])
    channel_files = card.get_channel_filenames(_get_locale_country(locale))
    _validate_channel_files(card, channel_files, contents)
    listed = parse_package_manifest(contents).files
    missing = [name for name in listed if is_data_file(name) and name not in {*contents, MODEL_FILENAME}]
    digests = {name: files.hash_bytes(contents[name]) for name in sorted(contents)}
    warnings = list(_verify_checksums(card, contents, digests))
    warnings += [f"runs without {name}, which {MANIFEST_FILENAME} lists" for name in missing]
    notes = tuple(f"{source}: {warning}" for warning in warnings)
    used_names = {MODEL_FILENAME, TOKENIZER_FILENAME, CARD_FILENAME, CALIBRATION_FILENAME}
    used_names |= {f"pair-index-{_get_locale_country(locale)}.bin", *channel_files.values()}
    used_files = {
        name: contents[name] if name == MODEL_FILENAME else _intern_bytes(contents[name])
        for name in digests
        if name in used_names
    }
    sha256 = _compute_bundle_hash(digests, locale, labels, systems)
    return Bundle(source, sha256, locale, labels, digests, used_files, notes, systems)


@lru_cache(maxsize=32)
def _intern_bytes(data: bytes) -> bytes:
    """Return one shared object for equal `data`, since checkpoints and overlays contain the same large lexicons."""
    return data


def _validate_channel_files(card: ModelCard, channel_files: Mapping[str, str], contents: Mapping[str, bytes]) -> None:
    """Raise `InputError` if a required channel's file is missing, or a lexicon's version is not the card's."""
    for channel, name in channel_files.items():
        prefix = f"{channel.replace('_', '-')}-lexicon-"
        other_versions = sorted(other for other in contents if other.startswith(prefix) and other != name)
        if other_versions and channel in ("street_type", "locality_surface"):
            raise InputError(
                f"the card requires {name}, but the bundle contains {other_versions[0]}. Use matching versions."
            )
        may_be_absent = channel == "anchor" and card.omits_postcode_table
        if card.is_channel_required(channel) and name not in contents and not may_be_absent:
            raise InputError(f"the card requires the {channel} channel, but {name} is missing. Add the file.")


def _verify_checksums(card: ModelCard, contents: Mapping[str, bytes], digests: Mapping[str, str]) -> Iterator[str]:
    """Raise if a file fails the card's checksum. For `model.onnx`, usually a new checkpoint, yield a note instead."""
    for name, expected in card.files_md5.items():
        if name not in contents or _matches_md5(contents[name], digests[name], str(expected).lower()):
            continue
        if name != MODEL_FILENAME:
            raise InputError(
                f"{name} fails the card's checksum: its MD5 is {_compute_md5(contents[name])}, not {expected}. "
                "Restore the file that the model was trained with, or correct `files_md5` in the card."
            )
        yield "the card's checksum names another model.onnx, as is usual for a new checkpoint"


def _matches_md5(data: bytes, sha256: str, md5: str) -> bool:
    """Return whether `data` has this `md5`. MD5 is slow, so after the first match only `sha256` is compared."""
    if md5 not in _sha256_by_md5 and _compute_md5(data) == md5:
        _sha256_by_md5[md5] = sha256
    return _sha256_by_md5.get(md5) == sha256


def _compute_md5(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


class InferenceSettings(msgspec.Struct, frozen=True):
    """The options, other than the bundle itself, that can change a prediction."""

    input_mode: Literal["fragmented", "formatted"] = "fragmented"
    """`formatted` zeroes the street-type and locality channels."""
    reference: bool = False
    """Run every row in reference mode: one address per call, padded to 128 tokens."""
    approximate: bool = False
    """Never rerun a row in reference mode. A few predictions then differ, so none may be used in a verdict."""
    ablated_channels: frozenset[str] = frozenset()
    """Channels that are fed zeros, for an ablation."""
    decoder: Literal["release", "affix"] = "release"
    """`affix` is the decoder behind Mailwoman's street-affix, unit, PO box, cedex and intersection metrics:
    it has no format biases, and repairs only the postcodes of French and British addresses."""
    decoder_version: DecoderVersion | None = None
    """The spec's `decoder`. None means 2026-08, unless the card requires 2026-11."""
    allow_int8_overflow: bool = False
    """Use ONNX Runtime's default int8 matrix multiplication, which overflows on x86 without VNNI."""

    def __post_init__(self) -> None:
        for channel in sorted(self.ablated_channels.difference(CHANNELS)):
            raise InputError(f"there is no channel {channel!r} to ablate. {format_suggestion(channel, CHANNELS)}")

    def uses_decoder_2026_11(self, bundle: Bundle) -> bool:
        """Return whether `bundle` runs under decoder 2026-11. Raise if 2026-08 is set and it has address systems."""
        if self.decoder_version == "2026-08" and bundle.address_systems:
            raise InputError(
                "its card has `address_systems`, so it needs `decoder: 2026-11`. Set that, or omit `decoder`.",
                bundle.source,
            )
        return self.decoder_version == "2026-11" or bundle.address_systems is not None


class OracleHints(NamedTuple):
    """The ground truth that an oracle run feeds to the model for one address."""

    gold_spans: Sequence[Span]
    country: str


DEFAULT_INFERENCE_SETTINGS = InferenceSettings()


class FastPathMismatchError(Exception):
    """The fast path disagreed with reference mode, so none of its predictions may be used."""
