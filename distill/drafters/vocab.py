"""Chooses a draft's vocabulary, and checks that a draft's tokenizer agrees with the target's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distill import Document, UserError, tally
from distill.targets import Pretrained


def choose_vocabulary(documents: Sequence[Document], size: int | None, target_size: int) -> Tensor:
    """Return the ids of the `size` tokens that are most frequent in the replies, in ascending order."""
    if size is None or size >= target_size:
        return torch.arange(target_size)
    prompts, replies, *_ = tally(documents)
    # Ties go by counts in prompts, which replies quote, then to the lower id: BPE numbers its merges by frequency.
    ranked = sorted(range(target_size), key=lambda token: (-replies[token], -prompts[token], token))
    return torch.tensor(sorted(ranked[:size]))


def coverage(documents: Sequence[Document], vocabulary: Tensor) -> float:
    """Return the share of reply tokens that the draft can propose."""
    counts = tally(documents).replies
    return sum(counts[token] for token in vocabulary.tolist()) / counts.total()


def vocabulary_maps(vocabulary: Tensor, target_size: int) -> dict[str, Tensor]:
    """Return a draft vocabulary in the engines' form: target id = i + d2t[i], and t2d marks the members."""
    vocabulary = vocabulary.cpu()
    members = torch.zeros(target_size, dtype=torch.bool).index_fill_(0, vocabulary, True)
    return {"d2t": vocabulary - torch.arange(len(vocabulary)), "t2d": members}


def require_same_tokens(draft: Pretrained, target: Pretrained) -> None:
    """Refuse a draft whose tokenizer gives an id another token than the target's does. Either may know more ids."""
    ours = {index: token for token, index in draft.tokenizer.get_vocab().items()}
    for token, index in sorted(target.tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if ours.get(index, token) != token:
            raise UserError(
                f"{draft.name} and {target.name} have different tokens: id {index} is {ours[index]!r} in the draft "
                f"and {token!r} in the target. Choose a draft with the target's tokenizer."
            )
