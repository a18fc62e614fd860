"""Translates the configs and tensors of DSpine's authors, and those of speculators, to the names that we save."""

from typing import Any

from torch import Tensor

from distill import require
from distill.drafters.checkpoint import refuse_options
from distill.targets import Pretrained

_KEY_PREFIX = "selected_prefix_"
_BRIDGE = "selected_prefix_bridge."
_NAMES = {
    "transfer_embeddings": "transfer_codebook",
    f"{_BRIDGE}codebook": "transfer_codebook",
    f"{_BRIDGE}prev.weight": "injection.message.weight",
    f"{_BRIDGE}gate.weight": "injection.receiver_gate.weight",
    f"{_BRIDGE}gate.bias": "injection.gate_bias",
    f"{_BRIDGE}predecessor_gate.weight": "injection.predecessor_gate.weight",
}
_STACKS = {f"{_BRIDGE}early_read_weights": "readouts", f"{_BRIDGE}feature_write_weights": "writes"}
_VERSIONS = (
    *("draft_block_causal_version", "last_write_refine_version"),
    *(f"{_BRIDGE}independent_write_version", f"{_BRIDGE}terminal_disabled_version"),
)


def translate_fields(pretrained: Pretrained, fields: dict[str, Any]) -> dict[str, Any]:
    """Return a config's `fields` under our names, and refuse the authors' variants that vLLM refuses too."""
    if "speculators_model_type" in fields:
        return fields | {"causal": True}  # Whatever its `sliding_window_non_causal` says.
    if f"{_KEY_PREFIX}code_bridge" not in fields:
        return fields
    theirs = {key.removeprefix(_KEY_PREFIX): value for key, value in fields.items() if key.startswith(_KEY_PREFIX)}
    ours = {key: value for key, value in fields.items() if not key.startswith(_KEY_PREFIX)}
    bridge = _section(theirs.get("code_bridge"))
    refinement = _section(theirs.get("last_write_refine"))
    walk = _section(ours.pop("code_bridge_second_pass", None))
    layers = fields.get("num_hidden_layers", 1)
    writes = theirs.get("feature_writes"), theirs.get("feature_write_mode"), theirs.get("feature_layers")
    choice = walk.get("mode"), walk.get("first_exact"), walk.get("head_topk"), refinement.get("kind")
    usual_choice = "serial_table", layers - 1, refinement.get("head_topk"), "exact_sender"
    variants = {
        "attention to later slots": not ours.pop("draft_block_causal", None) or fields.get("is_causal") is False,
        "other writes than its own in each layer": writes != (True, "independent", list(range(1, layers + 1))),
        "another choice of tokens than by redoing the last write": choice != usual_choice,
        **{_KEY_PREFIX + key: theirs.get(key) for key in ("terminal", "feature_next_token_rows")},
        f"{_KEY_PREFIX}feature_reliability": theirs.get("feature_reliability") is not None,
    }
    refuse_options(pretrained, variants)
    return ours | {
        "transfer_dim": bridge.get("code_size"),
        "message_dim": bridge.get("rank"),
        "transition_top_k": walk.get("head_topk"),
        "transfer_space_eps": bridge.get("eps"),
        "causal": True,
    }


def _section(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def translate_tensors(pretrained: Pretrained, tensors: dict[str, Tensor], layers: int) -> dict[str, Tensor]:
    """Return a draft's tensors under our names, without the authors' marks of their format."""
    names = _NAMES | {f"{_BRIDGE}read_weight": f"injection.readouts.{layers - 1}.weight"}
    translated: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if name in _VERSIONS:
            require(tensor.flatten().tolist() == [1], f"{pretrained.name} has a {name} that is not implemented.")
        elif name == f"{_BRIDGE}out.weight":
            refuse_options(pretrained, {"a terminal projection": bool(tensor.any())})
        elif name in _STACKS and tensor.ndim == 3:
            # Safetensors cannot save shared memory.
            translated |= {f"injection.{_STACKS[name]}.{i}.weight": each.clone() for i, each in enumerate(tensor)}
        else:
            translated[names.get(name, name)] = tensor
    return translated
