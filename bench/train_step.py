"""Times an EAGLE-3 training step against the matmul rate and, with --peer-python, speculators' model and loss."""

import argparse
import functools
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from bench.common import Limits, interleave, run_benchmark, show, trainer_on
from conf.schema import Config
from distill.batch import Batch
from distill.drafters.eagle3 import Eagle3
from distill.drafters.vocab import vocabulary_maps
from distill.errors import require
from eval.inputs import Inputs
from eval.prompts import read_data
from train.build import build_trainer, require_trainable
from train.data.corpus import CorpusBuilder
from train.step import Trainer


def useful_flops(draft: Eagle3, batch: Batch, depth: int) -> float:
    """Count the linear layers' FLOPs that the loss depends on. Attention and the optimiser count as overhead."""
    rows = len(batch.tokens)
    anchors = len(batch.anchors)
    predictions = int(batch.chain(depth)[1].sum())
    attention = draft.midlayer.self_attn
    head = draft.lm_head.weight
    keys_and_values = attention.k_proj.weight.numel() + attention.v_proj.weight.numel()
    layer = sum(parameter.numel() for parameter in draft.midlayer.parameters() if parameter.ndim == 2)
    return (
        4 * draft.fc.linear.weight.numel() * rows  # Its input needs no gradient.
        + 6 * keys_and_values * (rows - anchors)
        + (6 * layer + (6 if head.requires_grad else 4) * head.numel()) * predictions
        + 2 * head.numel() * anchors  # The teacher.
    )


@contextmanager
def peer(python: str, trainer: Trainer, batch: Batch, job: dict[str, Any]) -> Iterator[Callable[[int], None]]:
    """Start speculators, and yield a function that takes one step on the same documents, a given number per pass."""
    features = trainer.corpus.features(trainer.corpus.documents)
    drafter = trainer.drafter
    supervised = torch.zeros(len(batch.tokens), dtype=torch.bool).index_fill_(0, batch.anchors - 1, True)
    tensors = {
        "hidden_states": features.taps.contiguous(),
        "input_ids": batch.labels,
        "loss_mask": supervised,
        "document_ids": (batch.positions == 0).cumsum(0) - 1,
        "verifier_last_hidden_states": features.final.roll(-1, 0),
    }
    # It gets the allocator settings that our runtime makes for itself.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors | vocabulary_maps(drafter.vocabulary, drafter.target_vocab_size), f"{folder}/batch")
        command = [python, str(Path(__file__).with_name("speculators_step.py")), f"{folder}/batch", json.dumps(job)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, env=environment, **pipes) as process:

            def answer(word: str) -> str:
                line = next((line for line in process.stdout or () if line.startswith(word)), "")
                require(line, "speculators stopped; its error is above.")
                return line

            def step(documents: int) -> None:
                print(documents, file=process.stdin, flush=True)
                answer("done")

            ours = sum(parameter.numel() for parameter in drafter.parameters() if parameter.requires_grad)
            require(
                int(answer("ready").split()[1]) == ours, "The two drafts differ in size. Set drafter.copy_heads=false."
            )
            yield step


def measure(config: Config, options: argparse.Namespace) -> None:
    inputs = Inputs(config)
    require_trainable(inputs)
    pretrained = inputs.pretrained
    data = read_data(inputs)
    target = inputs.target
    size = config.train.batch_size
    whole = CorpusBuilder(inputs).from_prompts(data.splits.training[:size])
    trainers = {}
    for optimizer in ("adamw", "muon"):
        settings = replace(config, train=replace(config.train, optimizer=optimizer))
        trainers[optimizer] = trainer_on(target, settings, whole)
    if is_rounded := target.runtime.training_precision in ("bf16", "int16") and target.runtime.dtype == torch.float32:
        exact = Inputs(replace(settings, runtime=replace(config.runtime, training_precision=None)))
        trainers["muon, fp32"] = build_trainer(exact, whole, settings.train)
    require(not (is_rounded and options.peer_python), "The peer runs in fp32. Set runtime.training_precision=fp32.")
    draft = trainers["adamw"].drafter
    limits = Limits(target.runtime)
    if not isinstance(draft, Eagle3):
        raise SystemExit("This benchmark is for drafter=eagle3.")
    batch = Batch.pack(whole.documents, target.runtime.device)
    job = {"target": pretrained.name, "taps": draft.feature_layers, "depth": config.drafter.depth}
    job["train_head"] = config.drafter.train_head

    calls: dict[str, Callable[[], object]] = {
        f"ours, {name}": functools.partial(t.step, 0) for name, t in trainers.items()
    }
    with peer(options.peer_python, trainers["adamw"], batch, job=job) if options.peer_python else nullcontext() as step:
        if step:
            calls |= {
                f"speculators, adamw, {count} documents a pass": functools.partial(step, count)
                for count in (size, 2, 1)
            }
        seconds = interleave(calls | limits.products, options.repeats, target.runtime.clock)

    rate = limits.matmul_rate(seconds)
    flops = useful_flops(draft, batch, config.drafter.depth)
    rows = [[name, round(len(batch.tokens) / seconds[name]), 100 * flops / seconds[name] / rate] for name in calls]
    title = f"{pretrained.name}: {len(batch.tokens)} tokens, {len(batch.anchors)} supervised; {rate / 1e9:.0f} GFLOP/s"
    show(title, ["Path", "Tokens/s", "Of the matmul rate, %"], rows)


if __name__ == "__main__":
    run_benchmark(measure, peer_python="", repeats=7)
