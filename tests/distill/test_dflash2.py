"""What DFlash2 has beyond the contract in test_drafters.py."""

import itertools
import json
from dataclasses import replace

import gguf
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

from distill.batch import Batch
from distill.drafters.block import Dflash2Recipe, DflashRecipe
from distill.drafters.block.dflash2.convolution import DynamicConvolution
from distill.drafters.loading import load_draft, planned_traits, saved_traits
from distill.errors import UserError
from tests import tiny

RECIPE = tiny.RECIPES["dflash2"]


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_()
    return module


def saved(target, recipe, folder, **fields):
    trainer = tiny.trained(target, recipe, max_steps=3)
    trainer.drafter.save(folder)
    (folder / "config.json").write_text(json.dumps(tiny.read(folder / "config.json") | fields))
    return trainer


@pytest.mark.parametrize("slots", [2, 4])
def test_the_convolution_follows_its_formula_within_each_block(slots):
    module = randomised(DynamicConvolution(6, 3, 2))
    x = torch.randn(1, 2 * slots, 6)
    offsets = module.kernel_projection(x[0]).view(-1, 2, 3, 3)

    def convolved(values, side):
        result = torch.zeros_like(values)
        for row, back, channel in itertools.product(range(2 * slots), range(3), range(6)):
            if back <= row % slots:
                weight = module.base_kernel[side, back, channel] + offsets[row, side, back, channel // 2]
                result[0, row, channel] += weight * values[0, row - back, channel]
        return result

    assert_close(module(torch.tanh, x, slots), convolved(convolved(x, 0).tanh(), 1), atol=1e-4, rtol=1e-4)


def test_the_selector_scores_the_top_tokens_and_learns_only_a_label_that_is_among_them(target):
    draft = randomised(tiny.trainer(target, replace(RECIPE, selector_top_k=2)).drafter)
    selector = draft.candidate_selector
    states = torch.randn(32).expand(3, 32)
    logits = draft.head(states)
    first, second, third = logits[0].topk(3).indices.tolist()
    outside = next(token for token in range(64) if token not in draft.vocabulary)
    previous = torch.full((3,), outside)
    query = selector.predecessor_codebook[outside] * selector.hidden_projection(states[0])
    scores = logits[0] + selector.successor_codebook @ query

    assert_close(draft.logits(states, previous)[0], scores.masked_fill(logits[0] < logits[0, second], -torch.inf))
    learnt = F.cross_entropy(scores[[first, second]] / 50, torch.tensor(1))
    losses = draft.extra_loss(states, previous, logits, torch.tensor([second, third, -1]), 50.0)
    assert_close(losses, learnt * torch.tensor([1, 0, 0]))
    draft.forces_label = True
    forced = F.cross_entropy(scores[[first, third]] / 50, torch.tensor(1))
    losses = draft.extra_loss(states, previous, logits, torch.tensor([second, third, -1]), 50.0)
    assert_close(losses, torch.stack([learnt, forced, 0 * forced]))


def test_it_is_saved_in_the_engines_layout(target, tmp_path):
    draft = saved(target, replace(RECIPE, taps=[1, 3], mask_token_id=9), tmp_path).drafter
    config = tiny.read(tmp_path / "config.json")
    tensors = load_file(tmp_path / "model.safetensors")
    sizes = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 16}
    assert config["dflash_config"] == {"mask_token_id": 9, "target_layer_ids": [0, 2]} | sizes
    assert (config["architectures"], config["block_size"]) == (["DFlash2DraftModel"], 4)
    shapes = {
        "layers.1.attention_conv.base_kernel": (2, 2, 32),
        "layers.1.mlp_conv.kernel_projection.weight": (16, 32),
        "candidate_selector.predecessor_codebook": (64, 8),
        "candidate_selector.successor_codebook": (64, 8),
        "candidate_selector.hidden_projection.weight": (8, 32),
    }
    assert {name: tensors[name].shape for name in shapes} == shapes
    successors = tensors["candidate_selector.successor_codebook"][draft.vocabulary]
    assert torch.equal(successors, draft.candidate_selector.successor_codebook)
    with pytest.raises(UserError, match=r"drafter\.vocab_size=null"):
        saved_traits(str(tmp_path), target.pretrained).to_speculators()


def test_its_gguf_has_the_sizes_and_keeps_the_kernels_in_fp32(command, runs, tmp_path):
    target = tiny.load_target(runs.target)
    recipe = replace(RECIPE, vocab_size=None, selector_rank=32, selector_top_k=7)
    tiny.trainer(target, recipe).drafter.save(tmp_path)
    settings = "export.dtype=q8_0", "export.target=false", "format=gguf", "run.dir=out"
    command("export", f"draft={tmp_path}", f"target.model={runs.target}", *settings)
    reader = gguf.GGUFReader("out/gguf/draft.gguf")
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    names = "blk.1.attn_conv_base", "blk.1.ffn_conv_proj.weight", "selector_successor.weight"
    assert [types[name] for name in names] == ["F32", "Q8_0", "Q8_0"]
    assert reader.get_field("dflash.selector_top_k").contents() == 7


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_from_a_dflash_it_starts_with_the_same_top_logits_and_trains_the_new_parts(target, tmp_path, lora_rank):
    first = saved(target, DflashRecipe(layers=2, depth=3, vocab_size=40), tmp_path)
    recipe = Dflash2Recipe(init=str(tmp_path), depth=3, selector_top_k=5, lora_rank=lora_rank)
    assert planned_traits(recipe, target.pretrained).layout.sizes.selector_top_k == 5
    trainer = tiny.trainer(target, recipe)
    documents = first.corpus.documents
    batch = Batch.pack(documents, torch.device("cpu"))
    taps = first.corpus.features(documents).taps
    before, after = (
        draft.logits(draft.unroll(batch, taps, 3).states, batch.tokens[batch.chain(3)[0]]).topk(5)
        for draft in (first.drafter, trainer.drafter)
    )
    assert_close(tuple(after), tuple(before), atol=1e-4, rtol=1e-4)

    for step in range(2):
        trainer.step(step)
    draft = tiny.reloaded(trainer.drafter, tmp_path / "second", target)
    assert draft.candidate_selector.successor_codebook.any()
    assert draft.layers[0].mlp_conv.base_kernel[:, 1].any()


@pytest.mark.parametrize(
    ("start", "recipe", "text"),
    [
        ("dflash2", DflashRecipe(), "not of the chosen family"),
        ("dspark", Dflash2Recipe(), "Set drafter=dspark"),
        ("dflash", Dflash2Recipe(conv_group_size=5), "divisor of the hidden size"),
        (None, Dflash2Recipe(vocab_size=10), "at most the draft's 10 tokens"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_weights_load(target, tmp_path, start, recipe, text):
    if start:
        saved(target, tiny.RECIPES[start], tmp_path)
    with pytest.raises(UserError, match=text):
        replace(recipe, init=start and str(tmp_path)).feature_layers(target.pretrained)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"output_multiplier": 1.0, "input_embedding_scale": 2.0}, "uses input_embedding_scale, which"),
        ({"final_logit_softcapping": 30.0}, "uses final_logit_softcapping"),
        ({"dflash_config": {}}, "lacks conv_kernel_size"),
    ],
)
def test_a_config_that_we_would_compute_wrongly_is_refused(target, tmp_path, fields, text):
    saved(target, RECIPE, tmp_path, **fields)
    with pytest.raises(UserError, match=text):
        load_draft(str(tmp_path), target)
