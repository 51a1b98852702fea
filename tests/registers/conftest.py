import csv
import itertools
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_mailwoman.collection.loading import load_collection


class DrawOutput(NamedTuple):
    directory: Path
    stdout: str

    @property
    def rows(self):
        return load_collection(self.directory).rows

    @property
    def content(self):
        return {path.name: path.read_bytes() for path in self.directory.iterdir()}


@pytest.fixture
def run_draw(mw_eval, tmp_path):
    """Return a function that runs `mw-eval collection draw` into a new directory."""
    counter = itertools.count()

    def run(*arguments):
        directory = tmp_path / f"drawn{next(counter)}"
        result = mw_eval("collection", "draw", *arguments, "--out", directory)
        assert result.ret == 0, result.err
        return DrawOutput(directory, result.out)

    return run


@pytest.fixture
def write_register(tmp_path):
    """Return a function that writes (number, street, city, region, postcode) records as a CSV file."""

    def write(records, name="register.csv"):
        with (tmp_path / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("number", "street", "city", "region", "postcode"), *records])
        return tmp_path / name

    return write
