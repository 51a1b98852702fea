"""Render self-contained HTML pages, and compute plot coordinates.

Every value is escaped. A page runs only its inline script, and loads no external resource.
"""

import base64
import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup, escape

from pytest_mailwoman.base.text import escape_control_characters, format_count
from pytest_mailwoman.report import formatting
from pytest_mailwoman.report.explorer import build_explorer_href
from pytest_mailwoman.report.formatting import format_percent, format_points
from pytest_mailwoman.report.parses import SerializedParse, deserialize_parse
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.results.rows import AnnotatedParse, subtract_parse

INTERVAL_PLOT_LIMIT = 0.36
INTERVAL_PLOT_TICKS = (-0.25, -0.05, 0.05, 0.25)

_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def render_template(template: str, **values: object) -> Markup:
    """Render a page that extends `base.html`, or a fragment of one.

    The content security policy forbids `style` attributes: use classes and SVG attributes. A feature keeps its
    templates in its directory, and names them by their path in the package. Every page includes every `.css` file.
    """
    return Markup(_get_jinja_environment().get_template(template).render(values))


def highlight_spans(line: AnnotatedParse) -> Markup:
    """Render the address with a tagged `<mark>` for each span. `renderParse` in `explorer.js` does the same."""
    _, text, spans, unaligned_values, highlighted_indices, style, _ = line.escape_control_characters()

    def render_mark(index: int, tag: str, value: str) -> Markup:
        css_class = style if index in highlighted_indices else ""
        tag = escape_control_characters(tag)
        return Markup(f'<mark data-tag="{escape(tag)}" class="{escape(css_class)}">{escape(value)}</mark>')

    parts, offset = [], 0
    for index, (tag, start, end) in enumerate(spans):
        parts += [text[offset:start], render_mark(index, tag, text[start:end])]
        offset = end
    parts.append(text[offset:])
    parts += [" + " + render_mark(index, *pair) for index, pair in enumerate(unaligned_values, len(spans))]
    return Markup('<span class="address" dir="auto">{}</span>').format(Markup().join(parts))


def html_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Render a table for a check type's section of the page. Every cell is escaped.

    Args:
        header: The heading of each column.
        rows: The cells of each row.

    Returns:
        HTML that the page inserts verbatim, whereas it escapes a plain string.

    Example:
        >>> from pytest_mailwoman.api import html_table
        >>> "&lt;b&gt;" in html_table(["town"], [["<b>"]])
        True
    """
    return render_template("table.html", header=header, rows=rows)


def _build_annotated_parse(
    name: str, text: str, items: SerializedParse, reference: SerializedParse | None = None
) -> AnnotatedParse:
    """Deserialize a parse from a check's details, and highlight the spans that `reference` lacks."""
    parse = deserialize_parse(items)
    highlighted = () if reference is None else subtract_parse(parse, deserialize_parse(reference))
    return AnnotatedParse.from_parse(name, text, parse, highlighted)


def _render_inline_code(text: str) -> Markup:
    """Escape `text`, and render each part in backticks as `<code>`."""
    parts = re.split("`([^`]+)`", escape_control_characters(text))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if index % 2 else part for index, part in enumerate(parts))


def _load_inline_assets(pattern: str) -> tuple[Markup, str]:
    """Return the concatenated files that match `pattern`, and their hash source for the content security policy."""
    paths = (*sorted(_TEMPLATE_DIRECTORY.glob(pattern)), *sorted(_PACKAGE_DIRECTORY.glob(f"*/{pattern}")))
    content = "".join(path.read_text(encoding="utf-8") for path in paths)
    digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
    return Markup(content), f"'sha256-{digest}'"


@cache
def _get_jinja_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_TEMPLATE_DIRECTORY, _PACKAGE_DIRECTORY]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # An unescaped control character in a plain string could reorder the text around it.
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # optimizing costs more than it saves for a page that is rendered once
    )
    (style, style_hash), (script, script_hash) = _load_inline_assets("*.css"), _load_inline_assets("*.js")
    policy = (
        f"default-src 'none'; style-src {style_hash}; script-src {script_hash}; base-uri 'none'; form-action 'none'"
    )
    environment.globals.update(
        style=style,
        script=script,
        policy=policy,
        highlight=highlight_spans,
        href=build_explorer_href,
        line=_build_annotated_parse,
        formatting=formatting,
    )
    environment.filters.update(
        percent=format_percent,
        points=format_points,
        counted=format_count,
        prose=_render_inline_code,
        number="{:,}".format,
    )
    return environment


def format_plot_position(distance: float) -> str:
    """Map `distance` from the centre to a percentage. The square-root scale keeps 0.1 pt visible near the centre."""
    return f"{50 + math.copysign(50 * math.sqrt(min(abs(distance) / INTERVAL_PLOT_LIMIT, 1)), distance):.1f}%"


def compute_threshold_margins(check: CheckResult) -> tuple[float, float, float] | None:
    """Return the lower bound, estimate and upper bound minus the threshold, or None if any is missing."""
    if check.lower is None or check.estimate is None or check.upper is None or check.threshold is None:
        return None
    return check.lower - check.threshold, check.estimate - check.threshold, check.upper - check.threshold


class PlotAxis(NamedTuple):
    low: float
    high: float
    length: int
    is_logarithmic: bool = False

    def to_position(self, value: float) -> float:
        low, high, scaled = map(math.log10 if self.is_logarithmic else float, (self.low, self.high, value))
        return round((scaled - low) / (high - low) * self.length, 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The position and label of each tick, at round values."""
        if self.is_logarithmic:
            powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            values = [digit * 10.0**power for power in powers for digit in (1, 2, 5)[: 1 if len(powers) > 4 else 3]]
            values = values[:: len(values) // 13 + 1]
        else:
            extent = self.high - self.low
            step = 10.0 ** math.floor(math.log10(extent / 6))
            step *= next(factor for factor in (1, 2, 5, 10) if extent / (step * factor) <= 6)
            values = [step * (math.ceil(self.low / step) + index) for index in range(7)]
        return [(self.to_position(value), f"{value:,.8g}") for value in values if self.low <= value <= self.high]
