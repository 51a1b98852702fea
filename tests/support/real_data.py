"""Locate third-party data, the published model and external programs.

These are never committed, and a test is skipped if one is missing.
"""

import os
import shutil
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = Path(os.environ.get("MW_TEST_DATA", REPOSITORY_ROOT.parent / "shared" / "data"))
WEIGHTS_DIRECTORY = os.environ.get("MW_TEST_WEIGHTS")
PUBLISHED_LOCALES = ("en-us", "fr-fr", "en-gb", "de-de", "en-in", "es-es", "it-it", "en-au", "en-nz")


def skip_unavailable(reason):
    """Skip the test, or fail it if `MW_TEST_REQUIRE_REAL` is set, as it is in CI."""
    (pytest.fail if os.environ.get("MW_TEST_REQUIRE_REAL") else pytest.skip)(reason)


def require_data(name):
    if not (DATA_DIRECTORY / name).exists():
        skip_unavailable(f"{name} is not in the MW_TEST_DATA directory")
    return DATA_DIRECTORY / name


def require_weights(locale="en-us"):
    """Return the directory of the unpacked published bundle for `locale`."""
    if not WEIGHTS_DIRECTORY or not Path(WEIGHTS_DIRECTORY, locale).is_dir():
        skip_unavailable(f"the published {locale} bundle is not in the MW_TEST_WEIGHTS directory")
    return Path(WEIGHTS_DIRECTORY, locale)


def install_published_bundles(directory, base=None):
    """Link the nine published packages into `directory` in npm's layout. `base` replaces the `en-us` package."""
    scope = Path(directory, "node_modules", "@mailwoman")
    scope.mkdir(parents=True)
    for locale in PUBLISHED_LOCALES:
        source = base if base and locale == "en-us" else require_weights(locale)
        (scope / f"neural-weights-{locale}").symlink_to(Path(source).absolute())
    return Path(directory)


def require_program(name):
    return shutil.which(name) or skip_unavailable(f"{name} is not installed")
