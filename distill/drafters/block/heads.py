"""Writes working attention heads into a new block draft's first two layers, which remain ordinary Qwen3 layers.

A mask knows nothing, so with random weights a draft spends its first steps learning where to look. These heads know:

- An *anchor head* reads the block's first slot, which gives every slot the anchor's token.
- A *last-row head* reads the newest row of the context, for what the target's features say about the next tokens.
- A *neighbour head* reads the slot before. That also tells the first slots from the later ones.
- A *copy head* finds the rows that lie n places after the anchor's token, and raises the logit of their own token in
  the slot that predicts n places after the anchor. It needs the anchor in its query, so a mask copies from layer 2 on.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distill import Batch
from distill.drafters.base import Corpus
from distill.drafters.block.bigrams import fit_bigrams
from distill.drafters.block.context import ContextParts, fit_context
from distill.drafters.block.model import Block
from distill.drafters.fits import Codes, Excerpt, cycle_rows, regress


class _Role(Enum):
    ANCHOR = auto()
    LAST_ROW = auto()
    NEIGHBOUR = auto()
    COPY = auto()


_A, _L, _N, _C = _Role
# The key-value heads take these roles in turn, so the first matter most.
_FIRST_LAYER = (_A, _C, _L, _N, _C, _L, _A, _C, _L)
_SECOND_LAYER = (_C, _N, _A, _C, _L, _N, _C, _A, _L)

# The score of a query and a key that are equal, in the channels that RoPE leaves alone, and in those that it turns.
_CONTENT_SCORE = 11.0
_PLACE_SCORE = 44.0
# With these, a last-row head's score falls steadily with the distance, so that one query serves all masks.
_TAPER = 2.0
_PHASE = 0.6
_IDLE_MASK = 0.3  # Small, since a convolution adds the anchor to a mask. Alone, the norm makes it full size.
_IDLE_KEY = 2.0
_NOISE = 0.1  # What remains of the random queries and keys.
_WRITTEN = 1.0  # The size of the others before their norms. Larger ones would change more slowly.
_VALUE = 0.6  # The size of the values.
_MARK = 3.0  # The size of the value's channel that says how much of it is the anchor's.
_OUTPUT = 1.5  # Of the random output projection, so that the heads outweigh the mask's embedding.
_COPIED = 4.2  # The strength of a copied token in the output.
_SIGN_RIDGE = 0.001
_ANCHORS = 2048  # The most from which the second layer's inputs are computed.


class _Copier(NamedTuple):
    """Describes the slot that copies in a layer, by maps that read the layer's normed input."""

    distance: int  # How many places after the anchor it predicts.
    sought: Tensor  # [channels, hidden]: the anchor's code in that slot, and 0 in the others
    others: Tensor  # [hidden]: 0 in that slot, and more in the others


@dataclass(frozen=True)
class _Readers:
    """Holds the maps that read a layer's normed input. Those of shape [hidden] give 1 for a kind of row, or else 0."""

    anchor: Tensor
    mask: Tensor
    context: Tensor
    copier: _Copier | None
    token: Tensor | None = None  # [channels, hidden]: a slot's own code, while its input is still an embedding


@torch.no_grad()
def write_start(draft: Block, corpus: Corpus) -> None:
    """Write `fc`, the attention of the first two layers, and the parts that read the previous token."""
    layers: Any = draft.layers
    count = draft.config.num_key_value_heads
    dim = draft.config.head_dim
    copies_at_once = draft.pass_anchor_on()
    first = _take_roles([role for role in _FIRST_LAYER if copies_at_once or role is not _C], count)
    second = _take_roles(_SECOND_LAYER, count)
    excerpt = Excerpt.take(draft, corpus)
    codes = Codes(draft, excerpt.tokens, norm=layers[0].input_layernorm, head=draft.head.weight)
    channels = _Channels(draft.rope, excerpt.slow_channels(draft.rope.inv_freq, layers[0].self_attn))
    embedded, kinds = _first_inputs(draft, codes)
    signs = regress(embedded, kinds, _SIGN_RIDGE).T
    copying = [roles.count(_C) for roles in (first, second)[: len(layers)] if _C in roles]  # Heads, by distance.
    context = fit_context(
        draft,
        excerpt,
        codes,
        traced=[dim * max(copying), *(heads * len(channels.matched) for heads in copying)] if copying else [],
        ahead=dim * first.count(_L),
        avoided=signs,
    )
    mask = codes.embed(excerpt.tokens.new_full((), draft.layout.mask_token))

    def without_mask(reader: Tensor) -> Tensor:
        return reader - (reader @ mask).outer(signs[1])

    readers = _Readers(
        anchor=signs[0],
        mask=signs[1],
        context=_fit_signs(embedded, kinds, context.rows)[-1],
        copier=_Copier(1, without_mask(context.codes[1].embedding), _IDLE_MASK * signs[1]) if _C in first else None,
        token=without_mask(codes.reader(count * dim)),
    )
    writer = _HeadWriter(channels, context, codes)
    writer.write(layers[0].self_attn, first, readers)
    if len(layers) > 1:
        writer.write(layers[1].self_attn, second, _second_readers(draft, excerpt, codes, context=context))
    if rank := draft.bigram_rank:
        draft.start_from_bigrams(*fit_bigrams(draft, corpus.documents, rank), final=excerpt.final)


def _take_roles(roles: Sequence[_Role], count: int) -> list[_Role]:
    return list(itertools.islice(itertools.cycle(roles), count))


def _first_inputs(draft: Block, codes: Codes) -> tuple[Tensor, Tensor]:
    """Return the first layer's inputs [rows, hidden] and their signs [rows, 2], both scaled by the rows' weights."""
    mask = draft.layout.mask_token
    tokens = F.pad(codes.tokens, (0, 1), value=mask)
    scales = (len(tokens) * F.pad(codes.weights, (0, 1), value=1.0)).sqrt()[:, None]
    return scales * codes.embed(tokens), scales * F.one_hot((tokens == mask).long(), 2)


def _fit_signs(slots: Tensor, signs: Tensor, context: Tensor) -> Tensor:
    """Return the maps [3, hidden] that tell anchors, masks and rows of the context apart."""
    scale = math.sqrt(len(slots) / len(context))
    wanted = torch.block_diag(signs, context.new_full((len(context), 1), scale))
    return regress(torch.cat([slots, scale * context]), wanted).T


def _second_readers(draft: Block, excerpt: Excerpt, codes: Codes, *, context: ContextParts) -> _Readers:
    """Fit the readers to what the written first layer makes of the excerpt."""
    inputs, tokens = _second_inputs(draft, excerpt)
    slots = torch.arange(inputs.shape[1], device=inputs.device).repeat(len(inputs))
    distance = len(context.codes) - 1
    anchors = codes.embed(tokens) @ context.codes[distance].embedding.T
    copies = (slots == distance - int(draft.layout.from_anchor))[:, None]
    wanted = torch.cat([~copies, anchors.repeat_interleave(inputs.shape[1], 0).where(copies, 0)], 1)
    inputs = inputs.flatten(0, 1)
    found = regress(inputs, wanted).T
    anchor, mask, rows = _fit_signs(inputs, F.one_hot(slots.clamp(max=1), 2).float(), context.rows)
    return _Readers(anchor, mask, rows, copier=_Copier(distance, found[1:], found[0]))


def _second_inputs(draft: Block, excerpt: Excerpt) -> tuple[Tensor, Tensor]:
    """Run blocks from some anchors. Return the second layer's inputs [anchors, slots, hidden], and those tokens."""
    documents = excerpt.documents
    stride = math.ceil(sum(len(document.anchors) for document in documents) / _ANCHORS)
    batch = Batch.pack(documents, excerpt.tokens.device, [document.anchors[::stride] for document in documents])
    seen = []
    queries = draft.get_submodule("layers.1.self_attn.q_proj")
    with queries.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])), draft.runtime.autocast():
        draft.unroll(batch, excerpt.raw_taps, draft.layout.block_size - int(not draft.layout.from_anchor))
    return seen[0].float().view(len(batch.anchors), -1, draft.config.hidden_size), batch.tokens[batch.anchors]


def _part_of(reader: Tensor, part: int, channels: int) -> Tensor:
    return cycle_rows(reader, (part + 1) * channels)[-channels:]


class _Channels:
    """Shares out a head's channels, and makes queries and keys [channels] of length 1.

    Both are normed, so none can be zero. A row that takes no part gets an *idle* channel, in which nothing meets it.
    """

    def __init__(self, rope: Any, slow: Tensor) -> None:
        self._frequencies = rope.inv_freq
        dim = 2 * len(self._frequencies)
        one = torch.eye(dim, device=slow.device)
        pairs = slow.view(2, -1)
        self.idle_query, self.idle_key = one[pairs[:, 0]]  # RoPE turns this pair least, so they stay at right angles.
        self.matched = one[pairs[:, 1:].T.flatten()]
        self._is_fast = one[slow].sum(0) == 0
        scores = torch.where(self._is_fast, _PLACE_SCORE, _CONTENT_SCORE)
        self.gains = (scores / math.sqrt(dim)).sqrt() / rope.attention_scaling  # For both norms.

    def at(self, offset: int) -> Tensor:
        """Return a query that scores highest with the key `at(0)` which lies so many places further on."""
        return self._turned(offset * self._frequencies, torch.ones_like(self._frequencies))

    def newest(self) -> Tensor:
        """Return a query whose score with an earlier key `at(0)` falls with the distance."""
        return self._turned(torch.full_like(self._frequencies, _PHASE), (-_TAPER * self._frequencies).exp())

    def _turned(self, angles: Tensor, sizes: Tensor) -> Tensor:
        return F.normalize(torch.cat([sizes * angles.cos(), sizes * angles.sin()]).where(self._is_fast, 0), dim=0)


@dataclass(frozen=True)
class _HeadWriter:
    channels: _Channels
    context: ContextParts
    codes: Codes

    def write(self, attention: Any, roles: Sequence[_Role], readers: _Readers) -> None:
        """Give each key-value head its role. Heads that share their keys start alike."""
        dim = len(self.channels.gains)
        size = len(readers.anchor)
        q, k, v = (getattr(attention, f"{name}_proj").weight.view(len(roles), -1, dim, size) for name in "qkv")
        output = attention.o_proj.weight.view(size, len(roles), -1, dim)
        output *= _OUTPUT
        for norm in (attention.q_norm, attention.k_norm):
            norm.weight.copy_(self.channels.gains)
        for head, role in enumerate(roles):
            part = roles[:head].count(role)  # Heads of one role read different channels.
            for weight, written in zip((q, k), self._query_and_key(role, readers, part), strict=True):
                weight[head] = _NOISE * weight[head] + _WRITTEN * math.sqrt(dim) * written
            values = self._values(role, readers, head=head, part=part)
            if values is not None:
                v[head] = _VALUE * values
        if copies := [head for head, role in enumerate(roles) if role is _C]:
            read = cycle_rows(self.context.codes[0].embedding, len(copies) * dim)
            copied = _COPIED / _VALUE * self.codes.writer(read)
            output[:, copies] = copied.reshape(size, len(copies), 1, dim) / output.shape[2]

    def _query_and_key(self, role: _Role, readers: _Readers, part: int) -> tuple[Tensor, Tensor]:
        """Return the maps [channels, hidden] to a head's query and key."""
        channels = self.channels
        in_block = readers.anchor + readers.mask
        if role is _C and (copier := readers.copier):
            query, key = (
                channels.matched.T @ _part_of(reader, part, len(channels.matched)) / math.sqrt(len(channels.matched))
                for reader in (copier.sought, self.context.codes[copier.distance].context)
            )
            return query + channels.idle_query.outer(copier.others), key + _IDLE_KEY * channels.idle_key.outer(in_block)
        query, key, seen = {
            _A: (channels.matched[0], channels.matched[0], readers.anchor),
            _N: (channels.at(-1), channels.at(0), in_block),
            _L: (channels.newest(), channels.at(0), readers.context),
        }[role]
        return query.outer(in_block), key.outer(seen) + channels.idle_key.outer(in_block + readers.context - seen)

    def _values(self, role: _Role, readers: _Readers, *, head: int, part: int) -> Tensor | None:
        """Return the map [channels, hidden] to a head's values, or None if random ones will do."""
        dim = len(self.channels.gains)
        if role is _C:
            return _part_of(self.context.codes[0].context, part, dim)
        if readers.token is None:
            return None
        if role is _L:
            return _part_of(self.context.ahead, part, dim)
        return torch.cat([_MARK * readers.anchor[None], readers.token[head * dim + 1 : (head + 1) * dim]])
