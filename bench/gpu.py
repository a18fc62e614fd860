"""Times decoding, reply writing and training on random weights of Qwen3-8B's sizes. It needs a GPU of 80 GB.

Random drafts are never accepted, so this measures costs and no accept length.
"""

import argparse
import functools
import itertools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from transformers import DynamicCache

from bench.common import Limits, drafting, interleave, run_benchmark, show, trainer_on
from bench.synthetic import random_document, random_target
from conf.schema import Config
from distill.batch import Document
from distill.drafters.base import Corpus
from distill.drafters.block import DflashRecipe, DsparkRecipe
from distill.drafters.eagle3 import Eagle3Recipe
from distill.runtime.cache import KVCache
from distill.runtime.device import Runtime
from distill.targets import Features, Target
from distill.targets.generation import ReplyWriter
from train.data.features import TargetFeatures

QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
RECIPES = {"eagle3": Eagle3Recipe(), "dflash": DflashRecipe(), "dspark": DsparkRecipe()}
CONTEXT = 500
DEPTH = 7


@torch.no_grad()
def passes(target: Target, limits: Limits) -> None:
    runtime = target.runtime
    model = target.pretrained.load(runtime.dtype, runtime.device)
    stock_cache = DynamicCache()
    tokens = torch.randint(target.vocab_size, (1, CONTEXT), device=runtime.device)
    model(tokens, past_key_values=stock_cache)

    def ours(cache: KVCache, width: int) -> None:
        target.logits(target.forward(cache, tokens[:, :width], [CONTEXT]).final)

    def stock(width: int) -> None:
        model(tokens[:, :width], past_key_values=stock_cache)
        stock_cache.crop(-width)

    paths: dict[str, Callable[[int], None]] = {
        "ours": functools.partial(ours, KVCache(runtime)),
        "ours, no graphs": functools.partial(ours, KVCache(replace(runtime, cuda_graphs=False))),
        "stock": stock,
    }
    calls = {f"{name} {w}": functools.partial(path, w) for name, path in paths.items() for w in (1, DEPTH + 1)}
    seconds = interleave({**limits.reads, **calls}, 20, runtime.clock)
    weights = sum(module.weight.nbytes for module in model.modules() if isinstance(module, torch.nn.Linear))
    floor = weights / limits.bandwidth(seconds)
    rows = [
        [name, 1e3 * seconds[f"{name} 1"], seconds[f"{name} 1"] / floor, 1e3 * seconds[f"{name} {DEPTH + 1}"]]
        for name in paths
    ]
    show(
        f"{runtime.describe()}: floor {1e3 * floor:.2f} ms",
        ["Path", "1 token, ms", "Over the floor", f"{DEPTH + 1} tokens, ms"],
        rows,
    )


def replies(target: Target, config: Config) -> None:
    prompts = [random_document(target, 128, 0).prompt for _ in range(512)]
    writer = ReplyWriter(target, config.sampling, 256, taps=RECIPES["eagle3"].feature_layers(target.pretrained))
    began = target.runtime.clock()
    tokens = sum(len(document.reply) for document, _ in writer.write(prompts))
    show(
        "512 replies of 256 tokens, with features",
        ["Reply tokens/s"],
        [[round(tokens / (target.runtime.clock() - began))]],
    )


def drafts(target: Target, config: Config) -> None:
    documents = [random_document(target, 512, 513) for _ in range(config.train.batch_size)]
    rows = []
    for (name, recipe), attention in itertools.product(RECIPES.items(), ("sdpa", "flex")):
        target.runtime = replace(target.runtime, attention=attention)
        compute = TargetFeatures(target, recipe.feature_layers(target.pretrained))
        corpus = Corpus(
            documents, functools.partial(_joined, {document: compute([document]) for document in documents})
        )
        torch.cuda.reset_peak_memory_stats()
        trainer = trainer_on(target, replace(config, drafter=recipe), corpus)
        calls: dict[str, Callable[[], object]] = {"step": functools.partial(trainer.step, 0)}
        calls["features"] = functools.partial(compute, documents)
        seconds = interleave(calls, 3, target.runtime.clock)
        peak = torch.cuda.max_memory_allocated() / 1e9
        taps = corpus.features(documents[:1]).taps
        calls = {
            "draft": drafting(trainer.drafter.prepare_for_inference(), documents[0].tokens[:CONTEXT], taps, depth=DEPTH)
        }
        seconds |= interleave(calls, 9, target.runtime.clock)
        rates = [round(1024 * len(documents) / seconds[decoder]) for decoder in ("step", "features")]
        rows.append([f"{name}, {attention}", *rates, peak, 1e3 * seconds["draft"]])
        del trainer, calls
    columns = ["Family", "Training tokens/s", "Online features, tokens/s", "Peak, GB", f"Drafting {DEPTH} tokens, ms"]
    show(f"{len(documents)} documents of 1,024 tokens a step, half supervised; features at hand", columns, rows)


def _joined(known: dict[Document, Features], documents: Sequence[Document]) -> Features:
    return Features(*map(torch.cat, zip(*(known[document] for document in documents), strict=True)))


def measure(config: Config, options: argparse.Namespace) -> None:
    runtime = Runtime.choose(**vars(replace(config.runtime, device="cuda")))
    with tempfile.TemporaryDirectory() as folder:
        target = random_target(Path(folder), runtime, num_hidden_layers=options.layers, **QWEN3_8B)
        passes(target, Limits(runtime))
        torch.cuda.empty_cache()
        replies(target, config)
        drafts(target, config)


if __name__ == "__main__":
    run_benchmark(measure, layers=36)
