"""The training corpus, with the same columns as Mailwoman's."""

import gzip
import zlib
from pathlib import Path

import msgspec

from pytest_mailwoman.address.spans import Span
from pytest_mailwoman.base import files
from pytest_mailwoman.collection.rows import Row

CORPUS_PATH = Path(__file__).parent.parent / "corpus.jsonl.gz"


class TrainingExample(msgspec.Struct):
    raw: str
    country: str
    source: str
    source_id: str
    synth_base_id: str
    span_starts: list[int]
    span_ends: list[int]
    span_tags: list[str]

    @property
    def spans(self) -> list[Span]:
        return list(map(Span, self.span_tags, self.span_starts, self.span_ends, strict=True))

    @property
    def is_validation(self) -> bool:
        """True for one address in 25, in all its renderings. These are used for validation and calibration."""
        return zlib.crc32(self.synth_base_id.encode()) % 25 == 0


def read_corpus() -> list[TrainingExample]:
    return msgspec.json.Decoder(TrainingExample).decode_lines(gzip.decompress(files.read_file_bytes(CORPUS_PATH)))


def write_corpus() -> None:
    """Generate the corpus from the training split, whose streets and PO boxes the bundled collection never uses."""
    from golden.generator.splits import generate_split_rows  # needs golden/requirements.txt, which training does not

    lines = msgspec.json.Encoder().encode_lines([_build_example(row) for row in generate_split_rows("training")])
    files.write_atomic(CORPUS_PATH, gzip.compress(lines, mtime=0))


def _build_example(row: Row) -> TrainingExample:
    tags, starts, ends = map(list, zip(*row.gold.spans, strict=True))
    return TrainingExample(row.raw, row.country, _classify_source(row), row.id, row.group, starts, ends, tags)


def _classify_source(row: Row) -> str:
    """Return the row's category as its source, so that `source_weights` controls the training mix."""
    for task in ("town_first", "po_box", "intersection", "unit"):
        if task in row.tasks:
            return task
    if row.adversarial:
        return "adversarial"
    return "plain" if "," in row.raw else "no_commas"
