"""The `mw-eval` entry point. Each command imports its dependencies when it runs, so that `--help` is fast."""

import errno
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import typer

from pytest_mailwoman import __version__
from pytest_mailwoman.base.concurrency import reduce_gc_frequency, reraise_ignored_interrupts
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.text import escape_control_characters
from pytest_mailwoman.cli import collection, diff, geocoding, parse, project, results, training
from pytest_mailwoman.cli.common import EXIT_USAGE_ERROR

_TYPER_EXIT_USAGE_ERROR = 2
_EXIT_INTERRUPTED = 130
_WRITE_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE, errno.EIO)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `mw-eval` and return its exit code. An `InputError` is printed, and gives `EXIT_USAGE_ERROR`."""
    _configure_stdout()
    app = typer.Typer(
        help=f"pytest-mailwoman {__version__}: prepare, explain and verify the release of an address parser. "
        "The gate itself is `pytest --mw-candidate MODEL --mw-spec SPEC`.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for module in (collection, project, results, parse, geocoding, training, diff):
        app.add_typer(module.app)
    try:
        with _wrap_output_errors(), reraise_ignored_interrupts(), reduce_gc_frequency():
            app(arguments, prog_name="mw-eval")
    except InputError as error:
        print("ERROR:", "\n".join(map(escape_control_characters, str(error).split("\n"))), file=sys.stderr)
        return EXIT_USAGE_ERROR
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except SystemExit as exit:
        return EXIT_USAGE_ERROR if exit.code == _TYPER_EXIT_USAGE_ERROR else int(exit.code or 0)
    return 0


def _configure_stdout() -> None:
    """Make standard output accept any address, whatever its encoding, and report every failed write."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
        if sys.stdout is sys.__stdout__ and isinstance(sys.stdout.buffer, io.FileIO):  # `-u` ignores a short write
            sys.stdout = os.fdopen(sys.stdout.fileno(), "w", 1, sys.stdout.encoding, sys.stdout.errors, closefd=False)


@contextmanager
def _wrap_output_errors() -> Iterator[None]:
    """Flush standard output on exit, and convert a full disk or a closed pipe to `InputError`."""
    try:
        try:
            yield
        finally:
            print(end="", flush=True)
    except (OSError, SystemExit) as error:
        cause = error.__context__ if isinstance(error, SystemExit) else error  # Typer exits silently on a closed pipe
        if not isinstance(cause, OSError) or cause.errno not in _WRITE_ERROR_NUMBERS:
            raise
        with suppress(OSError), Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), sys.stdout.fileno())  # or Python's own flush at exit would fail again
        raise InputError(f"the output is incomplete: {cause.strerror}. Check the disk or the pipe.") from None
