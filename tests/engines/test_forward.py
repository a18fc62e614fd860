"""Our drafts against vLLM's own forward pass on the same files."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from distill import Batch, Document, Sampler
from distill.drafters import Shape, load_draft
from distill.drafters.block import Dflash2Recipe
from distill.drafters.block.dspine import DspineRecipe
from distill.drafters.eagle3 import Eagle3Recipe
from distill.engines.launch import Speculation
from eval.replay import load_for_replay
from tests import exports, served, tiny
from tests.distill.test_dspine import as_published
from tests.engines.asking import card_command, launch_command
from train.data.features import TargetFeatures

pytestmark = pytest.mark.engines
PROMPT = tuple(range(7, 280, 11))
ANCHOR = 100
RANDOM = {"copy_heads": False}  # A written start is so sure of its top tokens that the walk would change none.
DSPINE = RANDOM | {"layers": 3, "transfer_dim": 96, "message_dim": 48, "transition_top_k": 6}
DRAFTS = {
    "dspine": DspineRecipe(**DSPINE),  # It is served at less than the depth that it was built for.
    "dspine-window": DspineRecipe(**DSPINE, depth=exports.DEPTH, window=12),
    "dflash2": Dflash2Recipe(**RANDOM, layers=2, selector_rank=32),
    "fc_norm": Eagle3Recipe(fc_norm=True),
    "norm_output": Eagle3Recipe(norm_output=True),
    "both-norms": Eagle3Recipe(fc_norm=True, norm_output=True, vocab_size=100),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.load_target(served.save_target(tmp_path_factory.mktemp("target")))


@pytest.fixture
def saved(target, tmp_path):
    """Return a function that saves a draft. A DSpine's messages are made strong enough to change its tokens."""

    @cache
    def save(name):
        path = exports.save(tmp_path / name, target, DRAFTS[name]) / "model.safetensors"
        tensors = {key: tensor * (8 if ".writes." in key else 1) for key, tensor in load_file(path).items()}
        save_file(tensors, path, {"format": "pt"})
        return path.parent

    return save


def taps_of(target, draft, document):
    return TargetFeatures(target, draft.feature_layers)([document]).taps


@torch.no_grad()
def ours(target, folder):
    """Draft in our decoding loop, and unroll along those tokens as training does."""
    decoder = load_draft(str(folder), target)
    context = taps_of(target, decoder, Document(PROMPT, (ANCHOR,)))[: len(PROMPT)]
    tokens = decoder.start([*PROMPT, ANCHOR], context).propose(Shape(exports.DEPTH), Sampler(tiny.GREEDY)).tokens
    draft = load_for_replay(str(folder), target)
    document = Document(PROMPT, (ANCHOR, *tokens.tolist()))
    batch = Batch.pack([document], torch.device("cpu"))
    states = draft.unroll(batch, taps_of(target, draft, document), exports.DEPTH).states[0]
    if not draft.parallel:
        logits = torch.full((exports.DEPTH, target.vocab_size), -torch.inf)
        logits[:, draft.vocabulary] = draft.logits(states, None)
        return {"states": draft.head_input(states), "logits": logits, "tokens": tokens}
    candidates = draft.own_logits(states).topk(draft.layout.sizes.top_k).indices
    previous = torch.cat([torch.full_like(candidates[:1], ANCHOR), candidates[:-1]])
    table = torch.stack([draft.logits(states, column).gather(1, candidates) for column in previous.T], 1)
    return {"states": states, "candidates": candidates, "table": table, "tokens": tokens}


@pytest.fixture
def theirs(reader, target, tmp_path):
    """Return a function that drafts in vLLM, by the command of a folder's card, or on its files `as_they_are`."""

    def propose(folder, as_they_are=False):
        draft = load_draft(str(folder), target)
        inputs = {
            "tokens": torch.tensor([*PROMPT, ANCHOR]),
            "taps": taps_of(target, draft, Document(PROMPT, (ANCHOR,)))[: len(PROMPT)],
            "embedding": target.embedding.weight,
            "head": target.head_weight,
        }
        path = tmp_path / "exchange.safetensors"
        save_file({name: tensor.detach().clone() for name, tensor in inputs.items()}, path)
        command, _ = card_command("vllm", folder, target.pretrained, dtype="float32")
        if as_they_are:
            speculation = Speculation(exports.DEPTH)
            command = launch_command("vllm", folder, target.pretrained, speculation, users=["--dtype", "float32"])
        reader("vllm").ask("propose", command=command, path=str(path))
        return {name: tensor.clone() for name, tensor in load_file(path).items()}

    return propose


def assert_same(found, expected):
    assert_close(found, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    ("name", "form"), [*((name, "best") for name in DRAFTS), ("dspine", "speculators"), ("both-norms", "speculators")]
)
def test_vllm_computes_what_we_do(target, saved, theirs, name, form):
    expected = ours(target, saved(name))
    served_folder = saved(name) if form == "best" else exports.export(saved(name), target.pretrained, form)
    assert_same(theirs(served_folder, as_they_are=form != "best"), expected)
    if "table" in expected:  # Or the walk would not have been tested.
        assert (expected["tokens"] != expected["candidates"][:, 0]).any()


def test_vllm_reads_the_authors_files_as_we_do(target, saved, theirs):
    folder = as_published(saved("dspine-window"))
    assert_same(theirs(folder, as_they_are=True), ours(target, folder))


def test_the_card_exports_the_authors_files_since_they_allow_only_one_depth(target, saved, theirs):
    folder = as_published(saved("dspine"))
    with pytest.raises(RuntimeError, match="block_size must equal"):
        theirs(folder, as_they_are=True)
    assert_same(theirs(folder), ours(target, folder))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("dspine", "injection.receiver_gate.weight"),
        ("dspine", "injection.readouts.1.weight"),
        ("both-norms", "fc_norm.1.weight"),
        ("both-norms", "norm_output"),
    ],
)
def test_a_wrong_weight_or_option_shows(target, saved, theirs, name, wrong):
    folder = saved(name)
    expected = ours(target, folder)
    tensors = load_file(folder / "model.safetensors")
    if wrong in tensors:
        save_file(tensors | {wrong: tensors[wrong].roll(1, 0)}, folder / "model.safetensors")
    else:
        (folder / "config.json").write_text(json.dumps(tiny.read(folder / "config.json") | {wrong: False}))
    found = theirs(folder)
    with pytest.raises(AssertionError):
        assert_same(found["states"], expected["states"])
