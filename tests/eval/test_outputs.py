"""The target's logits tell a decoder that changes the output from one that only rounds otherwise."""

import copy
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

import draftsmith
from distill import Sampling
from eval.likelihood import Scorer
from eval.outputs import ENGINE_ROUNDING, Pair, check_outputs
from tests import tiny

GREEDY = Sampling()
WARM = Sampling(1.0)
NUCLEUS = Sampling(0.7, top_p=0.9, top_k=20)
PROMPTS = [(1, 5, 4, *random.Random(seed).choices(range(3, 64), k=5)) for seed in range(24)]


def scorer_of(target):
    return Scorer(target, lambda documents: target.features_of(target.new_cache(), documents[0], ()))


@pytest.fixture(scope="module")
def sure(tmp_path_factory):
    return tiny.load_target(tiny.save_sure_model(tmp_path_factory.mktemp("sure")), stops=True)


def write(model, sampling, seed, fault=lambda logits, place: logits, jitter=0.05):
    """Decode as an engine does, with rounding of its own. `fault` changes the logits at each place."""
    torch.manual_seed(seed)
    tokens = new = torch.tensor(PROMPTS)
    cache = DynamicCache()
    for place in range(40):
        with torch.no_grad():
            logits = model(new, cache=cache, use_cache=True).logits[:, -1]
        logits = fault(logits + jitter * torch.randn_like(logits), place)
        new = logits.argmax(-1, keepdim=True) if sampling.greedy else sampling.probabilities(logits).multinomial(1)
        tokens = torch.cat([tokens, new], 1)
    return [tuple(row[len(PROMPTS[0]) :]) for row in tokens.tolist()]


def findings(target, sampling, plain, speculative):
    checked = check_outputs(
        scorer_of(target), sampling, list(map(Pair, PROMPTS, plain, speculative)), ENGINE_ROUNDING, "it"
    )
    return [finding.name for finding in checked.findings if finding.blocks]


def quantised(model):
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if "proj" in name:
            step = weight.data.abs().amax(1, keepdim=True) / 7
            weight.data = (weight.data / step).round() * step
    return model


@pytest.mark.parametrize("sampling", [GREEDY, WARM, NUCLEUS], ids=["greedy", "warm", "nucleus"])
@pytest.mark.parametrize("bits", [32, 4])
def test_a_correct_engine_passes_although_its_outputs_differ(sure, sampling, bits):
    model = sure.pretrained.load() if bits == 32 else quantised(sure.pretrained.load())
    for seed in (0, 2, 4):
        plain = write(model, sampling, seed)
        speculative = write(model, sampling, seed + 1)
        assert sum(map(tuple.__ne__, plain, speculative)) > 8
        assert findings(sure, sampling, plain, speculative) == []


FAULTS = {
    "writes token 0": lambda logits, place: logits.index_fill(1, torch.tensor([0]), 99.0 if place else 0.0),
    "keeps one wrong draft in three": lambda logits, place: (
        logits if place % 3 else logits + 3 * torch.randn_like(logits)
    ),
    "goes wrong late": lambda logits, place: logits if place < 30 else logits.flip(1),
}


@pytest.mark.parametrize("sampling", [GREEDY, WARM, NUCLEUS], ids=["greedy", "warm", "nucleus"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("bits", [32, 4])
def test_a_broken_engine_is_caught(sure, sampling, fault, bits):
    model = sure.pretrained.load() if bits == 32 else quantised(sure.pretrained.load())
    plain = write(model, sampling, 0)
    speculative = write(model, sampling, 1, FAULTS[fault])
    assert findings(sure, sampling, plain, speculative) == ["output_changed"]


def test_an_engine_that_stops_sampling_when_it_speculates_is_caught(sure):
    model = sure.pretrained.load()
    assert findings(sure, WARM, write(model, WARM, 0), write(model, GREEDY, 1)) == ["output_changed"]


def test_sampled_replies_that_are_cut_short_or_a_single_one_of_nonsense_are_caught(sure):
    model = sure.pretrained.load()
    plain = write(model, NUCLEUS, 0)
    right = write(model, NUCLEUS, 1)
    assert findings(sure, NUCLEUS, plain, [reply[:4] for reply in right]) == ["output_changed"]
    assert findings(sure, NUCLEUS, plain, [*right[:-1], (0,) * 40]) == ["output_changed"]


def test_an_engine_that_is_broken_with_and_without_a_draft_is_caught(sure):
    constant = [(0,) * 40] * len(PROMPTS)
    assert findings(sure, GREEDY, constant, constant) == ["other_model"]
    assert findings(sure, GREEDY, constant, [(5, -1)] * len(PROMPTS)) == ["output_changed"]


def test_a_differing_output_is_located_with_its_logit_gap_and_so_is_an_early_end(sure):
    model = sure.pretrained.load()
    plain = write(model, GREEDY, 0, jitter=0)[0]
    logits = model(torch.tensor([PROMPTS[0] + plain[:3]])).logits[0, -1].detach()
    top = logits.topk(2)
    outputs = plain, (*plain[:3], int(top.indices[1]), 9), plain[:3]
    checked = check_outputs(
        scorer_of(sure), GREEDY, [Pair(PROMPTS[0], plain, output) for output in outputs], 0.01, "it"
    )
    assert [(each.prompt, each.position) for each in checked.differences] == [(1, 3), (2, 3)]
    gaps = [float(top.values[0] - other) for other in (top.values[1], logits[tiny.STOP])]
    assert [each.logit_gap for each in checked.differences] == pytest.approx(gaps, abs=1e-3)
    assert [finding.name for finding in checked.findings] == ["output_changed"]


def test_a_target_whose_logits_are_not_numbers_never_passes(command, small_job, model):
    shutil.copytree(model, "broken")
    weights = load_file("broken/model.safetensors")
    weights["model.embed_tokens.weight"][60] = float("nan")
    save_file(weights, "broken/model.safetensors", {"format": "pt"})
    tiny.write_rows(Path("test.jsonl"), [{"prompt": "w5 w6"}, {"prompt": "w60 w6"}, {"prompt": "w7"}])
    job = [*small_job, "draft=lookup", "target.model=broken", "eval.path=test.jsonl", "eval.min_speedup=0.001"]
    report = draftsmith.evaluate(*job)
    assert (report["verdict"], report["findings"][0]["name"]) == ("do_not_ship", "logits_not_numbers")
    with pytest.raises(draftsmith.UserError, match="not numbers"):
        draftsmith.evaluate(*job, "sampling.temperature=1")
