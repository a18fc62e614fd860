"""Makes typical documents and untrained drafts, which cost what real ones will and so can be timed first."""

import functools
import itertools
from collections.abc import Sequence
from statistics import fmean, mode

import torch

from distill import Document, image_key, strip_marks, terms_of, with_terms
from distill.data import Conversation
from distill.drafters import Corpus, Drafter, Recipe
from distill.targets import Features, ReplyWriter, Target
from eval.measure import Bench

_REPLIES = 8  # Written to see how long replies are.


def typical_document(documents: Sequence[Document], reply_tokens: float) -> Document:
    """Make a document with a prompt of the mean length and a reply of `reply_tokens`. Content does not affect cost."""
    tokens = itertools.cycle(token for document in documents for token in strip_marks(document.prompt + document.reply))
    prompt = tuple(itertools.islice(tokens, round(fmean(len(document.prompt) for document in documents))))
    reply = tuple(itertools.islice(tokens, max(2, round(reply_tokens))))
    with_images = sorted((each.prompt for each in documents if image_key(each.prompt) is not None), key=len)
    # Reading an image costs much, so where most prompts have one, a real prompt stands for them.
    if 2 * len(with_images) > len(documents):
        prompt = with_images[len(with_images) // 2]
    terms = mode(terms_of(each.prompt).unconstrained for each in documents)  # So does an adapter.
    return Document(with_terms(prompt, terms), reply)


def typical_documents(
    bench: Bench, conversations: Sequence[Conversation], reply_tokens: int, batch_size: int | None
) -> list[Document]:
    """Return a typical test document and a typical training document, whose replies have separate length limits."""
    prompts = [conversation.prompt for conversation in conversations]
    limits = (bench.max_new_tokens, reply_tokens)
    writer = ReplyWriter(bench.target, bench.sampling, max(limits), seed=bench.seed, batch_size=batch_size)
    lengths = [len(document.reply) for document, _ in writer.write(prompts[:_REPLIES])]
    bare = [Document(prompt, ()) for prompt in prompts]
    return [typical_document(bare, fmean(min(length, limit) for length in lengths)) for limit in limits]


def memory_corpus(target: Target, documents: Sequence[Document], taps: tuple[int, ...]) -> Corpus:
    """Build a corpus of a few documents, whose features are computed once and kept in memory."""

    @functools.cache
    def read(document: Document) -> Features:
        return target.features_of(target.new_cache(), document, taps)

    def features(chosen: Sequence[Document]) -> Features:
        return Features(*(torch.cat(parts) for parts in zip(*map(read, chosen), strict=True)))

    return Corpus(documents, features)


def build_untrained(recipe: Recipe, target: Target, document: Document) -> Drafter:
    """Build an untrained draft to time. A draft's cost does not depend on what it has learnt."""
    return recipe.build(target, memory_corpus(target, [document], recipe.feature_layers(target.pretrained)))
