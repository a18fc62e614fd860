"""Takes the costliest training step that a run can meet, on made-up documents, before hours go into its replies."""

import functools
import gc
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from conf.schema import Config, TrainConfig
from distill import Document, log
from distill.drafters import Corpus
from distill.run import ranks
from distill.runtime import needing_memory
from distill.targets import Ends, Features
from eval.inputs import Inputs
from train.build import build_trainer
from train.data.features import TargetFeatures
from train.data.feed import epoch_order
from train.step import SMALLER_STEP

_STEPS = 1000  # The last of them is taken, since training is deepest at its end.
_FILLERS = 4  # The least documents in a full micro-batch, so that they still fill it when it has been halved twice.


def rehearse_step(inputs: Inputs, summary: dict[str, Any]) -> dict[str, Any]:
    """Take the worst step on a GPU, and return the keys of `train` that it had to lower, with their values.

    `summary` is the content of data.json. Every rank must call this. It leaves no memory in use, and no trace in the
    random generators. A CPU does not report that its memory has run out, so there this does nothing.
    """
    device = inputs.runtime.device
    if device.type != "cuda":
        return {}
    prompt, reply = longest_lengths(inputs.config, summary, inputs.pretrained.context_length)
    log.info("Trying a training step with a prompt of %d tokens and a reply of %d.", prompt, reply)
    with torch.random.fork_rng([device]):
        sizes = _take_worst_step(inputs, prompt, reply)
    gc.collect()
    torch.cuda.empty_cache()
    return {key: value for key, value in sizes.items() if value != getattr(inputs.config.train, key)}


def longest_lengths(config: Config, summary: dict[str, Any], context: int) -> tuple[int, int]:
    """Return the most tokens of a training prompt and of a reply, as far as the target's `context` holds both."""
    longest = {kind: found["max"] for kind, found in summary.get("lengths", {}).items() if found}
    reply = config.reply_tokens
    if config.replies.source == "logged":
        reply = min(longest.get("replies", reply), config.replies.max_new_tokens or context)
    prompt = min(longest.get("prompts", config.data.max_prompt_tokens), context - 2)
    return prompt, max(2, min(reply, context - prompt))


def worst_documents(train: TrainConfig, prompt_tokens: int, reply_tokens: int, *, vocab_size: int) -> list[Document]:
    """Make one replica's documents for the worst step, in their order.

    First come two micro-batches that reach the limits on tokens and on anchors at once, of which the second meets the
    gradients of the first. Then comes the longest document.
    """
    draw = random.Random(0)

    def make(*lengths: int) -> Document:
        return Document(*(tuple(draw.choices(range(vocab_size), k=length)) for length in lengths))

    tokens = train.micro_batch_tokens
    anchors = min(tokens, train.micro_batch_anchors or tokens)
    longest = make(prompt_tokens, reply_tokens)
    per_document = min(reply_tokens - 1, train.max_anchors or anchors, max(1, anchors // _FILLERS))
    length = max(per_document + 1, min(longest.length, tokens * per_document // anchors))
    count = min(2 * (tokens // length), math.ceil(train.batch_size / ranks.replicas()) - 1)
    reply = max(per_document + 1, length + 1 - prompt_tokens)
    return [*[make(length + 1 - reply, reply)] * count, longest]


@needing_memory("in a training step", SMALLER_STEP)
def _take_worst_step(inputs: Inputs, prompt_tokens: int, reply_tokens: int) -> dict[str, Any]:
    config = inputs.config
    own = worst_documents(config.train, prompt_tokens, reply_tokens, vocab_size=inputs.ends.vocab_size)
    wanted = [document for document in own for _ in range(ranks.replicas())]
    places = epoch_order(config.seed, _STEPS - 1, len(wanted))  # Undone here, so that the step meets them in order.
    documents = [document for _, document in sorted(zip(places, wanted, strict=True), key=lambda pair: pair[0])]
    taps = config.drafter.feature_layers(inputs.pretrained)
    if inputs.ends_only:
        corpus = Corpus(documents, functools.partial(_random_features, inputs.ends, len(taps)))
    else:
        corpus = Corpus(documents, TargetFeatures(inputs.training_target, taps))
    train = replace(config.train, batch_size=len(documents), max_steps=_STEPS, minutes=None)
    trainer = build_trainer(inputs, corpus, train, engine=config.serve.engine, resumes=True)
    for parameter in trainer.drafter.parameters():  # The optimisers' state exists in every step but the first.
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    trainer.update(0)
    trainer.step(_STEPS - 1)
    return trainer.sizes


def _random_features(ends: Ends, taps: int, documents: Sequence[Document]) -> Features:
    """Stand in for the features of a server, which cost this device only their room."""
    hidden = ends.config.hidden_size
    rows = sum(document.length for document in documents)
    features = torch.randn(rows, (taps + 1) * hidden, dtype=ends.runtime.dtype, device=ends.runtime.device)
    return Features(*features.split([taps * hidden, hidden], -1))
