"""Writes working attention heads into a new EAGLE-3 layer, which remains an ordinary Llama layer.

The newest token reaches the layer's MLP only through attention, so a draft with random weights spends its first steps
learning to attend to its own row, and many more learning to copy. A *self head* starts by reading the newest token. A
*copy head* finds the rows whose own token equals the newest one, and raises the logit of the token that followed there.
"""

import math
from typing import Any

import torch
from torch import Tensor

from distill.drafters.base import Corpus
from distill.drafters.eagle3.model import Eagle3
from distill.drafters.fits import Codes, Excerpt, mix_axes, regress, size_of

# The attention score of two equal tokens.
_SELF_SCORE = 9.7
_COPY_SCORE = 9.0
_NOISE = 0.3  # What remains of those heads' random queries and keys.
_VALUE = 0.6  # The size of their values.
_OWN_TOKEN = 2.0  # The size of a row's own code in the hidden state, relative to the other channels.
_COPIED = 10.0  # The strength of a copied token in the output.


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
    excerpt = Excerpt.take(draft, corpus)
    codes = Codes(draft, excerpt.tokens, norm=draft.midlayer.input_layernorm, head=draft.lm_head.weight)
    parts = codes.reader(selfs * dim).view(selfs, dim, size)  # Each head reads its own part of the code.
    unit = dim**0.25 / draft.rope.attention_scaling  # Undoes the scaling of scores, and RoPE's.

    q[: selfs + copies] *= _NOISE
    k[: selfs + copies] *= _NOISE
    v[: selfs + copies] = 0
    v[: selfs + copies, 0, :, 0] = _VALUE * torch.cat([parts, parts[:copies]])
    for weight in (q, k):
        weight[:selfs, :, :, 0] += unit * math.sqrt(_SELF_SCORE / dim) * parts[0]
    if not copies:
        return

    slow = excerpt.slow_channels(draft.rope.inv_freq, attention)
    matched = parts[0, : len(slow)]
    gain = unit * math.sqrt(_COPY_SCORE / len(slow))
    own = regress(excerpt.taps, codes.embed(excerpt.tokens) @ matched.T).T
    reader, hidden_size = _carry(draft, excerpt.some_taps, own, head=codes.head)
    q[selfs : selfs + copies, :, slow, 0] += gain * matched
    k[selfs : selfs + copies, :, slow, 1] += gain * reader

    output = _COPIED * hidden_size / _VALUE * codes.writer(parts[:copies].flatten(0, 1))
    attention.o_proj.weight.view(size, count, group, dim)[:, selfs : selfs + copies] = (
        output.reshape(size, copies, 1, dim) / group
    )


def _carry(draft: Eagle3, taps: Tensor, code: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
    """Have `fc` put the `code` [channels, inputs] of each row's token into the directions that `head` reads least.

    Return the map that reads the code from the normed hidden state, and the hidden state's size before the norm.
    """
    fc = draft.fc.linear.weight
    quiet = mix_axes(torch.linalg.eigh(head.T @ head).eigenvectors[:, : len(code)])
    before = size_of(taps @ fc.T)
    fc += quiet @ (_OWN_TOKEN * before * code - quiet.T @ fc)
    after = size_of(taps @ fc.T)
    return quiet.T * after / (_OWN_TOKEN * before), after
