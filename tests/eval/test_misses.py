"""Why rounds end, and the comparison of drafts by exact counts."""

from pathlib import Path

import pytest
from transformers import AutoTokenizer

from distill import Document
from distill.data import Template
from eval.counts import Counted, paired_changes, unpaired_changes
from eval.decode import Decoded
from eval.misses import MissedReplies
from eval.replay import Replay
from eval.report.verdict import explain_verdict, with_verdict
from tests import served, tiny
from tests.terms import save_byte_model


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return Template(AutoTokenizer.from_pretrained(save_byte_model(tmp_path_factory.mktemp("bytes"))))


def missed(template, prompt, reply, marks, unknown=""):
    """A draft of depth 2 that misses the characters marked x, and those marked t by a near tie, always with a `?`."""
    tokens = [template.tokenizer.encode(text, add_special_tokens=False) for text in (prompt, reply, "?", unknown)]
    assert len(tokens[1]) == len(reply) == len(marks)
    places = [[marks[min(len(marks) - 1, anchor + depth)] for depth in (1, 2)] for anchor in range(len(reply) - 1)]
    replay = Replay(
        Document(tuple(tokens[0]), tuple(tokens[1])),
        chances=[[float(mark == " ") for mark in row] for row in places],
        confidences=[[1.0, 1.0] for _ in places],
        guesses=[tokens[2] * 2 for _ in places],
        gaps=[[0.1 if mark == "t" else 5.0 for mark in row] for row in places],
    )
    return MissedReplies([replay], [1.0], vocabulary=set(range(300)) - set(tokens[3]), template=template)


@pytest.mark.parametrize(
    ("prompt", "reply", "marks", "kind"),
    [
        ("", "..z...", "  t   ", "vocabulary"),
        ("", "..7...", "  t   ", "near_tie"),
        ("n=17", "=17..", "  x  ", "copy"),
        ("n=18", "=17..", "  x  ", "digits"),
        ("", "```.y..", "    x  ", "code"),
        ("", "```.```.y..", "        x  ", "other"),
        ("", "<think>y..", "       x  ", "reasoning"),
        ("<think>\n", "..y...", "  x   ", "reasoning"),
        ("<think>\n", "</think>..y..", "          x  ", "other"),
    ],
)
def test_a_miss_is_of_the_first_kind_that_fits(template, prompt, reply, marks, kind):
    (found,) = missed(template, prompt or ">", reply, marks, unknown="z").misses()
    (example,) = found.examples
    place = len(marks) - len(marks.lstrip())
    assert (found.kind, found.share) == (kind, 1)
    assert (example["draft"], example["target"]) == ("?", reply[place])
    assert example["context"].endswith(reply[:place])


def test_mending_a_kind_counts_the_rounds_again_and_the_ceiling_keeps_the_near_ties(template):
    replies = missed(template, ">", "k1l2mnopqrstu", " x x t       ")
    found = {each.kind: (each.share, each.accept_length) for each in replies.misses()}
    # Unmended, the rounds end at 1, 3, 5, 8, 11 and 12.
    assert found == {"digits": (pytest.approx(2 / 3), 12 / 5), "near_tie": (pytest.approx(1 / 3), 12 / 5)}
    assert replies.ceiling() == 12 / 5


def test_a_report_accounts_for_each_round_that_decoding_corrected(runs):
    run = runs["eagle3"]
    report = tiny.read(run / "report.json")
    samples = tiny.read(run / "samples.jsonl")
    corrected = sum(sum(row["corrected"][:-1]) for row in samples)  # A miss at a reply's end costs nothing.

    assert [row["replayed_rounds"] for row in samples] == [len(row["rounds"]) for row in samples]
    assert sum(row["share"] for row in report["misses"]) == pytest.approx(1)
    for row in report["misses"]:
        assert row["share"] * corrected == pytest.approx(round(row["share"] * corrected))
        assert report["accept_length"] <= row["accept_length"] <= served.DEPTH + 1
        assert all(each["draft"] != each["target"] for each in row["examples"])
    assert "Why rounds end" in (run / "report.html").read_text()


def test_sampled_rounds_have_misses_and_lookup_has_none(runs, command):
    command("eval", f"draft={runs['eagle3']}", "sampling.temperature=1", "run.dir=sampled")
    command(
        "eval", "draft=lookup", f"target.model={runs.target}", f"eval.path={runs.data}", "eval.limit=2", "run.dir=l"
    )

    assert sum(row["share"] for row in tiny.read("sampled/report.json")["misses"]) == pytest.approx(1)
    assert tiny.read("l/report.json")["misses"] == []


def counts(**rounds):
    """Replies of 60 tokens after the first, each a conversation, with these rounds by category."""
    pairs = [(name, each) for name, own in rounds.items() for each in own]
    return [Counted(Decoded([1], [0] * 61, category=name), each) for name, each in pairs]


def judged(now, then):
    """A report in which wall time cannot tell the draft from its incumbent."""
    noisy = {"value": 1.0, "low": 0.7, "high": 1.4}
    speedup = {"value": 2, "low": 1.5, "high": 2.5}
    changes = [vars(each) | {"ratio": vars(each.ratio)} for each in paired_changes(now, then)]
    incumbent = {"speedup": speedup, "against_winner": noisy, "by_counts": changes}
    report = {"draft": "d", "depth": 3, "prompts": 9, "min_confidence": 0, "speedup": speedup, "findings": []}
    return with_verdict(report | {"incumbent": incumbent}, None)


def test_exact_counts_decide_where_wall_time_ties():
    report = judged(counts(a=[20, 22, 25, 18]), counts(a=[29, 31, 35, 26]))
    assert report["replace"] == "yes"
    assert "this draft has 1.42x" in explain_verdict(report)


@pytest.mark.parametrize(("others", "word"), [(8, "no"), (80, "yes")])
def test_a_slice_that_is_clearly_worse_keeps_the_incumbent_if_it_has_real_traffic(others, word):
    report = judged(counts(a=[15, 16] * others, b=[30, 33, 31]), counts(a=[30, 33] * others, b=[25, 27, 26]))
    assert (report["replace"], "worse on category b" in explain_verdict(report)) == (word, word == "no")


def test_drift_in_one_slice_shows_although_another_has_gained():
    then = counts(a=[20, 22, 21, 19], b=[20, 22, 21, 19])
    changes = unpaired_changes(counts(a=[12, 13, 12], b=[30, 29, 31], c=[40, 41]), then)
    assert [each.name for each in changes if each.is_drop(0.1)] == ["b", "c"]
    assert not any(each.is_drop(0.1) for each in unpaired_changes(counts(a=[12, 40, 22]), then))


def test_an_incumbent_is_counted_only_if_it_has_the_same_shape(runs, command):
    weaker = served.with_a_wrong_part(runs["eagle3"], Path("weaker"), "o_proj.weight")
    for name, incumbent in (("same", weaker), ("other", runs["eagle3_slim"])):
        command("eval", f"draft={runs['eagle3']}", f"eval.incumbent={incumbent}", f"run.dir={name}")
    report = tiny.read("same/report.json")

    lead = report["accept_length"] / report["incumbent"]["accept_length"]
    assert report["incumbent"]["by_counts"][0]["ratio"]["value"] == pytest.approx(lead)
    assert "by_counts" not in tiny.read("other/report.json")["incumbent"]
