"""Detect URLs. This is separate from `http`, so that it imports no HTTP library."""

import os
from pathlib import Path

from pytest_mailwoman.base import files
from pytest_mailwoman.base.redaction import URL_LIKE_PATTERN


def is_service_url(source: str, relative_to: Path) -> bool:
    """Return whether `source` is a URL. One that only resembles a mistyped URL is not, if that path exists."""
    resembles_url = URL_LIKE_PATTERN.match(source.strip()) is not None
    return "://" in source or (resembles_url and not os.path.exists(relative_to / files.expand_user(source)))  # noqa: PTH110
