"""The commands that a release's code and the present code both run. They use documented names only."""

import hashlib
import importlib
import json
import sys
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file, save

FIRST = "9e67c40"
SECOND = "3d72c70"

_JOB = (
    "runtime.device=cpu data.limit=12 train.max_steps=6 train.log_every=1 select.limit=1 select.evaluations=2 "
    "select.finalists=1 eval.limit=2 eval.max_new_tokens=10 eval.depths=[3] eval.lookup=false"
)
_FAMILIES = {
    "eagle3": "drafter=eagle3 drafter.vocab_size=200",
    "dflash": "drafter=dflash drafter.layers=1 objective=lk",
    "dspark": "drafter=dspark_small drafter.vocab_size=200 objective=dspark eval.min_confidence=0.2",
    "lm": "drafter=lm drafter.vocab_size=200 sampling.temperature=0.8",
    "dflash2": "drafter=dflash2_small drafter.vocab_size=200 drafter.selector_top_k=4",
    "mtp": "drafter=mtp",
}
FAMILIES = {FIRST: ["eagle3", "dflash", "dspark", "lm"], SECOND: list(_FAMILIES)}


def job(root, family):
    """Return the overrides of a family's run. `root` is the release's folder, which is named by its commit."""
    target = root.parent / ("hybrid" if family == "mtp" else "llama")
    overrides = [f"target.model={target}/the target", f"data.path={target}/prompts.jsonl"]
    if root.name != FIRST:
        overrides.append("runtime.training_precision=fp32")  # The default follows a timing.
    return [*overrides, *_JOB.split(), *_FAMILIES[family].split()]


def run(module, *arguments):
    with mock.patch.object(sys, "argv", ["draftsmith", *map(str, arguments)]):
        importlib.import_module(module).main()


def export_all(root):
    """Export the release's drafts in every format. Return the hash of each file, or the refusal."""
    found = {}
    for family in FAMILIES[root.name]:
        for form in ("native", "gguf", "speculators"):
            try:
                run("train.export", f"draft={root}/{family}", f"format={form}", f"run.dir=export-{family}")
            except SystemExit as refusal:
                found[f"{family} {form}"] = refusal.code
                continue
            for path in Path(f"export-{family}", form).iterdir():
                if path.name not in ("README.md", "export.json"):  # These describe the others.
                    found[f"{family} {form} {path.name}"] = hashlib.sha256(_content(path, root.name)).hexdigest()
    return found


def _content(path, release):
    """Return a file's bytes, without what exports have gained since that release."""
    if release == FIRST and path.suffix == ".safetensors":
        return save(load_file(path))  # The checksum is in the metadata.
    if path.match("speculators/config.json"):
        config = json.loads(path.read_text())
        for key in ("is_causal", "num_aux_hidden_states"):
            config["transformer_layer_config"].pop(key, None)
        return json.dumps(config, sort_keys=True).encode()
    return path.read_bytes()
