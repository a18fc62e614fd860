"""Replays drafts along the replies of a test, to say why rounds end and to compare the drafts by exact counts."""

import functools
from collections.abc import Callable, Mapping, Sequence

from distill import Document
from distill.drafters import Drafter
from distill.samples import bundle_documents
from distill.targets import Features
from eval.counts import Counted, counted_accept_length
from eval.decode import Decoded
from eval.inputs import Inputs
from eval.misses import MissedReplies
from eval.replay import Replay, load_for_replay, members_of, replay
from eval.result import Diagnosis

_OWN = "own"

FeaturesAt = Callable[[tuple[int, ...]], Callable[[Sequence[Document]], Features]]  # By the taps.


def diagnose(
    inputs: Inputs, runs: Sequence[Decoded], draft: str, *, others: Mapping[str, str], depth: int, features: FeaturesAt
) -> Diagnosis:
    """Replay a saved draft, and `others` by their role, as chains of this depth."""
    drafts = {role: load_for_replay(name, inputs.ends) for role, name in {_OWN: draft, **others}.items()}
    replays = _replay_each(inputs, drafts, runs, depth=depth, features=features)
    own = replays.pop(_OWN)
    with_rounds = [run for run in runs if _document(run) in own]
    missed = MissedReplies(
        [own[_document(run)] for run in with_rounds],
        [run.weight for run in with_rounds],
        vocabulary=set(drafts[_OWN].vocabulary.tolist()),
        template=inputs.renderer.template,
    )
    return Diagnosis(
        counts=_count(runs, own, depth),
        others={role: _count(runs, theirs, depth) for role, theirs in replays.items()},
        by_depth=[counted_accept_length(_count(runs, own, each)) for each in range(1, depth + 1)],
        misses=missed.misses(),
        ceiling=missed.ceiling(),
    )


def count_rounds(
    inputs: Inputs, runs: Sequence[Decoded], draft: str, *, depth: int, features: FeaturesAt
) -> list[Counted]:
    """Count a saved draft's rounds along replies, as `diagnose` does."""
    drafts = {draft: load_for_replay(draft, inputs.ends)}
    return _count(runs, _replay_each(inputs, drafts, runs, depth=depth, features=features)[draft], depth)


def _replay_each(
    inputs: Inputs, drafts: Mapping[str, Drafter], runs: Sequence[Decoded], *, depth: int, features: FeaturesAt
) -> dict[str, dict[Document, Replay]]:
    """Replay all drafts along one bundle of replies at a time, so that the target reads it once for equal taps."""
    sampling = inputs.config.sampling
    found = {role: dict[Document, Replay]() for role in drafts}
    held = dict[tuple[tuple[int, ...], tuple[Document, ...]], Features]()

    def read(taps: tuple[int, ...], documents: Sequence[Document]) -> Features:
        if (key := (taps, tuple(documents))) not in held:
            held[key] = features(taps)(documents)
        return held[key]

    for bundle in bundle_documents(dict.fromkeys(each for each in map(_document, runs) if each.anchors)):
        held.clear()
        for role, draft in drafts.items():
            target = inputs.ends if role == _OWN or not sampling.greedy else None
            own = functools.partial(read, draft.feature_layers)
            replays = replay(draft, members_of(bundle), own, depth, sampling=sampling, target=target)
            found[role] |= {each.document: each for each in replays}
    return found


def _document(run: Decoded) -> Document:
    return Document(tuple(run.prompt_ids), tuple(run.output_ids))


def _count(runs: Sequence[Decoded], replays: Mapping[Document, Replay], depth: int) -> list[Counted]:
    return [Counted(run, each.count(depth)[1] if (each := replays.get(_document(run))) else 0.0) for run in runs]
