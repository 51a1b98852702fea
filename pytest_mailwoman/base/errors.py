"""`InputError`, the only exception that is shown to users, and helpers that build its messages."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from os import PathLike
from pathlib import Path

import pytest_mailwoman


class InputError(Exception):
    """A cause and then a remedy for invalid options, spec, data or model. Shown without a traceback; exit code 4."""

    def __init__(self, message: str, path: str | PathLike[str] | None = None, line: int | None = None):
        prefix = f"{path}:{line}: " if path and line else f"{path}: " if path else ""
        super().__init__(prefix + message)


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice closest to `word`, or lists all `choices` if none is close."""
    choice_by_folded = {choice.casefold(): choice for choice in choices}
    if matches := get_close_matches(word.casefold(), choice_by_folded, n=1):
        return f"Did you mean {choice_by_folded[matches[0]]!r}?"
    return f"Choose from: {', '.join(choice_by_folded.values())}."


def is_user_code(filename: str) -> bool:
    """Return whether `filename` is outside this package. Third-party libraries count as user code."""
    return not Path(filename).is_relative_to(Path(pytest_mailwoman.__file__).parent)


@contextmanager
def wrap_user_errors(description: str) -> Iterator[None]:
    """Convert an exception from user code to an `InputError` with its file and line, starting with `description`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise build_user_code_error(description, error) from None


def build_user_code_error(description: str, error: Exception) -> InputError:
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = (frame for frame in frames if is_user_code(frame.filename) and "contextlib" not in frame.filename)
    filename, line = next(((frame.filename, frame.lineno) for frame in user_frames), (None, None))
    return InputError(f"{description}: {error!r}. Correct it.", filename, line)
