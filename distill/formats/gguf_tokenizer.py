"""Converts the target's tokenizer to GGUF metadata, which llama.cpp wants in the draft's file too."""

import json
import re
from typing import Any

from distill import log, require
from distill.targets import Pretrained

_NORMAL = 1
_CONTROL = 3
_USER_DEFINED = 4
_UNUSED = 5
_BYTE = 6
# llama.cpp names each way of cutting text before merging. These marks tell the common ones apart.
_CUTS = {r"|\\p{N}{1,3}|": "llama-bpe", r"\\p{L}+|\\p{N}|": "qwen2", '"individual_digits": true': "smollm"}


def tokenizer_metadata(target: Pretrained, size: int) -> dict[str, Any]:
    """Return the tokenizer's metadata, with its tokens padded to the model's vocabulary `size`."""
    tokenizer = target.tokenizer
    saved = target.file("tokenizer.json")
    # transformers rebuilds some tokenizers from their class, and may drop a step of the saved one.
    backend = json.loads(saved.read_text("utf-8") if saved else tokenizer.backend_tokenizer.to_str())
    model = backend["model"]
    cuts = json.dumps(backend.get("pre_tokenizer"))
    is_bytes = "ByteLevel" in cuts
    require(
        model.get("type", "BPE") == "BPE" and (is_bytes or model.get("byte_fallback")),
        f"The tokenizer of {target.name} is no byte-level or SentencePiece BPE. Use llama.cpp's own converter.",
    )
    names = {index: token for token, index in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder

    def kind(index: int) -> int:
        if index in added:
            return _CONTROL if added[index].special else _USER_DEFINED
        if index not in names:
            return _UNUSED
        return _BYTE if re.fullmatch("<0x[0-9A-F]{2}>", names[index]) else _NORMAL

    ends = [index for index in (tokenizer.eos_token_id, *sorted(target.stop_tokens)) if index in target.stop_tokens]
    fields = {
        "model": "gpt2" if is_bytes else "llama",
        "tokens": [names.get(index, f"[PAD{index}]") for index in range(size)],
        "token_type": [kind(index) for index in range(size)],
        "bos_token_id": tokenizer.bos_token_id,
        "unknown_token_id": tokenizer.unk_token_id,
        **dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), dict.fromkeys(ends), strict=False)),
        "add_bos_token": tokenizer.encode("a")[0] == tokenizer.bos_token_id,
    }
    if is_bytes:
        fields["merges"] = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        fields["pre"] = next((name for mark, name in _CUTS.items() if mark in cuts), "gpt-2")
        if fields["pre"] == "gpt-2" and "Split" in cuts:
            fix = "Serve a target from its converter."
            log.warning("Warning: llama.cpp may cut text otherwise than %s. %s", target.name, fix)
    else:
        fields["scores"] = _scores(fields["tokens"], model["merges"])
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | {"tokenizer.chat_template": template}
    return {key: value for key, value in metadata.items() if value is not None}


def _scores(tokens: list[str], merges: list[Any]) -> list[float]:
    """Score tokens by the order of merging, which llama.cpp follows. Runs of spaces have low ids, yet merge last."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]
