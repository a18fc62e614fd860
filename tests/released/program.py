"""Stores runs with the code of release 9e67c40. Today's code imports it too, for the same commands."""

import contextlib
import hashlib
import importlib
import json
import sys
from importlib.resources import files
from pathlib import Path
from unittest import mock

from hydra import compose, initialize_config_module
from safetensors.torch import load_file, save

from conf.runs import flatten, run_folder, settings_of
from conf.validate import to_config
from distill.files import file_digest
from train.step import Trainer

JOB = (
    "runtime.device=cpu data.limit=12 train.max_steps=6 train.log_every=1 select.limit=1 select.evaluations=2 "
    "select.finalists=1 eval.limit=2 eval.max_new_tokens=10 eval.depths=[3] eval.lookup=false"
)
RUNS = {
    "eagle3": "drafter=eagle3 drafter.vocab_size=200",
    "dflash": "drafter=dflash drafter.layers=1 objective=lk",
    "dspark": "drafter=dspark_small drafter.vocab_size=200 objective=dspark eval.min_confidence=0.2",
    "lm": "drafter=lm drafter.vocab_size=200 sampling.temperature=0.8",
}


def job(root, family):
    return [f"target.model={root}/target", f"data.path={root}/prompts.jsonl", *JOB.split(), *RUNS[family].split()]


def draftsmith(name, *arguments):
    with mock.patch.object(sys, "argv", ["draftsmith", *map(str, arguments)]):
        importlib.import_module(f"train.{name}").main()


def configured(*overrides):
    with initialize_config_module("conf", version_base="1.3"):
        return to_config(compose("config", list(overrides)))


def folders():
    """The run folders that some settings give."""
    choices = [
        f"{prefix}={path.name.removesuffix('.yaml')}"
        for prefix in ("drafter", "objective")
        for path in (files("conf") / prefix).iterdir()
    ]
    return {choice: str(run_folder(configured(choice, "seed=3"))) for choice in choices}


def experiments():
    """What a run of each shipped experiment records about its settings."""
    found = {}
    for name in (path.name.removesuffix(".yaml") for path in (files("conf") / "experiment").iterdir()):
        config = configured(f"+experiment={name}", f"run.name={name}")
        found[name] = {"folder": str(run_folder(config)), "settings": settings_of(config), "config": flatten(config)}
    return found


def digest_of(path):
    """Weights count without their metadata, to which a checksum has been added."""
    return hashlib.sha256(save(load_file(path))).hexdigest() if path.suffix == ".safetensors" else file_digest(path)


def exports(root):
    """The hash of each file in each export of the released drafts, or the refusal."""
    found = {}
    for family in RUNS:
        for form in ("native", "gguf", "speculators"):
            try:
                draftsmith("export", f"draft={root}/{family}", f"format={form}", f"run.dir=export-{family}")
            except SystemExit as refusal:
                found[f"{family} {form}"] = refusal.code
                continue
            for path in Path(f"export-{family}", form).iterdir():
                if path.name not in ("README.md", "export.json"):  # These describe the others.
                    found[f"{family} {form} {path.name}"] = digest_of(path)
            if form == "speculators":  # Its nested config has gained two keys that vLLM needs.
                config = json.loads(Path(f"export-{family}", form, "config.json").read_text())
                for key in ("is_causal", "num_aux_hidden_states"):
                    config["transformer_layer_config"].pop(key, None)
                found[f"{family} {form} config.json"] = json.dumps(config, sort_keys=True)
    return found


def stopping(take):
    def step(trainer, number):
        if number == 4:
            raise KeyboardInterrupt
        return take(trainer, number)

    return step


def main(root):
    """Fill `root` with what the release writes."""
    for family in RUNS:
        draftsmith("distill", *job(root, family), f"run.dir={root}/{family}", f"cache.dir={root}/cache")
    with contextlib.chdir(root / "half"), mock.patch.object(Trainer, "step", stopping(Trainer.step)):
        for family in RUNS:
            with contextlib.suppress(SystemExit):
                draftsmith("distill", *job(root, family))
    with contextlib.chdir(root / "work"):
        found = {"folders": folders(), "exports": exports(root)}
    (root / "found.json").write_text(json.dumps(found | {"experiments": experiments(), "code": str(files("distill"))}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
