import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from distill.drafters.proposal import Shape, ancestry
from distill.errors import UserError
from distill.runtime.cache import KVCache
from distill.runtime.device import KERNELS
from distill.sampling import Sampler
from distill.targets import Pretrained
from distill.targets import target as target_module
from eval.decode import decode
from tests import tiny

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 512}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
KINDS = {
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}}),
    "tied-with-biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
    "mistral-window": ("mistral", {"sliding_window": 6}),
    "gemma2": ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3-moe": ("qwen3_moe", {"num_experts": 4} | EXPERTS),
    "granite": ("granite", {"logits_scaling": 4.0, "head_dim": 8}),
    "cohere": ("cohere", {"logit_scale": 0.25, "head_dim": 8}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 1, 1, 0]}),
    "partial-rope": ("phi3", {"partial_rotary_factor": 0.25}),
}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_target_trains_every_family_and_decodes_exactly(tmp_path, name):
    """The reply runs well past the sliding windows."""
    kind, settings = KINDS[name]
    folder = tiny.save_model(tmp_path / "model", kind, **settings)
    target = tiny.load_target(folder)
    prompt = tiny.prompts(1, seed=1)[0]
    expected = tiny.generate(folder, prompt, 24)
    for family in ("eagle3", "dflash", "dflash2", "dspark", "dspine", "lm", "lm-reduced-lora"):
        draft = tiny.reloaded(
            tiny.trained(target, tiny.RECIPES[family], max_steps=1).drafter, tmp_path / family, target
        )
        assert decode(target, prompt, 24, Sampler(tiny.GREEDY), draft, Shape(4)).output_ids == expected
        assert decode(target, prompt, 24, Sampler(tiny.GREEDY), draft, Shape(4, nodes=30)).output_ids == expected


def test_a_target_may_be_a_peft_adapter(model, tmp_path):
    base = Pretrained(str(model))
    torch.manual_seed(0)
    adapted = get_peft_model(base.load(), LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    target = tiny.load_target(tmp_path / "adapter")
    prompt = tiny.prompts(1)[0]

    output = decode(target, prompt, 16, Sampler(tiny.GREEDY)).output_ids

    assert output == tiny.generate(tmp_path / "merged", prompt, 16) != tiny.generate(model, prompt, 16)
    assert target.pretrained.fingerprint != base.fingerprint
    assert target.pretrained.tokenizer.get_vocab() == base.tokenizer.get_vocab()


def test_a_target_whose_logits_we_do_not_reproduce_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(target_module, "after_head", lambda config, logits: logits)
    with pytest.raises(UserError, match="logits differ from its own"):
        tiny.load_target(tiny.save_model(tmp_path, "gemma2", final_logit_softcapping=0.5))


def test_missing_weights_are_not_filled_with_random_ones(tmp_path):
    path = tiny.save_model(tmp_path) / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if "layers.1.mlp" not in name}, path)
    with pytest.raises(UserError, match="lacks 3"):
        tiny.load_target(tmp_path)


def test_the_fingerprint_follows_the_weights_and_not_the_folder(model, tmp_path):
    same = tiny.save_model(tmp_path / "same")
    other = tiny.save_model(tmp_path / "other", seed=1)
    assert Pretrained(str(model)).fingerprint == Pretrained(str(same)).fingerprint != Pretrained(str(other)).fingerprint


def test_a_target_with_its_own_names_for_things_works(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "gpt2")
    prompt = tiny.prompts(1)[0]
    target = tiny.load_target(folder)
    for family in ("eagle3", "lm"):
        draft = tiny.reloaded(
            tiny.trained(target, tiny.RECIPES[family], max_steps=1).drafter, tmp_path / family, target
        )
        assert decode(target, prompt, 12, Sampler(tiny.GREEDY), draft, Shape(2)).output_ids == tiny.generate(
            folder, prompt, 12
        )


def test_a_text_model_inside_a_multimodal_one_works(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "gemma3_text")
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    config = AutoConfig.for_model(
        "gemma3", text_config=AutoConfig.from_pretrained(folder), vision_config=vision, mm_tokens_per_image=4
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    target = tiny.load_target(folder)
    prompt = tiny.prompts(1)[0]
    draft = tiny.reloaded(tiny.trained(target, tiny.RECIPES["lm"], max_steps=1).drafter, tmp_path / "lm", target)
    assert decode(target, prompt, 12, Sampler(tiny.GREEDY), draft, Shape(2)).output_ids == tiny.generate(
        folder, prompt, 12
    )


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("window", [None, 3, 9])
def test_one_pass_reads_each_branch_of_a_tree_as_its_own_text(tmp_path, kernels, window):
    target = tiny.load_target(tiny.save_model(tmp_path, "mistral", sliding_window=window), kernels)
    stock = target.pretrained.load()
    cache = KVCache(target.runtime)
    prompt = list(range(3, 14))
    parents = [-1, 0, 0, 1, 2, 4, 3, 5, 2]
    tokens = list(range(20, 29))
    branches = {-1: prompt}
    target.forward(cache, torch.tensor([prompt]), [0])
    final = target.forward(cache, torch.tensor([tokens]), [len(prompt)], visible=ancestry(parents, "cpu")).final[0]
    for node, parent in enumerate(parents):
        branches[node] = [*branches[parent], tokens[node]]
        assert_close(target.logits(final)[node], stock(torch.tensor([branches[node]])).logits[0, -1], atol=1e-4, rtol=0)
    cache.keep(len(prompt), [0, 2, 4, 5, 7])
    after = target.logits(target.forward(cache, torch.tensor([[40]]), [len(branches[7])]).final[0])
    assert_close(after[0], stock(torch.tensor([[*branches[7], 40]])).logits[0, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen2-window", "mistral-window", "gemma2"])
def test_packed_documents_keep_the_models_windows_and_soft_caps(tmp_path, name):
    """Gemma 2 has capped layers both with and without a window."""
    kind, settings = KINDS[name]
    target = tiny.load_target(tiny.save_model(tmp_path, kind, **settings), "stock")
    stock = target.pretrained.load(attention="eager")
    documents = [list(range(3, 20)), list(range(40, 29, -1))]
    expected = torch.cat([stock(torch.tensor([document])).logits[0] for document in documents])
    assert_close(target.logits(target.forward_packed(documents, ()).final), expected, atol=1e-4, rtol=0)


def test_an_adapter_with_tensors_that_have_no_place_is_refused(model, tmp_path):
    get_peft_model(Pretrained(str(model)).load(), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    weights = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({name.replace("layers.0", "layers.9"): tensor for name, tensor in weights.items()}, path)
    with pytest.raises(UserError, match="does not fit its base model"):
        Pretrained(str(tmp_path)).load()
