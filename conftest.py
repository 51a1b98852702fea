"""Test environment: pytester, disabled telemetry, and Hypothesis profiles."""

import os

from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

pytest_plugins = ["pytester"]

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.register_profile("fuzz", settings.get_profile("quick"), max_examples=5_000, derandomize=False)
settings.load_profile("quick")
