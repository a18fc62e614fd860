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
from transformers import AutoModelForCausalLM

import distill.sampling
import train.step
from bench.fullsize import Case
from bench.standin import operators
from bench.standin.hollow import hollow
from bench.standin.ledger import LEDGER
from bench.standin.roofline import Roofline
from bench.standin.shapes import save_config
from conf.compose import compose_config
from conf.schema import Config
from distill import Document, Sampler
from distill.drafters import Corpus, Proposer, Shape
from distill.drafters.eagle3.model import Eagle3
from distill.objectives.base import Teacher
from distill.runtime import Runtime
from distill.targets import Pretrained, Target
from distill.targets.probe import Probe
from eval.decode import Decoding
from eval.inputs import Inputs
from train.build import build_trainer
from train.data.features import TargetFeatures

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


class _Weightless(Pretrained):
    """Builds a model from its config alone."""

    def load(self, dtype: Any = "auto", device: Any = "cpu", attention: str | None = None, *_: Any, **__: Any) -> Any:
        with torch.device(device):
            return AutoModelForCausalLM.from_config(self.config, dtype=dtype, attn_implementation=attention).eval()


def _set_up() -> None:
    operators.kernel = hollow
    LEDGER.observers.append(_ROOFLINE)
    for owner, method, phase in _PHASES:
        if hasattr(owner, method):
            _ROOFLINE.label(owner, method, phase)
    # These check values, of which hollow tensors have none.
    checks = [(Probe, "compare"), (Probe, "factor"), (train.step, "require"), (distill.sampling, "require")]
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


def _build_trainer(case: Case, config: Config, target: Target) -> train.step.Trainer:
    draw = random.Random(0)
    lengths = case.prompt_tokens, case.reply_tokens
    documents = []
    for _ in range(case.documents):
        prompt, reply = (tuple(draw.choices(range(3, 9999), k=length)) for length in lengths)
        documents.append(Document(prompt, reply))
    corpus = Corpus(documents, TargetFeatures(target, config.drafter.feature_layers(target.pretrained)))
    settings = replace(config.train, max_steps=9, minutes=None, batch_size=case.documents)
    with torch.device("cuda"):  # On the host, the draft's first values would really be drawn.
        return build_trainer(Inputs(config, loaded=target), corpus, settings, resumes=True)


def _count_step(case: Case, trainer: train.step.Trainer) -> dict[str, Any]:
    trained = [parameter for parameter in trainer.drafter.parameters() if parameter.requires_grad]
    for parameter in trained:  # So that the optimisers' state exists, as in any step but the first.
        parameter.grad = torch.empty_like(parameter)
    trainer.update(0)
    with _measuring() as step:
        trainer.step(5)
    tokens = case.documents * (case.prompt_tokens + case.reply_tokens)
    passes = sum(own["ms"] for phase, own in step["phases"].items() if phase not in ("features", "optimiser"))
    speeds = {"tokens_per_second": 1e3 * tokens / step["ms"], "training_tokens_per_second": 1e3 * tokens / passes}
    return step | speeds | {"trained": sum(map(torch.numel, trained))}


def _count_round(config: Config, target: Target, draft: Proposer, depth: int) -> dict[str, Any]:
    decoding = Decoding(target, _PROMPT, Sampler(config.sampling, 0, "cuda"), draft=draft if depth else None)
    if decoding.drafting:  # A usual round begins by reading the tokens that the last one accepted.
        width = len(draft.feature_layers) * target.config.hidden_size
        decoding.drafting.commit([5], torch.zeros(1, width, dtype=target.runtime.dtype, device="cuda"))
    with _measuring() as found:
        decoding.round(Shape(depth))
    return found


def _count_case(case: Case, target: Target) -> dict[str, Any]:
    gc.collect()
    config = compose_config([*case.overrides.split(), f"target.model={target.pretrained.name}"])
    found: dict[str, Any] = {"target_gb": torch.cuda.memory_allocated() / 1e9}
    trainer = _build_trainer(case, config, target)
    if case.trains:
        found["step"] = _count_step(case, trainer)
    draft = trainer.drafter.prepare_for_inference() if case.depths else trainer.drafter
    found["rounds"] = {depth: _count_round(config, target, draft, depth) for depth in case.depths}
    return found


def _count_cases(cases: list[Case], folder: Path) -> Iterator[dict[str, Any]]:
    target = None
    for case in cases:
        name = str(save_config(case.target, folder / case.target))
        if target is None or target.pretrained.name != name:
            target = None
            gc.collect()
            target = Target(_Weightless(name), Runtime.choose(cuda_graphs=False))  # To see each operator.
            _ROOFLINE.experts_per_token = getattr(target.config, "num_experts_per_tok", 1)
        yield _count_case(case, target)


if __name__ == "__main__":
    _set_up()
    with tempfile.TemporaryDirectory() as scratch:
        results = list(_count_cases([Case(**fields) for fields in json.loads(sys.argv[1])], Path(scratch)))
    Path(sys.argv[2]).write_text(json.dumps(results))
