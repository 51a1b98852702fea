"""The `Model` implementation for a bundle and its overlays, through which the rest of the package uses bundles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal, cast

import msgspec

from pytest_mailwoman.address.spans import Parse, Span
from pytest_mailwoman.parsers.bundle.contents import MODEL_FILENAME, Bundle, InferenceSettings, replace_onnx_model
from pytest_mailwoman.parsers.bundle.parser import BundleParser, ParseTrace, detect_bundle_precision
from pytest_mailwoman.parsers.bundle.sources import load_bundle, load_companion_overlay, load_overlay
from pytest_mailwoman.parsers.protocol import Model, ParserInput, PortableParser, hash_content_and_settings

_UNVERIFIED_DECODER_NOTE = "the 2026-11 decoder runs it, which has not been compared with Mailwoman's own answers"


@dataclass(frozen=True)
class BundleOptions:
    """The options with which a run opens its bundles. They are the same for the candidate and the baseline."""

    settings: InferenceSettings = field(default_factory=InferenceSettings)
    overlays: Mapping[str, str] = field(default_factory=dict)
    """The overlay source for each country."""
    overlay_directory: Path = Path()
    companion_overlays: Mapping[str, str] = field(default_factory=dict)
    """By country, the name of an overlay package that is installed with each model.

    It must be in the `node_modules` that is inside the model's directory or that contains it. For a model
    from npm it is fetched at the model's version, and a bare ONNX file uses the baseline's. The name of the
    base package means no overlay. `overlays` takes precedence for a country that is in both.
    A spec requests one with `overlay: own:PACKAGE`.
    """


class BundleModel(Model):
    parser: BundleParser

    @property
    def has_quantized_operators(self) -> bool:
        """Whether the file names a quantization operator. A fully cached run can test this without loading ONNX."""
        return b"Quantize" in self.parser.bundle.files[MODEL_FILENAME]

    @property
    def precision(self) -> Literal["int8", "fp32"]:
        return detect_bundle_precision(self.parser.bundle)

    @property
    def uses_decoder_2026_11(self) -> bool:
        parsers = [self.parser, *map(self.get_parser, self.overlays)]
        return any(parser.settings.uses_decoder_2026_11(parser.bundle) for parser in parsers)

    def copy_with_decoder_2026_11(self) -> BundleModel:
        """Return a copy that uses decoder 2026-11 and keeps the same `sha256`."""
        copied = self.copy_with_settings(decoder_version="2026-11")
        notes = tuple(dict.fromkeys((*self.notes, _UNVERIFIED_DECODER_NOTE)))
        return replace(self, parser=copied.parser, overlays=copied.overlays, notes=notes)

    def get_calibration_table(self) -> Sequence[tuple[float, float]] | None:
        return self.parser.bundle.read_calibration()

    def get_parser(self, country: str) -> BundleParser:
        return cast(BundleParser, super().get_parser(country))

    def copy_with_settings(self, **changes: object) -> BundleModel:
        """Return a copy with `changes` to its `InferenceSettings`. It has no `sha256`, as no verdict may use it."""

        @cache  # countries that shared a parser share its copy
        def copy_parser(parser: BundleParser) -> BundleParser:
            return BundleParser(parser.bundle, msgspec.structs.replace(parser.settings, **changes))

        overlays = {country: copy_parser(self.get_parser(country)) for country in self.overlays}
        return BundleModel(self.name, self.kind, copy_parser(self.parser), None, overlays)

    def unload_engines(self) -> None:
        for parser in self.parsers:
            cast(BundleParser, parser).unload_engine()

    def reuse_approximate_outputs(self, approximate_model: BundleModel) -> None:
        for country in ("", *self.overlays):
            self.get_parser(country).reuse_approximate_outputs(approximate_model.get_parser(country))

    def parse_with_hints(self, inputs: Sequence[ParserInput], gold: Sequence[Sequence[Span]]) -> list[Parse]:
        """Return oracle predictions, for which the anchor and gazetteer channels mark exactly the `gold` spans."""
        indices_by_parser: dict[BundleParser, list[int]] = {}
        for index, parser_input in enumerate(inputs):
            indices_by_parser.setdefault(self.get_parser(parser_input.country), []).append(index)
        parses: dict[int, Parse] = {}
        for parser, indices in indices_by_parser.items():
            texts, countries = zip(*(inputs[index] for index in indices), strict=True)
            hinted = parser.parse_with_hints(texts, [gold[index] for index in indices], countries)
            parses.update(zip(indices, hinted, strict=True))
        return [parses[index] for index in range(len(inputs))]

    def trace_parse(self, text: str, country: str) -> ParseTrace:
        return self.get_parser(country).trace_parse(text, country)


def open_bundle_model(name: str, relative_to: Path, options: BundleOptions, baseline: Model | None) -> BundleModel:
    """Load the bundle `name` with its overlays. A bare ONNX file uses the tokenizer and data files of `baseline`."""
    baseline_bundle = baseline.parser.bundle if isinstance(baseline, BundleModel) else None
    bundle = load_bundle(name, relative_to=relative_to, baseline=baseline_bundle)
    by_source = {
        source: BundleParser(load_overlay(bundle, source, relative_to=options.overlay_directory), options.settings)
        for source in set(options.overlays.values())
    }
    companions = _load_companion_overlays(bundle, relative_to, options, baseline)
    overlays = companions | {country: by_source[source] for country, source in options.overlays.items()}
    # A decoder version that a card requires follows from the models' hashes, so only a configured one is hashed.
    decoder_setting = {"decoder": "2026-11"} if options.settings.decoder_version == "2026-11" else {}
    sha256 = hash_content_and_settings(
        bundle.sha256,
        overlays={country: parser.bundle.sha256 for country, parser in overlays.items()},
        formatted=options.settings.input_mode == "formatted",
        **decoder_setting,
    )
    notes = (*bundle.notes, *(f"{country} rows use {source}" for country, source in options.overlays.items()))
    if companions:
        origin = "borrowed" if bundle.uses_baseline_files else "its own"
        notes = (*notes, f"{', '.join(companions)} rows use {origin} overlays")
    parser = BundleParser(bundle, options.settings)
    model = BundleModel(name, "bundle", parser, sha256, overlays, bundle.digests, notes)
    return model.copy_with_decoder_2026_11() if model.uses_decoder_2026_11 else model


def align_decoder_versions(first: Model, second: Model) -> tuple[Model, Model]:
    """Return both models, switched to decoder 2026-11 if both are bundles and either one uses it."""
    if not (isinstance(first, BundleModel) and isinstance(second, BundleModel)):
        return first, second
    if first.uses_decoder_2026_11 == second.uses_decoder_2026_11:
        return first, second
    return first.copy_with_decoder_2026_11(), second.copy_with_decoder_2026_11()


def _load_companion_overlays(
    bundle: Bundle, relative_to: Path, options: BundleOptions, baseline: Model | None
) -> dict[str, BundleParser]:
    """Return a parser for each country whose companion overlay is not overridden and differs from `bundle`."""
    parsers = {}
    for country, package in options.companion_overlays.items():
        if country in options.overlays:
            continue
        if bundle.uses_baseline_files and isinstance(baseline, BundleModel):
            baseline_overlay = baseline.get_parser(country).bundle
            overlay = replace_onnx_model(baseline_overlay, bundle.source, bundle.files[MODEL_FILENAME])
        else:
            overlay = load_companion_overlay(bundle, package, relative_to=relative_to)
        if overlay.sha256 != bundle.sha256:
            parsers[country] = BundleParser(overlay, options.settings)
    return parsers


def deserialize_bundle_parser(content: bytes, settings: bytes, thread_count: int) -> PortableParser:
    """Rebuild a parser from the results of its `serialize_content` and `serialize_settings`."""
    bundle = msgspec.msgpack.decode(content, type=Bundle)
    return BundleParser(bundle, msgspec.json.decode(settings, type=InferenceSettings), threads=thread_count)
