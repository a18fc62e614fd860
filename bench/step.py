"""Times one pass of the target at several widths, on our path and in stock transformers, against the memory floor."""

import argparse
import functools
from collections.abc import Callable

import torch
from transformers import DynamicCache

from bench.common import Limits, interleave, run_benchmark, show
from conf.schema import Config
from distill.runtime.cache import KVCache
from distill.sampling import argmax
from eval.inputs import Inputs

WIDTHS = (1, 6, 8, 16)


@torch.no_grad()
def measure(config: Config, options: argparse.Namespace) -> None:
    target = Inputs(config).target
    runtime = target.runtime
    context = options.context
    model = target.pretrained.load(runtime.dtype, runtime.device)
    limits = Limits(runtime)
    tokens = torch.randint(target.vocab_size, (1, context + max(WIDTHS)), device=runtime.device)
    cache = KVCache(runtime)
    stock_cache = DynamicCache()
    target.forward(cache, tokens[:, :context], [0])
    model(tokens[:, :context], past_key_values=stock_cache)

    def ours(width: int) -> None:
        argmax(target.logits(target.forward(cache, tokens[:, context : context + width], [context]).final))

    def stock(width: int) -> None:
        argmax(model(tokens[:, context : context + width], past_key_values=stock_cache).logits)
        stock_cache.crop(-width)

    calls: dict[str, Callable[[], object]] = dict(limits.reads)
    calls |= {f"{path.__name__} {width}": functools.partial(path, width) for path in (ours, stock) for width in WIDTHS}
    seconds = interleave(calls, options.repeats, runtime.clock)

    bandwidth = limits.bandwidth(seconds)
    floor = sum(module.weight.nbytes for module in model.modules() if isinstance(module, torch.nn.Linear)) / bandwidth
    rows = []
    for path in ("ours", "stock"):
        times = [seconds[f"{path} {width}"] for width in WIDTHS]
        rows.append([path, 1e3 * times[0], times[0] / floor, *(time / times[0] for time in times[1:])])
    title = f"{target.pretrained.name}, {runtime.describe()}: {bandwidth / 1e9:.1f} GB/s, floor {1e3 * floor:.1f} ms"
    show(title, ["Path", "1 token, ms", "Over the floor", *(f"{width} tokens over 1" for width in WIDTHS[1:])], rows)


if __name__ == "__main__":
    run_benchmark(measure, context=128, repeats=15)
