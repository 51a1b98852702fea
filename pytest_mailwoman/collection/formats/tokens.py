"""Read CoNLL, libpostal TSV, deepparse tag lists and usaddress XML. `parse_*` raise `ValueError` for invalid input."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import override
from xml.sax import ContentHandler, SAXParseException
from xml.sax.expatreader import ExpatParser
from xml.sax.xmlreader import AttributesImpl

from defusedxml import DefusedXmlException
from defusedxml.expatreader import create_parser

from pytest_mailwoman.address.labels import (
    BUILTIN_LABEL_MAPS,
    IGNORE_TAG,
    LabelMap,
    convert_usaddress_tokens,
    parse_tag,
    trim_spans,
    validate_address_text,
)
from pytest_mailwoman.address.spans import Span
from pytest_mailwoman.base import limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import Record, TextFile, check_row_count
from pytest_mailwoman.collection.formats.records import parse_row_record
from pytest_mailwoman.collection.rows import Row

_PREFIXED_LABEL_PATTERN = re.compile(r"([BIESLU])-(.+)", re.IGNORECASE)
_LIBPOSTAL_LINE_PATTERN = re.compile(r"[\w-]*\t[A-Za-z]{2}\t *\S+/\w+( +\S+/\w+)*\s*")
_CONLL_LINE_PATTERN = re.compile(r"\S.*[ \t](O|[BIESLU]-\w+)\s*")
_DETECTION_LINE_COUNT = 10
_CLOSING_PUNCTUATION = ",;.)"
_OPENING_PUNCTUATION = "("
_SEPARATOR_CHARACTERS = " ,;"
_XML_ADDRESS_ELEMENT = "addressstring"
_XML_CLOSING_PUNCTUATION = ",;."
_XML_CHUNK_SIZE = 1 << 16
_DEEPPARSE_LABEL_MAP = {
    "streetnumber": "house_number",
    "streetname": "street",
    "orientation": "street",
    "municipality": "locality",
    "province": "region",
    "postalcode": "postcode",
    "generaldelivery": "po_box",
}


def is_libpostal_file(file: TextFile) -> bool:
    return any(map(_LIBPOSTAL_LINE_PATTERN.fullmatch, _read_first_content_lines(file)[:1]))


def is_conll_file(file: TextFile) -> bool:
    lines = _read_first_content_lines(file)
    return bool(lines) and all(map(_CONLL_LINE_PATTERN.fullmatch, lines))


def _read_first_content_lines(file: TextFile) -> list[str]:
    lines = islice(file.iter_lines_without_row_limit(), _DETECTION_LINE_COUNT)
    return [line for line in lines if line.strip() and not _is_comment(line)]


def _is_comment(line: str) -> bool:
    """Return whether `line` is a comment. A `#` that has a tag is an address token."""
    if line.startswith("#"):
        return "\t" not in line and not _CONLL_LINE_PATTERN.fullmatch(line)
    return line.startswith("-DOCSTART-")


def iter_libpostal_records(file: TextFile) -> Iterator[tuple[int, Record]]:
    for line_number, line in enumerate(file.iter_lines(), 1):
        if line.strip():
            yield line_number, {"cells": line.rstrip().split("\t")}


def parse_libpostal_record(record: Record, *, country: str | None, label_map: LabelMap) -> Row:
    """Build a row from a libpostal line. The original spacing is lost, and a field separator becomes a comma."""
    if len(record["cells"]) != 3:
        raise ValueError("the line is not a language, a country and tagged words, with tabs between them.")
    _, code, tagged_text = record["cells"]
    tokens = []
    for token in tagged_text.split():
        word, _, label = token.rpartition("/")
        if not word:
            raise ValueError(f"{token!r} has no tag. Write it as word/label.")
        if label == "FSEP":
            word = ","
        tokens.append((word, IGNORE_TAG if label in ("FSEP", "SEP") else label))
    return _build_row_from_tokens(tokens, code.strip() or country, {**BUILTIN_LABEL_MAPS["libpostal"], **label_map})


def iter_conll_records(file: TextFile) -> Iterator[tuple[int, Record]]:
    """Yield each address's first line number and lines: one token per line, up to an empty line."""
    start_line, lines = 0, list[str]()
    for line_number, line in enumerate(file.iter_lines(), 1):
        if line.strip() and not _is_comment(line):
            start_line = start_line if lines else line_number
            lines.append(line.strip())
            if len(lines) > limits.MAX_ADDRESS_CHARACTERS:
                cause = f"the address is over the limit of {limits.MAX_ADDRESS_CHARACTERS:,} characters."
                raise InputError(f"{cause} Put an empty line after each address.", file.path, start_line)
        elif lines and not line.strip():
            yield start_line, {"lines": lines}
            lines = []
    if lines:
        yield start_line, {"lines": lines}


def parse_conll_record(record: Record, *, country: str | None, label_map: LabelMap) -> Row:
    """Build a row from CoNLL lines, which have the token in the first column and its tag in the last."""
    tokens = []
    for line in record["lines"]:
        cells = line.split("\t" if "\t" in line else None)
        if len(cells) < 2:
            raise ValueError(f"{line!r} has no tag. Write a word and its tag on each line.")
        tokens.append((cells[0].strip(), cells[-1].strip()))
    return _build_row_from_tokens(tokens, country, label_map)


def parse_deepparse_spans(raw: str, tags: str, label_map: LabelMap) -> list[Span]:
    """Return the spans of `raw`. `tags` is a Python or JSON list literal with one tag per word."""
    labels = [label for label in re.findall(r"[^\s,\[\]'\"]+", tags) if label != "EOS"]
    words = list(re.finditer(r"\S+", validate_address_text(raw)))
    if len(labels) != len(words):
        raise ValueError(f"the address has {len(words)} words and {len(labels)} tags. Give each word one.")
    token_spans = [Span(label, *word.span()) for label, word in zip(labels, words, strict=True)]
    return _merge_token_spans(raw, token_spans, {**_DEEPPARSE_LABEL_MAP, **label_map})


def _build_row_from_tokens(tokens: Iterable[tuple[str, str]], country: str | None, label_map: LabelMap) -> Row:
    """Join (word, label) pairs into a row's text and spans. A label may have an IOB or BILOU prefix such as `B-`."""
    raw, token_spans = "", []
    for word, label in tokens:
        if raw and word not in _CLOSING_PUNCTUATION and not raw.endswith(_OPENING_PUNCTUATION):
            raw += " "
        token_spans.append(Span(label, len(raw), len(raw) + len(word)))
        raw += word
    return parse_row_record({"raw": raw, "spans": _merge_token_spans(raw, token_spans, label_map)}, country=country)


def _merge_token_spans(raw: str, token_spans: Iterable[Span], label_map: LabelMap) -> list[Span]:
    """Merge adjacent tokens with the same label into one span, unless a prefix or a separator ends it."""
    merged: list[Span] = []
    open_key = ""
    for label, start, end in token_spans:
        prefix = ""
        if match := _PREFIXED_LABEL_PATTERN.fullmatch(label):
            prefix, label = match[1].upper(), match[2]
        tag = IGNORE_TAG if label.upper() == "O" else parse_tag(label, label_map)
        merge_key = tag if tag == "street" else label.lower()  # deepparse labels a street's direction separately
        if merge_key == open_key and prefix not in ("B", "S", "U"):
            merged[-1] = merged[-1]._replace(end=end)
        else:
            merged.append(Span(tag, start, end))
        is_closed = prefix in ("E", "L", "S", "U") or (not prefix and raw[end - 1] in _SEPARATOR_CHARACTERS)
        open_key = "" if is_closed else merge_key
    return trim_spans(raw, merged, _SEPARATOR_CHARACTERS)


class _UsaddressXmlHandler(ContentHandler):
    """A SAX handler for usaddress's XML: an `<AddressString>` per address, with a child element per token."""

    def __init__(self, parser: ExpatParser):
        super().__init__()
        self.pending_records: list[tuple[int, Record]] = []
        """The completed records that the caller has not consumed yet."""
        self._parser, self._line_number = parser, 1
        self._tokens: list[tuple[str, list[str]]] | None = None

    @override
    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        if name.lower() == _XML_ADDRESS_ELEMENT:
            self._queue_current_address()
            self._tokens = [(IGNORE_TAG, [])]
            self._line_number = self._parser.getLineNumber() or 1
        elif self._tokens:
            self._tokens.append((name, []))

    @override
    def endElement(self, name: str) -> None:
        if name.lower() == _XML_ADDRESS_ELEMENT:
            self._queue_current_address()
        elif self._tokens:
            self._tokens.append((IGNORE_TAG, []))

    @override
    def characters(self, content: str) -> None:
        if self._tokens:
            self._tokens[-1][1].append(content)

    def _queue_current_address(self) -> None:
        if self._tokens:
            self.pending_records.append((self._line_number, {"tokens": self._tokens}))
        self._tokens = None


def iter_usaddress_records(file: TextFile) -> Iterator[tuple[int, Record]]:
    path, parser = file.path, create_parser()
    handler = _UsaddressXmlHandler(parser)
    parser.setContentHandler(handler)
    check_row_count(file.count_substring(f"<{_XML_ADDRESS_ELEMENT}"), path)
    chunks = (
        block[offset : offset + _XML_CHUNK_SIZE]
        for block in file.iter_blocks()
        for offset in range(0, len(block), _XML_CHUNK_SIZE)
    )
    has_records, pending_size = False, 0
    try:
        for chunk in chunks:
            parser.feed(chunk)
            pending_size = 0 if handler.pending_records else pending_size + len(chunk)
            if pending_size > limits.MAX_LINE_BYTES:
                cause = f"no <AddressString> ends within the limit of {limits.MAX_LINE_BYTES:,} characters."
                raise InputError(f"{cause} Only usaddress's format is read.", path, parser.getLineNumber())
            has_records = has_records or bool(handler.pending_records)
            yield from handler.pending_records
            handler.pending_records.clear()
        parser.close()
    except SAXParseException as error:
        raise InputError(f"not XML: {error.getMessage()}. Correct it.", path, error.getLineNumber()) from None
    except DefusedXmlException:
        raise InputError("XML entities and external references are not read. Remove them.", path) from None
    if not (has_records or handler.pending_records):
        raise InputError("the XML has no <AddressString>. Only usaddress's format is read.", path)
    yield from handler.pending_records


def parse_usaddress_record(record: Record, *, country: str | None, label_map: LabelMap) -> Row:
    """Build a row by joining the tokens, with a space where the file has whitespace or two adjacent elements."""
    raw, token_spans = "", []
    has_space, follows_element = False, False
    for label, parts in record["tokens"]:
        text = "".join(parts)
        if word := text.strip():
            is_adjacent_element = follows_element and label != IGNORE_TAG and word.strip(_XML_CLOSING_PUNCTUATION)
            if raw and (has_space or text[0].isspace() or is_adjacent_element):
                raw += " "
            token_spans.append(Span(label, len(raw), len(raw) + len(word)))
            raw += word
            has_space, follows_element = False, label != IGNORE_TAG
        has_space = has_space or text[-1:].isspace()
    raw = validate_address_text(raw)
    if not (spans := convert_usaddress_tokens(raw, token_spans, label_map)):
        raise ValueError("the address has no labelled word. Label it, or remove it.")
    return parse_row_record({"raw": raw, "spans": spans}, country=country or "US")
