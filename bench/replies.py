"""Times writing and storing replies with features: ours against stock `generate`, `generate_batch` and the limit."""

import argparse
import itertools
import tempfile
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from bench.common import Limits, interleave, run_benchmark, show
from conf.schema import Config
from distill import Prompt, without_terms
from distill.documents import shared_length
from distill.targets import Target
from distill.targets.generation import ReplyWriter
from eval.inputs import Inputs
from eval.prompts import read_data
from train.data.store import Store


def static_batch(model: Any, prompts: list[Prompt], settings: GenerationConfig, taps: tuple[int, ...]) -> int:
    """Write replies with features as one padded batch in stock `generate`, and return the number of reply tokens."""
    width = max(map(len, prompts))
    kept = []
    tokens = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    tapped = [*(model.get_decoder().layers[tap] for tap in taps), model.get_output_embeddings()]
    hooks = [module.register_forward_pre_hook(lambda _, inputs: kept.append(inputs[0].bfloat16())) for module in tapped]
    replies = model.generate(tokens, attention_mask=mask, generation_config=settings)[:, width:]
    for hook in hooks:
        hook.remove()
    stops = torch.isin(replies, torch.tensor(settings.eos_token_id, device=model.device))
    return int((stops.cumsum(1) - stops.long() == 0).sum())


def generate_batch(model: Any, prompts: list[Prompt], settings: GenerationConfig) -> int:
    """Write replies by transformers' continuous batching, and count their tokens. It does less: it has no features."""
    longest = max(map(len, prompts)) + settings.max_new_tokens
    batching = ContinuousBatchingConfig(
        page_size=32, num_blocks=len(prompts) * (longest // 32 + 2), max_batch_tokens=512
    )
    results = model.generate_batch(
        list(map(list, prompts)), settings, continuous_batching_config=batching, progress_bar=False
    )
    return sum(len(result.generated_tokens) for result in results.values())


def distinct_tokens(prompts: list[Prompt]) -> int:
    """Count the tokens that have to be read, but for each prompt's last. What prompts share counts once."""
    openings = sorted(prompt[:-1] for prompt in prompts)
    return sum(map(len, openings)) - sum(itertools.starmap(shared_length, itertools.pairwise(openings)))


@torch.no_grad()
def measure(config: Config, options: argparse.Namespace) -> None:
    inputs = Inputs(config)
    pretrained = inputs.pretrained
    prompts = [without_terms(c.prompt) for c in read_data(inputs).splits.training for _ in range(options.repeats)]
    target = inputs.target
    runtime = target.runtime
    taps = config.drafter.feature_layers(pretrained)
    stops = sorted(target.stop_tokens)
    limits = Limits(runtime)
    fast = inputs.training_target
    dtypes = dict.fromkeys([runtime.dtype, torch.bfloat16 if fast.products == "bf16" else runtime.dtype])
    model, *rounded = (pretrained.load(dtype, runtime.device) for dtype in dtypes)
    sampling = config.sampling
    drawing = {"do_sample": False} if sampling.greedy else {"do_sample": True, **asdict(sampling)}
    settings = GenerationConfig(
        max_new_tokens=config.reply_tokens, eos_token_id=stops, pad_token_id=stops[0], **drawing
    )

    def ours(target: Target, group: list[Prompt]) -> int:
        writer = ReplyWriter(target, sampling, config.reply_tokens, batch_size=config.replies.batch_size, taps=taps)
        count = 0
        with tempfile.TemporaryDirectory() as folder, Store(Path(folder) / "features") as store:
            for number, (document, features) in enumerate(writer.write(group, store.flush_if_due)):
                assert features is not None
                store[str(number)] = features
                count += len(document.reply)
        return count

    paths = {
        "ours": lambda group: ours(fast, group),
        "static batch": lambda group: static_batch(model, group, settings, taps=taps),
        "generate_batch": lambda group: generate_batch(model, group, settings),
    }
    if fast.products:
        paths["ours, fp32"] = lambda group: ours(target, group)
    if rounded:
        paths["static batch, bf16"] = lambda group: static_batch(rounded[0], group, settings, taps=taps)
    if not options.stock:  # They would take most of the time of a large batch.
        paths = {name: path for name, path in paths.items() if name.startswith("ours")}
    tokens, seconds = (defaultdict[str, float](float) for _ in range(2))
    rates = []
    prefilled = 0
    for first in range(0, options.batches * options.batch, options.batch):
        group = prompts[first : first + options.batch]
        prefilled += distinct_tokens(group)
        for name, path in paths.items():
            if name == "generate_batch" and first:  # It is only for scale, and slow.
                continue
            rates.append(limits.matmul_rate(interleave(limits.products, 5, runtime.clock)))
            began = runtime.clock()
            tokens[name] += path(group)
            seconds[name] += runtime.clock() - began

    body = sum(m.weight.numel() for m in model.get_decoder().modules() if isinstance(m, torch.nn.Linear))
    flops = 2 * (body * (prefilled + tokens["ours"]) + target.head_weight.numel() * tokens["ours"])
    speeds = {name: tokens[name] / seconds[name] for name in paths} | {"limit": tokens["ours"] * max(rates) / flops}
    base = "static batch" if options.stock else list(paths)[-1]
    rows = [[name, speed, speed / speeds[base], 100 * speed / speeds["limit"]] for name, speed in speeds.items()]
    title = f"{pretrained.name}, {runtime.describe()}: {max(rates) / 1e9:.0f} GFLOP/s; reply tokens {dict(tokens)}"
    show(title, ["Path", "Reply tokens/s", f"Over {base}", "Of the limit, %"], rows)


if __name__ == "__main__":
    run_benchmark(measure, batch=64, batches=2, repeats=1, stock=1)
