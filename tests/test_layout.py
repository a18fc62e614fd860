"""A family is one folder, and an engine is one file."""

import ast
import sys
from pathlib import Path

from distill.drafters import shipped_families

ROOT = Path(__file__).parents[1]


def test_no_code_outside_a_familys_folder_names_it():
    homes = {
        name: Path(sys.modules[recipe.__module__].__file__).parent for name, (recipe, _) in shipped_families().items()
    }
    found = []
    for path in (path for package in ("conf", "distill", "eval", "train") for path in (ROOT / package).rglob("*.py")):
        if path.parent not in [*homes.values(), ROOT / "distill/engines"] and path.name not in (
            "loading.py",
            "scaled.py",
        ):
            for node in ast.walk(ast.parse(path.read_text())):
                words = str(getattr(node, "value", "") if isinstance(node, ast.Constant) else getattr(node, "id", ""))
                found += [
                    (path.name, n) for n in homes if (words == n if n == "lm" else n in words.lower().replace("-", ""))
                ]
    assert found == []
