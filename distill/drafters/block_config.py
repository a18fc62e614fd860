"""DFlash's and DSpark's config.json, as the engines read it."""

from dataclasses import dataclass
from typing import Any

from transformers import Qwen3Config

from distill.checkpoint import require_fit
from distill.drafters.layers import checked_taps
from distill.errors import require
from distill.files import read_json
from distill.pretrained import Pretrained


@dataclass(frozen=True)
class BlockLayout:
    taps: tuple[int, ...]
    mask_token: int
    block_size: int  # The slots that it was trained with.
    from_anchor: bool = False  # The anchor's slot predicts too.
    markov_rank: int = 0
    confidence: bool = False

    def fields(self, target_layers: int) -> dict[str, Any]:
        shared = {"mask_token_id": self.mask_token, "target_layer_ids": [tap - 1 for tap in self.taps]}
        fields = shared | {"dflash_config": shared, "block_size": self.block_size, "num_target_layers": target_layers}
        if not self.markov_rank:
            return fields | {"architectures": ["DFlashDraftModel"]}
        return fields | {
            "architectures": ["Qwen3DSparkModel"],  # vLLM takes DSparkDraftModel for DeepSeek-V4.
            "markov_rank": self.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": self.confidence,
            "confidence_head_with_markov": self.confidence,
            "sample_from_anchor": self.from_anchor,
        }


def read_layout(source: Pretrained, target: Pretrained) -> tuple[Qwen3Config, BlockLayout]:
    fields = read_json(source.folder / "config.json")
    fields |= fields.get("dflash_config") or {}
    rank, confidence = fields.get("markov_rank") or 0, bool(fields.get("enable_confidence_head"))
    unsupported = {
        "the speculators layout": "transformer_layer_config" in fields,
        "sliding-window layers": set(fields.get("layer_types") or ()) - {"full_attention"},
        "causal blocks": fields.get("causal") or fields.get("is_causal"),
        "a Markov head other than vanilla": rank and fields.get("markov_head_type", "vanilla") != "vanilla",
        "confidence without the Markov head": confidence and not (rank and fields.get("confidence_head_with_markov")),
    }
    used = [name for name, present in unsupported.items() if present]
    require(not used, f"{source.name} uses {' and '.join(used)}, which is not implemented.")
    require_fit(source, fields, target)
    missing = [key for key in ("target_layer_ids", "mask_token_id", "block_size") if fields.get(key) is None]
    require(not missing, f"The config.json of {source.name} lacks {', '.join(missing)}.")
    taps = checked_taps([layer + 1 for layer in fields["target_layer_ids"]], target)  # These count layers' outputs.
    from_anchor = fields.get("sample_from_anchor", any("dspark" in name.lower() for name in fields["architectures"]))
    layout = BlockLayout(taps, fields["mask_token_id"], fields["block_size"], from_anchor, rank, confidence)
    return Qwen3Config.from_dict(fields), layout
