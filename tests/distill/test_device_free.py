"""What can be checked of the GPU path without a GPU."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distill.batch import Batch
from distill.drafters.proposal import Shape
from distill.objectives.acceptance import Accept
from distill.runtime.cache import CachePool
from distill.sampling import Sampler, Sampling
from tests import tiny
from train.optim import Muon

FAMILIES = ["eagle3", "dflash", "dflash2", "dspark", "dspine", "lm"]
META = torch.device("meta")


class Strays(TorchDispatchMode):
    """Operations that touch a tensor on the host. On the meta device, reading a value back raises by itself."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if any(isinstance(x, torch.Tensor) and x.ndim and x.is_cpu for x in tree_leaves((arguments, result))):
            self.found.add(str(function))
        return result


def prepared(model, name, device=None):
    target = tiny.load_target(model, "stock")
    trainer = tiny.trainer(target, tiny.RECIPES[name], sampling=Sampling(0.8, top_k=9), objective=Accept(), chunk=60)
    documents = trainer.corpus.documents[:2]
    drafter = trainer.drafter
    batch = Batch.pack(documents, "cpu")
    features = trainer.corpus.features(documents)
    if device:
        for module in (each for each in (*vars(target).values(), drafter) if isinstance(each, torch.nn.Module)):
            module.to(device)
        for owner in filter(None, (target, drafter, trainer.loss.teacher, getattr(drafter, "head", None))):
            vars(owner).update({k: v.to(device) for k, v in vars(owner).items() if isinstance(v, torch.Tensor)})
        target.runtime = drafter.runtime = replace(target.runtime, device=device)
        target.caches = CachePool(target.runtime)
        drafter.caches = CachePool(target.runtime)
        batch = batch.to(device)
        features = type(features)(*(part.to(device) for part in features))
    return target, trainer, batch, features


def round_of(target, drafter, device):
    """A round up to its one reading of the result, which says how many tokens were accepted."""
    cache = target.caches.lend(drafter)
    prompt = [1, 5, 4, 9]
    taps = drafter.feature_layers
    drafting = drafter.start(
        [*prompt, 7], target.forward(cache, torch.tensor([prompt], device=device), [0], taps).taps[0]
    )
    sampler = Sampler(tiny.GREEDY)

    def run():
        proposal = drafting.propose(Shape(3), sampler)
        tokens = torch.cat([torch.full((1,), 7, device=device), proposal.tokens])
        return target.logits(target.forward(cache, tokens[None], [4], taps).final[0])

    return run


@pytest.mark.parametrize("name", FAMILIES)
def test_a_step_and_a_round_stay_on_the_device(model, name):
    target, trainer, batch, features = prepared(model, name, META)
    with Strays() as strays:
        trainer.loss(trainer.drafter, batch, features, 0.5)[0].backward()
        torch.nn.utils.clip_grad_norm_(trainer.drafter.parameters(), 1.0)
        Muon(
            [p for p in trainer.drafter.parameters() if p.ndim == 2], lr=0.1, weight_decay=0.1, dtype=torch.float32
        ).step()
        logits = round_of(target, trainer.drafter, META)()
    assert (strays.found, logits.shape) == (set(), (4, 64))
    assert all(p.grad is not None for p in trainer.drafter.parameters() if p.requires_grad)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_step_and_a_round_trace_with_no_graph_break(model, name):
    target, trainer, batch, features = prepared(model, name)

    def step():
        loss = trainer.loss(trainer.drafter, batch, features, 0.5)[0]
        gradients = torch.autograd.grad(loss, [p for p in trainer.drafter.parameters() if p.requires_grad])
        return [tensor.detach() for tensor in (loss, *gradients)]

    torch.compiler.reset()
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        expected = step()
        assert_close(torch.compile(step, backend="eager", fullgraph=True)(), expected)
    expected = round_of(target, trainer.drafter, "cpu")()
    assert_close(torch.compile(round_of(target, trainer.drafter, "cpu"), backend="eager", fullgraph=True)(), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ["eagle3", "dspark"])
def test_flex_attention_computes_what_sdpa_does(model, name):
    _, trainer, batch, features = prepared(model, name)
    drafter = trainer.drafter.requires_grad_(False)  # On a CPU it has no backward pass.
    expected = drafter.unroll(batch, features.taps, 3).states
    drafter.runtime = replace(drafter.runtime, attention="flex")
    assert_close(drafter.unroll(batch, features.taps, 3).states, expected, atol=1e-4, rtol=1e-4)
