"""Trains a draft on short chats with and without a window, and replays each on chats that are many times as long.

A chat is a run of questions, with the data's own answers as history. The target writes each turn's reply.
"""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from bench.common import run_benchmark, show
from conf.schema import Config
from distill import Batch, Document
from distill.data import Chat, Conversation, Renderer
from distill.drafters import Corpus
from distill.progress import progress
from eval.inputs import Inputs
from eval.prompts import read_section
from eval.replay import Replay, replay
from eval.stats import pooled_accept_length
from train.build import build_trainer
from train.data.corpus import CorpusBuilder


def chats(pairs: Sequence[Conversation], renderer: Renderer, tokens: int) -> Iterator[Conversation]:
    """Join questions and their answers into chats, each as long as fits into prompts of so many tokens."""
    messages: list[dict[str, str]] = []
    for pair in (each.content.messages for each in pairs if isinstance(each.content, Chat)):
        if messages and len(renderer.prompt(Chat([*messages, *pair]), len(messages) + 1)) > tokens:
            yield Conversation(renderer.prompt(Chat(messages), len(messages) - 1), Chat(messages))
            messages = []
        messages = [*messages, *pair]


def by_context(replays: Sequence[Replay], depth: int) -> dict[int, list[tuple[int, float]]]:
    """Return each reply's tokens and rounds, by the power of two below which its context lies."""
    found = defaultdict(list)
    for whole in replays:
        positions = Batch.pack([whole.document], torch.device("cpu")).positions
        end = 0
        for span in whole.document.spans:
            own = slice(end, end + len(span))
            end = own.stop
            reply = replace(whole, chances=whole.chances[own], confidences=whole.confidences[own])
            found[max(512, 1 << int(positions[span.stop - 1]).bit_length())].append(reply.count(depth))
    return found


def measure(config: Config, options: argparse.Namespace) -> None:
    inputs = Inputs(config)
    room = config.reply_tokens
    renderer = replace(inputs.renderer, max_tokens=inputs.pretrained.context_length)

    def corpus(section: str, tokens: int, count: int) -> Corpus:
        pairs = read_section(inputs, section).conversations
        fitting = (chat for chat in chats(pairs, renderer, tokens - room) if len(chat.prompt) <= tokens - room)
        return CorpusBuilder(inputs).from_prompts(list(itertools.islice(fitting, count)))

    short = corpus("data", options.trained, options.chats)
    long = corpus("eval", options.tested, options.tests)
    depth = max(config.eval.depths)
    results = {}
    for window in map(int, options.windows.split()):
        config.drafter = replace(config.drafter, window=window)
        trainer = build_trainer(inputs, short, inputs.config.train)
        for step in progress(f"Window {window}", range(trainer.steps)):
            trainer.step(step)
        replays = replay(
            trainer.drafter,
            long.documents,
            long.features,
            depth=depth,
            sampling=config.sampling,
            target=inputs.target,
        )
        results[window] = by_context(replays, depth)
    contexts = sorted(next(iter(results.values())).items())
    rows = [
        [f"under {end}", len(own), *(pooled_accept_length(each[end]) for each in results.values())]
        for end, own in contexts
    ]
    turns: list[Document] = [turn for document in short.documents for turn in document.turns()]
    title = f"Trained on {len(turns)} replies, in documents of up to {max(turn.length for turn in turns)} tokens"
    show(title, ["Context", "Replies", *(f"Window {window}" if window else "No window" for window in results)], rows)


if __name__ == "__main__":
    run_benchmark(measure, trained=512, tested=4096, chats=200, tests=4, windows="0 512 256")
