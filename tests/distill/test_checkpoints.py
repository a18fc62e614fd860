"""What each family writes, and what it accepts as a start."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from distill.batch import Document
from distill.drafters.eagle3 import Eagle3, Eagle3Recipe
from distill.drafters.lm import LmRecipe
from distill.drafters.loading import load_draft, saved_traits
from distill.drafters.proposal import Shape
from distill.drafters.vocab import choose_vocabulary
from distill.errors import UserError
from distill.sampling import Sampler, Sampling
from distill.targets import Pretrained
from eval.decode import decode
from tests import tiny


@pytest.fixture
def saved_eagle3(target, tmp_path):
    tiny.trained(target, Eagle3Recipe(vocab_size=40, taps=[1, 2, 3]), max_steps=1).drafter.save(tmp_path)
    return tmp_path


def test_eagle3_is_saved_in_the_portable_layout(tmp_path):
    folder = tiny.save_model(tmp_path / "model", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    recipe = Eagle3Recipe(vocab_size=40, taps=[1, 2, 3], copy_heads=False)
    drafter = tiny.trained(tiny.load_target(folder), recipe, max_steps=1).drafter
    drafter.save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    tensors = load_file(tmp_path / "model.safetensors")

    expected = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "vocab_size": 64,
        "draft_vocab_size": 40,
        "head_dim": 16,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    }
    assert {key: config[key] for key in expected} == expected
    layer = {
        **dict.fromkeys(["input_layernorm", "hidden_norm", "post_attention_layernorm"], (32,)),
        "self_attn.q_proj": (64, 64),
        "self_attn.k_proj": (32, 64),
        "self_attn.v_proj": (32, 64),
        "self_attn.o_proj": (32, 64),
        "mlp.gate_proj": (48, 32),
        "mlp.up_proj": (48, 32),
        "mlp.down_proj": (32, 48),
    }
    shapes = {"fc": (32, 96), "norm": (32,), "lm_head": (40, 32), "embed_tokens": (64, 32), "d2t": (40,), "t2d": (64,)}
    shapes |= {f"midlayer.{name}": shape for name, shape in layer.items()}
    assert {name.removesuffix(".weight"): tuple(tensor.shape) for name, tensor in tensors.items()} == shapes
    assert torch.equal(tensors["d2t"] + torch.arange(40), drafter.vocabulary)
    assert torch.equal(tensors["t2d"].nonzero()[:, 0], drafter.vocabulary)


@pytest.mark.parametrize(
    "option",
    [
        {"num_hidden_layers": 2},
        {"parallel_draft_step": 2},
        {"next_layer_regular": False},
        {"partial_rotary_factor": 0.5},
        {"eagle_config": {"use_aux_hidden_state": False}},
        {"eagle_config": {"use_mtp_layernorm": True}},
        {"tomorrows_option": 3},
    ],
    ids=str,
)
def test_an_eagle3_variant_that_we_do_not_compute_is_refused(saved_eagle3, target, option):
    path = saved_eagle3 / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | option))
    with pytest.raises(UserError, match="not implemented"):
        load_draft(str(saved_eagle3), target)


def test_a_draft_with_a_missing_tensor_is_refused(saved_eagle3, target):
    path = saved_eagle3 / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if name != "norm.weight"}, path)
    with pytest.raises(UserError, match=r"missing.*norm\.weight"):
        load_draft(str(saved_eagle3), target)


def test_a_draft_of_another_target_is_refused(saved_eagle3):
    with pytest.raises(UserError, match="made for a target with hidden_size 32"):
        load_draft(str(saved_eagle3), tiny.load_target(tiny.save_model(saved_eagle3 / "wide", hidden_size=64)))


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_lm_is_saved_as_an_ordinary_checkpoint(target, model, tmp_path, lora_rank):
    trainer = tiny.trained(target, LmRecipe(lora_rank=lora_rank))
    trainer.drafter.save(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    tokens = torch.tensor(tiny.prompts(1))

    state = trainer.drafter.start(tokens[0].tolist(), torch.zeros(0))
    proposal = state.propose(Shape(1), Sampler(Sampling(1.0)))

    assert_close(proposal.probabilities[0], stock(tokens).logits[0, -1].softmax(-1))
    assert len(stock.model.layers) == 2
    assert not any("lora" in name for name in load_file(tmp_path / "model.safetensors"))
    assert (tmp_path / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()


def test_lm_starts_from_the_targets_own_layers(target):
    original = target.pretrained.load().model.layers
    layers = tiny.trainer(target, LmRecipe(layers=2)).drafter.model.model.layers
    for ours, theirs in zip(layers, (original[0], original[3]), strict=True):
        assert torch.equal(ours.mlp.up_proj.weight, theirs.mlp.up_proj.weight)


@pytest.mark.parametrize(("target_size", "draft_size"), [(80, 64), (64, 96)])
def test_padded_vocabularies_of_different_sizes_work(tmp_path, target_size, draft_size):
    folder = tiny.save_model(tmp_path / "target", vocab_size=target_size)
    sibling = tiny.save_model(tmp_path / "sibling", vocab_size=draft_size, hidden_size=16, tie_word_embeddings=True)
    target = tiny.load_target(folder)
    prompt = tiny.prompts(1)[0]
    draft = tiny.reloaded(tiny.trained(target, LmRecipe(model=str(sibling))).drafter, tmp_path / "draft", target)

    for each in (draft, load_draft(str(sibling), target)):
        output = decode(target, prompt, 30, Sampler(tiny.GREEDY), each, Shape(3)).output_ids
        assert output == tiny.generate(folder, prompt, 30)
    assert json.loads((tmp_path / "draft" / "config.json").read_text())["vocab_size"] == target_size


def test_different_tokens_are_refused(target, tmp_path):
    stranger = str(tiny.save_model(tmp_path, word="x"))
    for attempt in (
        lambda: LmRecipe(model=stranger).feature_layers(target.pretrained),
        lambda: load_draft(stranger, target),
    ):
        with pytest.raises(UserError, match="different tokens: id 3 is 'x3'"):
            attempt()


def test_the_vocabulary_prefers_reply_tokens_then_prompt_tokens_then_low_ids():
    documents = [Document((9, 9, 9, 8), (7, 7, 5))]
    assert [choose_vocabulary(documents, size, 10).tolist() for size in (1, 3, 5)] == [[7], [5, 7, 9], [0, 5, 7, 8, 9]]


@pytest.mark.parametrize("name", ["Eagle3LlamaForCausalLM", "LlamaForCausalLM"])
def test_eagle3_is_recognised_under_its_other_names(saved_eagle3, target, name):
    path = saved_eagle3 / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"architectures": [name]}))
    assert load_draft(str(saved_eagle3), target).feature_layers == (1, 2, 3)


def test_dropping_layers_keeps_each_layers_own_settings(tmp_path):
    target = tiny.load_target(tiny.save_model(tmp_path / "model", "smollm3", no_rope_layers=[1, 1, 1, 0]))
    assert tiny.reloaded(
        tiny.trainer(target, LmRecipe(layers=2)).drafter, tmp_path / "lm", target
    ).config.no_rope_layers == [1, 0]


def test_an_eagle3_with_no_head_takes_the_targets(target, tmp_path):
    tiny.trained(target, Eagle3Recipe(vocab_size=None), max_steps=1).drafter.save(tmp_path)
    path = tmp_path / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if name != "lm_head.weight"}, path)
    assert torch.equal(Eagle3.load(Pretrained(str(tmp_path)), target).lm_head.weight, target.head_weight)


def test_a_draft_for_a_deeper_target_is_refused(saved_eagle3, target):
    path = saved_eagle3 / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_target_layers": 64}))
    with pytest.raises(UserError, match="num_hidden_layers 64"):
        load_draft(str(saved_eagle3), target)


def test_a_draft_saved_by_torch_loads_if_it_holds_only_tensors(saved_eagle3, target):
    weights = {name: tensor.clone() for name, tensor in load_file(saved_eagle3 / "model.safetensors").items()}
    (saved_eagle3 / "model.safetensors").unlink()
    torch.save(weights, saved_eagle3 / "pytorch_model.bin")
    before = Pretrained(str(saved_eagle3)).fingerprint
    assert torch.equal(Eagle3.load(Pretrained(str(saved_eagle3)), target).lm_head.weight, weights["lm_head.weight"])
    torch.save(weights | {"settings": Sampling()}, saved_eagle3 / "pytorch_model.bin")
    assert Pretrained(str(saved_eagle3)).fingerprint != before
    with pytest.raises(UserError, match="holds more than tensors"):
        load_draft(str(saved_eagle3), target)


def test_other_trainers_idle_keys_are_allowed(saved_eagle3, target):
    path = saved_eagle3 / "config.json"
    fields = json.loads(path.read_text()) | {"decoder_sparse_step": 1}
    path.write_text(json.dumps(fields | {"truncated_vocab_size": fields["draft_vocab_size"]}))
    assert len(load_draft(str(saved_eagle3), target).vocabulary) == fields["draft_vocab_size"]
    path.write_text(json.dumps(fields | {"truncated_vocab_size": 7}))
    with pytest.raises(UserError, match="truncated_vocab_size"):
        load_draft(str(saved_eagle3), target)


@pytest.mark.parametrize(("layers", "taps"), [(1, (7,)), (3, (2, 6, 10))])
def test_an_early_dflash_that_names_no_taps_or_mask_gets_its_authors(tmp_path, layers, taps):
    target = Pretrained(str(tiny.save_model(tmp_path / "target", num_hidden_layers=12, vocab_size=72)))
    fields = {"architectures": ["DFlashDraftModel"], "num_hidden_layers": layers, "block_size": 4}
    (tmp_path / "config.json").write_text(json.dumps(fields | {"hidden_size": 32, "vocab_size": 72}))
    layout = saved_traits(str(tmp_path), target).layout
    assert (layout.taps, layout.mask_token) == (taps, 64)
