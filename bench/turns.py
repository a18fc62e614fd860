"""Times chats of 10 and of 100 turns from the file to one epoch of training, and measures what they leave in the cache.

Each is given as one row a chat and as a request log, with the logged replies and with the target's own.
"""

import argparse
import itertools
import json
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from bench.common import run_benchmark, show
from conf.schema import Config
from distill import tally
from eval.inputs import Inputs
from eval.prompts import read_section
from train.build import build_trainer
from train.data.corpus import CorpusBuilder


def chat(seed: int, turns: int) -> list[dict[str, str]]:
    rng = random.Random(seed)
    messages = []
    for a, b in ((rng.randrange(100), rng.randrange(100)) for _ in range(turns)):
        messages += [{"role": "user", "content": f"What is {a} plus {b}?"}]
        messages += [{"role": "assistant", "content": f"The sum is {a + b}."}]
    return messages


def measure(config: Config, options: argparse.Namespace) -> None:
    loaded = Inputs(config)
    target = loaded.target
    rows = list[list[object]]()
    sizes = [int(size) for size in options.turns.split()]
    for form, source in itertools.product(("chats", "log"), ("logged", "target")):
        first = None
        for turns in sizes:
            with tempfile.TemporaryDirectory() as folder:
                ends = range(2, 2 * turns + 1, 2) if form == "log" else [2 * turns]
                lines = (json.dumps({"messages": chat(n, turns)[:end]}) for end in ends for n in range(options.chats))
                Path(folder, "rows.jsonl").write_text("\n".join(lines))
                own = replace(config, data=replace(config.data, path=f"{folder}/rows.jsonl", limit=None))
                own.replies = replace(config.replies, source=source, max_new_tokens=12)
                own.features = replace(config.features, mode="cache")
                own.cache = replace(config.cache, dir=f"{folder}/cache")
                own.train = replace(config.train, epochs=1, max_steps=None)
                inputs = loaded.with_config(own)
                began = time.perf_counter()
                conversations = read_section(inputs, "data").conversations
                reading = time.perf_counter() - began
                corpus = CorpusBuilder(inputs).from_prompts(conversations)
                trainer = build_trainer(inputs, corpus, inputs.config.train)
                trainer.config.batch_size = len(corpus.documents)
                trainer.step(0)
                stored = sum(path.stat().st_size for path in Path(folder, "cache").rglob("*.safetensors"))
                now = time.perf_counter() - began, stored / 1e6
            first = first or now
            counts = turns, tally(corpus.documents).tokens
            rows.append([form, source, *counts, reading, now[0], now[0] / first[0], now[1], now[1] / first[1]])
    columns = [
        "Rows",
        "Replies",
        "Turns",
        "Tokens stored",
        "Reading, s",
        "All, s",
        "Over the first",
        "Cache, MB",
        "Over the first",
    ]
    show(f"{options.chats} chats for {target.pretrained.name}", columns, rows)


if __name__ == "__main__":
    run_benchmark(measure, turns="10 100", chats=2)
