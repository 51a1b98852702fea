"""Hooks that a project's `conftest.py` can implement."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_mailwoman.evaluation.check import Kind


def pytest_mailwoman_transforms() -> Iterable[object] | None:
    """Return the project's `api.Transform`s, which a spec's `metamorphic:` section can then name."""


def pytest_mailwoman_checks() -> Iterable[Kind] | None:
    """Return the project's check types (`api.Kind`s), each of which adds a section to the spec."""
