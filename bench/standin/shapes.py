"""Holds the configs of the large targets that the benchmarks build without their weights."""

import json
from pathlib import Path
from typing import Any

_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"


def _config(kind: str, name: str, sizes: tuple[int, ...], **more: Any) -> dict[str, Any]:
    usual = {"head_dim": 128, "max_position_embeddings": 40960, "eos_token_id": 2, "dtype": "bfloat16"}
    named = {"model_type": kind, "architectures": [f"{name}ForCausalLM"]}
    return named | dict(zip(_SIZES.split(), sizes, strict=True)) | usual | more


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_GPT_OSS = {"num_local_experts": 32, "num_experts_per_tok": 4, "head_dim": 64, "max_position_embeddings": 131072}
TARGETS = {
    "4b": _config("qwen3", "Qwen3", (2560, 9728, 36, 32, 8, 151936), tie_word_embeddings=True),
    "8b": _config("qwen3", "Qwen3", (4096, 12288, 36, 32, 8, 151936)),
    "llama-8b": _config("llama", "Llama", (4096, 14336, 32, 32, 8, 128256)),
    "9b": _config("qwen3_5_text", "Qwen3_5", (4096, 12288, 32, 16, 4, 248320), head_dim=256),
    "20b": _config("gpt_oss", "GptOss", (2880, 2880, 24, 64, 8, 201088), **_GPT_OSS),
    "30b": _config("qwen3_moe", "Qwen3Moe", (2048, 6144, 48, 32, 4, 151936), **_EXPERTS),
    "70b": _config("llama", "Llama", (8192, 28672, 80, 64, 8, 128256)),
}
HUB_IDS = {
    "Qwen/Qwen3-4B": "4b",
    "Qwen/Qwen3-8B": "8b",
    "meta-llama/Llama-3.1-8B-Instruct": "llama-8b",
    "Qwen/Qwen3.5-9B": "9b",
    "openai/gpt-oss-20b": "20b",
    "Qwen/Qwen3-30B-A3B": "30b",
    "meta-llama/Llama-3.3-70B-Instruct": "70b",
}


def save_config(name: str, folder: Path, **changes: Any) -> Path:
    """Write the config.json of one of `TARGETS` into a folder, and return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(TARGETS[name] | changes))
    return folder
