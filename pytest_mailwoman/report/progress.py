"""Display progress: a bar in a terminal, and otherwise a periodic log line. Short tasks display nothing."""

import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from pytest_mailwoman.base.text import escape_control_characters

if TYPE_CHECKING:
    import rich.progress

_INITIAL_DELAY_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 5.0


class ProgressDisplay:
    def __init__(self, write_line: Callable[[str], object] | None = None):
        self._write_line = write_line or (lambda line: print(line, file=sys.stderr))
        self._next_update_time = time.monotonic() + _INITIAL_DELAY_SECONDS
        self._bar: rich.progress.Progress | None = None
        self._lock = threading.Lock()

    def __call__(self, description: str, completed: int, total: int) -> None:
        """Update the bar, or log a line at most every `_LOG_INTERVAL_SECONDS`, once the initial delay has passed."""
        with self._lock:
            if (now := time.monotonic()) < self._next_update_time:
                return
            if sys.stderr.isatty():
                self._draw_bar(escape_control_characters(description), completed, total)
            else:
                self._next_update_time = now + _LOG_INTERVAL_SECONDS
                self._write_line(escape_control_characters(f"{description}: {completed:,} of {total:,}"))

    def close(self) -> None:
        """Remove the bar, and restore the terminal's cursor."""
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _draw_bar(self, description: str, completed: int, total: int) -> None:
        from rich import console, progress

        if self._bar is None:
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._bar.add_task(description)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=description, completed=completed, total=total)
        if completed >= total:
            self.close()
