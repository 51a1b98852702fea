import threading
import time
from concurrent.futures import CancelledError

import pytest

from pytest_mailwoman.base.concurrency import open_cancellable_thread_pool, raise_if_cancelled


def test_interrupt_cancels_running_and_pending_jobs():
    started = threading.Event()

    def run_job():
        started.set()
        for _ in range(1_000):
            time.sleep(0.01)
            raise_if_cancelled()

    with pytest.raises(KeyboardInterrupt), open_cancellable_thread_pool(1) as executor:
        running, pending = executor.submit(run_job), executor.submit(run_job)
        started.wait()
        raise KeyboardInterrupt
    assert isinstance(running.exception(), CancelledError) and pending.cancelled()
    with open_cancellable_thread_pool(1) as executor:
        assert executor.submit(raise_if_cancelled).exception() is None
