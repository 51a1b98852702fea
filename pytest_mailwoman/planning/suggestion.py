"""Suggest thresholds that a collection can establish, from the baseline's scores alone."""

import math
import re
from typing import Any

import numpy as np
import yaml
from scipy.special import ndtri

from pytest_mailwoman.base.arrays import factorize_codes
from pytest_mailwoman.base.yaml import read_yaml
from pytest_mailwoman.collection.rows import Collection, count_rows_and_groups
from pytest_mailwoman.collection.slicing import select_slice
from pytest_mailwoman.gate.power_analysis import BaselineDryRun
from pytest_mailwoman.spec.model import Spec
from pytest_mailwoman.spec.selector import Selector

_FAMILYWISE_MISS_PROBABILITY = 0.05
"""The probability that a model as good as the baseline misses any one of the suggested thresholds."""


class _PlainDumper(yaml.SafeDumper):
    """Writes scalars unquoted, since the spec reader treats them all as strings."""

    yaml_implicit_resolvers = {}


def suggest_spec(
    spec: Spec, collection: Collection, dry_run: BaselineDryRun, discordance_rate: float, alpha: float
) -> str:
    """Return the spec's YAML under a new version, with a `minimum` and `max_loss` for each country and task."""
    document = {key.lower(): value for key, value in read_yaml(spec.path).value.items()}
    countries = list(spec.countries or spec.overall_countries or collection.index.list_values("country"))
    slices = {
        "countries": {country: spec.build_country_selector(country) for country in countries},
        "tasks": {name: spec.build_task_selector(name) for name in spec.tasks},
    }
    z_sampling = -ndtri(_FAMILYWISE_MISS_PROBABILITY / (2 * sum(map(len, slices.values()))))
    z_bound = -ndtri(alpha)
    for key, selectors in slices.items():
        entries = list((document.get(key) or {}).values())
        for index, (name, selector) in enumerate(selectors.items()):
            entry = {entry_key.lower(): item for entry_key, item in (entries[index] or {}).items()} if entries else {}
            tags = spec.tasks[name].tags if key == "tasks" else ()
            entry |= _suggest_thresholds(selector, tags, collection, dry_run, discordance_rate, z_sampling, z_bound)
            selectors[name] = entry  # type: ignore[assignment]
        if selectors:
            document[key] = selectors
    document["version"] = _increment_version(spec.version)
    document.setdefault("confidence", "0.95")
    if spec.overall.improvement is None:
        overall = {"improvement": "0", "reason": "A release must be shown to be better, by however little."}
        document["overall"] = (document.get("overall") or {}) | overall
    heading = (
        "# Thresholds that a model as good as the baseline all but surely meets. Make them your own.\n"
        f"# Save this beside {spec.path.name}, since its paths are relative.\n"
    )
    document = _replace_null_sections(document)
    return heading + yaml.dump(document, Dumper=_PlainDumper, sort_keys=False, allow_unicode=True, width=110)


def _suggest_thresholds(
    selector: Selector,
    tags: tuple[str, ...],
    collection: Collection,
    dry_run: BaselineDryRun,
    discordance_rate: float,
    z_sampling: float,
    z_bound: float,
) -> dict[str, str]:
    """Return one slice's thresholds, with margins for the lower bound and for both samples' noise."""
    rows, measured = select_slice(collection, selector).rows, dry_run.evaluation.score_slice(selector, tags)
    if not rows or not len(measured):
        return {"reason": "There are no rows to suggest a threshold from."}
    weights = np.bincount(factorize_codes(row.group for row in rows)).astype(float)
    if dry_run.evaluation.spec.count_groups_once:
        weights[:] = 1
    weights /= weights.sum()
    effective_size = 1 / float(weights @ weights)
    measured_groups, score = count_rows_and_groups(list(measured.rows)).groups, measured.baseline.mean()
    rate = (score * measured_groups + 2) / (measured_groups + 4)  # a perfect sample does not show a perfect model
    variance, pseudo_group = rate * (1 - rate), 2 * weights.max()
    sampling_error = math.sqrt(variance / effective_size + variance / measured_groups)
    margin = z_bound * math.sqrt(variance / effective_size) + z_sampling * sampling_error
    loss = (z_bound + z_sampling) * math.sqrt(discordance_rate / effective_size) + pseudo_group
    return {
        "minimum": f"{max(math.floor(100 * (rate - margin - pseudo_group)), 0) / 100:g}",
        "max_loss": f"{min(math.ceil(100 * loss), 99) / 100:g}",
        "reason": f"The baseline scores {score:.1%} on {measured_groups:,} groups, and {len(weights):,} groups decide.",
    }


def _increment_version(version: str) -> str:
    """Increment the trailing number of `version`, or append `-2` if it has none."""
    incremented = re.sub(r"\d+$", lambda number: str(int(number[0]) + 1), version)
    return incremented if incremented != version else f"{version}-2"


def _replace_null_sections(value: Any) -> Any:
    """Recursively replace null values with empty mappings, and drop a null `reason`."""
    if isinstance(value, dict):
        return {
            key: {} if item is None else _replace_null_sections(item)
            for key, item in value.items()
            if item is not None or key != "reason"
        }
    return list(map(_replace_null_sections, value)) if isinstance(value, list) else value
