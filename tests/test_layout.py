"""A family is one folder, and an engine is one file."""

import ast
import gc
import sys
from pathlib import Path

import distill.engines
from distill.drafters import Traits, shipped_families
from distill.targets import Pretrained
from eval.report.card import write_card

ROOT = Path(__file__).parents[1]
ENGINE = """
from distill.engines.base import Engine

class Mine(Engine):
    name, title = "mine", "My engine"

    def method(self, draft):
        return "small-model" if draft.standalone else None

    def instructions(self, deployment):
        return "bash", f"mine --{self.method(deployment.draft)} {deployment.place}"
"""


def test_no_code_outside_a_familys_folder_names_it():
    homes = {
        name: Path(sys.modules[recipe.__module__].__file__).parent for name, (recipe, _) in shipped_families().items()
    }
    found = []
    for path in (path for package in ("conf", "distill", "eval", "train") for path in (ROOT / package).rglob("*.py")):
        if path.parent not in homes.values():
            for node in ast.walk(ast.parse(path.read_text())):
                words = str(getattr(node, "value", "") if isinstance(node, ast.Constant) else getattr(node, "id", ""))
                found += [
                    (path.name, n) for n in homes if (words == n if n == "lm" else n in words.lower().replace("-", ""))
                ]
    assert found == []


def test_a_new_engine_is_one_more_file(model, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(ENGINE)
    monkeypatch.setattr(distill.engines, "__path__", [*distill.engines.__path__, str(tmp_path)])
    found = distill.engines.engines.__wrapped__()
    try:
        monkeypatch.setattr("eval.report.card.engines", lambda: found)
        for draft, expected in (
            (shipped_families()["lm"][1], "mine --small-model d"),
            (Traits("x"), "family; use lm."),
        ):
            write_card(tmp_path, draft, Pretrained(str(model)), {}, 3, "d")
            assert expected in (tmp_path / "README.md").read_text().partition("### My engine")[2]
    finally:
        del sys.modules["distill.engines.mine"], distill.engines.mine, found["mine"]
        gc.collect()
