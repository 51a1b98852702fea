import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from pytest_mailwoman.base import files
from pytest_mailwoman.report.directory import ReportDirectory

WRITER = """
import sys
from pathlib import Path
from pytest_mailwoman.base import files
with files.open_atomic_writer(Path("rows.jsonl")) as stream, files.stage_replacement(Path("v2")) as directory:
    stream.write(b"1 Main St")
    files.write_atomic(directory / "us.jsonl", "1 Main St")
    print(flush=True)
    sys.stdin.read()
"""


def start_writer(directory):
    command = [sys.executable, "-c", WRITER]
    writer = subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    return writer


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_write_removes_staging_paths_of_killed_writer_only(tmp_path):
    (tmp_path / ".notes.partial").touch()
    with start_writer(tmp_path) as running_writer:
        with start_writer(tmp_path) as killed_writer:
            killed_writer.kill()
        assert len(list(tmp_path.glob(".*.*.partial"))) == 4
        files.write_atomic(tmp_path / "other", "")
    assert running_writer.returncode == 0
    assert list_names(tmp_path) == [".notes.partial", "other", "rows.jsonl", "v2"]


def test_acquiring_report_directory_removes_staging_file_without_lock(tmp_path):
    (tmp_path / f".outcomes.jsonl.{'0' * 32}.partial").write_text("1 Main St")
    ReportDirectory(tmp_path).acquire(exclusive=False)
    assert list_names(tmp_path) == []


def test_concurrent_writes_to_one_directory_all_succeed(tmp_path):
    names = [f"{number:03}" for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: files.write_atomic(tmp_path / name, name), names))
    assert list_names(tmp_path) == names
