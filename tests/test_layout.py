"""Rules of the code's layout and style that ruff and import-linter cannot check."""

import ast
import sys
from collections import defaultdict
from pathlib import Path

from distill.drafters import shipped_families

ROOT = Path(__file__).parents[1]
PRODUCT = "conf", "distill", "draftsmith", "eval", "train"


def nodes(*packages):
    """Yield each node of the packages' files, with its file's path."""
    for path in (path for package in packages for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(ROOT), node


def test_only_a_familys_folder_and_the_engines_name_it():
    homes = {
        name: Path(sys.modules[recipe.__module__].__file__).parent for name, (recipe, _) in shipped_families().items()
    }
    allowed = [*homes.values(), ROOT / "distill/engines"]
    found = []
    for path, node in nodes("distill", "eval", "train"):
        if (ROOT / path).parent not in allowed and path.name not in ("loading.py", "scaled.py"):
            words = str(node.value if isinstance(node, ast.Constant) else getattr(node, "id", ""))
            plain = words.lower().replace("-", "")
            found += [(path, name) for name in homes if (words == name if name == "lm" else name in plain)]
    assert found == []


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path, node in nodes(*PRODUCT):
        if isinstance(node, ast.ClassDef):
            places[node.name].append(str(path))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_no_line_assigns_several_values_unless_it_swaps_them():
    found = []
    for path, node in nodes(*PRODUCT, "bench", "launch"):
        if (
            isinstance(node, ast.Assign)
            and isinstance(node.targets[0], ast.Tuple)
            and isinstance(node.value, ast.Tuple)
        ):
            targets, values = ({ast.unparse(each) for each in side.elts} for side in (node.targets[0], node.value))
            if targets != values:
                found.append(f"{path}:{node.lineno}")
    assert found == []


def test_no_text_or_list_is_multiplied_by_a_truth_value():
    def is_truth(node):
        is_bool = isinstance(node, ast.Call) and ast.unparse(node.func) in ("bool", "any", "all", "isinstance")
        is_flag = ast.unparse(node).rpartition(".")[2].startswith(("is_", "has_"))
        return is_bool or is_flag or isinstance(node, ast.Compare | ast.BoolOp) or ast.unparse(node).startswith("not ")

    def is_literal(node):
        return isinstance(node, ast.List | ast.Tuple | ast.JoinedStr) or isinstance(getattr(node, "value", 0), str)

    products = [(p, n) for p, n in nodes(*PRODUCT, "bench") if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Mult)]
    assert [f"{path}:{node.lineno}" for path, node in products if is_literal(node.left) and is_truth(node.right)] == []


def test_no_test_patches_a_private_name():
    found = []
    for path, node in nodes("tests"):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("setattr", "patch", "patch.object", "Fault")
        ):
            names = [each.value for each in node.args[:2] if isinstance(getattr(each, "value", 0), str)]
            parts = [part for name in names for part in name.split(".")]
            if any(part.startswith("_") and not part.endswith("__") for part in parts):
                found.append(f"{path}:{node.lineno}")
    assert found == []
