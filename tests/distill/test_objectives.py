import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import jensenshannon
from torch.testing import assert_close

from distill.objectives.acceptance import Accept, Dpace, Lk, TotalVariation
from distill.objectives.base import Chunk, Teacher
from distill.objectives.divergences import CrossEntropy, ForwardKl, JensenShannon, ReverseKl
from distill.objectives.mix import Auto, Mix
from distill.sampling import Sampling
from tests import tiny

V = 4
DEPTH = 3
ALL = torch.arange(V)
SOME = torch.tensor([0, 2, 3])
OBJECTIVES = [ForwardKl(), ReverseKl(), JensenShannon(), CrossEntropy(), TotalVariation(), Lk(), Accept()]


def chunk(draft_logits, target_logits, labels, sampling, vocabulary=ALL, progress=1.0):
    """One anchor, with a target whose head is the identity."""
    head = {"logits": lambda final: final, "partial_head": lambda ids: lambda final: final[:, ids]}
    teacher = Teacher(SimpleNamespace(vocab_size=target_logits.shape[-1], **head), vocabulary, sampling)
    ones = torch.ones(1, len(labels))
    rows = torch.arange(len(labels))[None]
    index = teacher.draft_index[torch.tensor([labels])]
    return Chunk(
        logits=draft_logits[None],
        labels=index,
        valid=ones.bool(),
        weights=ones,
        progress=progress,
        teacher=teacher,
        final=target_logits,
        rows=rows,
    )


@pytest.fixture
def logits():
    return torch.randn(2, 1, V, generator=torch.Generator().manual_seed(0)) * 2


def test_each_objective_equals_its_formula(logits):
    q, p = (logits[:, 0] / 0.7).softmax(-1)
    kl = F.kl_div(q.log(), p, reduction="sum")
    tv = (p - q).abs().sum() / 2
    share = torch.exp(-3 * (1 - tv))
    divergences = [kl, F.kl_div(p.log(), q, reduction="sum"), jensenshannon(p, q) ** 2, -q[1].log()]
    expected = [*divergences, tv, share * kl + (1 - share) * tv, 0.9 * tv + 0.1 * kl]
    view = chunk(*logits, [1], Sampling(0.7))
    assert [float(objective(view)) for objective in OBJECTIVES] == pytest.approx(list(map(float, expected)), abs=1e-5)
    mix = Mix({"a": 0.5, "b": 2.0, "c": 0.0}, {"a": ForwardKl(), "b": TotalVariation(), "c": None})
    assert_close(mix(view), 0.5 * kl + 2 * tv)


def test_dpace_weights_each_position_by_the_lengths_that_depend_on_it():
    logits = torch.tensor([[0.8, 0.2, 1e-9, 1e-9], [0.4, 0.6, 1e-9, 1e-9]]).log().requires_grad_()
    loss = Dpace()(chunk(logits, logits.detach(), [0, 0], tiny.GREEDY))
    weights = torch.tensor([0.9 + 0.9 * 0.7, 0.9 * 0.7])
    assert_close(loss, -weights @ torch.tensor([0.8, 0.4]).log())
    assert_close(torch.autograd.grad(loss, logits)[0][:, 1], weights * torch.tensor([0.2, 0.6]))


def test_accept_takes_over_from_kl_during_its_warm_up(logits):
    start, half, end = (chunk(*logits, [1], Sampling(1.0), progress=progress) for progress in (0, 0.2, 0.4))
    accept = Accept(warmup=0.4, kl_weight=0)
    kl = ForwardKl()(start)
    tv = TotalVariation()(start)
    assert_close([accept(start), accept(half), accept(end)], [kl, (kl + tv) / 2, tv])


@pytest.mark.parametrize(
    ("sampling", "winner", "loser"), [(tiny.GREEDY, ForwardKl, Accept), (Sampling(1.0), Accept, ForwardKl)]
)
def test_the_default_follows_the_sampling(logits, sampling, winner, loser):
    view = chunk(*logits, [1], sampling)
    assert Auto()(view) == winner()(view) != loser()(view)


@pytest.mark.parametrize("rows", [0, 8, 21])
def test_the_teacher_gives_every_row_its_sampled_probabilities(rows):
    sampling = Sampling(0.7, top_p=0.9)
    logits = torch.randn(rows, V, generator=torch.Generator().manual_seed(0))
    teacher = Teacher(SimpleNamespace(vocab_size=V, logits=lambda final: final), SOME, sampling)
    assert_close(teacher.mass(logits).values, sampling.probabilities(logits)[:, SOME])


@pytest.mark.parametrize("objective", [*OBJECTIVES, Dpace()], ids=lambda objective: type(objective).__name__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_teachers_candidates_give_the_loss_and_gradient_of_the_whole_vocabulary(objective, dtype, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    target = torch.randn(6, 300, generator=generator).mul(8).round() / 4  # With ties at the cut.
    target[:, 0] = 5  # Index 0 also stands for the tokens that the draft lacks.
    vocabulary = torch.tensor([token for token in range(300) if token % 3 < 2])
    draft = (target[:, vocabulary] + torch.randn(6, 200, generator=generator)).to(dtype).requires_grad_()
    labels = [*target[:3].argmax(-1).tolist(), 0, 2, int(target[5, :2].argmin())]

    def differentiate():
        view = chunk(draft, target, labels, Sampling(0.7, top_p=0.9, top_k=12), vocabulary, progress=0.2)
        loss = objective(view)
        width = view.teacher.mass(target).values.shape[1]
        return width, (loss, *view.measured, view.p), torch.autograd.grad(loss, draft)[0].float()

    few, values, gradient = differentiate()
    monkeypatch.setattr(Sampling, "candidates", lambda *_: None)
    many, expected_values, expected_gradient = differentiate()
    assert (few, many) == (56, 200)
    # Over the whole vocabulary, a CPU computes the cross-entropy in the logits' own precision.
    assert_close(values[0], expected_values[0], atol=1e-5, rtol=1e-5 if dtype == torch.float32 else 4e-3)
    assert_close(values[1:], expected_values[1:], atol=1e-5, rtol=1e-5)
    assert_close(gradient, expected_gradient, atol=1e-5 if dtype == torch.float32 else 6e-3, rtol=2e-2)


def test_a_reduced_vocabulary_cannot_win_the_mass_outside_it(logits):
    target = logits[1]
    perfect = chunk(target[:, SOME], target, [0], Sampling(1.0), SOME)
    assert_close(TotalVariation()(perfect), target.softmax(-1)[0, 1])
    assert_close(ForwardKl()(perfect), torch.tensor(0.0))


def test_when_greedy_acceptance_is_the_drafts_probability_of_the_argmax():
    draft, target = torch.randn(2, 2, V, generator=torch.Generator().manual_seed(1))
    labels = target.argmax(-1).tolist()
    first, second = draft.softmax(-1)[[0, 1], labels]
    assert_close(Accept(kl_weight=0)(chunk(draft, target, labels, tiny.GREEDY)), 2 - first - first * second)


@pytest.mark.parametrize("vocabulary", [ALL, SOME], ids=["all", "reduced"])
@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(0.7, top_k=3)], ids=["plain", "top-k"])
def test_the_accept_estimator_and_its_gradient_equal_brute_force(vocabulary, sampling):
    """The mean over the target's continuations, against the mean over all that the draft could propose."""
    generator = torch.Generator().manual_seed(2)
    prefixes = [prefix for length in range(DEPTH) for prefix in itertools.product(range(V), repeat=length)]
    target = dict(zip(prefixes, 1.5 * torch.randn(len(prefixes), V, generator=generator), strict=True))
    weights = torch.randn(len(prefixes), len(vocabulary), generator=generator, requires_grad=True)
    draft = dict(zip(prefixes, weights, strict=True))
    p = {prefix: sampling.probabilities(row[None])[0] for prefix, row in target.items()}

    def accepted_after(prefix):
        if len(prefix) == DEPTH:
            return 0
        proposals = zip(vocabulary.tolist(), (draft[prefix] / sampling.temperature).softmax(-1), strict=True)
        return sum(q * (p[prefix][x] / q).clamp(max=1) * (1 + accepted_after((*prefix, x))) for x, q in proposals)

    estimate = 0
    for reply in itertools.product(range(V), repeat=DEPTH):
        along = [reply[:d] for d in range(DEPTH)]
        chance = torch.stack([p[prefix][token] for prefix, token in zip(along, reply, strict=True)]).prod()
        rows = (torch.stack([table[prefix] for prefix in along]) for table in (draft, target))
        estimate = estimate + chance * (DEPTH - Accept(kl_weight=0)(chunk(*rows, reply, sampling, vocabulary)))

    exact = accepted_after(())
    assert_close(estimate, exact)
    assert_close(*(torch.autograd.grad(value, weights, retain_graph=True) for value in (estimate, exact)))


@pytest.mark.parametrize("objective", [*OBJECTIVES, Dpace()], ids=lambda objective: type(objective).__name__)
@pytest.mark.parametrize("sampling", [tiny.GREEDY, Sampling(0.8, top_k=5)], ids=["greedy", "sampled"])
def test_each_objective_raises_acceptance_whatever_the_chunk(target, objective, sampling):
    steps = 12 if sampling.greedy else 25
    settings = {"objective": objective, "sampling": sampling, "max_steps": steps, "batch_size": 6}
    whole, cut = (tiny.trainer(target, tiny.RECIPES["eagle3"], chunk=size, **settings) for size in (999, 20))
    metrics = [whole.step(step) for step in range(steps)]
    assert cut.step(0)["train/grad_norm"] == pytest.approx(metrics[0]["train/grad_norm"], rel=1e-4)
    assert metrics[-1]["train/predicted_accept_length"] > metrics[0]["train/predicted_accept_length"] + 0.1
