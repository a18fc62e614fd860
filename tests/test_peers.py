"""The benchmark against the peers, with stand-ins for them. tests/engines/test_peers.py runs the real ones."""

import math
import re
import runpy
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from bench.peers import contest, entries, tables
from bench.peers.arena import Arena, Paused, train
from bench.peers.entries import Entry
from bench.peers.learner import PeerLearner
from bench.peers.trials import BLOCK, EAGLE3, OURS, Outcome, Results, Trial
from conf.compose import compose_config
from distill import Batch, UserError
from distill.drafters.eagle3 import Eagle3Recipe

FIRST = Entry("speculators", EAGLE3, rates=(1, 2, 4), batch_sizes=(4, 8), search_replies=100)
SECOND = replace(FIRST, side="SpecForge")


def outcome(trial, length, seconds=10.0):
    counts = [(120, 120 / length * share) for share in (0.9, 1.0, 1.1)]
    return Outcome(trial, steps=100, seconds=seconds, counts=counts, accuracy=0.5, own_accuracy=0.51)


def peaked_at(rate):
    def run(trial):
        bonus = 0.1 * (trial.batch_size == 8) + sum(trial.settings.values())
        return outcome(trial, 3 - 0.1 * abs(math.log(trial.rate / rate)) + bonus)

    return run


@pytest.mark.parametrize(
    ("peak", "chosen", "trials", "is_bracketed"),
    [(2, 2, 6, True), (4, 4, 7, True), (0.5, 0.5, 8, True), (100, 16, 8, False)],
)
def test_the_search_goes_on_until_the_best_rate_has_two_neighbours(capsys, peak, chosen, trials, is_bracketed):
    found = contest.search(FIRST, peaked_at(peak), 100)
    assert (found.best.rate, found.best.batch_size, len(found.outcomes)) == (chosen, 8, trials)
    assert all(each.trial.is_search for each in found.outcomes)
    tables.show_search(found)
    assert ("may do better" not in capsys.readouterr().out) == is_bracketed


def test_the_full_run_keeps_the_options_that_gained_and_lowers_the_rate():
    entry = replace(FIRST, settings={"fixed": 0}, options=({"good": 0.2}, {"bad": -0.1}, {"better": 0.1}))
    found = contest.search(entry, peaked_at(2), 100)
    settings = {"fixed": 0, "good": 0.2, "better": 0.1}
    assert found.full_trial(100) == Trial("speculators", EAGLE3, 100, batch_size=8, rate=2, settings=settings)
    assert found.full_trial(1600).rate == 1.2


def race(second_seconds):
    """The first peer reaches 2 in 100 s, and the second 1.5, or 2.25 with more steps. Ours reaches 3, or 3.5."""

    def run(trial):
        if trial.is_search:
            return peaked_at(2)(trial)
        if trial.side == OURS:
            return outcome(trial, 3.5 if trial.seconds else 3)
        if trial.side == FIRST.side:
            return outcome(trial, 2, seconds=100)
        return outcome(trial, 2.25 if trial.steps else 1.5, seconds=second_seconds)

    found = contest.train_peers([FIRST, SECOND], run, 1000)
    contest.train_ours(found, run)
    return found


@pytest.mark.parametrize(("seconds", "steps", "ratio"), [(200, [], "2.50x"), (40, [250], "2.00x")])
def test_ours_is_held_against_the_best_peer_in_the_same_work_and_time(capsys, seconds, steps, ratio):
    found = race(seconds)
    assert [each.trial.steps for each in found.longer] == steps
    assert found.equal_steps.trial == Trial(OURS, EAGLE3, 1000, batch_size=8)
    assert found.equal_time.trial == Trial(OURS, EAGLE3, 1000, seconds=100)
    tables.show_contest(found)
    shown = capsys.readouterr().out
    assert re.search(r"equal replies and steps .*\| 3.00 \(.*\| 2.00x \(", shown)
    assert re.search(rf"equal replies and time .*\| 3.50 \(.*\| {ratio} \(", shown)


def test_the_ratio_is_paired_and_needs_accepted_tokens():
    trial = Trial(OURS, EAGLE3, 1)
    theirs = replace(outcome(trial, 1), counts=[(20, 10), (40, 10), (90, 10)])
    ratio = replace(theirs, counts=[(30, 10), (70, 10), (170, 10)]).accepted_over(theirs)
    assert (ratio.low, ratio.value, ratio.high) == pytest.approx((2, 2, 2))
    assert theirs.accepted_over(replace(theirs, counts=[(10, 10)] * 3)) is None


@pytest.mark.parametrize(
    ("needed", "tried", "words"),
    [
        (100, [83, 166], "about 100,"),
        (500, [166, 332, 664], "about 500,"),
        (2, [10, 20, 41, 83, 166], "at most 10"),
        (2000, [166, 332, 664, 1000], "more than that"),
    ],
)
def test_the_replies_that_we_need_lie_between_two_runs(capsys, needed, tried, words):
    found = race(200)
    contest.try_fewer_replies(found, lambda trial: outcome(trial, 2 + 0.2 * math.log(trial.replies / needed)))
    assert [each.trial.replies for each in found.fewer_replies] == tried
    tables.show_contest(found)
    assert f"our default recipe needs {words}" in capsys.readouterr().out


def test_a_stored_trial_is_run_again_only_in_another_context(tmp_path):
    calls = []

    def run(trial, paused):
        calls.append(trial)
        return outcome(trial, 2)

    trial = Trial(OURS, EAGLE3, 5)
    for source in "aab":
        assert Results(tmp_path, lambda _, source=source: source, run)(trial) == outcome(trial, 2)
    assert len(calls) == 2


class StandIn(PeerLearner):
    """A peer made of our own EAGLE-3, with plain cross-entropy and AdamW."""

    def build(self):
        self.draft = Eagle3Recipe(taps=list(self.terms.taps), copy_heads=False).build(self.target, self.corpus)
        self.optimizer = torch.optim.AdamW(self.draft.parameters(), self.trial.rate)
        self.parts = [self.draft, self.optimizer]

    def forward(self, document, taps, final):
        batch = Batch.pack([document], taps.device)
        logits = self.draft.logits(self.draft.unroll(batch, taps, 1).states[:, 0], batch.tokens[batch.anchors])
        labels = batch.labels[batch.anchors]
        return F.cross_entropy(logits, labels), (logits.argmax(-1) == labels).float().mean()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, folder):
        self.draft.save(folder)


@pytest.fixture
def job(small_job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bench.peers.arena.learner_class", lambda side: StandIn)
    return [each for each in small_job if not each.startswith("train.max_steps")]


@pytest.mark.parametrize("side", ["speculators", OURS])
def test_a_paused_trial_ends_as_an_unbroken_one(job, tmp_path, side):
    arena = Arena(compose_config(job), block=[])
    trial = Trial(side, EAGLE3, 12, batch_size=4, rate=0.01)
    unbroken, _ = arena.learner(trial)
    for step in range(3):
        unbroken.step(step)
    for _ in range(3):
        with pytest.raises(Paused):
            train(arena.learner(trial)[0], tmp_path / "state", spent=1000, deadline=0)
    resumed, _ = arena.learner(trial)
    assert train(resumed, tmp_path / "state", spent=0, deadline=0) > 1000
    torch.testing.assert_close(resumed.parts[0].state_dict(), unbroken.parts[0].state_dict())


def test_trials_share_their_replies_and_only_ours_depend_on_our_source(job, monkeypatch):
    arena = Arena(compose_config(job), block=[])
    parts = [{document.prompt for document in corpus.documents} for corpus in vars(arena.corpora).values()]
    assert len(set().union(*parts)) == sum(map(len, parts))
    peer, _ = arena.learner(Trial("speculators", EAGLE3, 10, batch_size=4, rate=0.01))
    ours, _ = arena.learner(Trial(OURS, EAGLE3, 10, batch_size=4))
    assert ours.steps == peer.steps == 3
    for epoch in (range(3), range(3, 6)):
        seen = [document.key for step in epoch for document in peer.batch(step)]
        assert sorted(seen) == sorted(document.key for document in ours.trainer.corpus.documents)
    trials = [peer.trial, Trial(OURS, EAGLE3, 10)]
    before = list(map(arena.context, trials))
    monkeypatch.setattr("bench.peers.arena.source_key", lambda: "changed")
    assert [arena.context(trial) == old for trial, old in zip(trials, before, strict=True)] == [True, False]


def test_a_missing_peer_is_refused_with_the_way_to_install_it(monkeypatch):
    monkeypatch.setitem(entries.VERSIONS, "SpecForge", "0.0")  # In case it is installed.
    with pytest.raises(UserError, match="pip install --no-deps"):
        entries.learner_class("SpecForge")


@pytest.mark.slow
def test_the_command_prints_its_tables_and_repeats_no_trial(job, monkeypatch, capsys):
    small = [Entry(FIRST.side, kind, rates=(0.01,), batch_sizes=(2,), search_replies=4) for kind in (EAGLE3, BLOCK)]
    monkeypatch.setattr(entries, "ENTRIES", small)

    def shown():
        monkeypatch.setattr(sys, "argv", ["peers", *job, "--sides", "speculators,draftsmith", "--block-replies", "10"])
        runpy.run_module("bench.peers", run_name="__main__", alter_sys=True)
        out = capsys.readouterr().out
        return out[out.index("speculators, EAGLE-3: the search") :]

    first = shown()
    assert re.findall(r"Draftsmith, equal replies and steps +\| (\d+) +\| (\d+)", first) == [("12", "6"), ("10", "5")]
    assert "SpecForge was left out" in first
    assert "not their speed on a GPU" in first
    monkeypatch.setattr(Arena, "run", None)
    assert shown() == first
