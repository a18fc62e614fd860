"""Fills a folder with what a release stores. It runs on that release's code, so it uses the names of that code."""

import contextlib
import json
import sys
from importlib.resources import files
from pathlib import Path
from unittest import mock

import commands
from hydra import compose, initialize_config_module

from conf.runs import flatten, run_folder, settings_of
from conf.validate import to_config
from train.step import Trainer


def compose_config(*overrides):
    with initialize_config_module("conf", version_base="1.3"):
        return to_config(compose("config", list(overrides)))


def presets(group):
    return [path.name.removesuffix(".yaml") for path in (files("conf") / group).iterdir()]


def folders():
    """Return the run folder that each drafter and objective gives."""
    choices = [f"{group}={name}" for group in ("drafter", "objective") for name in presets(group)]
    return {choice: str(run_folder(compose_config(choice, "seed=3"))) for choice in choices}


def experiments():
    """Return the run folder of each shipped experiment and drafter, and what its settings.json has of the config."""
    found = {}
    for choice in (f"{group}={name}" for group in ("+experiment", "drafter") for name in presets(group.lstrip("+"))):
        config = compose_config(choice, *([f"run.name={choice.partition('=')[2]}"] if choice[0] == "+" else []))
        found[choice] = {"folder": str(run_folder(config)), "settings": settings_of(config), "config": flatten(config)}
    return found


def train_half(root, family):
    take_step = Trainer.step

    def step(trainer, number):
        if number == 4:
            raise KeyboardInterrupt
        return take_step(trainer, number)

    with mock.patch.object(Trainer, "step", step), contextlib.suppress(SystemExit):
        commands.run("train.distill", *commands.job(root, family))


def main(root):
    for name in ("half", "work"):
        (root / name).mkdir()
    for family in commands.FAMILIES[root.name]:
        whole = [f"run.dir={root}/{family}", f"cache.dir={root}/cache"]
        commands.run("train.distill", *commands.job(root, family), *whole)
        with contextlib.chdir(root / "half"):
            train_half(root, family)
    with contextlib.chdir(root / "work"):
        found = {"folders": folders(), "experiments": experiments(), "exports": commands.export_all(root)}
    (root / "found.json").write_text(json.dumps(found | {"code": str(files("distill"))}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
