"""A long-running program as a model (`command:PROGRAM ARG…`), with JSON Lines on standard input and output."""

import os
import re
import shlex
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, cast

import msgspec

from pytest_mailwoman.address.labels import LabelMap
from pytest_mailwoman.address.spans import Parse
from pytest_mailwoman.base import files, limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.base.readers import Record
from pytest_mailwoman.base.redaction import redact_output, redact_text, reject_placeholders
from pytest_mailwoman.parsers.protocol import ParserInput, build_parser_inputs
from pytest_mailwoman.parsers.recorded import read_prediction

COMMAND_PREFIX = "command:"
_OPTION_PATTERN = re.compile(r"#(copies|timeout)=([^#\s]*)")
_OPTION_DEFAULTS = {"copies": 1, "timeout": 60}
_OPTION_MAXIMUMS = {"copies": 64, "timeout": 86_400}
_MAX_STDERR_LINES, _MAX_STDERR_CHARACTERS = 20, 10_000
_EXIT_TIMEOUT_SECONDS = 2
_WATCHDOG_SCRIPT = 'read group_id && [ "$group_id" ] && { read _; kill -s KILL -- "-$group_id"; }'


def split_command_options(name: str) -> tuple[str, dict[str, int]]:
    """Return `name` without its `#copies=N` and `#timeout=SECONDS` options, and their values or defaults."""
    options = dict(_OPTION_DEFAULTS)
    for key, value in _OPTION_PATTERN.findall(name):
        if not (re.fullmatch("[0-9]{1,9}", value) and 1 <= int(value) <= _OPTION_MAXIMUMS[key]):
            raise InputError(f"#{key}={value} is not valid. Use an integer from 1 to {_OPTION_MAXIMUMS[key]:,}.")
        options[key] = int(value)
    return _OPTION_PATTERN.sub("", name), options


class CommandParser:
    cache_key = None  # changes to the program, or to the files that it loads, cannot be detected
    uses_country = True

    def __init__(self, source: str, relative_to: Path, label_map: LabelMap, *, copies: int, timeout: int):
        reject_placeholders(source)
        self._name = redact_text(source, relative_to)
        self._redact_output = partial(redact_output, command=source, relative_to=relative_to.absolute())
        try:
            self.arguments = shlex.split(source.removeprefix(COMMAND_PREFIX))
        except ValueError as error:
            raise InputError(f"{self._name} cannot be split into arguments ({error}). Check its quotes.") from None
        if not self.arguments:
            raise InputError(f"{COMMAND_PREFIX} names no program. Write it as {COMMAND_PREFIX}PROGRAM ARGUMENTS.")
        self._working_directory, self._label_map = relative_to.absolute(), label_map
        self._max_processes, self._timeout = copies, timeout
        self._processes: list[_ParserProcess] = []
        self._lock = threading.Lock()
        weakref.finalize(self, _stop_processes, self._processes, _EXIT_TIMEOUT_SECONDS)

    def parse(self, texts: Sequence[str], countries: Sequence[str] = ()) -> list[Parse]:
        """Distribute `texts` round-robin over the processes, which start on demand. Any error stops them all."""
        inputs = build_parser_inputs(texts, countries)
        process_count = min(self._max_processes, len(inputs))
        with self._lock:
            try:
                while len(self._processes) < process_count:
                    self._processes.append(self._start_process())
                processes = [self._processes[index % process_count] for index in range(len(inputs))]
                for process, (text, country) in zip(processes, inputs, strict=True):
                    process.enqueue_request({"raw": text, "country": country or None})
                return list(map(self._receive_prediction, processes, inputs, strict=True))
            except BaseException:  # a later call must not read this call's pending responses
                _stop_processes(self._processes, 0)
                raise

    def stop_processes(self) -> None:
        """Stop the program's process groups. A later `parse` starts new ones."""
        with self._lock:
            _stop_processes(self._processes, _EXIT_TIMEOUT_SECONDS)

    def _start_process(self) -> _ParserProcess:
        program, *arguments = self.arguments
        try:
            executable = str(files.expand_user(program)) if program[:1] == "~" else program
            return _ParserProcess([executable, *arguments], self._working_directory)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self._name} cannot be started ({getattr(error, 'strerror', error)}). Check the program's name. "
                "No shell is used, so set a variable with `env NAME=VALUE PROGRAM`."
            ) from None

    def _receive_prediction(self, process: _ParserProcess, parser_input: ParserInput) -> Parse:
        """Return the next response as a parse. On failure, kill `process` and raise `InputError` with its stderr."""
        try:
            return self._decode_prediction(process.receive_response(self._timeout), parser_input)
        except Empty:
            reason = (
                f"no response within the timeout of {self._timeout} s. Flush standard output after each line, "
                "or increase #timeout=SECONDS."
            )
        except EOFError:
            reason = f'it {process.describe_exit()} without a response. For an empty parse, it must write "spans": [].'
        except ValueError as error:
            reason = str(error)
        process.stop(0)
        if stderr_tail := process.wait_for_stderr_tail():
            reason += f"\nEnd of its standard error:\n{self._redact_output(stderr_tail)[-_MAX_STDERR_CHARACTERS:]}"
        raise InputError(f"{self._name} on {parser_input.text!r:.200}: {reason}")

    def _decode_prediction(self, line: bytes, parser_input: ParserInput) -> Parse:
        """Decode one response. Raise `ValueError` if it is invalid, or is for another text than `parser_input`."""
        try:
            record = msgspec.json.decode(line, type=Record)
        except ValueError, RecursionError:
            output = self._redact_output(line.decode(errors="replace").strip())
            raise ValueError(
                f"it wrote {output!r:.200}, which is not a JSON object on one "
                f"line of UTF-8, within {limits.MAX_LINE_BYTES:,} bytes. Write other output to standard error."
            ) from None
        try:
            raw, parse = read_prediction(record, self._label_map)
        except ValueError as error:
            raise ValueError(self._redact_output(str(error))) from None
        if raw != parser_input.text:
            raise ValueError(
                f"the response is for {self._redact_output(raw)!r:.200}. Write one response per request, in order, "
                "and copy `raw`."
            )
        return parse


class _Watchdog:
    """A shell that kills a process group on request, or when its input closes because this process has died.

    It needs no signal handler, so it leaves the user's handlers alone, and works in any thread and after SIGKILL.
    """

    def __init__(self) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that it survives a signal to this process's group
        )

    def watch_group(self, group_id: int) -> None:
        cast(IO[bytes], self._shell.stdin).write(b"%d\n" % group_id)

    def kill_group(self) -> None:
        self._shell.communicate(b"\n")  # closing the input is not enough, since a forked child may hold it open


class _ParserProcess:
    """One process of the program. Each pipe has its own thread, so that a full pipe cannot block it."""

    def __init__(self, arguments: Sequence[str], working_directory: Path):
        with ExitStack() as cleanup:
            watchdog = None if sys.platform == "win32" else _Watchdog()
            if watchdog:
                cleanup.callback(watchdog.kill_group)
            self._process = subprocess.Popen(
                arguments,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=working_directory,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                start_new_session=True,  # so that its process group also holds its child processes
            )
            cleanup.callback(self._process.wait)
            cleanup.callback(self._process.kill)
            if watchdog:
                watchdog.watch_group(self._process.pid)
            self._cleanup = cleanup.pop_all()
        self._requests: SimpleQueue[bytes] = SimpleQueue()
        self._responses: SimpleQueue[bytes] = SimpleQueue()
        self._stderr_lines: deque[bytes] = deque(maxlen=_MAX_STDERR_LINES)
        threading.Thread(target=self._write_requests, daemon=True).start()
        threading.Thread(target=self._read_responses, daemon=True).start()
        self._stderr_reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr_reader.start()

    def enqueue_request(self, record: Record) -> None:
        self._requests.put(msgspec.json.encode(record) + b"\n")

    def receive_response(self, timeout: float) -> bytes:
        """Return the next line of output. Raise `Empty` after `timeout` seconds, or `EOFError` at end of output."""
        if line := self._responses.get(timeout=timeout):
            return line.removeprefix(b"\xef\xbb\xbf")
        raise EOFError

    def describe_exit(self) -> str:
        try:
            return f"exited with status {self._process.wait(_EXIT_TIMEOUT_SECONDS)}"
        except subprocess.TimeoutExpired:
            return "closed its output"

    def wait_for_stderr_tail(self) -> str:
        self._stderr_reader.join(_EXIT_TIMEOUT_SECONDS)
        return b"".join(list(self._stderr_lines)).decode(errors="replace").rstrip()

    def enqueue_end_of_input(self) -> None:
        self._requests.put(b"")

    def stop(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the process to exit, then kill its process group."""
        with self._cleanup, suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)

    def _write_requests(self) -> None:
        with suppress(OSError), cast(IO[bytes], self._process.stdin) as stream:
            while line := self._requests.get():
                stream.write(line)
                if self._requests.empty():
                    stream.flush()

    def _read_responses(self) -> None:
        with cast(IO[bytes], self._process.stdout) as stream:
            while line := stream.readline(limits.MAX_LINE_BYTES):
                if line.strip():
                    self._responses.put(line)
        self._responses.put(b"")

    def _read_stderr(self) -> None:
        with cast(IO[bytes], self._process.stderr) as stream:
            while line := stream.readline(limits.MAX_LINE_BYTES):  # a truncated key would not be redacted
                self._stderr_lines.append(line)


def _stop_processes(processes: list[_ParserProcess], timeout: float) -> None:
    """Close each process's input, kill it unless it exits within `timeout` seconds, and empty `processes`."""
    with ExitStack() as cleanup:  # an interrupt while one process exits must not leave the others running
        while processes:
            process = processes.pop()
            cleanup.callback(process.stop, timeout)
            process.enqueue_end_of_input()
