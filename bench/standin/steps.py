"""Counts the product's own training step and rounds at full size, on hollow tensors. `bench.fullsize` starts it."""

import gc
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import distill.drafters.block.recipe
import distill.sampling
import train.step
from bench.fullsize import Case
from bench.standin import operators
from bench.standin.hollow import hollow
from bench.standin.ledger import LEDGER
from bench.standin.roofline import Roofline
from bench.standin.shapes import save_config
from bench.synthetic import Weightless, random_ends, random_features, with_derived
from conf.compose import compose_config
from conf.schema import Config
from distill import Document, Sampler
from distill.drafters import Corpus, Proposer, Shape
from distill.drafters.eagle3.model import Eagle3
from distill.drafters.mtp.files import HeadFiles
from distill.drafters.mtp.model import Mtp
from distill.objectives.base import Teacher
from distill.runtime import Runtime
from distill.targets import Ends, Target
from distill.targets.probe import Probe
from eval.decode import Decoding
from eval.inputs import Inputs
from train.build import build_trainer
from train.data.features import TargetFeatures
from train.rehearsal import worst_documents

_STEPS = 9
_PROMPT = [5] * 500  # The context of a round.
_PHASES = [
    (Target, "forward_packed", "features"),
    (Target, "forward", "target's pass"),
    (train.step.Trainer, "update", "optimiser"),
    (Teacher, "mass", "teacher"),
    (Eagle3, "from_taps", "draft's layer"),
    (Eagle3, "from_hidden", "draft's layer"),
]
_ROOFLINE = Roofline()


def _set_up() -> None:
    operators.kernel = hollow
    LEDGER.observers.append(_ROOFLINE)
    for owner, method, phase in _PHASES:
        _ROOFLINE.label(owner, method, phase)
    setattr(Mtp, "load", lambda pretrained, ends: Mtp(HeadFiles(pretrained), ends))  # noqa: B010  It has no files.
    # These check values, of which hollow tensors have none.
    checks = [(Probe, "compare"), (Probe, "factor"), (train.step, "require"), (distill.sampling, "require")]
    checks.append((distill.drafters.block.recipe, "require"))
    for checker, name in checks:
        setattr(checker, name, lambda *_, **__: 1.0)


@contextmanager
def _measuring() -> Iterator[dict[str, Any]]:
    """Give a dictionary that holds, once the block has ended, its counts, memory and modelled time."""
    _ROOFLINE.take()
    LEDGER.waits.clear()
    torch.cuda.reset_peak_memory_stats()
    found: dict[str, Any] = {"resting_gb": torch.cuda.memory_allocated() / 1e9}
    with LEDGER.counting() as counts:
        yield found
    found |= {"launches": counts["launches"], "waits": counts["waits"], "waits_at": dict(LEDGER.waits)}
    found |= {"peak_gb": torch.cuda.max_memory_allocated() / 1e9, **_ROOFLINE.take()}


def _documents(case: Case, config: Config, vocab_size: int) -> list[Document]:
    if case.is_worst:
        lengths = config.data.max_prompt_tokens, config.reply_tokens
        return worst_documents(config.train, *lengths, vocab_size=vocab_size)
    draw = random.Random(0)
    documents = []
    for _ in range(case.documents):
        prompt, reply = (tuple(draw.choices(range(3, 9999), k=n)) for n in (case.prompt_tokens, case.reply_tokens))
        documents.append(Document(prompt, reply))
    return documents


def _build_trainer(case: Case, config: Config, ends: Ends) -> train.step.Trainer:
    documents = _documents(case, config, ends.vocab_size)
    taps = config.drafter.feature_layers(ends.pretrained)
    source = random_features(ends, len(taps))  # For building the draft, which is not counted.
    corpus = Corpus(documents, lambda some: source(some))
    settings = replace(config.train, max_steps=_STEPS, minutes=None, batch_size=len(documents))
    inputs = Inputs(config, ends_only=not isinstance(ends, Target), loaded=ends)
    with torch.device("cuda"):  # On the host, the draft's first values would really be drawn.
        trainer = build_trainer(inputs, corpus, settings, resumes=True)
    if case.runs_target and isinstance(ends, Target):
        source = TargetFeatures(ends, taps)
    return trainer


def _count_step(case: Case, trainer: train.step.Trainer) -> dict[str, Any]:
    trained = [parameter for parameter in trainer.drafter.parameters() if parameter.requires_grad]
    for parameter in trained:  # So that the optimisers' state exists, as in any step but the first.
        parameter.grad = torch.empty_like(parameter)
    trainer.update(0)
    for parameter in trained if case.is_worst else ():  # Any micro-batch may come after another.
        parameter.grad = torch.empty_like(parameter)
    with _measuring() as step:
        trainer.step(_STEPS - 1 if case.is_worst else _STEPS // 2 + 1)  # Training is deepest at its end.
    tokens = sum(document.length for document in trainer.corpus.documents)
    passes = sum(own["ms"] for phase, own in step["phases"].items() if phase not in ("features", "optimiser"))
    speeds = {"tokens_per_second": 1e3 * tokens / step["ms"], "training_tokens_per_second": 1e3 * tokens / passes}
    step["training_launches"] = step["launches"] - round(step["phases"].get("features", {}).get("ops", 0))
    return step | speeds | {"trained": sum(map(torch.numel, trained))}


def _count_round(config: Config, target: Target, draft: Proposer, depth: int) -> dict[str, Any]:
    decoding = Decoding(target, _PROMPT, Sampler(config.sampling, 0, "cuda"), draft=draft if depth else None)
    if decoding.drafting:  # A usual round begins by reading the tokens that the last one accepted.
        width = len(draft.feature_layers) * target.config.hidden_size
        decoding.drafting.commit([5], torch.zeros(1, width, dtype=target.runtime.dtype, device="cuda"))
    with _measuring() as found:
        decoding.round(Shape(depth))
    return found


def _count_case(case: Case, config: Config, ends: Ends) -> dict[str, Any]:
    gc.collect()
    found: dict[str, Any] = {"target_gb": torch.cuda.memory_allocated() / 1e9, "rounds": {}}
    found["derived"] = {key: each.value for key, each in config.derived.items()}
    trainer = _build_trainer(case, config, ends)
    if case.trains:
        found["step"] = _count_step(case, trainer)
    if case.depths and isinstance(ends, Target):
        draft = trainer.drafter.prepare_for_inference()
        found["rounds"] = {depth: _count_round(config, ends, draft, depth) for depth in case.depths}
    return found


def _count_cases(cases: list[Case], folder: Path) -> Iterator[dict[str, Any]]:
    runtime = Runtime.choose(cuda_graphs=False)  # To see each operator.
    ends = None
    loaded = None
    for case in cases:
        pretrained = Weightless(str(save_config(case.target, folder / case.target)))
        config = compose_config([*case.overrides.split(), f"target.model={pretrained.name}"])
        config = with_derived(config, case.prompts) if case.prompts else config
        if ends is None or loaded != (case.target, config.has_remote_layers):
            ends = None
            gc.collect()
            ends = random_ends(pretrained, runtime) if config.has_remote_layers else Target(pretrained, runtime)
            loaded = case.target, config.has_remote_layers
            _ROOFLINE.experts_per_token = getattr(ends.config, "num_experts_per_tok", 1)
        yield _count_case(case, config, ends)


if __name__ == "__main__":
    _set_up()
    with tempfile.TemporaryDirectory() as scratch:
        results = list(_count_cases([Case(**fields) for fields in json.loads(sys.argv[1])], Path(scratch)))
    Path(sys.argv[2]).write_text(json.dumps(results))
