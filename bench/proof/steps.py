"""Takes steps of the derived recipe beside whole random targets: whether they fit, and what a small batch wastes."""

import functools
from dataclasses import replace

import torch

from bench.common import trainer_on
from bench.proof.base import SAMPLED, Cells, Part, Row, Setup, config_for
from bench.synthetic import random_document, with_derived
from distill.drafters import Corpus
from train.data.features import TargetFeatures

_FAMILIES = {"eagle3": "drafter=eagle3", "dflash": "drafter=dflash drafter.mask_token_id=0"}
_PROMPTS = 500_000
_FULL = [("8b", "eagle3", 1), ("8b", "eagle3", 4), ("8b", "eagle3", 16), ("8b", "dflash", 1), ("8b", "dflash", 16)]
_FULL += [("30b", "eagle3", 16), ("30b", "dflash", 16)]


def take_steps(setup: Setup, name: str, family: str, count: int) -> Cells:
    """Train on `count` documents, each with a reply as long as the recipe allows. At its rate the loss must fall."""
    tiny = "drafter.depth=2 replies.max_new_tokens=12"
    overrides = f"{_FAMILIES[family]} {SAMPLED} {setup.size('', tiny)}"
    config = with_derived(config_for(setup.pretrained(name), overrides), _PROMPTS)
    if config.has_remote_layers:
        return ["skipped: on this device, an engine would hold the target"]
    target = setup.target(name)
    documents = [random_document(target, setup.size(120, 4), config.reply_tokens) for _ in range(count)]
    features = TargetFeatures(target, config.drafter.feature_layers(target.pretrained))
    train = replace(config.train, batch_size=count, max_steps=setup.size(6, 2))
    trainer = trainer_on(target, replace(config, train=train), Corpus(documents, features))
    metrics = [trainer.step(step) for step in range(trainer.steps)]
    losses = f"{metrics[0]['train/loss']:.2f} to {metrics[-1]['train/loss']:.2f}"
    memory = [torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9]
    anchors = f"{trainer.config.micro_batch_anchors} of {train.micro_batch_anchors}"
    return [round(metrics[-1]["train/tokens_per_second"]), *memory, anchors, f"{trainer.lr:.2g}", losses]


def rows(setup: Setup) -> list[Row]:
    return [
        Row(f"{name}, {family}", f"batch of {count}", functools.partial(take_steps, setup, name, family, count))
        for name, family, count in setup.size(_FULL, [("30b", "dflash", 2)])
    ]


_COLUMNS = ["Tokens/s", "Peak, GB", "Reserved, GB", "Anchors kept, of those derived", "Rate", "Loss"]
PART = Part("Steps of the derived recipe, with online features", _COLUMNS, rows)
