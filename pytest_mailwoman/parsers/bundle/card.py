"""Parse and validate `model-card.json` and `package.json`, which specify how a bundle's model must be run."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from pytest_mailwoman.base import files
from pytest_mailwoman.base.errors import InputError

CHANNEL_WIDTHS = {"anchor": 11, "gazetteer": 5, "country": 2, "street_type": 1, "locality_surface": 2}
"""The number of features per token in each channel."""
CHANNELS = tuple(CHANNEL_WIDTHS)
_FIXED_LEXICON_FILENAMES = {"gazetteer": "anchor-lexicon-v1.json", "country": "country-surface-lexicon-v1.json"}


class CardRequirement(msgspec.Struct, frozen=True):
    required: bool | None = None
    lexicon: str | None = None
    span_mode: Literal["shaped", "alnum-run"] = "alnum-run"
    mode: str = "auto"


class CardRequirements(msgspec.Struct, frozen=True):
    anchor: CardRequirement = CardRequirement()
    gazetteer: CardRequirement = CardRequirement()
    country: CardRequirement = CardRequirement()
    street_type: CardRequirement = CardRequirement()
    locality_surface: CardRequirement = CardRequirement()
    conventions: CardRequirement = CardRequirement()
    suppress_gazetteer_near_postcode: bool = False


_SystemId = Annotated[int, msgspec.Meta(ge=-1, le=1_000_000)]


class AddressSystems(msgspec.Struct, frozen=True):
    """The ids that the graph takes as its `locale_hint`, under keys such as `US/local` and `JP/latin`."""

    count: int
    no_hint: _SystemId
    members: dict[str, _SystemId]

    def get_locale_hint(self, country: str, *, is_latin: bool) -> int:
        """Return the id of the country's `latin` system if `is_latin`, else of its `local` one, else `no_hint`."""
        code = country.strip().upper()
        if is_latin and (latin_id := self.members.get(f"{code}/latin")):
            return latin_id
        return self.members.get(f"{code}/local", self.no_hint)


class ModelCard(msgspec.Struct, frozen=True):
    locale: str = ""
    labels: tuple[str, ...] = ()
    requires: CardRequirements = CardRequirements()
    address_systems: AddressSystems | None = None
    files: dict[str, object] | list[object] | None = None
    files_md5: dict[str, object] = {}

    @property
    def omits_postcode_table(self) -> bool:
        """Whether the card lists its files and no postcode table is among them. The anchor channel is then zero."""
        return isinstance(self.files, dict) and not self.files.get("postcode_anchor")

    def is_channel_required(self, channel: str) -> bool | None:
        """Return whether the card requires `channel`, or None if it does not specify that."""
        requirement: CardRequirement = getattr(self.requires, channel)
        return requirement.required

    def get_channel_filenames(self, country: str) -> dict[str, str]:
        """Return the name of each channel's data file."""
        return {
            "anchor": f"postcode-{country}.bin",
            **_FIXED_LEXICON_FILENAMES,
            "street_type": self.requires.street_type.lexicon or "street-type-lexicon-v3.json",
            "locality_surface": self.requires.locality_surface.lexicon or "locality-surface-lexicon-v7.json",
        }


class _RawCardRequirements(msgspec.Struct):
    encoder: object = None
    requires: dict[str, object] = {}


class _MailwomanMetadata(msgspec.Struct, frozen=True, rename="camel"):
    base_weights: str | None = None


class PackageManifest(msgspec.Struct, frozen=True):
    name: str = ""
    version: str = ""
    files: list[str] = []
    dependencies: dict[str, str] = {}
    mailwoman: _MailwomanMetadata = _MailwomanMetadata()

    @property
    def locale(self) -> str:
        match = re.search(r"neural-weights-([a-z]{2,3}-[a-z]{2})$", self.name)
        return match[1] if match else ""


def build_corrupt_file_error(name: str, cause: object) -> InputError:
    return InputError(f"{name} is corrupt: {cause}. Fetch or build the file again.")


def decode_bundle_json[T](data: bytes, name: str, schema: type[T]) -> T:
    try:
        return msgspec.json.decode(files.decode_text(data, name), type=schema)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise build_corrupt_file_error(name, error) from None


def build_unsupported_model_error(reason: str) -> InputError:
    return InputError(
        f"{reason}, which this version cannot run. Pass the model's runtime as the MODEL, in the form "
        "command:PROGRAM ARGUMENTS."
    )


def parse_model_card(data: bytes) -> ModelCard:
    """Parse a card. One that requires an unsupported step is rejected: skipping the step would change the parser."""
    raw_card = decode_bundle_json(data, "model-card.json", _RawCardRequirements)
    if raw_card.encoder == "char":
        raise build_unsupported_model_error('model-card.json is that of a character model (`encoder`: "char")')
    if unsupported := list(_iter_unsupported_requirements(raw_card.requires)):
        raise build_unsupported_model_error(f"model-card.json requires {' and '.join(unsupported)}")
    return decode_bundle_json(data, "model-card.json", ModelCard)


def _iter_unsupported_requirements(requires: dict[str, object]) -> Iterator[str]:
    """Yield a description of each unsupported step or option. Keys that start with `$` are comments."""
    for step, requirement in requires.items():
        if step.startswith("$") or (step, requirement) == ("query_shape", "legacy"):
            continue
        if step not in CardRequirements.__struct_fields__:
            if requirement and not (isinstance(requirement, dict) and requirement.get("required") is False):
                yield f"{step!r} as {requirement!r:.60}" if isinstance(requirement, str) else repr(step)
        elif isinstance(requirement, dict):
            for key, value in requirement.items():
                if not _is_option_supported(step, key, value):
                    yield f"'{step}.{key}' as {value!r:.60}"


def _is_option_supported(step: str, key: str, value: object) -> bool:
    if key.startswith("$") or key in ("required", "slots"):
        return True
    if key == "feature_dim":
        return value == CHANNEL_WIDTHS.get(step)
    if key == "lexicon":
        return step in ("street_type", "locality_surface") or value == _FIXED_LEXICON_FILENAMES.get(step)
    if (step, key) == ("conventions", "mode"):
        return bool(re.fullmatch("auto|[a-z]{2}", str(value)))
    return (step, key) == ("anchor", "span_mode") and value in ("shaped", "alnum-run")


def validate_card_labels(labels: tuple[str, ...]) -> None:
    if "O" not in labels:
        raise InputError("model-card.json needs `labels`: the names of the logit columns, `O` among them.")
    unique_labels = set(labels)
    if len(unique_labels) < len(labels):
        raise build_corrupt_file_error("model-card.json", "a label is listed twice")
    for label in labels:
        if label != "O" and not (re.fullmatch(r"[BI]-\w+", label) and f"B{label[1:]}" in unique_labels):
            raise build_corrupt_file_error(
                "model-card.json", f"the label {label!r} is not O, B-tag, or I-tag with a matching B-tag"
            )
