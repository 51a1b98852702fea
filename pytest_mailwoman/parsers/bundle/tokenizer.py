"""Case normalization, postcode patterns and SentencePiece tokenization, for both decoder versions.

The rules and token offsets are Mailwoman's, and its character classes differ slightly from Python's.
"""

import re
from bisect import bisect_left, bisect_right
from enum import IntEnum
from functools import lru_cache

import msgspec
import regex
import sentencepiece

from pytest_mailwoman.base import limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle.card import build_corrupt_file_error
from pytest_mailwoman.parsers.bundle.contents import TOKENIZER_FILENAME

_TYPOGRAPHIC_SPACES = "".join(map(chr, range(0x2000, 0x200B)))
WHITESPACE_CHARACTERS = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + _TYPOGRAPHIC_SPACES
WHITESPACE_CLASS = f"[{WHITESPACE_CHARACTERS}]"
WORD_PATTERN = re.compile(f"[^{WHITESPACE_CHARACTERS}]+")
_ALPHANUMERIC_PATTERN = re.compile(r"[^\W_]")
BMP_ALPHANUMERIC_CLASS = r"[^\W_\U00010000-\U0010ffff]"
UK_POSTCODE_REGEX = "[A-Z]{1,2}[0-9][A-Z0-9]?[0-9][A-Z]{2}"

_ASCII_LETTERS_PATTERN = re.compile("[A-Za-z]+")
_THREE_LETTERS_PATTERN = re.compile("(?:[^A-Za-z]*+[A-Za-z]){3}")
_ALPHANUMERIC_POSTCODE_REGEXES = (
    rf"[A-Z]{{1,2}}\d[A-Z\d]?{WHITESPACE_CLASS}+\d[A-Z]{{2}}",
    rf"[A-Z]\d[A-Z]{WHITESPACE_CLASS}?\d[A-Z]\d",
    rf"(?:[A-Z]\d\d|D6W){WHITESPACE_CLASS}+[A-Z\d]{{4}}",
    r"D-\d{5}",
    rf"\d{{4}}{WHITESPACE_CLASS}?[A-Z]{{2}}",
)
_NUMERIC_POSTCODE_REGEXES = (r"\d{5}-\d{4}", r"\d{5}-\d{3}", r"\d{3}-\d{4}", r"\d{4}-\d{3}", r"\d\d-\d{3}", r"\d{5}")
_POSTCODE_REGEXES = _ALPHANUMERIC_POSTCODE_REGEXES + _NUMERIC_POSTCODE_REGEXES
_POSTCODE_PATTERNS = [re.compile(rf"\b{pattern}\b", re.ASCII) for pattern in _POSTCODE_REGEXES]
_ANY_POSTCODE_PATTERN = re.compile(rf"\b(?:{'|'.join(_POSTCODE_REGEXES)})\b", re.ASCII)
_PREFIXED_POSTCODE_PATTERN = re.compile(rf"〒{WHITESPACE_CLASS}?(\d{{3}}-\d{{4}})\b|\bS\((\d{{6}})\)", re.ASCII)

_LATIN_RUN_PATTERN = regex.compile(r"\p{Script=Latin}+")
_CASED_LETTER_PATTERN = regex.compile(r"[\p{Lu}\p{Ll}\p{Lt}]")
_LETTER_PATTERN = regex.compile(r"\p{L}")
APOSTROPHES = ("'", "’")

MAX_SEQUENCE_LENGTH = 128
WORD_START_MARKER = "▁"


class PostcodeFormat(IntEnum):
    NUMERIC = 0
    ALPHANUMERIC = 1
    PREFIXED = 2
    """A Japanese or Singaporean code with its prefix, `〒` or `S(`. Only decoder 2026-11 matches these."""


def is_blank(text: str) -> bool:
    return not text.strip(WHITESPACE_CHARACTERS)


def normalize_case_2026_08(raw: str) -> str:
    """Convert all-uppercase or all-lowercase ASCII text to the mixed case that the model expects."""
    if raw.isascii() and (raw.isupper() or raw.islower()) and _THREE_LETTERS_PATTERN.match(raw):
        return _ASCII_LETTERS_PATTERN.sub(lambda run: run[0].capitalize() if len(run[0]) > 2 else run[0].upper(), raw)
    return raw


def find_postcode_matches(text: str, *, uses_decoder_2026_11: bool = False) -> list[tuple[int, int, PostcodeFormat]]:
    """Return (start, end, format) for each postcode pattern match, longest first and without overlaps."""
    candidates: list[tuple[int, int, PostcodeFormat]] = []
    if uses_decoder_2026_11:
        for match in _PREFIXED_POSTCODE_PATTERN.finditer(text):
            candidates.append((*match.span(1 if match[1] else 2), PostcodeFormat.PREFIXED))
    if first_match := _ANY_POSTCODE_PATTERN.search(text):
        for rank, pattern in enumerate(_POSTCODE_PATTERNS):
            for match in pattern.finditer(text, first_match.start()):
                is_alphanumeric = rank < len(_ALPHANUMERIC_POSTCODE_REGEXES)
                postcode_format = PostcodeFormat.ALPHANUMERIC if is_alphanumeric else PostcodeFormat.NUMERIC
                candidates.append((*match.span(), postcode_format))
    matches: list[tuple[int, int, PostcodeFormat]] = []
    candidates.sort(key=lambda match: match[0] - match[1])  # ties stay in order of rank
    for start, end, postcode_format in candidates:
        if not any(start < other_end and other_start < end for other_start, other_end, _ in matches):
            matches.append((start, end, postcode_format))
    return matches


def is_latin_script(text: str) -> bool:
    """Return whether `text` has at least one letter, and only letters of the Latin script."""
    return bool(_LATIN_RUN_PATTERN.fullmatch("".join(_LETTER_PATTERN.findall(text))))


def normalize_case_2026_11(raw: str) -> str:
    """Convert all-uppercase Latin text, accented or not, or all-lowercase ASCII to mixed case, preserving offsets.

    Like every rule of decoder 2026-11, this was derived from Mailwoman's source code. Unlike those of 2026-08,
    these rules have not been compared with Mailwoman's predictions.
    """
    cased = "".join(_CASED_LETTER_PATTERN.findall(raw))
    is_uppercase_latin = cased == cased.upper() and _LATIN_RUN_PATTERN.fullmatch(cased)
    if len(cased) >= 3 and (is_uppercase_latin or (raw.isascii() and raw.islower())):
        return _LATIN_RUN_PATTERN.sub(_convert_to_mixed_case, raw.replace("_", " "))
    return raw


def _convert_to_mixed_case(match: regex.Match[str]) -> str:
    """Capitalize a word of 3+ letters; uppercase a shorter one unless after an apostrophe. Keep the length."""
    word = match[0]
    if len(word) > 2:
        rewritten = word[0].upper() + word[1:].lower()
    elif match.string.endswith(APOSTROPHES, 0, match.start()):
        rewritten = word.lower()
    else:
        rewritten = word.upper()
    return rewritten if len(rewritten) == len(word) else word


class TokenPiece(msgspec.Struct, frozen=True, gc=False):
    text: str
    starts_word: bool
    is_byte: bool
    has_alphanumeric: bool


@lru_cache(maxsize=1 << 17)
def _classify_piece(text: str) -> TokenPiece:
    is_byte = bool(re.fullmatch("<0x[0-9A-F]{2}>", text))
    return TokenPiece(text, text.startswith(WORD_START_MARKER), is_byte, bool(_ALPHANUMERIC_PATTERN.search(text)))


class TokenizedText(msgspec.Struct, frozen=True, gc=False):
    """One tokenized address. `starts` and `ends` are non-decreasing, so a text range maps to consecutive tokens."""

    raw: str
    text: str
    """`raw` after case normalization, which preserves every offset."""
    ids: list[int]
    pieces: list[TokenPiece]
    starts: list[int]
    ends: list[int]
    postcode_matches: list[tuple[int, int, PostcodeFormat]]
    uses_decoder_2026_11: bool
    """The decoder version that produced `text` and `postcode_matches`, which every later stage must use too."""

    def find_overlapping_tokens(self, start: int, end: int) -> range:
        return range(bisect_right(self.ends, start), bisect_left(self.starts, end))

    def find_tokens_starting_in(self, start: int, end: int) -> slice:
        return slice(bisect_left(self.starts, start), bisect_left(self.starts, end))

    def truncate_to_max_length(self) -> TokenizedText:
        """Return the first `MAX_SEQUENCE_LENGTH` tokens, which are all that the model receives, with the full text."""
        if len(self.ids) <= MAX_SEQUENCE_LENGTH:
            return self
        truncated = {name: getattr(self, name)[:MAX_SEQUENCE_LENGTH] for name in ("ids", "pieces", "starts", "ends")}
        return msgspec.structs.replace(self, **truncated)


class Tokenizer:
    def __init__(self, model: bytes, *, uses_decoder_2026_11: bool):
        self._uses_decoder_2026_11 = uses_decoder_2026_11
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(model)
        except RuntimeError, ValueError, OSError:
            raise build_corrupt_file_error(TOKENIZER_FILENAME, "it is not a SentencePiece model") from None
        self.vocabulary_size: int = self._processor.vocab_size()

    def __call__(self, raw: str) -> TokenizedText:
        """Normalize the case of `raw` and tokenize it untruncated. Raise `InputError` if too long or unencodable."""
        if len(raw) > limits.MAX_ADDRESS_CHARACTERS:
            raise InputError(f"{raw[:40]!r}… is over the limit of {limits.MAX_ADDRESS_CHARACTERS:,} characters.")
        text = normalize_case_2026_11(raw) if self._uses_decoder_2026_11 else normalize_case_2026_08(raw)
        try:
            text.encode()
            encoding = self._processor.encode(text, out_type="offset_mapping")
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"{TOKENIZER_FILENAME} cannot encode {raw!r}: {error}. Check the text and the file."
            ) from None
        ends = [end for _, end in encoding["offsets"]]
        starts = [end - len(text[start:end].lstrip(WHITESPACE_CHARACTERS)) for start, end in encoding["offsets"]]
        pieces = list(map(_classify_piece, encoding["pieces"]))
        postcode_matches = find_postcode_matches(text, uses_decoder_2026_11=self._uses_decoder_2026_11)
        return TokenizedText(
            raw, text, encoding["ids"], pieces, starts, ends, postcode_matches, self._uses_decoder_2026_11
        )
