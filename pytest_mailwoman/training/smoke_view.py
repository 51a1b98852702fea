"""Render a smoke test as an HTML page, with its rule results and its loss and learning-rate charts."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_mailwoman.base import files
from pytest_mailwoman.report.directory import ensure_overwritable, is_generated_page
from pytest_mailwoman.report.html import PlotAxis, render_template
from pytest_mailwoman.training.smoke import SmokeResult
from pytest_mailwoman.training.smoke_inputs import LossRecord

CHART_WIDTH, CHART_HEIGHT = 720, 220
_MAX_CHART_POINTS = 1_000


class SmokeChart(NamedTuple):
    x_name: str
    y_name: str
    x_axis: PlotAxis
    y_axis: PlotAxis
    points: list[tuple[float, float]]
    flagged_points: list[tuple[float, float]]
    """The points of the steps that a rule result refers to."""


def write_smoke_plot(path: Path, smoke: SmokeResult) -> None:
    ensure_overwritable(path, is_generated_page, "--plot")
    files.write_atomic(path, render_template("training/smoke.html", smoke=smoke, charts=_build_charts(smoke)))


def _build_charts(smoke: SmokeResult) -> list[SmokeChart]:
    records = [record for record in smoke.log.loss_curve if 1e-30 < record.loss < 1e30]
    with_rate = [record for record in records if record.learning_rate is not None]
    flagged_steps = {result.step for result in smoke.rule_results.values()}
    charts = [("learning rate", "loss", with_rate), ("step", "loss", records), ("step", "learning rate", with_rate)]
    return [_build_chart(x_name, y_name, data, flagged_steps) for x_name, y_name, data in charts if data]


def _build_chart(x_name: str, y_name: str, records: Sequence[LossRecord], flagged_steps: set[int | None]) -> SmokeChart:
    """Plot `records`, downsampled to about `_MAX_CHART_POINTS`. Those at `flagged_steps` are always kept."""
    stride = math.ceil(len(records) / _MAX_CHART_POINTS)
    records = [record for index, record in enumerate(records) if index % stride == 0 or record.step in flagged_steps]
    columns = {
        "step": [float(record.step) for record in records],
        "loss": [record.loss for record in records],
        "learning rate": [record.learning_rate or 0.0 for record in records],
    }
    x_axis = _build_axis(x_name, columns[x_name], CHART_WIDTH)
    y_axis = _build_axis(y_name, columns[y_name], CHART_HEIGHT)
    values = zip(columns[x_name], columns[y_name], strict=True)
    points = [(x_axis.to_position(x), y_axis.to_position(y)) for x, y in values]
    flagged_points = [point for point, record in zip(points, records, strict=True) if record.step in flagged_steps]
    return SmokeChart(x_name, y_name, x_axis, y_axis, points, flagged_points)


def _build_axis(name: str, values: list[float], length: int) -> PlotAxis:
    """Return a padded axis that covers `values`: logarithmic for `loss`, and otherwise linear from zero."""
    if name == "loss":
        return PlotAxis(min(values) / 1.6, max(values) * 1.6, length, is_logarithmic=True)
    return PlotAxis(0, max(*values, 1e-12) * 1.05, length)
