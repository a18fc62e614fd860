"""What keeps the cost of a rank from growing with the corpus, the ranks or a prompt."""

import random
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import TopKLogitsWarper, TopPLogitsWarper

from conf.schema import TrainConfig
from distill import Document, Sampling
from distill.drafters import Corpus
from distill.drafters.eagle3 import Eagle3Recipe
from distill.run import ranks
from distill.runtime import Layer, attention
from tests import jobs, tiny
from train.data.feed import Feed, epoch_order
from train.data.stored_corpus import CORPUS, KeptDocuments, keep_corpus


@pytest.fixture
def documents_read(monkeypatch):
    """The indices of the stored documents whose tokens are read."""
    read = []
    get = KeptDocuments.read
    monkeypatch.setattr(KeptDocuments, "read", lambda kept, index: read.append(index) or get(kept, index))
    return read


def test_a_rank_reads_only_its_own_documents(tmp_path, monkeypatch, documents_read):
    keep_corpus(tmp_path, Corpus([Document((n, 1), (2, 3, 4)) for n in range(64)], None))
    monkeypatch.setattr(ranks, "replicas", lambda: 4)
    feed = Feed(Corpus(KeptDocuments(tmp_path / CORPUS), None), TrainConfig(batch_size=16), 0, torch.device("cpu"))
    samples, plan = feed.step(0)
    own = [sample.document.prompt[0] for micro in plan for sample in micro.samples]
    assert (len(samples), len(own)) == (16, 4)
    assert documents_read[:4] == own
    assert len(documents_read) <= 8  # A thread prepares the next step.


def test_a_restart_reads_a_sample_of_the_corpus_before_its_first_step(command, small_job, tmp_path, documents_read):
    data = f"data.path={tiny.write_prompts(tmp_path / 'many.jsonl', 300)}", "data.limit=null"
    job = "distill", *small_job, *data, "drafter=dspark_lean"  # The sample for written heads is larger than this.
    jobs.interrupt(command, 0, *job, "features.mode=online")
    documents_read.clear()
    jobs.interrupt(command, 0, *job, "features.max_gb=0")
    assert 0 < len(set(documents_read)) < 30


def test_a_restart_fits_no_heads_unless_its_states_are_damaged(command, small_job, monkeypatch):
    jobs.interrupt(command, 3, "distill", *small_job, "select.evaluations=3", "run.dir=run")
    fits = []
    monkeypatch.setattr("distill.drafters.eagle3.recipe.write_heads", lambda *_: fits.append(1))
    jobs.interrupt(command, 3, "distill", *small_job, "select.evaluations=3", "run.dir=run")
    assert not fits
    for path in Path("run/states").iterdir():
        path.write_bytes(path.read_bytes()[:-8])
    command("distill", *small_job, "select.evaluations=3", "run.dir=run")
    assert fits


@pytest.mark.parametrize("count", [1, 5, 22, 1000])
def test_the_order_of_the_data_is_that_of_the_first_release(count):
    assert list(epoch_order(3, 1, count)) == random.Random("order 3 1").sample(range(count), count)


@pytest.mark.parametrize("top_k", [0, 20])
@pytest.mark.parametrize("has_ties", [False, True])
def test_top_p_gives_the_distribution_of_transformers(has_ties, top_k):
    logits = 3 * torch.randn(200, 100, generator=torch.Generator().manual_seed(0))
    logits = (logits / 2).round() if has_ties else logits
    expected = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(top_k or 100)(None, logits / 0.7)).softmax(-1)
    found = Sampling(0.7, 0.8, top_k).probabilities(logits)
    # Which of the tokens that tie it keeps is up to its sort.
    assert_close(*(each.sort().values if has_ties else each for each in (found, expected)))


@pytest.mark.parametrize("general", [False, True])
def test_a_long_prompt_goes_through_in_pieces(model, monkeypatch, general):
    target = tiny.load_target(model, "stock", general=general)
    prompt = [3 + n % 60 for n in range(500)]
    widths = []
    whole = target.prefill(target.new_cache(), prompt, (1,))
    monkeypatch.setattr("distill.runtime.attention.PASS_SCORES", 500 * 100)
    target.embedding.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    assert_close(target.prefill(target.new_cache(), prompt, (1,)), whole, atol=1e-3, rtol=1e-3)
    assert widths == [100] * 5


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [tiny.GREEDY, Sampling(0.7)])
def test_compiled_steps_give_the_same_losses_and_compile_once_for_all_lengths(target, monkeypatch, sampling):
    torch.compiler.reset()
    graphs = []
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: real(f, backend=lambda g, _: graphs.append(g) or g, **options)
    )
    recipe = Eagle3Recipe(deep_share=0)
    whole = tiny.corpus(target, recipe, count=12, length=40, sampling=sampling)
    data = Corpus([Document(d.prompt, d.reply[: 4 + 3 * n]) for n, d in enumerate(whole.documents)], whole.features)
    plain, compiled = (tiny.trainer(target, recipe, data, sampling, compile=flag) for flag in (False, True))
    counts = []
    for step in range(8):
        assert compiled.step(step)["train/loss"] == pytest.approx(plain.step(step)["train/loss"], rel=1e-4)
        counts.append(len(graphs))
    assert 0 < counts[2] == counts[-1]
    assert compiled.drafter.state_dict().keys() == plain.drafter.state_dict().keys()


@pytest.mark.parametrize("settings", [{"window": 70}, {"softcap": 2.0}, {"sinks": torch.ones(2)}])
def test_packed_attention_with_a_mask_of_its_own_goes_in_pieces(monkeypatch, settings):
    inputs = [torch.randn(1, 2, 300, 8, requires_grad=True) for _ in range(3)]
    widths = []

    def attend():
        output = attention.PackedStep([300], [[(0, 100), (60, 200)]]).attend(Layer(0, None, **settings), *inputs)
        return output, torch.autograd.grad(output.square().sum(), inputs)

    whole = attend()
    mask = attention.causal_mask
    monkeypatch.setattr(attention, "PASS_SCORES", 1)
    monkeypatch.setattr(
        attention, "causal_mask", lambda at, *rest, **named: widths.append(at.shape[1]) or mask(at, *rest, **named)
    )
    assert_close(attend(), whole, atol=1e-4, rtol=1e-4)
    assert max(widths) == 64
