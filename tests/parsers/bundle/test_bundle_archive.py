import gzip
import io
import tarfile

import pytest

from pytest_mailwoman.base import limits
from pytest_mailwoman.base.errors import InputError
from pytest_mailwoman.parsers.bundle.sources import read_tarball


def make_header(name, **fields):
    member = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(member, field, value)
    return member.tobuf()


def make_archive(*names):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = 2
            archive.addfile(member, io.BytesIO(b"ok"))
    return stream.getvalue()


@pytest.mark.parametrize("directory", ["", "./", "package/", "runs/7/"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_read_tarball_finds_bundle_files_in_any_single_directory(directory, compress):
    names = [f"{directory}{name}" for name in ("model.onnx", "._model.onnx", "train.log", "docs/README.md")]
    assert read_tarball(compress(make_archive(*names))) == {"model.onnx": b"ok"}


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (make_archive("../model.onnx"), "path outside the archive"),
        (make_archive("/model.onnx"), "path outside the archive"),
        (make_archive("..\\model.onnx"), "path outside the archive"),
        (make_header("model.onnx", type=tarfile.SYMTYPE, linkname="other"), "link or special"),
        (make_header("model.onnx", type=tarfile.LNKTYPE, linkname="other"), "link or special"),
        (make_header("model.onnx", type=tarfile.FIFOTYPE), "link or special"),
        (make_archive("model.onnx", "./model.onnx"), "twice"),
        (make_archive("a/model.onnx", "b/model.onnx"), "Pack one bundle"),
        (b"".join(make_header(f"{index}.txt") for index in range(limits.MAX_ARCHIVE_MEMBERS + 1)), "members"),
        (make_header("notes.txt", size=limits.MAX_BUNDLE_BYTES), "over the limit"),
        (make_header("long", type=tarfile.XHDTYPE, size=limits.MAX_BUNDLE_BYTES), "header is too long|not a valid"),
        (make_header("model.onnx", size=5_000), "is truncated"),
        (gzip.compress(make_archive("model.onnx"))[:-8] + bytes(8), "CRC"),
        (b"plain text", "not a valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_tarball_rejects_unsafe_or_corrupt_archive(archive, message):
    with pytest.raises(InputError, match=message):
        read_tarball(archive)
