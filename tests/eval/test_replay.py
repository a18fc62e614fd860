"""A replay counts the rounds that decoding takes."""

import itertools

import pytest

from distill import Document, Sampling
from distill.drafters import load_draft
from distill.drafters.block import DflashRecipe
from distill.targets import ReplyWriter
from eval.measure import Bench
from eval.replay import Replay, Round, load_for_replay, replay
from eval.stats import accept_length, pooled_accept_length
from eval.typical import memory_corpus
from tests import tiny


def expected_rounds(chances):
    return Replay(Document((), ()), chances, confidences=chances).count(2)[1]


def test_rounds_start_where_the_last_one_ended():
    assert expected_rounds([[1, 1]] * 7) == 3
    assert expected_rounds([[0, 1]] * 7) == 7
    assert expected_rounds([[0.25, 1]] * 2) == 1.75


def test_a_replay_cuts_chains_and_looks_up_as_llama_cpp_does():
    document = Document((0, 1, 2, 3, 4, 5, 9, 1), (2, 3, 4, 7, 8, 6))
    one = Replay(document, [[1, 1, 1]] * 5, [[0.9, 0.4, 0.9]] * 5)
    cut = Round(1, 2, is_cut=True)
    assert list(one.rounds(3)) == [Round(3, 4), Round(0, 1, anchor=4)]
    assert list(one.rounds(3, min_confidence=0.5)) == [cut, cut._replace(anchor=2), Round(0, 1, anchor=4)]
    assert list(one.rounds(3, lookup=2)) == [Round(3, 3), Round(1, 2, anchor=3)]


def decode_and_replay(bench, name, count):
    """Decodes at depth 3, and unrolls no further than that."""
    target = bench.target
    runs = bench.count(bench.decoder(load_draft(name, target), 3), tiny.prompts(count), "")
    documents = [Document(tuple(run.prompt_ids), tuple(run.output_ids)) for run in runs]
    draft = load_for_replay(name, target)
    features = memory_corpus(target, documents, draft.feature_layers).features
    return runs, replay(draft, documents, features, 3, sampling=bench.sampling, target=target)


@pytest.mark.parametrize("name", tiny.RECIPES)
def test_a_greedy_replay_takes_the_very_rounds_that_decoding_does(target, saved_draft, name):
    runs, replays = decode_and_replay(Bench(target, tiny.GREEDY, 40), saved_draft(name), 3)
    # The last blocks of a reply are narrower than the unroll's.
    compared = slice(-3) if isinstance(tiny.RECIPES[name], DflashRecipe) else slice(None)
    for run, one in zip(runs, replays, strict=True):
        decoded = list(map(Round, run.proposed, run.rounds))[compared]
        assert [each._replace(anchor=0) for each in one.rounds(3)][: len(decoded)] == decoded
    assert accept_length(runs) > 1.1


@pytest.mark.parametrize("name", ["eagle3", "dflash2", "dspine", "lm"])
def test_a_sampled_replay_gives_the_accept_length_in_expectation(target, saved_draft, name):
    runs, replays = decode_and_replay(Bench(target, Sampling(0.7, top_k=4), 14), saved_draft(name), 50)
    predicted = pooled_accept_length(each.count(3) for each in replays)
    assert predicted == pytest.approx(accept_length(runs), rel=0.04)
    assert predicted > 1.1


def test_a_reply_of_one_token_has_no_round_to_replay(target, saved_draft):
    draft = load_for_replay(saved_draft("eagle3"), target)
    assert replay(draft, [Document((1, 5), (7,))], features=None, depth=3) == []


@pytest.mark.parametrize("sampling", [tiny.GREEDY, Sampling(0.8)])
@pytest.mark.parametrize("name", tiny.RECIPES)
def test_a_replay_reads_each_prefix_once_and_counts_the_same(target, saved_draft, name, sampling):
    draft = load_for_replay(saved_draft(name), target)
    prompts = [(*[3, 4, 5, 6 + number % 2] * 35, *prompt) for number, prompt in enumerate(tiny.prompts(8))]
    documents = [document for document, _ in ReplyWriter(target, sampling, 12).write(prompts)]
    corpus = memory_corpus(target, documents, draft.feature_layers)
    read = []

    def features(chosen):
        read.extend(each.length for each in chosen)
        return corpus.features(chosen)

    alone = [replay(draft, [each], features, 3, sampling=sampling, target=target) for each in documents]
    read.clear()

    together = replay(draft, documents, features, 3, sampling=sampling, target=target)

    assert sum(read) < 0.45 * sum(each.length for each in documents)
    for one, expected in zip(together, itertools.chain(*alone), strict=True):
        assert one.document == expected.document
        assert one.count(3) == pytest.approx(expected.count(3), rel=0.01)
