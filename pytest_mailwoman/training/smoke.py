"""Check whether a short training run (a smoke run) justifies the full run: `mw-eval smoke` and `evidence.smoke`.

The configuration rules require the smoke run to match the full run, since milder settings hide divergence. The loss
rules compare each increase, as a ratio, with the log's noise. An increase beyond the noise fails. A large one within
the noise is insufficient evidence, so noise never produces a pass.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveInt

from pytest_mailwoman.base.text import format_columns, format_count
from pytest_mailwoman.base.yaml import Section
from pytest_mailwoman.collection.rows import Collection
from pytest_mailwoman.evaluation.check import Check, Context, Kind
from pytest_mailwoman.evaluation.context import Evaluation
from pytest_mailwoman.results.check import CheckResult
from pytest_mailwoman.spec.fields import EXEMPT, SpecPath
from pytest_mailwoman.training.smoke_inputs import (
    LossRecord,
    TrainingConfig,
    TrainingLog,
    read_training_config,
    read_training_log,
)

SmokeOutcome = Literal["pass", "fail", "insufficient_evidence"]

_OUTCOMES_BY_SEVERITY: tuple[SmokeOutcome, ...] = ("fail", "insufficient_evidence", "pass")
_OUTCOME_HEADLINES = {
    "pass": "PASS: the smoke justifies the full run",
    "fail": "FAIL: do not start the full run",
    "insufficient_evidence": "INSUFFICIENT EVIDENCE: this smoke cannot justify the full run",
}

_MIN_RECORDS_AFTER_WARMUP, _MIN_STEPS_AFTER_WARMUP = 10, 100
_MIN_PEAK_RATE_RATIO = 0.999  # a learning rate of at least this fraction of the peak has not decayed
_LEARNING_RATE_TOLERANCE = 0.01  # relative, between a logged rate and the config's

_SPIKE_RATIO = 2.0
_MAX_CLIMB_RATIO = 1.5  # in a healthy Mailwoman run, the smoothed loss rises by up to 25%, and a single loss by 70%
_MAX_FINAL_CLIMB_RATIO, _MAX_FINAL_LOSS_RATIO = 1.25, 1.1
_NOISE_STDDEV_COUNT = 5
_SPIKE_WINDOW, _MAX_SMOOTHING_WINDOW = 5, 25
_MEDIAN_SECOND_DIFFERENCE = 0.6745 * math.sqrt(6)  # the median absolute value, for standard normal noise


class RuleResult(NamedTuple):
    outcome: SmokeOutcome
    reason: str
    step: int | None = None
    """The step of the log that `reason` refers to."""

    @property
    def label(self) -> str:
        return self.outcome.removesuffix("_evidence").upper()


make_pass_result = partial(RuleResult, "pass")
make_fail_result = partial(RuleResult, "fail")
make_insufficient_result = partial(RuleResult, "insufficient_evidence")

_MISSING_CONFIG_RESULT = make_insufficient_result("It cannot be checked without the smoke's config.")
_MISSING_CONFIG_PAIR_RESULT = make_insufficient_result(
    "It cannot be checked without both the smoke's config and the full run's."
)
_MISSING_LEARNING_RATES_RESULT = make_insufficient_result(
    "It cannot be checked without an `lr` on every training row of the log."
)


def check_lr_schedule(
    log: TrainingLog, config: TrainingConfig | None, full_config: TrainingConfig | None
) -> RuleResult:
    """Check that the learning rate never decays. The log takes precedence over the config."""
    rates = _get_learning_rates(log)
    for (step, rate), peak in reversed([*zip(rates.items(), accumulate(rates.values(), max), strict=True)]):
        if rate < _MIN_PEAK_RATE_RATIO * peak:
            return make_insufficient_result(
                f"The learning rate decays from {peak:.3g} to {rate:.3g} by step {step:,}, which can hide "
                "divergence. Run the smoke with `lr_schedule: constant`."
            )
    if config and not _has_constant_schedule(log, config, full_config):
        name = config.train.lr_schedule
        cause = f"The config's schedule is {name!r}" if name else "With no `lr_schedule`, the trainer uses cosine"
        return make_insufficient_result(
            f"{cause}, which can hide divergence. Run the smoke with `lr_schedule: constant`."
        )
    return make_pass_result("The learning rate never falls.") if rates else _MISSING_LEARNING_RATES_RESULT


def check_run_length(log: TrainingLog) -> RuleResult:
    """Check that the log has enough records and steps after the warm-up."""
    if not (rates := _get_learning_rates(log)):
        return _MISSING_LEARNING_RATES_RESULT
    peak = max(rates.values())
    peak_step = next(step for step, rate in rates.items() if rate >= _MIN_PEAK_RATE_RATIO * peak)
    record_count, step_count = sum(step >= peak_step for step in rates), max(rates) - peak_step
    length = f"{format_count(record_count, 'reading')} over {format_count(step_count, 'step')} after the warm-up"
    if record_count >= _MIN_RECORDS_AFTER_WARMUP and step_count >= _MIN_STEPS_AFTER_WARMUP:
        return make_pass_result(f"The log has {length}.")
    return make_insufficient_result(
        f"The log has only {length}. It takes {_MIN_RECORDS_AFTER_WARMUP} over {_MIN_STEPS_AFTER_WARMUP}: run longer."
    )


def check_log_matches_config(
    log: TrainingLog, config: TrainingConfig | None, full_config: TrainingConfig | None, max_steps: int | None
) -> RuleResult:
    """Check that the log was written by a run with `config`, and ends at `max_steps`, by default the config's."""
    if config is None:
        return _MISSING_CONFIG_RESULT
    train = config.train
    max_steps = max_steps or train.max_steps
    if not (rates := _get_learning_rates(log)):
        return _MISSING_LEARNING_RATES_RESULT
    if train.logged_learning_rate is None or max_steps is None:
        return make_insufficient_result("The smoke's config needs `train.learning_rate` and `train.max_steps`.")
    last_step = max(rates)
    interval = min((later - earlier for earlier, later in pairwise(rates)), default=last_step)
    final_step = max_steps - 1 if 0 in rates else max_steps  # a trainer may count steps from zero
    if not final_step - interval < last_step <= max_steps:
        return make_insufficient_result(
            f"The log ends at step {last_step:,}, not {max_steps:,}. Let the run finish. If it was meant to end "
            "at another step, give that step in `--max-steps` or `evidence.smoke.max_steps`."
        )
    is_constant = _has_constant_schedule(log, config, full_config)
    if mismatch := _find_config_mismatch(log, config, train.logged_learning_rate, is_constant):
        return make_insufficient_result(f"{mismatch}. Give the config that the smoke ran with.")
    return make_pass_result(f"The log covers all {max_steps:,} steps, and fits the config's learning rate.")


def check_learning_rates(config: TrainingConfig | None, full_config: TrainingConfig | None) -> RuleResult:
    """Check that the smoke run trains every weight that the full run does, at no lower a learning rate."""
    if not (config and full_config):
        return _MISSING_CONFIG_PAIR_RESULT
    smoke_rates, full_rates = config.train.learning_rates, full_config.train.learning_rates
    if not (smoke_rates and full_rates):
        return make_insufficient_result("Both configs need `train.learning_rate`.")
    for name, full_rate in full_rates.items():
        if smoke_rates[name] < full_rate:
            return make_insufficient_result(
                f"The smoke's {name} is {smoke_rates[name]:g}, under the full run's {full_rate:g}. Raise it."
            )
    if not all(map(config.train.is_trainable, full_config.train.trainable_only_prefixes or [""])):
        return make_insufficient_result(
            "The smoke freezes weights that the full run trains. Match its `trainable_only_prefixes`."
        )
    base = "learning rate"
    sentences = (
        f"The smoke's {name} is {smoke_rates[name]:g}, and the full run's {full_rates[name]:g}."
        for name in smoke_rates
        if name == base or (smoke_rates[name], full_rates[name]) != (smoke_rates[base], full_rates[base])
    )
    return make_pass_result(" ".join(sentences))


def check_batch_sizes_match(config: TrainingConfig | None, full_config: TrainingConfig | None) -> RuleResult:
    if not (config and full_config):
        return _MISSING_CONFIG_PAIR_RESULT
    smoke_size, full_size = config.train.effective_batch_size, full_config.train.effective_batch_size
    if smoke_size is None or full_size is None:
        return make_insufficient_result("Both configs need `train.batch_size`.")
    if smoke_size != full_size:
        return make_insufficient_result(
            f"The smoke's effective batch size is {smoke_size:,} and the full run's {full_size:,}. "
            "Make `batch_size` times `grad_accum_steps` the same."
        )
    return make_pass_result(f"Both runs have an effective batch size of {smoke_size:,}.")


def check_source_sampling(
    log: TrainingLog, config: TrainingConfig | None, full_config: TrainingConfig | None
) -> RuleResult:
    """Check that the smoke run weights every source that the full run does, and sampled each weighted source."""
    if config is None:
        return _MISSING_CONFIG_RESULT
    unsampled = [source for source in config.weighted_sources if not log.is_sampled_by_source.get(source)]
    if log.is_sampled_by_source and unsampled:
        return make_fail_result(f"Weighted, but never sampled: {', '.join(sorted(unsampled))}.")
    if full_config and (omitted := full_config.weighted_sources - config.weighted_sources):
        return make_insufficient_result(
            f"Weighted in the full run only: {', '.join(sorted(omitted))}. Add them to the smoke."
        )
    if not config.weighted_sources:
        return make_pass_result("The config weights no source.")
    if not log.is_sampled_by_source:
        return make_pass_result("It does not apply: the log has no `rows.<source>` columns to count the sampling.")
    return make_pass_result(f"Every weighted source was sampled ({len(config.weighted_sources)} in all).")


def _get_learning_rates(log: TrainingLog) -> dict[int, float]:
    """Return the learning rates by ascending step, or an empty dict if any record has none."""
    curve = log.loss_curve
    rates = {record.step: record.learning_rate for record in curve if record.learning_rate is not None}
    return rates if len(rates) == len(curve) else {}


def _is_shortened_run(log: TrainingLog, config: TrainingConfig, full_config: TrainingConfig | None) -> bool:
    """Return whether `config` has the full run's length, but the log ends earlier."""
    max_steps = config.train.max_steps
    if full_config is None or max_steps is None or max_steps != full_config.train.max_steps:
        return False
    return max(_get_learning_rates(log), default=max_steps) < max_steps


def _has_constant_schedule(log: TrainingLog, config: TrainingConfig, full_config: TrainingConfig | None) -> bool:
    """Return whether the schedule is constant. `--smoke-mode` overrides the config's, so a shortened run counts."""
    return config.train.lr_schedule == "constant" or _is_shortened_run(log, config, full_config)


def _find_config_mismatch(
    log: TrainingLog, config: TrainingConfig, expected_rate: float, is_constant: bool
) -> str | None:
    """Describe the first learning rate or batch size in `log` that contradicts `config`, or return None."""
    train, rates = config.train, _get_learning_rates(log)
    last_step = max(rates)
    for step, rate in rates.items():
        is_after_warmup = step == last_step or (train.warmup_steps is not None and step > train.warmup_steps)
        min_rate = expected_rate if is_after_warmup and is_constant else 0
        if not min_rate * (1 - _LEARNING_RATE_TOLERANCE) <= rate <= expected_rate * (1 + _LEARNING_RATE_TOLERANCE):
            return f"The learning rate at step {step:,} is {rate:.3g}, and the config's {expected_rate:.3g}"
    rows_per_step = {record.sampled_row_count / record.step for record in log.loss_curve if record.step}
    batch_size = train.effective_batch_size
    if len(rows_per_step) == 1 and batch_size and (row_count := rows_per_step.pop()) not in (0, batch_size):
        return f"The log counts {row_count:g} rows a step, and the config {batch_size:,}"
    return None


class _CurvePoint(NamedTuple):
    step: int
    loss: float
    preceding_median: float
    """The median of the `_SPIKE_WINDOW` losses before this one."""
    smoothed_loss: float
    """The median of a window of losses that ends at this one. The window grows with the log's length."""
    min_smoothed_loss: float
    """The minimum of `smoothed_loss` up to this point."""

    @property
    def climb_ratio(self) -> float:
        return self.smoothed_loss / self.min_smoothed_loss


def check_finite_loss(log: TrainingLog) -> RuleResult:
    """Fail on a NaN or infinite training or validation loss. A blank or absent loss is insufficient evidence."""
    for name, records in (("training", log.training), ("validation", log.validation)):
        for step, loss, *_ in records:
            if not math.isfinite(loss):
                return make_fail_result(f"The {name} loss is {loss} at step {step:,}.", step)
    if log.blank_loss_steps:
        step = log.blank_loss_steps[0]
        return make_insufficient_result(f"Step {step:,} has no loss, which may stand for NaN.", step)
    if not log.training:
        return make_insufficient_result("The log has no training loss.")
    return make_pass_result("Every loss is a finite number.")


def check_loss_curve(log: TrainingLog) -> dict[str, RuleResult]:
    """Apply the rules `spike` and `climb`. Validation loss is ignored, since it rises early in healthy runs."""
    records = [record for record in log.training if math.isfinite(record.loss)]
    if len(records) < 3 or min(record.loss for record in records) <= 0:
        result = make_insufficient_result("It takes three or more losses, all above zero.")
        return {"spike": result, "climb": result}
    window = min(math.isqrt(len(records)), _MAX_SMOOTHING_WINDOW)
    points, noise_ratio = list(_iter_curve_points(records, window)), _estimate_noise_ratio(records)
    smoothed_noise_ratio = noise_ratio ** math.sqrt(_SPIKE_WINDOW / max(window, _SPIKE_WINDOW))
    return {
        "spike": _check_loss_spike(points, noise_ratio),
        "climb": _check_loss_climb(points, noise_ratio, smoothed_noise_ratio),
    }


def _iter_curve_points(records: list[LossRecord], window: int) -> Iterator[_CurvePoint]:
    """Yield each record's statistics over its predecessors, including for steps that a resumed run repeats."""
    curve: list[_CurvePoint] = []
    for step, loss, *_ in records:
        while curve and curve[-1].step >= step:
            curve.pop()
        recent_losses = [point.loss for point in curve[-_MAX_SMOOTHING_WINDOW:]]
        smoothed = median([*recent_losses, loss][-window:])
        minimum = min(curve[-1].min_smoothed_loss, smoothed) if curve else smoothed
        curve.append(_CurvePoint(step, loss, median(recent_losses[-_SPIKE_WINDOW:] or [loss]), smoothed, minimum))
        yield curve[-1]


def _estimate_noise_ratio(records: list[LossRecord]) -> float:
    """Return an upper bound on the loss ratio that noise alone produces.

    Second differences remove the trend, and their median ignores spikes.
    """
    log_losses = [math.log(record.loss) for record in records]
    triples = zip(log_losses, log_losses[1:], log_losses[2:], strict=False)
    differences = (abs(previous - 2 * current + following) for previous, current, following in triples)
    return math.exp(min(_NOISE_STDDEV_COUNT * median(differences) / _MEDIAN_SECOND_DIFFERENCE, math.log(10)))


def _check_loss_spike(points: list[_CurvePoint], noise_ratio: float) -> RuleResult:
    """Check that no loss reaches `_SPIKE_RATIO` times the median before it. Fail only above `noise_ratio`."""
    worst = max(points, key=lambda point: point.loss / point.preceding_median)
    ratio = worst.loss / worst.preceding_median
    if ratio < _SPIKE_RATIO:
        return make_pass_result(f"No loss is over {ratio:.2f} times those just before it.")
    description = f"The loss jumps from {worst.preceding_median:.3g} to {worst.loss:.3g} at step {worst.step:,}"
    return _classify_loss_increase(description, ratio > noise_ratio, worst.step)


def _check_loss_climb(points: list[_CurvePoint], noise_ratio: float, smoothed_noise_ratio: float) -> RuleResult:
    """Check for a sustained increase. The last point has a stricter limit, since no recovery can follow it."""
    worst, last = max(points, key=lambda point: point.climb_ratio), points[-1]
    for point, max_ratio in ((worst, _MAX_CLIMB_RATIO), (last, _MAX_FINAL_CLIMB_RATIO)):
        if point.climb_ratio > max_ratio:
            losses = f"from {point.min_smoothed_loss:.3g} to {point.smoothed_loss:.3g}"
            description = f"The smoothed loss climbs {losses} by step {point.step:,}"
            return _classify_loss_increase(description, point.climb_ratio > smoothed_noise_ratio, point.step)
    if last.loss > max(_MAX_FINAL_LOSS_RATIO, noise_ratio) * last.min_smoothed_loss:
        description = f"The loss ends at {last.loss:.3g}, up from {last.min_smoothed_loss:.3g}"
        return make_insufficient_result(f"{description}. Run longer to see where it goes.", last.step)
    return make_pass_result(f"The smoothed loss is never over {worst.climb_ratio:.2f} times its lowest so far.")


def _classify_loss_increase(description: str, exceeds_noise: bool, step: int) -> RuleResult:
    if exceeds_noise:
        return make_fail_result(f"{description}.", step)
    return make_insufficient_result(f"{description}, in a log too noisy to judge. Log the mean of more steps.", step)


@dataclass(frozen=True)
class SmokeResult:
    log: TrainingLog
    rule_results: dict[str, RuleResult]
    """Keyed by rule name. The configuration rules come first, since the loss rules mean little without them."""
    input_hashes: dict[str, str]

    @property
    def outcome(self) -> SmokeOutcome:
        """The most severe outcome. A failure under milder settings than the full run's is still a failure."""
        return min((result.outcome for result in self.rule_results.values()), key=_OUTCOMES_BY_SEVERITY.index)

    @property
    def blocking_results(self) -> dict[str, RuleResult]:
        """The results of the rules that have the overall outcome, unless that is a pass."""
        outcome = self.outcome
        return {name: result for name, result in self.rule_results.items() if result.outcome == outcome != "pass"}

    @property
    def headline(self) -> str:
        rule_names = f" ({', '.join(self.blocking_results)})" if self.blocking_results else ""
        return _OUTCOME_HEADLINES[self.outcome] + rule_names

    def format_lines(self) -> list[str]:
        return format_columns([[result.label, name, result.reason] for name, result in self.rule_results.items()])

    def to_dict(self) -> dict[str, Any]:
        rules = {name: result._asdict() for name, result in self.rule_results.items()}
        return {"outcome": self.outcome, "rules": rules, "sha256": self.input_hashes}


def evaluate_smoke(
    log_path: Path, config_path: Path | None, full_config_path: Path | None, max_steps: int | None = None
) -> SmokeResult:
    """Read the log and the configs, and apply every rule. Rules that need a missing config cannot pass."""
    log = read_training_log(log_path)
    config, full_config = (read_training_config(path) if path else None for path in (config_path, full_config_path))
    results = {
        "schedule": check_lr_schedule(log, config, full_config),
        "rate": check_learning_rates(config, full_config),
        "batch": check_batch_sizes_match(config, full_config),
        "agreement": check_log_matches_config(log, config, full_config, max_steps),
        "length": check_run_length(log),
        "sources": check_source_sampling(log, config, full_config),
        "finite": check_finite_loss(log),
        **check_loss_curve(log),
    }
    configs = {"config": config, "full_config": full_config}
    config_hashes = {name: parsed.sha256 for name, parsed in configs.items() if parsed}
    return SmokeResult(log, results, {"log": log.sha256, **config_hashes})


class SmokeSection(Section):
    log: Annotated[SpecPath, EXEMPT]
    config: Annotated[SpecPath | None, EXEMPT] = None
    full_config: Annotated[SpecPath | None, EXEMPT] = None
    max_steps: Annotated[PositiveInt | None, EXEMPT] = None
    """The step at which the smoke was meant to end. By default, the `train.max_steps` of `config`."""


@dataclass(frozen=True, kw_only=True)
class SmokeCheck(Check):
    is_precondition = True
    section: SmokeSection

    def find_unmet_precondition(self, collection: Collection) -> str | None:
        if self.section.log.exists():
            return None
        return f"There is no log at {self.section.log}. Run the smoke, or correct `evidence.smoke.log`."

    def measure(self, evaluation: Evaluation) -> CheckResult:
        smoke = evaluate_smoke(self.section.log, self.section.config, self.section.full_config, self.section.max_steps)
        result = self.build_result(smoke.outcome)
        if smoke.blocking_results:
            name, rule_result = next(iter(smoke.blocking_results.items()))
            reason = f"Rule `{name}`: {rule_result.reason}"
            result = self.build_result(smoke.outcome, reason, lines=tuple(smoke.format_lines()))
        return result.with_details(smoke.to_dict())


def plan_checks(section: SmokeSection, context: Context) -> Iterator[SmokeCheck]:
    yield SmokeCheck(id="evidence::smoke", role="condition", section=section)


def pytest_mailwoman_checks() -> list[Kind]:
    section = Annotated[SmokeSection, Field(description="A short training run that must pass `mw-eval smoke`.")]
    return [Kind("evidence.smoke", plan_checks, section)]
