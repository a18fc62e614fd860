"""Times `bench.gpu`'s cases with the present meter, on the first release's code, which is the nearest to the H100's.

It runs on that release's code, so it uses the names of that code. It writes seconds.json.
"""

import json
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from hydra import compose, initialize_config_module
from transformers import AutoModelForCausalLM

import distill
import train
from conf.validate import to_config
from distill.batch import Document
from distill.drafters.base import Corpus
from distill.drafters.block_recipes import DflashRecipe, DsparkRecipe
from distill.drafters.eagle3 import Eagle3Recipe
from distill.errors import require
from distill.pretrained import Pretrained
from distill.proposal import Shape
from distill.runtime.cache import KVCache
from distill.runtime.device import Runtime
from distill.sampling import Sampler, Sampling
from distill.target import Features, Target
from train.step import build_trainer

# The meter's files need no other part of the present code.
distill.require = require
train.__path__.append(str(Path(__file__).parents[2] / "train"))
gpus, kernels, meter = (import_module(f"train.paper.{name}") for name in ("gpus", "kernels", "meter"))

CLOCK = meter.Clock(gpus.GPUS["h100"])
RECIPES = {"eagle3": Eagle3Recipe(), "dflash": DflashRecipe(mask_token_id=0), "dspark": DsparkRecipe(mask_token_id=0)}
CONTEXT = 500
launch = KVCache.run


class OnPaper(Runtime):
    def autocast(self):
        return kernels.autocast()

    def clock(self):
        return CLOCK.wait()


class Weightless(Pretrained):
    def load(self, dtype, device, attention):
        with device:
            return AutoModelForCausalLM.from_config(self.config, dtype=dtype, attn_implementation=attention).eval()


def replay(cache, forward, *inputs, **options):
    """Spare the host the launches of a narrow pass, as its CUDA graph did."""
    with CLOCK.launching(0.0 if inputs[0].shape[1] <= 32 else gpus.LAUNCH_SECONDS):
        return launch(cache, forward, *inputs, **options)


def seconds(call):
    began = CLOCK.wait()
    call()
    return CLOCK.wait() - began


def read(target, cache, *, rows, width, start, taps=()):
    """Take a pass, with the logits of a single row's tokens, or of each row's last."""
    tokens = torch.zeros(rows, width, dtype=torch.long, device=meter.META)
    final = target.read(cache, tokens, [start] * rows, taps).final
    return target.logits(final) if rows == 1 else target.logits(final[:, -1]).argmax(-1)


def time_passes(target):
    one = partial(read, target, KVCache(target.runtime, 1, 512), rows=1, start=CONTEXT)
    one(width=1)  # It allocates the cache.
    for name, run in ("launched", launch), ("replayed", replay):
        KVCache.run = run
        for width in (1, 8):
            yield f"{name} pass of {width}", seconds(partial(one, width=width))
    many = partial(read, target, KVCache(target.runtime, 256, 384), taps=Eagle3Recipe().feature_layers(target.source))
    many(rows=1, width=1, start=0)
    yield "prefill of 32 prompts", seconds(partial(many, rows=32, width=128, start=0))
    for keys in (256, 384):
        yield f"step of 256 replies over {keys} keys", seconds(partial(many, rows=256, width=1, start=keys - 1))


def time_family(target, config, name):
    document = Document((5,) * 512, (6,) * 513)
    taps = len(RECIPES[name].feature_layers(target.source))

    def features(documents):
        size = 1024 * len(documents), target.config.hidden_size
        return Features(target.head_weight.new_empty(size[0], taps * size[1]), target.head_weight.new_empty(size))

    trainer = build_trainer(replace(config, drafter=RECIPES[name]), target, Corpus([document] * 8, features))
    begin_optimisers(trainer)
    yield f"{name} step", seconds(partial(trainer.step, 0))

    rows = features([document]).taps
    state = trainer.drafter.tuned().start(document.tokens[:CONTEXT], rows[: CONTEXT - 1])

    def draft():
        state.propose(Shape(7), Sampler(Sampling()))
        state.commit(document.tokens[:1], rows[:1])

    draft()
    yield f"{name} drafting", seconds(draft)


def begin_optimisers(trainer):
    """torch refuses to begin a fused optimiser on the meta device, but goes on with one."""
    for parameter in trainer.drafter.parameters():
        parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
    fused = [group for each in trainer.optimizers for group in each.param_groups if group.get("fused")]
    for group in fused:
        group["fused"] = False
    trainer.update(0)
    for group in fused:
        group["fused"] = True


def main(folder):
    with initialize_config_module("conf", version_base="1.3"):
        config = to_config(compose("config", ["train.batch_size=8"]))
    placing = torch.nn.modules.module.register_module_parameter_registration_hook(meter.parameter_on_meta)
    with placing, kernels.gpu_kernels(), meter.Meter(CLOCK):
        target = Target(Weightless(folder), OnPaper(meter.META, torch.bfloat16, "stock", cuda_graphs=False))
        found = dict(time_passes(target))
        for name in RECIPES:
            found |= time_family(target, config, name)
    Path("seconds.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
