"""Runs the manual's examples on a tiny target, and holds its names, defaults and links against the product."""

import itertools
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

import draftsmith
from bench.targets import table
from conf.compose import compose_config
from conf.keys import unset_keys
from tests import stand_in, tiny
from tests.terms import save_adapter, save_byte_model

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
TEXTS = {name: path.read_text() for name, path in PAGES.items()}
USER_TEXT = "\n".join(text for name, text in TEXTS.items() if name != "architecture.md")
MOST_WORDS = 20_000
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = shlex.split(
    "runtime.device=cpu runtime.training_precision=fp32 data.limit=12 train.max_steps=12 select.limit=1 "
    "select.evaluations=1 eval.limit=2 eval.max_new_tokens=12 eval.depths=[3] plan.max_batch=1 serve.concurrency=[1]"
)


def blocks(page, section=""):
    """Return the language and text of each example. Those marked `sh` install or quote something, and are left out."""
    text = TEXTS[page]
    if section:
        text = re.search(rf"(?s)\n#+ {section}\n.*?(?=\n##+ |$)", text)[0]
    return [block for block in re.findall(r"(?s)```(\w+)\n(.*?)```", text) if block[0] != "sh"]


@pytest.fixture
def follow(command, runs, monkeypatch):
    """Does what the examples say: saves the files that they name, and runs their code and their commands."""

    def with_small_sizes(function):
        return lambda *overrides: function(*SMALL, *overrides)

    for name in ("distill", "evaluate", "plan"):
        monkeypatch.setitem(vars(draftsmith), name, with_small_sizes(getattr(draftsmith, name)))
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])  # As in the console script.
    for name in ("prompts.jsonl", "other.jsonl"):
        Path(name).write_text(runs.data.read_text())

    def run(examples):
        variables = {}
        for language, text in examples:
            if named := re.match(r"# (\S+\.(py|yaml))\n", text):
                Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
                Path(named[1]).write_text(text)
            elif language == "python":
                exec(text.replace(MODEL, str(runs.target)), variables)
            else:
                for program, *words in map(shlex.split, text.splitlines()):
                    assert (language, program) == ("bash", "draftsmith")
                    command(*(word.replace(MODEL, str(runs.target)) for word in words), *SMALL)
        return variables

    return run


def test_the_guide(follow, monkeypatch):
    program = Path("bin/llama-server").absolute()
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-S", stand_in.__file__])} --record log "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")
    monkeypatch.setattr("eval.served.bench.QUICK_START", 0.0)
    (_, row), *steps = itertools.takewhile(lambda block: "response_format" not in block[1], blocks("guide.md"))
    tiny.write_rows("requests.jsonl", [json.loads(row.replace("1042", str(number))) for number in range(40)])

    variables = follow(steps)

    assert variables["reply"].output_ids
    assert "llama-server" in Path("export/gguf/README.md").read_text()
    assert tiny.read("served/report.json")["command"] in Path("served/README.md").read_text()


def test_the_guide_to_schemas_and_adapters(follow):
    model = str(save_byte_model(Path("bytes").absolute()))
    (_, row), schemas = blocks("guide.md", "With JSON schemas")
    tiny.write_rows("tickets.jsonl", [json.loads(row.replace("1042", str(number))) for number in range(40)])
    names = "sql", "chat"
    for seed, name in enumerate(names):
        save_adapter(f"loras/{name}", model, seed)
    tiny.write_rows("mixed.jsonl", [{"model": names[number % 2], "question": str(number)} for number in range(40)])

    follow((kind, text.replace(MODEL, model)) for kind, text in (schemas, *blocks("guide.md", "With many adapters")))

    assert all("grammar" in row["terms"] for row in tiny.read("runs/tickets/samples.jsonl"))
    assert {row["name"] for row in tiny.read("runs/shared/report.json")["slices"]["adapter"]} == set(names)


def test_a_run_goes_on_and_is_refreshed(follow, command, runs):
    command("distill", f"target.model={runs.target}", "data.path=prompts.jsonl", "run.dir=runs/support", *SMALL)
    Path("logs").mkdir()
    Path("prompts.jsonl").rename("logs/monday.jsonl")
    follow(blocks("refresh.md"))
    Path("logs/monday.jsonl").rename("prompts.jsonl")
    follow(blocks("training.md", "Going on"))

    assert tiny.read("runs/longer/settings.json")["extends"]["drawn"] == 12 * 8
    assert [line["new_rows"] for line in tiny.read("live/history.jsonl")] == [60]


def test_the_python_functions_return_what_they_store(follow):
    variables = follow(blocks("reference.md", "Python"))

    assert variables["report"] == tiny.read("runs/mine/report.json")
    assert variables["plan"] == tiny.read(next(Path("runs").glob("*-plan-*/plan.json")))
    assert variables["other"]["draft"] == "runs/mine"


def test_an_objective_from_outside_the_package(follow):
    follow(blocks("reference.md", "An objective of your own"))

    assert tiny.read("runs/focal/settings.json")["config"]["objective.gamma"] == 2


def test_a_family_from_outside_the_package(follow, command):
    follow(blocks("reference.md", "A family of your own"))
    command("export", "draft=runs/bigram", "format=native", "run.dir=export")

    plan = tiny.read("runs/bigram-plan/plan.json")
    metrics = tiny.read("runs/bigram/metrics.jsonl")
    assert [row["drafter"] for row in plan["drafts"]] == [
        "bigram",
        "eagle3",
        "dflash",
        "dflash2",
        "dspark",
        "dspine",
        "lm",
    ]
    assert metrics[-2]["train/loss"] < 0.8 * metrics[0]["train/loss"]
    assert metrics[-2]["select/accept_length"] == metrics[-2]["select/predicted_accept_length"]
    for card in (Path("runs/bigram/best/README.md").read_text(), Path("export/native/README.md").read_text()):
        assert "This bigram draft" in card
        assert '{"method": "bigram"' in card
        assert card.count("It cannot serve the bigram family") == 3


@pytest.fixture
def printed_config(command, capsys):
    """Returns the keys and values that `--cfg job` prints."""

    def read(*arguments):
        command("distill", "--cfg", "job", *arguments)
        values = {}
        for name, value in yaml.safe_load(capsys.readouterr().out).items():
            if isinstance(value, dict):
                values |= {f"{name}.{key}": inner for key, inner in value.items()}
            else:
                values[name] = value
        return values

    return read


def test_an_experiment_from_outside_the_package(printed_config):
    [(_, text)] = blocks("reference.md", "Experiments")
    path = Path("my_conf/experiment/support.yaml")
    path.parent.mkdir(parents=True)
    path.write_text(text)

    config = printed_config("--config-dir", "my_conf", "+experiment=support")

    assert config["target.model"] == MODEL
    assert config["drafter.vocab_size"] == 4096


def test_the_manual_has_every_key_and_no_other(printed_config):
    keys = set()
    choices = {"eagle3": "accept", "dflash2": "lk", "dspark": "dpace", "dspine": "kl", "lm": "mix", "mtp": "auto"}
    for drafter, objective in choices.items():
        keys.update(printed_config(f"drafter={drafter}", f"objective={objective}"))
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    prose = re.sub(r"(?s)```python.*?```|-m [\w.]+", "", USER_TEXT)
    mentioned = re.findall(rf"[` '](?:{sections})\.\w+(?=[`=.])", prose)
    files = r".*\.(json|jsonl|py|md|log|gguf)"

    assert keys - set(re.findall(r"`([\w.]+)`", USER_TEXT)) == set()
    assert {word[1:] for word in mentioned if not re.fullmatch(files, word)} - keys == set()


def test_the_reference_gives_the_true_defaults(printed_config):
    config = printed_config()
    documented = {}
    for first, second in re.findall(r"(?m)^\| (`.*?) \| (.*?) ?\|", TEXTS["reference.md"] + TEXTS["refresh.md"]):
        keys = re.findall(r"`([\w.]+)`", first)
        values = second.split(", ")
        if len(keys) == len(values) and all(re.fullmatch(r"true|false|[\d.]+|\[[\d.,]*\]", each) for each in values):
            documented.update(zip(keys, map(yaml.safe_load, values), strict=True))

    assert len(documented) > 40
    assert documented == {key: config[key] for key in documented}


def test_the_reference_says_which_keys_are_derived():
    rows = re.findall(r"(?m)^\| (`.*?) \| (.*)", TEXTS["reference.md"])
    marked = {key for first, rest in rows if "derived" in rest for key in re.findall(r"`([\w.]+)`", first)}
    derived = unset_keys(compose_config([], {}))
    assert derived - marked == {"features.mode"}  # Its default is `auto`.


def test_the_manual_has_every_preset_script_and_finding():
    groups = ("experiment", "target", "data", "drafter", "objective")
    presets = {path.stem for group in groups for path in (ROOT / "conf" / group).glob("[!_]*.yaml")}
    scripts = {f"launch/{path.name}" for path in (ROOT / "launch").glob("*.sbatch")}
    code = "".join(path.read_text() for name in ("distill", "eval", "train") for path in (ROOT / name).rglob("*.py"))
    findings = set(re.findall(r'Finding\(\s*"(\w+)"', code)) - {"warning"}  # Only an upgraded report has that one.

    assert min(len(presets), len(findings)) > 15
    assert (presets | scripts | findings) - set(re.findall(r"[`=]([\w./]+)`", USER_TEXT)) == set()


def test_every_benchmark_that_the_manual_names_exists():
    named = set(re.findall(r"\bbench\.(\w+)", USER_TEXT))
    assert named - {path.stem for path in (ROOT / "bench").iterdir()} == set()


def test_the_table_of_targets_is_the_generated_one():
    assert table() in TEXTS["serving.md"]


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_code_cites_only_pages_that_exist():
    folders = ("bench", "conf", "distill", "draftsmith", "eval", "launch", "tests", "train")
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".yaml", ".sh")]
    cited = {(path, page) for path in files for page in re.findall(r"docs/([\w-]+\.md)", path.read_text())}
    assert {(path, page) for path, page in cited if page not in PAGES} == set()


def test_the_manual_stays_short():
    assert sum(len(text.split()) for text in TEXTS.values()) <= MOST_WORDS
