"""Proves the whole job on a GPU with no download, in at most `--minutes`.

It trains a small target, runs the job on it in bf16 for each family, and times a training step at the width of an 8B
target on each path. Each part is a process of its own, so one that fails or overruns costs only its row. `--tiny 1`
checks the logic on a CPU.
"""

import argparse
import functools
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from transformers import Qwen3Config

import draftsmith
from bench.common import interleave, run_benchmark, show, trainer_on
from bench.gpu import QWEN3_8B
from bench.small_target import sources, write_prompts, write_target
from bench.synthetic import random_document
from conf.schema import Config
from distill import Document
from distill.drafters import Corpus, shipped_families
from distill.runtime import Runtime
from distill.targets import Ends, Features, Pretrained, linear_of
from eval.report.tables import ratio
from train.distributed import Parallel

PATHS = {"sdpa": ("sdpa", False), "flex": ("flex", False), "flex, compiled": ("flex", True)}
PEAKS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}  # Dense bf16 FLOP/s, by the maker's data sheets.
TIMED: dict[str, dict[str, Any]] = {
    "eagle3": {"depth": 7, "deep_share": 0.0, "copy_heads": False},
    "dflash": {"mask_token_id": 0},
}


class Scale(NamedTuple):
    device: str
    characters: int
    target: dict[str, int]
    seconds: float  # Of the target's training.
    batch: tuple[int, int]
    prompts: int
    job: str
    wide: dict[str, int]  # The sizes of the target for the training rates.
    tokens: int  # Of each of its documents.


_SMALL = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 4}
_TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
_JOB = "runtime.precision=bf16 train.minutes=0.2 train.batch_size=32 train.micro_batch_tokens=8192 train.chunk=4096"
_JOB += " eval.limit=8 eval.max_new_tokens=96 eval.depths=[5] select.limit=2"
_TINY_JOB = "train.max_steps=3 eval.limit=2 eval.max_new_tokens=8 eval.depths=[2] select.limit=1"
FULL = Scale(
    "cuda",
    20_000_000,
    _SMALL | {"num_hidden_layers": 16, "vocab_size": 8192},
    seconds=30,
    batch=(64, 256),
    prompts=3000,
    job=_JOB,
    wide=QWEN3_8B,
    tokens=1024,
)
TINY = Scale(
    "cpu",
    100_000,
    _TINY | {"num_hidden_layers": 4, "vocab_size": 320},
    seconds=1,
    batch=(4, 32),
    prompts=20,
    job=_TINY_JOB,
    wide=_TINY | {"vocab_size": 320},
    tokens=32,
)


class Products(TorchDispatchMode):
    """Counts the FLOPs of matrix products. torch's own counter fails on a loss that takes its gradients in chunks."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.flops += flop_registry[func.overloadpacket](*args, out_val=result)
        return result


def train_target(folder: Path, scale: Scale) -> list[object]:
    """Train the target, and write prompts. The test prompts come from files that neither model trains on."""
    texts = sources(scale.characters)
    target = folder / "target"
    held = max(2, len(texts) // 20)
    runtime = Runtime.choose(scale.device)
    loss = write_target(target, texts[held:], runtime, scale.seconds, scale.batch, **scale.target)
    write_prompts(folder / "train.jsonl", texts[held:], target, count=scale.prompts)
    write_prompts(folder / "test.jsonl", texts[:held], target, count=16)
    return [runtime.describe()["device"], loss]


def run_family(folder: Path, scale: Scale, family: str) -> list[object]:
    places = {"target.model": "target", "data.path": "train.jsonl", "eval.path": "test.jsonl", "cache.dir": "cache"}
    settings = [f"{key}={folder / name}" for key, name in (places | {"run.dir": family}).items()]
    settings += [f"drafter={family}", f"runtime.device={scale.device}", "select.evaluations=1", "wandb.mode=disabled"]
    if shipped_families()[family][1].parallel:
        settings.append("drafter.layers=2")
    report = draftsmith.distill(*settings, *scale.job.split())
    gap = max((each["logit_gap"] for each in report["losslessness"]["differences"]), default=0.0)
    same = f"{report['identical_outputs']} of {report['prompts']}"
    free = ratio(report["lookup"]["speedup"])
    return [report["accept_length"], ratio(report["speedup"]), free, same, gap, f"{report['loops']['share']:.0%}"]


def training_rate(config: Config, scale: Scale, family: str, path: str) -> list[object]:
    """Return the tokens a second of a step whose features are at hand, its share of the peak, and its memory."""
    runtime = Runtime.choose(scale.device)
    attention, compiles = PATHS[path]
    pretrained = Pretrained(str(config.target.model))
    recipe = shipped_families()[family][0](**TIMED[family])
    shape = (pretrained.config.vocab_size, pretrained.config.hidden_size)
    table = 0.02 * torch.randn(shape, dtype=runtime.dtype, device=runtime.device)
    target = Ends(pretrained, runtime, torch.nn.Embedding.from_pretrained(table), head=linear_of(table))
    target.stop_tokens = frozenset()
    documents = [random_document(target, scale.tokens // 2, scale.tokens // 2 + 1) for _ in range(16)]
    train = replace(config.train, batch_size=len(documents), micro_batch_tokens=4 * scale.tokens, chunk=2048)
    size = 4 * scale.tokens, len(recipe.feature_layers(pretrained)) + 1, shape[1]
    rows = torch.randn(size, dtype=runtime.dtype, device=runtime.device)
    corpus = Corpus(documents, functools.partial(_features, rows))
    trainer = trainer_on(target, replace(config, drafter=recipe, train=train), corpus)
    with Products() as products:  # It cannot see into FlexAttention or compiled code, so it counts on the plain path.
        trainer.accumulate(0)
    trainer.drafter.runtime = replace(runtime, attention=attention)
    trainer.parallel = Parallel(trainer.drafter, trainer.loss, compiles=compiles)
    if on_gpu := scale.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    (seconds,) = interleave({"step": functools.partial(trainer.step, 0)}, 3, runtime.clock).values()
    peak = next((flops for name, flops in PEAKS.items() if name in str(runtime.describe()["device"])), None)
    memory = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else ""
    rate = products.flops / seconds
    return [round(len(documents) * scale.tokens / seconds), rate / 1e12, f"{rate / peak:.0%}" if peak else "", memory]


def _features(rows: torch.Tensor, documents: list[Document]) -> Features:
    own = rows[: sum(document.length for document in documents)]
    return Features(own[:, :-1].flatten(1), own[:, -1])


def _send(pipe: Any, work: Callable[..., list[object]], *arguments: Any) -> None:
    pipe.send(work(*arguments))


def within(seconds: float, work: Callable[..., list[object]], *arguments: Any) -> list[object]:
    """Return the cells of a row from a new process, or one cell that says why there are none."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["train.distill", "eval.report.plots"])
    ours, theirs = context.Pipe(duplex=False)
    (process := context.Process(target=_send, args=(theirs, work, *arguments))).start()
    theirs.close()
    try:
        if not ours.poll(max(0, seconds)):
            return ["failed: out of time"]
        row: list[object] = ours.recv()
        process.join(3)
        return row
    except EOFError:
        return ["failed: see its error above"]
    finally:
        process.kill()
        process.join()


def measure(config: Config, options: argparse.Namespace) -> None:
    scale = TINY if options.tiny else FULL
    deadline = time.monotonic() + 60 * options.minutes - 20
    families = [name for name, (_, traits) in shipped_families().items() if not traits.native]
    timed = list(itertools.product(list(PATHS)[: 1 if options.tiny else None], TIMED))  # A CPU trains with SDPA alone.
    with tempfile.TemporaryDirectory() as name:
        config.target.model = f"{name}/wide"  # Only its sizes count, so it has no weights.
        Qwen3Config(**scale.wide).save_pretrained(config.target.model)
        parts: list[tuple[Any, ...]] = [(train_target, Path(name), scale)]
        parts += [(run_family, Path(name), scale, family) for family in families]
        parts += [(training_rate, config, scale, family, path) for path, family in timed]
        rows = []
        for index, part in enumerate(parts):  # A part may take twice its even share of the time that is left.
            left = deadline - time.monotonic()
            rows.append(within(min(left, 2 * left / (len(parts) - index)), *part))
            print(part[0].__name__, *part[3:], rows[-1], flush=True)
    show("The target", ["Device", "Loss"], rows[:1])
    columns = ["Family", "Accept length", "Speedup", "Lookup's", "Equal outputs", "Largest logit gap", "Loops"]
    show("The whole job", columns, [[family, *row] for family, row in zip(families, rows[1:], strict=False)])
    columns = ["Path", "Family", "Tokens/s", "TFLOP/s in products", "Of the peak", "Memory, GB"]
    show("A training step", columns, [[*key, *row] for key, row in zip(timed, rows[-len(timed) :], strict=True)])
    if any(str(row[0]).startswith("failed") for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    run_benchmark(measure, minutes=9.0, tiny=0)
