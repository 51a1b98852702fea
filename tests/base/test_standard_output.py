import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs `ulimit` and Linux's error messages")


def run_mw_eval(*arguments, stdout, limit="unlimited", unbuffered=""):
    command = ["sh", "-c", f'ulimit -f {limit}; exec "$@"', "sh", sys.executable, "-m", "pytest_mailwoman", *arguments]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"}
    process = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=environment, text=True)
    return process.returncode, process.stderr


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_full_disk_is_one_error_line(project, unbuffered):
    project.write_jsonl("long.jsonl", [{"raw": "Stowe " * 100, "components": {}}])
    with (project.path / "output").open("wb") as stream:
        result = run_mw_eval("parse", "long.jsonl", "long.jsonl", stdout=stream, limit=1, unbuffered=unbuffered)
    assert result == (4, "ERROR: the output is incomplete: File too large. Check the disk or the pipe.\n")


@pytest.mark.parametrize("argument", ["--help", "history"])
def test_closed_pipe_is_one_error_line(argument):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with os.fdopen(write_fd, "wb") as stream:
        result = run_mw_eval(argument, stdout=stream)
    assert result == (4, "ERROR: the output is incomplete: Broken pipe. Check the disk or the pipe.\n")
