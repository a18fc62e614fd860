"""Times training at the width of an 8B target with and without FlexAttention and compiling, on varied lengths."""

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from bench.common import trainer_on
from bench.proof.base import SAMPLED, Cells, Part, Row, Setup, config_for, draw_lengths
from bench.synthetic import random_document, random_ends, random_features
from distill.drafters import Corpus
from distill.runtime import Runtime
from train.step import Trainer

PEAKS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}  # Dense bf16 FLOP/s, by the maker's data sheets.
_FAMILIES = {"eagle3": "drafter.depth=7 drafter.copy_heads=false", "dflash": "drafter.mask_token_id=0"}
_PATHS = {
    "sdpa": "runtime.attention=sdpa train.compile=false",
    "flex": "runtime.attention=flex train.compile=false",
    "sdpa, compiled": "runtime.attention=sdpa train.compile=true",
    "flex, compiled": "runtime.attention=flex train.compile=true",
}
_STEP = "train.batch_size=24 train.max_steps=6 train.max_anchors=512 train.micro_batch_anchors=2048 train.chunk=2048"
_STEP += " train.micro_batch_tokens=8192 train.lr=0.0006"  # The six steps have about 30 micro-batches.
_TINY_STEP = "train.batch_size=2 train.max_steps=2 drafter.depth=2"


class _Products(TorchDispatchMode):
    """Counts the FLOPs of matrix products. torch's own counter fails on a loss that takes its gradients in chunks."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.flops += flop_registry[func.overloadpacket](*args[:3], out_val=result)
        return result


def _build_trainer(setup: Setup, family: str, path: str) -> Trainer:
    pretrained = setup.pretrained("8b")
    step = setup.size(_STEP, _TINY_STEP)
    config = config_for(pretrained, f"drafter={family} {_FAMILIES[family]} {SAMPLED} {step} {_PATHS[path]}")
    torch.manual_seed(0)
    ends = random_ends(pretrained, Runtime.choose(**vars(config.runtime)))
    count = config.train.batch_size * (config.train.max_steps or 1)
    prompts = draw_lengths(count, setup.size(120, 8), 2048)
    replies = draw_lengths(count, setup.size(380, 12), 2048, seed=1)
    documents = [random_document(ends, *lengths) for lengths in zip(prompts, replies, strict=True)]
    features = random_features(ends, len(config.drafter.feature_layers(pretrained)))
    return trainer_on(ends, config, Corpus(documents, features))


def _time_steps(trainer: Trainer) -> tuple[float, float]:
    """Take all steps, and return their seconds and the last loss."""
    began = trainer.drafter.runtime.clock()
    losses = [trainer.step(step)["train/loss"] for step in range(trainer.steps)]
    return trainer.drafter.runtime.clock() - began, losses[-1]


def time_path(setup: Setup, family: str, path: str) -> Cells:
    """Time a second pass over the steps. The first compiles, and its loss should be the same on every path."""
    from torch._dynamo.utils import counters  # Slow to import.

    torch._dynamo.config.fail_on_recompile_limit_hit = True  # torch would go on unfused, and say little.
    trainer = _build_trainer(setup, family, path)
    first, loss = _time_steps(trainer)
    torch.cuda.reset_peak_memory_stats()
    seconds, _ = _time_steps(trainer)
    tokens = sum(document.length for document in trainer.corpus.documents)
    memory = torch.cuda.max_memory_allocated() / 1e9
    cells: Cells = [round(tokens / seconds), loss, first - seconds, counters["stats"]["unique_graphs"], memory]
    peak = next((flops for name, flops in PEAKS.items() if name in torch.cuda.get_device_name()), None)
    if path == "sdpa":  # The counter cannot see into FlexAttention or compiled code.
        with _Products() as products:
            for step in range(trainer.steps):
                trainer.accumulate(step)
        rate = products.flops / seconds
        cells += [rate / 1e12, f"{rate / peak:.0%}" if peak else ""]
    return cells


def _rows(family: str, setup: Setup) -> list[Row]:
    paths = setup.size(list(_PATHS), ["sdpa", "flex, compiled"])
    return [Row(family, path, functools.partial(time_path, setup, family, path)) for path in paths]


def part(family: str) -> Part:
    """Return the part for one family, since compiling for both could overrun one part's time."""
    columns = ["Tokens/s", "Loss", "Warm-up, s", "Compilations", "Memory, GB", "TFLOP/s in products", "Of the peak"]
    return Part("Training, with features at hand", columns, functools.partial(_rows, family), compares=True)
