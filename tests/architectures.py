"""Tiny models of today's architectures, with heads under the names that their makers give them."""

import json
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

_BASE = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.1}
DELTA = {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERTS = _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 32}
_SHARED = _ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_LATENT = _SHARED | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 32, "first_k_dense_replace": 1}
_LATENT |= {"head_dim": ..., "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8}
_MAMBA_N = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}

CURRENT = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS,
    "qwen3_next": DELTA | EXPERTS,
    "nemotron_h": _MAMBA
    | _SHARED
    | {"layers_block_type": ["mamba", "attention", "mamba", "mlp"], "moe_shared_expert_intermediate_size": 32},
    "granitemoehybrid": _MAMBA_N | _LOCAL | {"layer_types": ["mamba", "attention", "mamba", "mamba"]},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "deepseek_v3": _LATENT,
    "glm4_moe": _SHARED | {"first_k_dense_replace": 1},
    # A padding token's embedding is zero, so all keys would tie for it in the indexer.
    "glm_moe_dsa": _LATENT | {"index_topk": 8, "index_head_dim": 16, "index_n_heads": 16, "pad_token_id": None},
    "gpt_oss": _LOCAL | {"sliding_window": 8},
    "gemma4_text": {"global_head_dim": 32, "sliding_window": 8, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "vocab_size_per_layer_input": 64},
}
# No code was written for any of these.
OTHERS = {
    "falcon_h1": _MAMBA_N | {"mamba_d_ssm": 128, "mamba_d_head": 16, "lm_head_multiplier": 0.5},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "mamba_d_state": 8},
    "mamba2": {"num_heads": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8, "num_attention_heads": ...}
    | {"num_key_value_heads": ..., "max_position_embeddings": ...},
    "olmo_hybrid": DELTA | {"head_dim": 16},
    "llama4_text": _LOCAL | {"attention_chunk_size": 6, "intermediate_size_mlp": 96, "floor_scale": 16},
    "deepseek_v4": _ROUTED
    | {"n_routed_experts": 4, "num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 32, "o_lora_rank": 16}
    | {"o_groups": 2, "sliding_window": 8, "index_n_heads": 16, "index_head_dim": 16},
    "bloom": {},
}
FAST = ("deepseek_v3", "glm4_moe", "gpt_oss", "gemma4_text")
WITH_HEADS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "nemotron_h", "deepseek_v3", "glm4_moe", "glm_moe_dsa")


def save(folder, kind, head=True, **settings):
    settings = _BASE | (CURRENT | OTHERS)[kind] | settings
    tiny.save_model(folder, kind, **settings)
    return add_head(folder, kind, **settings) if head and kind in WITH_HEADS else folder


def add_head(folder, kind, **settings):
    """Its layer comes from a second model of the kind, as transformers saves it."""
    settings |= {"seed": 7} | (
        {"layers_block_type": ["mamba", "mlp", "attention", "moe"]} if kind == "nemotron_h" else {}
    )
    with tempfile.TemporaryDirectory() as other:
        donor = load_file(tiny.save_model(Path(other), kind, **settings) / "model.safetensors")
    config = tiny.read(folder / "config.json")
    weights = load_file(folder / "model.safetensors")
    size = config["hidden_size"]

    def layer(index, prefix):
        found = ((re.split(rf"layers\.{index}\.", name), tensor) for name, tensor in donor.items())
        return {prefix + parts[1]: tensor for parts, tensor in found if len(parts) > 1}

    def own(prefix, projection, *norms, centre=1):
        tensors = {f"{prefix}{name}.weight": centre + 0.3 * torch.randn(size) for name in norms}
        return tensors | {f"{prefix}{projection}.weight": 0.1 * torch.randn(size, 2 * size)}

    if kind.startswith("qwen"):
        head = own("mtp.", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", centre=0)
        head = head | layer(3, "mtp.layers.0.")
        config["mtp_num_hidden_layers"] = 1
    elif kind == "nemotron_h":
        head = own("mtp.layers.", "0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm")
        head = head | layer(2, "mtp.layers.0.") | layer(3, "mtp.layers.1.")
        config["num_nextn_predict_layers"] = 1
    else:
        prefix = f"model.layers.{config['num_hidden_layers']}."
        head = own(prefix, "eh_proj", "enorm", "hnorm", "shared_head.norm") | layer(3, prefix)
        head[f"{prefix}embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
        head[f"{prefix}shared_head.head.weight"] = weights["lm_head.weight"].clone()
        config["num_nextn_predict_layers"] = 1
    save_file(weights | head, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
