"""Fold text for comparison, and format it for safe printing."""

import re
import unicodedata
from collections.abc import Sequence

_COMBINING_ACCENT_PATTERN = re.compile("[\u0300-\u036f]")
_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def fold_value(value: str) -> str:
    """Normalize the letter case, Unicode form and whitespace of a component's value."""
    if not value.isascii():
        value = unicodedata.normalize("NFD", value).replace("I\u0307", "i")  # Turkish has four i's
        value = value.replace("i\u0307", "i").replace("ı", "i")
    return " ".join(value.casefold().split())


def strip_accents(text: str) -> str:
    return text if text.isascii() else _COMBINING_ACCENT_PATTERN.sub("", unicodedata.normalize("NFKD", text))


def escape_control_characters(text: str) -> str:
    """Escape the characters that could control a terminal or invalidate an XML file."""
    if text.isprintable():
        return text
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun` in the singular or plural: `1 row`, `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_columns(rows: Sequence[Sequence[str]], left_aligned_count: int | None = None) -> list[str]:
    """Format `rows` as aligned, printable lines. Columns after the first `left_aligned_count` are right-aligned."""
    cells = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(_compute_display_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - _compute_display_width(cell))
            is_left_aligned = left_aligned_count is None or index < left_aligned_count
            padded.append(cell + padding if is_left_aligned else padding + cell)
        lines.append("  ".join(padded).rstrip())
    return lines


def _compute_display_width(cell: str) -> int:
    """Return the width of `cell` in terminal columns: two for a Japanese character, none for a combining accent."""
    if cell.isascii():
        return len(cell)
    from rich.cells import cell_len

    return cell_len(cell)
