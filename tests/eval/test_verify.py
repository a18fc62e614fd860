"""Exactness by enumeration: every way that a round's random choices can fall, with its probability."""

import itertools
from collections import defaultdict

import pytest
import torch

from distill.drafters import proposal as growth
from distill.drafters.proposal import Level, Proposal, Shape
from distill.sampling import Sampler, Sampling
from eval.verify import verify, verify_block

TOKENS = 3
SHARPNESS = 2  # A tree ranks by this power of the draft's probabilities.


class Scripted:
    """A sampler that follows a script of choices, then takes the first option and notes the others."""

    def __init__(self, sampling, script):
        self.sampling = sampling
        self.script = script
        self.taken = []
        self.others = []
        self.chance = 1.0

    def choice(self, weights):
        weights = weights.tolist()
        options = [index for index, weight in enumerate(weights) if weight > 0]
        if len(self.taken) < len(self.script):
            options = [self.script[len(self.taken)]]
        self.others += [[*self.taken, other] for other in options[1:]]
        self.taken.append(options[0])
        self.chance *= weights[options[0]] / sum(weights)
        return options[0]

    def coins(self, chances):
        return [bool(self.choice(torch.stack([1 - chance, chance]))) for chance in chances.clamp(max=1)]

    def pick(self, logits):
        probabilities = self.sampling.probabilities(logits)
        return torch.tensor([self.choice(probabilities[0])]), probabilities

    def distinct(self, probabilities, count):
        drawn = torch.zeros(len(probabilities), count, dtype=torch.long)
        for (row, left), place in itertools.product(enumerate(probabilities.clone()), range(count)):
            if left.sum() > 0:
                drawn[row, place] = self.choice(left)
                left[drawn[row, place]] = 0
        return drawn


def outcomes(play, sampling):
    scripts = [[]]
    results = defaultdict(float)
    while scripts:
        sampler = Scripted(sampling, scripts.pop())
        result = play(sampler)
        results[result] += sampler.chance
        scripts += sampler.others
    return results


def table(seed, tokens=TOKENS, spread=1.0):
    """A model: logits for every prefix."""
    generator = torch.Generator().manual_seed(seed)
    prefixes = (prefix for length in range(5) for prefix in itertools.product(range(tokens), repeat=length))
    return {prefix: spread * torch.randn(tokens, generator=generator) for prefix in prefixes}


def propose(draft, shape, sampler):
    prefixes = [()]
    vocabulary = torch.arange(len(draft[()]))

    def logits_at(level):
        nonlocal prefixes
        if level.depth:
            parents = prefixes if isinstance(level.parents, slice) else [prefixes[row] for row in level.parents]
            prefixes = [(*parent, token) for parent, token in zip(parents, level.tokens.tolist(), strict=True)]
        return torch.stack([draft[prefix] for prefix in prefixes])

    anchor = Level(0, torch.tensor([0]))
    if shape.nodes:
        return growth.tree(anchor, shape, sampler, vocabulary=vocabulary, logits_at=logits_at)
    return growth.chain(anchor, shape, sampler, vocabulary=vocabulary, logits_at=logits_at, confidence_at=None)


def branches(proposal):
    prefixes = [()]
    for row, token in zip(proposal.rows, proposal.tokens.tolist(), strict=True):
        prefixes.append((*prefixes[row], token))
    return prefixes


def rounds(verifier, shape, sampling, proposal=None):
    """The target, and the probability of each sequence that a round can emit."""
    target = table(0)
    draft = table(1)

    def play(sampler):
        proposed = proposal or propose(draft, shape, sampler)
        prefixes = branches(proposed)
        path, token = verifier(torch.stack([target[prefix] for prefix in prefixes]), proposed, sampler)
        return (*prefixes[path[-1] + 1 if path else 0], token)

    return target, outcomes(play, sampling)


def worst_error(target, emitted, sampling, length=4):
    """Continue each outcome with the target alone, and compare with the target alone."""
    p = {prefix: sampling.probabilities(logits[None])[0] for prefix, logits in target.items()}

    def chance(sequence, first):
        return float(torch.tensor([p[sequence[:i]][sequence[i]] for i in range(first, length)]).prod())

    return max(
        abs(chance(s, 0) - sum(emitted.get(s[:n], 0) * chance(s, n) for n in range(1, length + 1)))
        for s in itertools.product(range(TOKENS), repeat=length)
    )


@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(0.7, top_k=2)], ids=["plain", "top-k"])
@pytest.mark.parametrize(
    ("verifier", "shape"),
    [
        *itertools.product((verify, verify_block), (Shape(3), Shape(3, min_confidence=0.35))),
        (verify, Shape(2, nodes=3)),
        (verify, Shape(1, nodes=3)),
        (verify, Shape(3, 0.2, nodes=3)),
    ],
)
def test_a_round_has_the_targets_exact_distribution(verifier, shape, sampling):
    target, emitted = rounds(verifier, shape, sampling)
    assert worst_error(target, emitted, sampling) < 1e-6
    assert max(map(len, emitted)) > 1


@pytest.mark.parametrize(("verifier", "parents"), [(verify, [-1, 0, -1]), (verify_block, None)])
def test_so_has_a_proposal_that_was_not_drawn(verifier, parents):
    proposal = Proposal(torch.tensor([0, 2, 1]), parents=parents)
    assert worst_error(*rounds(verifier, None, Sampling(1.0), proposal), Sampling(1.0)) < 1e-6


def test_the_enumeration_finds_the_bias_of_passing_the_top_tokens_off_as_drawn(monkeypatch):
    monkeypatch.setattr(Scripted, "distinct", lambda _, probabilities, count: probabilities.topk(count).indices)
    assert worst_error(*rounds(verify, Shape(2, nodes=3), Sampling(1.0)), Sampling(1.0)) > 1e-3


def test_block_verification_emits_more():
    token, block = (
        sum(len(sequence) * chance for sequence, chance in rounds(rule, Shape(3), Sampling(1.0))[1].items())
        for rule in (verify, verify_block)
    )
    assert block > token + 0.02


@pytest.mark.parametrize("nodes", [1, 4, 16])
def test_a_tree_holds_the_likeliest_branches(nodes):
    draft = table(2, tokens=5)
    scores = {(): 1.0}
    for prefix in (prefix for prefix in draft if prefix):
        scores[prefix] = scores[prefix[:-1]] * float((SHARPNESS * draft[prefix[:-1]]).softmax(0)[prefix[-1]])
    proposal = propose(draft, Shape(4, nodes=nodes), Sampler(Sampling()))
    assert set(branches(proposal)) == set(sorted(scores, key=scores.get, reverse=True)[: nodes + 1])


def test_distinct_draws_have_the_right_frequencies():
    probabilities = torch.tensor([0.6, 0.0, 0.3, 0.1])
    drawn = Sampler(Sampling(1.0)).distinct(probabilities.expand(20000, -1), 4)
    assert (drawn[:, 3] == 1).all()
    for first, second in itertools.permutations((0, 2, 3), 2):
        exact = probabilities[first] * probabilities[second] / (1 - probabilities[first])
        assert abs(((drawn[:, 0] == first) & (drawn[:, 1] == second)).float().mean() - exact) < 0.01
