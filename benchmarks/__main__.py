"""Run the named benchmarks, or all of them, and print a Markdown table of ratios and targets."""

import importlib
import os
import pkgutil
import sys

import benchmarks
from benchmarks.harness import BenchmarkRatio


def format_number(number: float) -> str:
    return f"{number:,.{0 if number >= 100 or number == int(number) else 2}f}"


def format_table_row(ratio: BenchmarkRatio) -> str:
    quotient = ratio.value / ratio.reference
    if ratio.min_ratio is not None:
        target = f"at least {ratio.min_ratio:g}: {'met' if quotient >= ratio.min_ratio else 'MISSED'}"
    elif ratio.max_ratio is not None:
        target = f"at most {ratio.max_ratio:g}: {'met' if quotient <= ratio.max_ratio else 'MISSED'}"
    else:
        target = ""
    value, reference = format_number(ratio.value), format_number(ratio.reference)
    return f"| {ratio.name} | {value} / {reference} {ratio.unit} | {quotient:.3g} | {target} |"


def main(names: list[str]) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    all_names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name != "__main__"]
    print("| What | Measured | Ratio | Target |\n|---|---|---|---|")
    for name in names or all_names:
        module = importlib.import_module(f"benchmarks.{name}")
        if names or hasattr(module, "measure_ratios"):
            for ratio in module.measure_ratios():
                print(format_table_row(ratio), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
