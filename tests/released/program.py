"""A user's program, written for release 9e67c40. The tests run it on that release's code and on today's.

It must use only the paths, names and arguments of that release.
"""

import contextlib
import dataclasses
import hashlib
import importlib
import inspect
import json
import pkgutil
import sys
from importlib.resources import files
from pathlib import Path
from unittest import mock

import torch
from hydra import compose, initialize_config_module
from safetensors.torch import load_file, save

from conf import ranks
from conf.runs import flatten, open_measurement, open_run, require_same_settings, run_folder, settings_of
from conf.validate import to_config
from distill.batch import Batch, Document
from distill.drafters.eagle3 import Eagle3, Eagle3Recipe
from distill.drafters.loading import load_draft
from distill.drafters.saved import Traits, planned_traits, saved_traits
from distill.errors import UserError
from distill.files import file_digest
from distill.runtime.unrolled import UnrolledAttention
from eval.budget import run_budget, training_cost
from eval.costs import round_costs
from eval.inputs import load_bench, open_target, read_data, read_section, read_test_data, renderer_of
from eval.plan import make_plan, preflight, typical
from eval.report import build_report
from eval.run import drafts_of, report_on, with_target_of
from eval.select import Race
from eval.serving import commands
from eval.serving.limits import FAMILIES, limits, require_servable
from train import cli
from train.corpus import build_corpus, logged_documents, restored_corpus
from train.formats.card import write_card
from train.formats.gguf_file import write_gguf
from train.formats.gguf_models import Model
from train.prepare import check_inputs, check_target, record_data
from train.sealed import damage, seal
from train.snapshot import inputs_key, keep_data, kept_data
from train.step import Trainer, build_trainer
from train.tracker import Tracker
from train.wandb_run import WandbRun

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


def draftsmith(*arguments):
    with mock.patch.object(sys, "argv", ["draftsmith", *map(str, arguments)]):
        cli.main()


def configured(*overrides):
    with initialize_config_module("conf", version_base="1.3"):
        return to_config(compose("config", list(overrides)))


def parameters(function):
    """Each as its name, its kind, and whether it may be left out."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, p.default is not p.empty] for p in found]


def surface():
    """Every public function, class, method, field and constant, with its parameters if it can be called."""
    found = {}
    for package in ("conf", "distill", "eval", "train"):
        paths = importlib.import_module(package).__path__
        for name in (package, *(module.name for module in pkgutil.walk_packages(paths, f"{package}."))):
            module = importlib.import_module(name)
            source = "\n" + inspect.getsource(module)
            found[name] = None
            for key, value in vars(module).items():
                is_defined = any(f"\n{lead}{key}{end}" in source for lead in ("", "def ", "class ") for end in " (:,")
                if key.startswith("_") or key == "log" or not (is_defined or f", {key} = " in source):
                    continue
                found[f"{name}:{key}"] = parameters(value) if callable(value) else None
                for member in vars(value) if inspect.isclass(value) and value.__module__ == name else ():
                    if not member.startswith("_") or member == "__call__":
                        found[f"{name}:{key}.{member}"] = parameters(getattr(value, member))
    return found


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
                is_card = path.name == "README.md"
                content = path.read_text().replace(str(Path.cwd()), "") if is_card else digest_of(path)
                found[f"{family} {form} {path.name}"] = content
    return found


class Counting(Eagle3):
    """A user's family, which overrides a method under its released name."""

    def tuned(self):
        self.calls = getattr(self, "calls", 0) + 1
        return super().tuned()


@dataclasses.dataclass
class CountingRecipe(Eagle3Recipe):
    def new(self, target, corpus):
        self.made = super().new(target, corpus)
        self.made.__class__ = Counting
        return self.made


def library(root):
    """The results of calls into the library, where they do not depend on timing."""
    config, draft = configured(*job(root, "eagle3"), "run.dir=library", "plan.max_batch=1"), f"{root}/eagle3/best"
    ranks.join(config=config)
    source, data = check_inputs(config=config)
    assert source == open_target(config=config) == check_target(config=config)
    bench, training = load_bench(config=config, source=source), data.splits.training
    target, found = bench.target, {"summary": data.summary, "key": inputs_key(config=config, target=source)}
    found["read"] = [
        read_data(config=config, target=source).key,
        read_test_data(config=config, target=source).key,
        read_section(config=config, target=source, section="data").counts(),
        renderer_of(config=config, target=source).key,
    ]
    with open_run(config=config) as folder:
        found["settings"] = record_data(config=config, data=data, folder=folder)
        require_same_settings(folder=folder, settings=settings_of(config))
        keep_data(folder=folder, data=data, inputs="key")
        found["kept"] = kept_data(config=config, inputs="key").key
        with Tracker(config=config, folder=folder) as tracker:
            tracker.log(1, {"a": 2})
        WandbRun(config=config, folder=folder).start()

    corpus = build_corpus(config=config, target=target, conversations=training, held_out=data.splits.held_out)
    found["corpus"] = [
        corpus.key,
        restored_corpus(config=config, target=target, documents=corpus.documents, key="k").key,
    ]
    found["logged"] = list(logged_documents(config=config, target=source, turns=[]))
    found["loss"] = build_trainer(config=config, target=target, corpus=corpus).step(0)["train/loss"]

    tokens = torch.tensor([[1, 70, 71]])
    found["logits"] = target.logits(target.read(target.caches.lend(tokens), tokens, [0]).final).sum().item()
    batch = Batch.pack([Document((1, 70), (71, 72, 73))], "cpu")
    found["reach"] = dataclasses.replace(batch, reach=batch.reach + 1).reach.tolist()
    found["sees"] = UnrolledAttention(batch, 1, 0, reach=1).sees(torch.tensor(1), torch.arange(4)).tolist()
    seal(Path("sealed"), {"a": tokens}, {}, version=1)
    found["sealed"] = [damage(Path("sealed"), 1), target.agreed(3)]

    loaded, test = load_draft(draft, target), data.splits.test
    found["rounds"] = [run.rounds for run in bench.count(arm=bench.arm(loaded, 3), prompts=test, label="")]
    race = Race.run(bench, {draft: loaded}, [3], test, "")
    found["accept_length"] = build_report(bench=bench, race=race)["accept_length"]
    measuring = dataclasses.replace(config, draft=draft, run=dataclasses.replace(config.run, dir="measured"))
    with open_measurement(config=measuring, job="eval", summary=data.summary) as folder:
        found["report"] = report_on(measuring, bench, drafts_of(config=measuring), [3], [0], test, folder, own=1)["own"]
    found["target"] = with_target_of(drafts=[draft], config=configured()).target.model

    recipe, document = CountingRecipe(), typical(corpus.documents, 6)
    preflight(config=dataclasses.replace(config, drafter=recipe), bench=bench, conversations=training)
    found["overridden"] = recipe.made.calls
    step, costs = training_cost(config, target, [document]), round_costs(bench, loaded, [3], document, 1)
    found["disk"] = run_budget(config, target, document, 12, step, costs)["disk_bytes"]
    with mock.patch("eval.plan.REPEATS", 1):
        found["plan"] = [row["drafter"] for row in make_plan(config, bench, training, 12)["drafts"]]
    found["plan"] = [family for family in found["plan"] if family in RUNS]  # Later versions add families.

    found["families"] = {engine: [f for f in families if f in RUNS] for engine, families in FAMILIES.items()}
    require_servable(config=configured("serve.engine=llamacpp"), target=source)
    for family in RUNS:
        traits = saved_traits(f"{root}/{family}", source)
        assert isinstance(traits, Traits)
        rebuilt = Traits(traits.family, traits.reduced, traits.config, traits.layout)
        planned = planned_traits(configured(*job(root, family)).drafter, source)
        found[family] = [
            [dataclasses.asdict(limits(engine, each, source, 9)) for engine in FAMILIES for each in (rebuilt, planned)],
            [make(family, source, "d", 3, "bfloat16") for make in (commands.vllm, commands.sglang)],
            commands.llama_cpp(family, "t", "d", 3),
        ]
    found["python"] = [commands.transformers(family, source, "d", 3, "float32") for family in ("lm", "dflash")]
    traits = saved_traits(draft, source)
    write_card(Path(), traits, source, {}, 3, "team/draft")
    model = Model.of_draft(type(source)(draft), traits, source)
    write_gguf(Path("d.gguf"), Model(model.architecture, model.source, model.config, source, model.own), "f16")
    found["files"] = [Path("README.md").read_text(), file_digest(Path("d.gguf"))]
    try:
        open_target(configured())
    except UserError as error:
        found["error"] = str(error)
    return json.loads(json.dumps(found))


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
        found = {"surface": surface(), "folders": folders(), "exports": exports(root), "library": library(root)}
    (root / "found.json").write_text(json.dumps(found | {"experiments": experiments(), "code": str(files("distill"))}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
