import runpy
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_the_list_of_ops_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "list_ops.py"))
    assert (ROOT / "docs" / "ops.md").read_text() == script["page"]() + "\n", script["__doc__"]
