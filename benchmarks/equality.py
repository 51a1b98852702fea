"""The fast path against reference mode, on real and transformed addresses. Any difference misses the target."""

import csv
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import DATA_DIRECTORY, REPOSITORY_ROOT, BenchmarkRatio, get_published_model
from pytest_mailwoman.address.spans import Span
from pytest_mailwoman.parsers.bundle import InferenceSettings, load_bundle
from pytest_mailwoman.parsers.bundle.contents import Bundle, DecoderVersion
from pytest_mailwoman.parsers.bundle.parser import BundleParser
from pytest_mailwoman.parsers.bundle.sources import load_overlay
from tests.support.bundles import copy_bundle_with_hint, copy_bundle_with_noise

NOISE_STRENGTH = 0.2
COUNTRIES = ("US", "FR", "GB", "JP", "")
PARITY_FILE_BY_MODEL = {"published model": "dev", "French overlay": "fr-fr"}
TRANSFORMS = (
    str.upper,
    str.lower,
    lambda text: text.replace(",", ""),
    lambda text: ", ".join(reversed(text.split(", "))),
    lambda text: text.rpartition(" ")[0],
    lambda text: text[: len(text) // 2] + text[len(text) // 2 + 1 :],
)


def read_senzing_addresses() -> list[str]:
    with (DATA_DIRECTORY / "senzing" / "test_data.csv").open(encoding="utf-8", newline="") as stream:
        return [row["full_address"] for row in csv.DictReader(stream)]


def read_upstream_spans(name: str) -> dict[str, tuple[Span, ...]]:
    """Return the spans that Mailwoman's parser recorded in the parity file `name`, by text."""
    rows = map(json.loads, (DATA_DIRECTORY / "mailwoman-parity" / f"parity-{name}.jsonl").read_bytes().splitlines())
    return {row["raw"]: tuple(Span(span["tag"], span["start"], span["end"]) for span in row["spans"]) for row in rows}


def build_input_texts() -> list[str]:
    """Return Mailwoman's parity inputs, Senzing's addresses, and one transformed copy of each."""
    real_texts = [text for name in PARITY_FILE_BY_MODEL.values() for text in read_upstream_spans(name)]
    real_texts += read_senzing_addresses()
    transformed = [TRANSFORMS[index % len(TRANSFORMS)](text) for index, text in enumerate(real_texts)]
    return list(dict.fromkeys(real_texts + transformed))


def iter_models() -> Iterator[tuple[str, Bundle, DecoderVersion | None]]:
    base = load_bundle(get_published_model(), relative_to=REPOSITORY_ROOT)
    yield "published model", base, None
    yield "November decoder", base, "2026-11"
    yield "French overlay", load_overlay(base, get_published_model("fr-fr"), relative_to=REPOSITORY_ROOT), None
    with tempfile.TemporaryDirectory() as temp_directory:
        for name, content in base.files.items():
            Path(temp_directory, name).write_bytes(content)
        directory = copy_bundle_with_noise(temp_directory, Path(temp_directory, "perturbed"), NOISE_STRENGTH)
        yield "perturbed copy", load_bundle(str(directory), relative_to=REPOSITORY_ROOT), None
        directory = copy_bundle_with_hint(temp_directory, Path(temp_directory, "hinted"))
        yield "copy that takes a hint", load_bundle(str(directory), relative_to=REPOSITORY_ROOT), None


def measure_ratios() -> list[BenchmarkRatio]:
    texts = build_input_texts()
    ratios = []
    countries = [COUNTRIES[index % len(COUNTRIES)] for index in range(len(texts))]
    for name, bundle, decoder_version in iter_models():
        parser = BundleParser(bundle, InferenceSettings(decoder_version=decoder_version))
        fast_parses = parser.parse(texts, countries)
        reference_parser = BundleParser(bundle, InferenceSettings(reference=True, decoder_version=decoder_version))
        reference_parses = reference_parser.parse(texts, countries)
        pairs = zip(fast_parses, reference_parses, strict=True)
        equal_count = sum(fast.spans == reference.spans for fast, reference in pairs)
        ratios += [
            BenchmarkRatio(f"Tuned parses equal to reference, {name}", equal_count, len(texts), "texts", min_ratio=1),
            BenchmarkRatio(f"Run again for a close decision, {name}", parser.counts.rerun, len(texts), "texts"),
        ]
        if name in PARITY_FILE_BY_MODEL:
            parse_by_text = dict(zip(texts, fast_parses, strict=True))
            upstream_spans = read_upstream_spans(PARITY_FILE_BY_MODEL[name])
            equal_count = sum(parse_by_text[text].spans == spans for text, spans in upstream_spans.items())
            label = f"Parses equal to Mailwoman's, {name}"
            ratios.append(BenchmarkRatio(label, equal_count, len(upstream_spans), "texts", min_ratio=0.995))
    return ratios
