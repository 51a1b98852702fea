import operator
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from pytest_mailwoman.base import concurrency, files
from pytest_mailwoman.base.concurrency import map_batches, parallel_map
from pytest_mailwoman.base.errors import InputError

pytestmark = pytest.mark.usefixtures("forking")


def wait_until(condition):
    for _ in range(2000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("`condition` was still false after the 20 s timeout")


class AbortError(Exception):
    pass


def run_as_second_item(job, row_count=1):
    return parallel_map(operator.call, [int, job], row_count=row_count)[1]


def abort_when(condition, job):
    """Run `job` in a child, and raise in the parent once `condition` holds."""

    def abort():
        wait_until(condition)
        raise AbortError

    with pytest.raises(AbortError):
        parallel_map(operator.call, [abort, job], row_count=1)


def test_parallel_map_forks_only_for_enough_rows():
    assert run_as_second_item(os.getpid, 1) != os.getpid() == run_as_second_item(os.getpid, 0)


def test_parallel_map_runs_first_item_in_caller():
    assert parallel_map(operator.call, [os.getpid] * 20, row_count=1)[0] == os.getpid()


@pytest.mark.parametrize("is_in_package", [True, False])
def test_parallel_map_does_not_fork_while_another_thread_is_in_package(is_in_package):
    started, done = threading.Event(), threading.Event()

    def wait(*_):
        started.set()
        done.wait()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(*(map_batches, wait, []) if is_in_package else [wait])
        started.wait()
        job_pid = run_as_second_item(os.getpid)
        done.set()
    assert (job_pid == os.getpid()) == is_in_package


def test_parallel_map_uses_child_result_when_sigchld_is_ignored():
    previous_handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert run_as_second_item(os.getpid) != os.getpid()
    finally:
        signal.signal(signal.SIGCHLD, previous_handler)


@pytest.mark.parametrize("is_in_finalizer", [False, True])
def test_child_that_swallows_termination_signal_exits_silently(tmp_path, capfd, is_in_finalizer):
    def swallow_signal(*_):
        with suppress(*[] if is_in_finalizer else [SystemExit]):
            files.write_atomic(tmp_path / "ready", str(os.getpid()))
            time.sleep(60)

    def run_job():
        type("Slow", (), {"__del__": swallow_signal})() if is_in_finalizer else swallow_signal()
        return b"x" * 3_000_000

    abort_when((tmp_path / "ready").exists, run_job)
    with pytest.raises(ChildProcessError):
        os.waitpid(int((tmp_path / "ready").read_text()), os.WNOHANG)
    assert capfd.readouterr() == ("", "")


def test_parallel_map_returns_result_larger_than_pipe_buffer():
    assert run_as_second_item(lambda: b"x" * 3_000_000) == b"x" * 3_000_000


@pytest.mark.parametrize("size", [0, 1, 7, 8, 100])
def test_map_batches_returns_all_batches_in_order(size):
    assert [number for batch in map_batches(list, range(size)) for number in batch] == list(range(size))


def test_map_batches_repeats_batches_of_killed_child(tmp_path):
    parent_pid, marker_path = os.getpid(), tmp_path / "died"

    def sum_batch(batch):
        if os.getpid() != parent_pid:
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        wait_until(marker_path.exists)
        return sum(batch)

    assert sum(map_batches(sum_batch, range(100))) == 4950


def test_parallel_map_raises_child_error_in_caller_without_output(capfd):
    def raise_error():
        raise InputError("no such tag.", "rows.jsonl", 7)

    with pytest.raises(InputError, match=r"rows\.jsonl:7: no such tag"):
        run_as_second_item(raise_error)
    assert capfd.readouterr() == ("", "")


def test_parallel_map_runs_in_caller_when_fork_fails(monkeypatch):
    def fail_fork():
        raise BlockingIOError

    monkeypatch.setattr(concurrency.os, "fork", fail_fork)
    assert run_as_second_item(os.getpid) == os.getpid()


def test_terminated_child_leaves_no_partial_file(tmp_path):
    def write_slowly():
        with files.open_atomic_writer(tmp_path / "outcomes.jsonl"):
            time.sleep(60)

    abort_when(lambda: any(tmp_path.iterdir()), write_slowly)
    assert not any(tmp_path.iterdir())


def test_immediately_terminated_child_never_runs_caller_code(tmp_path):
    for _ in range(20):
        try:
            abort_when(lambda: True, lambda: time.sleep(60))
        finally:
            (tmp_path / str(os.getpid())).touch()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]


def test_child_exits_when_parent_is_killed():
    script = """
import os, time
from pytest_mailwoman.base import concurrency
concurrency.count_usable_cores, parent = lambda: 2, os.getpid()
concurrency.parallel_map(lambda job: job(), [int, lambda: (os.kill(parent, 9), time.sleep(120))], row_count=10**6)
"""
    # This also waits for the child, which inherits the output pipes.
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (process.returncode, process.stderr) == (-signal.SIGKILL, b"")


@pytest.mark.parametrize(("handler", "exit_code"), [("signal.default_int_handler", -2), ("lambda *_: sys.exit(7)", 7)])
def test_interrupt_in_at_fork_callback_is_raised(handler, exit_code):
    script = f"""
import os, signal, sys, threading, time
from pytest_mailwoman.base import concurrency
concurrency.count_usable_cores = lambda: 2
signal.signal(signal.SIGINT, {handler})
threading.Thread(target=time.sleep, args=[60], daemon=True).start()  # receives the signal that the main thread blocks
os.register_at_fork(after_in_parent=lambda: (os.kill(os.getpid(), 2), [time.sleep(0.01) for _ in range(999)]))
concurrency.parallel_map(abs, [0, 0], row_count=10**6)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).returncode == exit_code


def test_reraise_ignored_interrupts_passes_on_other_errors(monkeypatch):
    def fail_in_finalizer(error):
        def raise_error(_):
            raise error

        type("Failing", (), {"__del__": raise_error})()

    ignored = []
    monkeypatch.setattr(sys, "unraisablehook", ignored.append)
    with pytest.raises(KeyboardInterrupt), concurrency.reraise_ignored_interrupts():
        fail_in_finalizer(KeyboardInterrupt)
        fail_in_finalizer(AbortError)
    assert ([item.exc_type for item in ignored], sys.unraisablehook) == ([AbortError], ignored.append)
