"""docs/ops.md says what the registries hold."""

import runpy
from pathlib import Path

TABLE = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "op_table.py"))


def test_the_page_is_current():
    assert TABLE["PAGE"].read_text(encoding="utf-8") == TABLE["page"](), "run: python scripts/op_table.py"
