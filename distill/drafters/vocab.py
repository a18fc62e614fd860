"""Chooses a draft's vocabulary, and checks that a draft's tokenizer agrees with the target's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distill import Document, UserError, tally
from distill.drafters.tables import is_copy
from distill.targets import Pretrained

_RIDGE = 1e-3  # A head may have fewer rows than channels.


def choose_vocabulary(
    documents: Sequence[Document], size: int | None, target_size: int, *, learnt: Tensor | None = None
) -> Tensor:
    """Return the ids of the `size` tokens that are most frequent in the replies, in ascending order.

    Of tokens that are equally frequent, those that a draft has already `learnt` go first.
    """
    if size is None or size >= target_size:
        return torch.arange(target_size)
    counts = tally(documents)
    prompts = counts.prompts
    replies = counts.replies
    known = set() if learnt is None else set(learnt.tolist())
    # Other ties go by counts in prompts, which replies quote, then to the lower id: BPE numbers merges by frequency.
    ranked = sorted(range(target_size), key=lambda token: (-replies[token], token not in known, -prompts[token], token))
    return torch.tensor(sorted(ranked[:size]))


def refreshed_vocabulary(documents: Sequence[Document], learnt: Tensor, target_size: int, *, gain: float) -> Tensor:
    """Return the `learnt` vocabulary, or a new one of its size if that covers over `gain` more of the replies."""
    fresh = choose_vocabulary(documents, len(learnt), target_size, learnt=learnt)
    return fresh if coverage(documents, fresh) - coverage(documents, learnt) > gain else learnt


def carry_rows(rows: Tensor, old: Tensor, new: Tensor, start: Tensor) -> Tensor:
    """Move `rows` from the `old` vocabulary to the `new` one. A token that is added gets its row of `start`."""
    carried = start.detach().to(rows, copy=True)
    carried[torch.isin(new, old)] = rows.detach()[torch.isin(old, new)]  # Both vocabularies ascend.
    return carried


def carry_head(head: Tensor, old: Tensor, new: Tensor, target_head: Tensor) -> Tensor:
    """Move a draft's head from the `old` vocabulary to the `new` one.

    A head that was trained reads states of its own kind. So an added token gets the target's row through the linear
    map that best leads from the target's rows to the learnt ones, which for an untrained head is the identity.
    """
    start = target_head[new].float()
    theirs = target_head[old].float()
    if not is_copy(head, theirs):
        gram = theirs.T @ theirs
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
        start = start + start @ torch.linalg.solve(gram, theirs.T @ (head.detach().float() - theirs))
    return carry_rows(head, old, new, start=start)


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
