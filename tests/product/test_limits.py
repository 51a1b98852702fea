"""Input over a documented limit is rejected, in a process with too little memory to parse it."""

import subprocess
import sys
import tarfile

import pytest

from pytest_mailwoman.base import limits
from tests.support.project import make_address

resource = pytest.importorskip("resource")
MEMORY_LIMIT_BYTES = 700 * limits.MIB


def write_sparse_file(path, size):
    with path.open("wb") as stream:
        stream.truncate(size)


def write_oversized_archive(project):
    member = tarfile.TarInfo("package/model.onnx")
    member.size = 50 * limits.MAX_BUNDLE_BYTES
    with tarfile.open(project.path / "new.tgz", "w:gz") as archive:
        archive.fileobj.write(member.tobuf() + bytes(limits.MIB))
    project.candidate = "new.tgz"


@pytest.mark.parametrize(
    "write_input",
    [
        pytest.param(
            lambda project: project.write_jsonl(
                "rows.jsonl", [make_address(1) | {"raw": "1 " * limits.MAX_ADDRESS_CHARACTERS}]
            ),
            id="address",
        ),
        pytest.param(
            lambda project: (project.path / "rows.jsonl").write_text('{"raw":"1"}\n' * (limits.MAX_ROWS + 1)), id="rows"
        ),
        pytest.param(
            lambda project: write_sparse_file(project.path / "rows.jsonl", limits.MAX_DATA_FILE_BYTES + 1), id="file"
        ),
        pytest.param(lambda project: write_sparse_file(project.path / "spec.yaml", 10 * MEMORY_LIMIT_BYTES), id="spec"),
        pytest.param(lambda project: project.write_spec(name="[" * 50 + "]" * 50), id="nesting"),
        pytest.param(write_oversized_archive, id="archive"),
    ],
)
def test_oversized_input_is_rejected_within_memory_limit(project, write_input):
    write_input(project)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", f"--mw-candidate={project.candidate}", "--mw-spec=spec.yaml"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 4
    assert "limit" in result.stderr.rpartition("/")[2] and "Traceback" not in result.stdout + result.stderr
