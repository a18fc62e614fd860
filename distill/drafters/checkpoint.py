"""Reads and writes a draft's files: config.json beside safetensors. An option that is not implemented is refused."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import safe_open
from torch import Tensor
from transformers import LlamaConfig, Qwen3Config

from distill import UserError, read_json, require, write_json
from distill.checksums import find_damage, save_weights
from distill.drafters.tables import MASK, MASK_FILE, OWN_TABLES, mark_own_tables, read_pickle
from distill.targets import Pretrained

DECODERS = {"llama": LlamaConfig, "qwen3": Qwen3Config}
NESTED = "transformer_layer_config"
OWN_HEAD = "has_own_lm_head"  # Without it, SGLang gives a block drafter the target's head.
FULL = "full_attention"
SLIDING = "sliding_attention"

# Other spellings of the decoder's settings, and notes on how a draft was trained or packed.
_HARMLESS = {
    *("rope_theta", "rope_scaling", "torch_dtype", "model_type", "draft_vocab_size", "target_hidden_size"),
    *("speculators_config", "speculators_model_type", "speculators_version", "auto_map", "has_no_defaults_at_init"),
    *("embed_requires_grad", "num_anchors", "max_anchors", "ttt_length", "step_loss_decay", "num_target_layers"),
    *("target_model_name_or_path", "target_model_type", "draft_num_hidden_layers", "pretraining_tp"),
    *("max_window_layers", "layer_types", "sliding_window", "use_sliding_window", "partial_rotary_factor"),
    *("return_dict", "output_attentions", "output_hidden_states", "attn_implementation"),
    *("confidence_head_alpha", "parallel_draft_heads_num_layers", "truncated_vocab_size", "decoder_sparse_step"),
}
# Other trainers' options, each with the values that match what we compute.
_NEUTRAL = {
    "next_layer_regular": (True,),
    "parallel_draft_step": (1,),
    "attention_mode": ("gqa", "mha"),  # They differ only in the numbers of heads.
    "logit_scale": (1,),
    "is_neox_style": (True,),
    "rope_is_neox_style": (True,),
}
# The words of which the engines' keys for a draft are made. An unknown key with none of them is some tool's note.
_OPTION_WORDS = re.compile(
    r"norm|att(n|ention)|rope|rotary|layer|head|hidden|emb|logit|mlp|expert|quant|window|mask|residual|markov|selector"
    r"|causal|parallel|project|vocab|shift|correct|draft|noise|scal(e|ing)|multiplier|centered|bias"
    r"|(\b|_)(use|enable|option|mode|aux|conv|gate|gating|clip|block|dim|rank|kv|moe|hc)s?(\b|_)"
)


def save_flat(
    folder: Path, config: Any, fields: dict[str, Any], tensors: dict[str, Tensor], dtype: torch.dtype
) -> None:
    """Write a transformers config with the family's `fields` on top, and the tensors in `dtype`."""
    rope = dict(config.rope_parameters)
    # Readers from before transformers 5 would silently fall back to the default RoPE without these two.
    legacy = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": None if rope["rope_type"] == "default" else rope}
    name = str(dtype).removeprefix("torch.")
    # transformers' DFlash class refuses a null window.
    settings = {key: value for key, value in config.to_diff_dict().items() if value or key != "sliding_window"}
    write_json(folder / "config.json", settings | legacy | {"dtype": name, "torch_dtype": name} | fields)
    stored = {k: v.detach().to("cpu", dtype if v.is_floating_point() else v.dtype) for k, v in tensors.items()}
    save_weights(folder / "model.safetensors", {name: tensor.contiguous() for name, tensor in stored.items()})


def open_draft(name: str) -> tuple[Pretrained, dict[str, Any]]:
    """Return the checkpoint and config.json of a draft folder, a run folder or a hub id. No weights are read."""
    best = Path(name).expanduser() / "best"
    pretrained = Pretrained(str(best) if best.is_dir() else name)
    return pretrained, read_json((pretrained.base or pretrained).folder / "config.json")


def weight_files(pretrained: Pretrained) -> list[Path]:
    """Return the files of a draft's weights: safetensors, or else the pytorch_model.bin of the EAGLE authors."""
    paths = pretrained.weight_files()
    require(paths, f"{pretrained.name} holds no model.safetensors or pytorch_model.bin.")
    return paths


def require_whole(pretrained: Pretrained) -> None:
    """Refuse a draft whose weights are damaged, as far as their files can tell."""
    for path in (path for path in pretrained.weight_files() if path.suffix == ".safetensors"):
        if reason := find_damage(path):
            fix = "Copy or download it again. In a run's best/, repeating the training command restores it."
            raise UserError(f"{path} is damaged ({reason}). {fix}")


def have_same_shape(first: str, second: str) -> bool:
    """Return whether two saved drafts have one architecture and equal sizes, so that their rounds cost the same."""

    def describe(name: str) -> tuple[Any, dict[str, list[int]]]:
        pretrained, config = open_draft(name)
        shapes = dict[str, list[int]]()
        for path in (path for path in pretrained.weight_files() if path.suffix == ".safetensors"):
            with safe_open(path, "pt") as file:
                names = file.keys()
                shapes |= {key: file.get_slice(key).get_shape() for key in names}
        return config.get("architectures"), shapes

    described = describe(first)
    return bool(described[1]) and described == describe(second)


def stored_tensors(pretrained: Pretrained) -> Iterator[tuple[str, Tensor]]:
    """Yield a draft's tensors under their stored names."""
    require_whole(pretrained)
    for path in weight_files(pretrained):
        if path.suffix == ".bin":
            yield from _read_bin(path).items()
            continue
        with safe_open(path, "pt") as file:
            names = file.keys()
            yield from ((name, file.get_tensor(name)) for name in names)


def _read_bin(path: Path) -> dict[str, Tensor]:
    tensors = read_pickle(path)
    is_plain = isinstance(tensors, dict) and all(isinstance(tensor, Tensor) for tensor in tensors.values())
    require(is_plain, f"{path} is damaged, or holds more than tensors. Copy or download it again.")
    return {name: tensor.clone() for name, tensor in tensors.items()}  # Safetensors cannot save shared memory.


def read_tensors(pretrained: Pretrained, target_size: int) -> tuple[dict[str, Tensor], Tensor]:
    """Read a saved draft's weights, and the target ids of its vocabulary."""
    # speculators may save copies of the target's norm and head, which only its loss uses.
    tensors = {name: tensor for name, tensor in stored_tensors(pretrained) if not name.startswith("verifier_")}
    tensors.pop("t2d", None)
    offsets = tensors.pop("d2t", torch.zeros(target_size, dtype=torch.long))
    vocabulary = offsets + torch.arange(len(offsets))
    fits = vocabulary[0] >= 0 and vocabulary[-1] < target_size and (vocabulary.diff() > 0).all()
    require(fits, f"The d2t of {pretrained.name} does not hold offsets to ascending ids of the target.")
    return tensors, vocabulary


def require_fit(pretrained: Pretrained, fields: dict[str, Any], target: Pretrained) -> None:
    """Refuse a draft made for a target of other sizes, since it could not read this target's features."""
    layers = fields.get("num_target_layers") or target.config.num_hidden_layers
    sizes = {name: fields.get(name) for name in ("hidden_size", "vocab_size")} | {"num_hidden_layers": layers}
    for name, ours in sizes.items():
        theirs = getattr(target.config, name)
        fault = f"{pretrained.name} was made for a target with {name} {ours}, and {target.name} has {theirs}."
        require(ours == theirs, f"{fault} Set target.model to the draft's own target.")


def read_fields(pretrained: Pretrained) -> dict[str, Any]:
    """Read a draft's config.json, with any nested decoder settings lifted to the top level."""
    fields = read_json(pretrained.folder / "config.json")
    nested = fields.pop(NESTED, None) or {}
    require(isinstance(nested, dict), f"The {NESTED} of {pretrained.name} is no JSON object.")
    return fields | {key: value for key, value in nested.items() if key != "architectures"}


def is_reduced(pretrained: Pretrained, target: Pretrained) -> bool:
    """Return whether a saved draft proposes only some of the target's tokens."""
    return 0 < (read_fields(pretrained).get("draft_vocab_size") or 0) < target.config.vocab_size


def decoder_config(pretrained: Pretrained, fields: dict[str, Any], kind: str, own: Collection[str]) -> Any:
    """Build the decoder's config. `own` lists the keys that the family reads; other options that are on are refused."""
    refuse_options(pretrained, _unimplemented_options(fields, known={*DECODERS[kind]().to_dict(), *own}))
    usual = {*DECODERS[kind]().to_dict(), "rope_theta", "rope_scaling", OWN_HEAD}
    usual -= {"model_type", "sliding_window", "use_sliding_window"}
    settings = {key: value for key, value in fields.items() if key in usual and value is not None}
    settings.setdefault("num_key_value_heads", fields.get("num_attention_heads"))
    kinds = _layer_kinds(fields)
    if SLIDING in kinds:
        settings |= {"sliding_window": fields["sliding_window"], "use_sliding_window": True, "layer_types": kinds}
    try:
        config = DECODERS[kind].from_dict(settings)
    except (StrictDataclassError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"The config.json of {pretrained.name} is invalid: {' '.join(str(error).split())}") from error
    tables = set(fields.get(OWN_TABLES) or ())
    if "mask_token_id" in own and pretrained.file(MASK_FILE):
        tables.add(MASK)
    else:
        require(MASK not in tables, f"{pretrained.name} lacks its {MASK_FILE}. Copy or download it again.")
    mark_own_tables(config, tables)
    return config


def _layer_kinds(fields: dict[str, Any]) -> list[str]:
    slides = fields.get("sliding_window") and fields.get("use_sliding_window", True)
    return fields.get("layer_types") or [SLIDING if slides else FULL] * fields.get("num_hidden_layers", 1)


def _unimplemented_options(fields: dict[str, Any], known: set[str]) -> dict[str, Any]:
    """Name each option that we do not compute, with a value that is true if the config turns it on."""
    known = {*known, *_HARMLESS, *_NEUTRAL, OWN_HEAD}
    rope = fields | (fields.get("rope_parameters") or fields.get("rope_scaling") or {})
    kinds = _layer_kinds(fields)
    head_size = fields.get("draft_vocab_size") or fields.get("vocab_size")
    is_truncated = fields.get("truncated_vocab_size") not in (None, head_size)
    return {
        **{key: value for key, value in fields.items() if key not in known and _is_option(key, value)},
        **{f"{name} layers": name not in (FULL, SLIDING) for name in kinds},
        "sliding layers with no sliding_window": SLIDING in kinds and not fields.get("sliding_window"),
        **{f"{key}={fields[key]}": True for key, usual in _NEUTRAL.items() if fields.get(key) not in (None, *usual)},
        "a truncated_vocab_size other than its draft_vocab_size": is_truncated,
        "a partial rotary factor": rope.get("partial_rotary_factor") not in (None, 1),
        "multimodal RoPE": rope.get("mrope_section"),
        "another width than its target's": fields.get("target_hidden_size") not in (None, fields.get("hidden_size")),
    }


def _is_option(key: str, value: Any) -> bool:
    """Return whether a key's name, or a name in the config nested under it, says that it changes what is computed."""
    if not key.isidentifier() or key.startswith("_"):
        return False
    nested = value if key.endswith("_config") and isinstance(value, dict) else {}
    return bool(_OPTION_WORDS.search(key)) or any(_is_option(*entry) for entry in nested.items())


def refuse_options(pretrained: Pretrained, options: dict[str, Any]) -> None:
    """Refuse a draft that uses any of these options, each given by its name and a value that is true if it is on."""
    used = [name for name, present in options.items() if present]
    require(not used, f"{pretrained.name} uses {' and '.join(used)}, which is not implemented. Use a draft without.")
