"""Run CPU-bound work in forked processes or cancellable threads, and tune garbage collection for large inputs."""

import ctypes
import gc
import math
import mmap
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

MIN_PARALLEL_ROWS = 15_000
"""With fewer rows, forking costs more time than it saves."""
BATCH_SIZE = 2_048
"""Rows per batch, chosen so that a batch's working set fits in a core's cache."""

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CPU_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
_MAX_PROCESSES = 4  # each child ends up with a copy of the rows that it reads
_CHILD_NICENESS = 4  # if children outnumber the cores, the parent still gets a whole core
_PR_SET_PDEATHSIG = 1  # from Linux's prctl.h
_TERMINATION_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_GC_ALLOCATION_THRESHOLD = 2_000_000
_thread_state = threading.local()


def count_usable_cores() -> int:
    """Return the number of cores available to this process, capped by its container's CPU quota."""
    core_count = os.process_cpu_count() or 1
    for filenames in _CPU_QUOTA_FILES:
        with suppress(OSError, ValueError):  # the file is missing, or the quota is `max`
            quota, period = map(int, " ".join((_CGROUP_ROOT / name).read_text() for name in filenames).split())
            if quota > 0:
                return min(core_count, math.ceil(quota / period))
    return core_count


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T], *, row_count: int) -> list[R]:
    """Apply `function` to each item, in forked processes too if `row_count` >= `MIN_PARALLEL_ROWS`.

    Children inherit the items, so none is pickled. The calling process always handles the first item, so that
    item alone may run user code, change in-memory state or return a value that cannot be pickled. If a child
    fails, the caller repeats its items, and any exception is raised there. No child outlives the call.
    """
    may_fork = row_count >= MIN_PARALLEL_ROWS and sys.platform == "linux"
    process_count = min(count_usable_cores(), _MAX_PROCESSES, len(items)) if may_fork else 1
    if process_count < 2 or _has_other_thread_in_package():
        return [function(item) for item in items]
    with ExitStack() as stack:
        is_claimed = stack.enter_context(mmap.mmap(-1, len(items)))  # a race only computes an item twice

        def claim_and_process_items(first_index: int) -> dict[int, R]:
            results = {first_index: function(items[first_index])}
            for index in range(process_count, len(items)):
                if not is_claimed[index]:
                    is_claimed[index] = True
                    results[index] = function(items[index])
            return results

        children = []
        with suppress(OSError):  # the process limit or the memory limit is reached
            for first_index in range(1, process_count):
                with reraise_ignored_interrupts():  # from an at-fork callback, once the child can be terminated
                    children.append(child := _ChildProcess(partial(claim_and_process_items, first_index)))
                    stack.callback(child.terminate)
        results = claim_and_process_items(0)
        for child in children:
            results |= child.read_results()
    return [results[index] if index in results else function(item) for index, item in enumerate(items)]


def map_batches[T, R](function: Callable[[Sequence[T]], R], rows: Sequence[T]) -> list[R]:
    """Apply `function` to each of `split_batches(rows)`, with `parallel_map`."""
    return parallel_map(function, split_batches(rows), row_count=len(rows))


def split_batches[T](rows: Sequence[T]) -> list[Sequence[T]]:
    """Split `rows` into batches of `BATCH_SIZE`. An empty input gives one empty batch."""
    return [rows[start : start + BATCH_SIZE] for start in range(0, max(len(rows), 1), BATCH_SIZE)]


def _has_other_thread_in_package() -> bool:
    """Return whether another thread is running this package's code. A child would inherit its locks as held."""
    stacks = [frame for thread_id, frame in sys._current_frames().items() if thread_id != threading.get_ident()]
    modules = (frame.f_globals.get("__name__") for stack in stacks for frame, _ in traceback.walk_stack(stack))
    return any(str(name).partition(".")[0] == __name__.partition(".")[0] for name in modules)


class _ChildProcess[R]:
    def __init__(self, job: Callable[[], dict[int, R]]):
        """Fork a child process that runs `job` at once."""
        read_fd, write_fd = os.pipe()
        self._pipe = os.fdopen(read_fd, "rb")
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TERMINATION_SIGNALS)  # until the child has handlers
        try:
            # Python warns of any other thread, such as ONNX Runtime's or another plugin's.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._pid: int | None = os.fork() or _run_child_process(job, read_fd, write_fd)
        finally:
            os.close(write_fd)
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def read_results(self) -> dict[int, R]:
        """Wait for the child, and return its results by item index, or none if it failed."""
        with suppress(EOFError, pickle.UnpicklingError, MemoryError):
            payload = self._pipe.read()
            self._wait_for_exit()
            results: dict[int, R] = pickle.loads(payload)
            return results
        return {}

    def terminate(self) -> None:
        """Close the pipe, send SIGTERM if the child has not been reaped, and wait for it to exit."""
        self._pipe.close()
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGTERM)
        self._wait_for_exit()

    def _wait_for_exit(self) -> None:
        if self._pid:
            with suppress(ChildProcessError):  # the host program reaps its children itself
                os.waitpid(self._pid, 0)
        self._pid = None


def _run_child_process(job: Callable[[], object], read_fd: int, write_fd: int) -> NoReturn:
    """Run `job`, pickle its result to `write_fd` and exit, with no output and none of the parent's cleanup."""
    try:
        with suppress(BaseException):
            os.close(read_fd)  # so that writing fails once the parent closes the pipe
            sys.unraisablehook = lambda _: os._exit(1)  # a finalizer would swallow the handler's SystemExit
            for signal_number in _TERMINATION_SIGNALS:
                signal.signal(signal_number, _handle_termination_signal)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _TERMINATION_SIGNALS)
            os.nice(_CHILD_NICENESS)
            unsent = memoryview(pickle.dumps(job(), pickle.HIGHEST_PROTOCOL))
            while unsent:
                unsent = unsent[os.write(write_fd, unsent) :]
            os._exit(0)
        os._exit(1)
    finally:  # a termination signal arrived just as the job failed
        os._exit(1)


def _handle_termination_signal(*_: object) -> NoReturn:
    """Raise `SystemExit` and ignore further signals, so that the job can remove a partly written file."""
    for signal_number in _TERMINATION_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    raise SystemExit


@contextmanager
def reraise_ignored_interrupts() -> Iterator[None]:
    """On exit, raise a `KeyboardInterrupt` or `SystemExit` that Python ignored in a finalizer or at-fork callback."""
    if threading.current_thread() is not threading.main_thread():  # signal handlers run only in the main thread
        yield
        return
    interrupts: list[BaseException] = []
    previous_hook = sys.unraisablehook

    def record_interrupt(unraisable: sys.UnraisableHookArgs) -> None:
        if isinstance(unraisable.exc_value, KeyboardInterrupt | SystemExit):
            interrupts.append(unraisable.exc_value)
        else:
            previous_hook(unraisable)

    sys.unraisablehook = record_interrupt
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        if interrupts:
            raise interrupts[0]


@contextmanager
def open_cancellable_thread_pool(thread_count: int) -> Iterator[Executor]:
    """Yield a thread pool. On exit, pending jobs are cancelled, and running ones stop at `raise_if_cancelled`."""
    cancelled = threading.Event()
    executor = ThreadPoolExecutor(thread_count, initializer=lambda: setattr(_thread_state, "cancelled", cancelled))
    try:
        yield executor
    finally:
        cancelled.set()
        executor.shutdown(cancel_futures=True)


def raise_if_cancelled() -> None:
    if hasattr(_thread_state, "cancelled") and _thread_state.cancelled.is_set():
        raise CancelledError


@contextmanager
def reduce_gc_frequency() -> Iterator[None]:
    """Raise the cycle collector's threshold, so that it does not repeatedly traverse a large collection's rows."""
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
