"""PEER_PACKAGES names the folder with speculators and SpecForge, as `bench.peers --packages` does."""

import pytest
import torch
from torch.testing import assert_close

from bench.peers.arena import Arena, Paused, train
from bench.peers.entries import ENTRIES
from bench.peers.trials import DEPTH, EAGLE3, Trial
from conf.compose import compose_config
from eval.replay import load_for_replay, unroll_along
from tests.engines.process import tool

pytestmark = pytest.mark.engines


def own_logits(learner, document, corpus, monkeypatch):
    """[anchors, depth, vocabulary]: what the peer's loss is given for a document."""
    draft = learner.draft
    anchors = torch.tensor(document.anchors)
    seen = []
    if learner.trial.kind == EAGLE3:
        draft.lm_head.register_forward_hook(lambda _, __, output: seen.append(output[0, anchors - 1]))
        learner.own_accuracy([document], corpus)
        return torch.stack(seen, 1)

    def spy(owner, name, pick):
        original = getattr(owner, name)

        def recording(*arguments, **options):
            result = original(*arguments, **options)
            seen.append(pick(arguments, result).view(len(anchors), DEPTH, -1))
            return result

        monkeypatch.setattr(owner, name, recording)

    if learner.trial.side == "SpecForge":
        spy(draft, "apply_logits_head", lambda _, result: result)
    else:
        spy(pytest.importorskip("speculators.models.dspark.core"), "compute_metrics", lambda given, _: given[0])
    learner.own_accuracy([document], corpus)
    return torch.cat(seen)


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: f"{entry.side}-{entry.kind}")
def test_a_peer_resumes_and_our_replay_has_its_own_logits(small_job, tmp_path, monkeypatch, entry):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tool("PEER_PACKAGES"))
    arena = Arena(compose_config([*small_job, "drafter.vocab_size=40"]), block=[])
    settings = entry.settings | {key: value for option in entry.options for key, value in option.items()}
    settings.pop("num_anchors", None)
    trial = Trial(entry.side, entry.kind, 12, batch_size=2, rate=0.01, settings=settings)
    unbroken, _ = arena.learner(trial)
    start = unbroken.draft.fc.weight.detach().clone()
    train(unbroken, tmp_path / "state", spent=0, deadline=float("inf"))
    assert not torch.equal(unbroken.draft.fc.weight, start)
    with pytest.raises(Paused):
        train(arena.learner(trial)[0], tmp_path / "state", spent=0, deadline=0)
    learner, _ = arena.learner(trial)
    train(learner, tmp_path / "state", spent=0, deadline=float("inf"))
    assert_close(learner.draft.state_dict(), unbroken.draft.state_dict())

    learner.save(tmp_path / "draft")
    corpus = arena.corpora.test
    document = max(corpus.documents, key=lambda each: len(each.reply))
    theirs = own_logits(learner, document, corpus, monkeypatch)
    depth = theirs.shape[1]
    draft = load_for_replay(str(tmp_path / "draft"), arena.inputs.target)
    parts = unroll_along(draft, document, corpus.features([document]).taps, depth)
    ours = torch.cat([part.logits for part in parts])
    within = torch.arange(len(ours))[:, None] + torch.arange(depth) < len(ours)
    assert_close(ours[within], theirs[within], atol=2e-4, rtol=1e-3)
