"""The layout of the speculators library, in which the decoder's config is nested."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from distill.checkpoint import read_tensors
from distill.drafters.block_config import BlockLayout
from distill.drafters.eagle3_config import TAPS, Eagle3Layout
from distill.drafters.fields import NESTED, SLIDING
from distill.drafters.saved import Traits
from distill.errors import UserError, require
from distill.files import write_json
from distill.pretrained import Pretrained
from distill.vocab import vocabulary_maps
from train.formats.native import require_reads_back

_CLASSES = {"eagle3": "Eagle3DraftModel", "dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel"}


def write_speculators(folder: Path, source: Pretrained, draft: Traits, target: Pretrained, depth: int) -> None:
    size, local = target.config.vocab_size, Path(target.name).expanduser()
    own = _own_fields(draft)
    stored, vocabulary = read_tensors(source, size)
    tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in stored.items()}
    verifier = str(local.absolute()) if local.is_dir() else target.name
    decoder = {k: v for k, v in draft.config.to_diff_dict().items() if k != "architectures"}
    config = own | {
        "architectures": [_CLASSES[draft.family]],
        "speculators_model_type": draft.family,
        "speculators_config": {
            "algorithm": draft.family,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": depth}],
            "verifier": {"name_or_path": verifier, "architectures": target.config.architectures or []},
        },
        "draft_vocab_size": len(vocabulary),
        "dtype": str(tensors["fc.weight"].dtype).removeprefix("torch."),
        NESTED: decoder,
    }
    write_json(folder / "config.json", config)
    maps = vocabulary_maps(vocabulary, size) if draft.reduced else {}
    save_file(tensors | maps, folder / "model.safetensors", metadata={"format": "pt"})
    require_reads_back(folder, draft, target, tensors, vocabulary)


def _own_fields(draft: Traits) -> dict[str, Any]:
    """Every switch is written, since its readers' defaults differ."""
    layout = draft.layout
    if isinstance(layout, Eagle3Layout):
        return layout.variants | {TAPS: list(layout.taps)}
    if not isinstance(layout, BlockLayout):
        raise UserError(f"The speculators layout has no {draft.family} family. Engines load that draft as it is.")
    causal, slides = layout.causal_layers(draft.config), [kind == SLIDING for kind in draft.config.layer_types]
    require(not any(causal) or causal == slides, "In the speculators layout, only sliding layers can be causal.")
    return layout.heads() | {
        "aux_hidden_state_layer_ids": list(layout.taps),
        "block_size": layout.block_size,
        "mask_token_id": layout.mask_token,
        "sample_from_anchor": layout.from_anchor,
        "sliding_window_non_causal": not any(causal),  # Without it, vLLM makes every layer causal, the full ones too.
    }
