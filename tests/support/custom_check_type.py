"""The user-defined check type of `docs/how-to/add-a-check.md`, extracted from that page."""

import re

from tests.support.geography import TOWNS
from tests.support.real_data import REPOSITORY_ROOT

_HOW_TO_MARKDOWN = (REPOSITORY_ROOT / "docs/how-to/add-a-check.md").read_text(encoding="utf-8")
HOW_TO_CODE_BLOCKS = dict(re.findall(r"^```(python|yaml)\n(.*?)^```", _HOW_TO_MARKDOWN, re.MULTILINE | re.DOTALL))


def write_custom_check_type(project, towns=TOWNS):
    (project.path / "conftest.py").write_text(HOW_TO_CODE_BLOCKS["python"], encoding="utf-8")
    (project.path / "towns.txt").write_text("\n".join(towns), encoding="utf-8")
