"""Trains a small target, and runs the whole job on it for each family, greedy and sampled, with the derived recipe."""

import functools

import draftsmith
from bench.proof.base import SAMPLED, Cells, Part, Row, Setup
from bench.small_target import sources, write_prompts, write_target
from distill.drafters import shipped_families
from distill.runtime import Runtime
from eval.report.tables import ratio

_SMALL = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 4}
_SMALL |= {"num_hidden_layers": 16, "vocab_size": 8192}
_TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
_TINY |= {"num_hidden_layers": 4, "vocab_size": 320}
_JOB = "eval.outlook=false train.minutes=0.2 eval.limit=8 eval.max_new_tokens=96 eval.depths=[5] select.limit=2"
_TINY_JOB = "train.max_steps=2 eval.limit=2 eval.max_new_tokens=6 eval.depths=[2] select.limit=1"
_PLACES = {"target.model": "target", "data.path": "train.jsonl", "eval.path": "test.jsonl", "cache.dir": "cache"}
_SAMPLING = {"greedy": "sampling.temperature=0", "sampled": SAMPLED}


def train_target(setup: Setup) -> Cells:
    """Train the target, and write prompts. The test prompts come from files that neither model trains on."""
    texts = sources(setup.size(20_000_000, 100_000))
    target = setup.folder / "target"
    held = max(2, len(texts) // 20)
    batch = setup.size((64, 256), (4, 32))
    sizes = setup.size(_SMALL, _TINY)
    loss = write_target(target, texts[held:], Runtime.choose("cuda"), seconds=setup.size(30, 0.1), batch=batch, **sizes)
    write_prompts(setup.folder / "train.jsonl", texts[held:], target, count=setup.size(3000, 20))
    write_prompts(setup.folder / "test.jsonl", texts[:held], target, count=16)
    return [f"its loss is {loss:.2f}"]


def run_family(setup: Setup, family: str, sampling: str) -> Cells:
    places = _PLACES | {"run.dir": f"{family}-{sampling}"}
    settings = [f"{key}={setup.folder / name}" for key, name in places.items()]
    settings += [f"drafter={family}", "runtime.device=cuda", "select.evaluations=1", "wandb.mode=disabled"]
    if shipped_families()[family][1].parallel:
        settings.append("drafter.layers=2")
    report = draftsmith.distill(*settings, *_SAMPLING[sampling].split(), *setup.size(_JOB, _TINY_JOB).split())
    cells = [report["accept_length"], ratio(report["speedup"]), ratio(report["lookup"]["speedup"])]
    cells.append(f"{report['loops']['share']:.0%}")
    if sampling == "greedy":
        gap = max((each["logit_gap"] for each in report["losslessness"]["differences"]), default=0.0)
        cells += [f"{report['identical_outputs']} of {report['prompts']}", gap]
    return cells


def rows(setup: Setup) -> list[Row]:
    jobs = [(name, "greedy") for name, (_, traits) in shipped_families().items() if not traits.native]
    jobs = setup.size([*jobs, ("eagle3", "sampled"), ("dspark", "sampled")], [("lm", "greedy"), ("eagle3", "sampled")])
    runs = [Row(family, sampling, functools.partial(run_family, setup, family, sampling)) for family, sampling in jobs]
    return [Row("the target", "", functools.partial(train_target, setup)), *runs]


PART = Part("The whole job", ["Accept length", "Speedup", "Lookup's", "Loops", "Equal outputs", "Logit gap"], rows)
