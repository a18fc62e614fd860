"""Writes working attention heads into a new EAGLE-3 layer, which remains an ordinary Llama layer.

The newest token reaches the layer's MLP only through attention, so a draft with random weights spends its first steps
learning to attend to its own row, and many more learning to copy. A *self head* starts by reading the newest token. A
*copy head* finds the rows whose own token equals the newest one, and raises the logit of the token that followed there.
Both compare tokens by their *codes*: whitened embeddings, in which two tokens are nearly orthogonal.
"""

import math
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distill import Document
from distill.drafters.base import Corpus
from distill.drafters.eagle3.model import Eagle3
from distill.runtime import sliding_window

# The most positions of the corpus, and rows of the head, that the fits use.
_ROWS = 16384
_HEAD_ROWS = 8192
# The attention score of two equal tokens.
_SELF_SCORE = 9.7
_COPY_SCORE = 9.0
_NOISE = 0.3  # What remains of those heads' random queries and keys.
_VALUE = 0.6  # The size of their values.
_OWN_TOKEN = 2.0  # The size of a row's own code in the hidden state, relative to the other channels.
_COPIED = 10.0  # The strength of a copied token in the output.
# Relative to the inputs' mean variance.
_RIDGE = 0.01
_HEAD_RIDGE = 0.3


@torch.no_grad()
def write_heads(draft: Eagle3, corpus: Corpus) -> None:
    """Make a third of the heads self heads, and a third copy heads. Heads that share their keys start alike."""
    size = draft.config.hidden_size
    count = draft.config.num_key_value_heads
    group = draft.config.num_attention_heads // count
    dim = draft.config.head_dim
    attention: Any = draft.midlayer.self_attn
    # [key-value head, head in its group, channel, the input's half (0 the embedding, 1 the hidden state), input].
    q, k, v = (getattr(attention, f"{name}_proj").weight.view(count, -1, dim, 2, size) for name in "qkv")
    selfs = max(1, round(count / 3))
    copies = min(selfs, count - selfs)
    documents, tokens, taps = _sample(draft, corpus)
    known = slice(None, None, math.ceil(len(draft.vocabulary) / _HEAD_ROWS))
    head = draft.lm_head.weight[known] * draft.norm.weight
    head -= head.mean(0)
    coder = _coder(draft, tokens, draft.vocabulary[known])
    codes = coder[torch.arange(selfs * dim) % size].view(selfs, dim, size)  # Each head reads its own part of the code.
    unit = dim**0.25 / draft.rope.attention_scaling  # Undoes the scaling of scores, and RoPE's.

    q[: selfs + copies] *= _NOISE
    k[: selfs + copies] *= _NOISE
    v[: selfs + copies] = 0
    v[: selfs + copies, 0, :, 0] = _VALUE * torch.cat([codes, codes[:copies]])
    for weight in (q, k):
        weight[:selfs, :, :, 0] += unit * math.sqrt(_SELF_SCORE / dim) * codes[0]
    if not copies:
        return

    longest = max(sum(segment) for document in documents for segment in document.segments)
    slow = _slow_channels(draft.rope.inv_freq, min(longest, sliding_window(attention) or longest))
    matched = codes[0, : len(slow)]
    gain = unit * math.sqrt(_COPY_SCORE / len(slow))
    reader, hidden_size = _carry(draft, taps, _embed(draft, tokens) @ matched.T, head=head)
    q[selfs : selfs + copies, :, slow, 0] += gain * matched
    k[selfs : selfs + copies, :, slow, 1] += gain * reader

    copied = _embed(draft, draft.vocabulary[known]) @ codes[:copies].flatten(0, 1).T
    copied -= copied.mean(0)
    output = _regress(head, copied, _HEAD_RIDGE)  # Maps a token's code to a state in which that token scores highest.
    output *= _COPIED * hidden_size / _VALUE / ((head @ output) * copied).sum(1).mean()
    attention.o_proj.weight.view(size, count, group, dim)[:, selfs : selfs + copies] = (
        output.reshape(size, copies, 1, dim) / group
    )


def _sample(draft: Eagle3, corpus: Corpus) -> tuple[list[Document], Tensor, Tensor]:
    """Return the first documents, with their tokens and with their taps at unit size, as `fc.linear` reads them."""
    rows = accumulate((document.length for document in corpus.documents), initial=0)
    count = next((index for index, before in enumerate(rows) if before >= _ROWS), len(corpus.documents))
    documents = list(corpus.documents[:count])
    tokens = torch.tensor([token for document in documents for token in document.tokens][:_ROWS])
    taps = torch.cat([corpus.features([document]).taps for document in documents])[:_ROWS].float() * draft.fc.scale
    return documents, tokens.to(taps.device), F.rms_norm(taps, taps.shape[1:])


def _embed(draft: Eagle3, tokens: Tensor) -> Tensor:
    return draft.midlayer.input_layernorm(F.embedding(tokens, draft.embedding).float())


def _coder(draft: Eagle3, seen: Tensor, others: Tensor) -> Tensor:
    """Return the map [code, size] from a normed embedding to a code. `others` fill in where few tokens were `seen`."""
    counts = torch.bincount(seen, minlength=draft.target_vocab_size).float()
    counts[others] += 0.05
    (tokens,) = counts.nonzero(as_tuple=True)
    weights = F.normalize(counts[tokens].sqrt(), p=1, dim=0)
    embedded = _embed(draft, tokens)
    common = F.normalize(weights @ embedded, dim=0)  # All tokens share this direction, so it would match any two.
    centre = torch.eye(len(common), device=common.device) - torch.outer(common, common)
    embedded = embedded @ centre
    variances, axes = torch.linalg.eigh(embedded.T * weights @ embedded)
    whiten = axes * (variances + _RIDGE * variances.mean()).rsqrt() @ axes.T
    coder = torch.linalg.qr(torch.randn(centre.shape)).Q.to(centre) @ whiten @ centre
    return coder / (weights @ (embedded @ coder.T).square()).mean().sqrt()


def _slow_channels(frequencies: Tensor, length: int) -> Tensor:
    """Return the channels of a head that RoPE turns by less than a radian over `length` tokens, or its slowest ones."""
    pairs = len(frequencies)
    slow = frequencies.argsort()[: max(1, pairs // 4, int((frequencies * length <= 1).sum()))]
    return torch.cat([slow, slow + pairs])


def _carry(draft: Eagle3, taps: Tensor, codes: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
    """Fit `fc` to put each row's own code into the directions that `head` reads least.

    Return the map that reads the code from the normed hidden state, and the hidden state's size before the norm.
    """
    fc = draft.fc.linear.weight
    quiet = torch.linalg.eigh(head.T @ head).eigenvectors[:, : codes.shape[1]]
    # The signs and order of eigenvectors depend on rounding, but the space that they span does not.
    quiet = torch.linalg.qr(quiet @ (quiet.T @ torch.randn(quiet.shape).to(quiet))).Q
    before = (taps @ fc.T).square().mean().sqrt()
    fc += quiet @ (_OWN_TOKEN * before * _regress(taps, codes, _RIDGE).T - quiet.T @ fc)
    after = (taps @ fc.T).square().mean().sqrt()
    return quiet.T * after / (_OWN_TOKEN * before), after


def _regress(inputs: Tensor, outputs: Tensor, ridge: float) -> Tensor:
    gram = inputs.T @ inputs
    gram.diagonal().add_(ridge * gram.diagonal().mean())
    return torch.linalg.solve(gram, inputs.T @ outputs)
