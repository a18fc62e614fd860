"""Lets a running vLLM take other weights for its draft. It runs in vLLM's workers, and needs nothing else of ours.

Start vLLM with VLLM_SERVER_DEV_MODE=1 and --worker-extension-cls draftsmith.vllm_worker.DraftSwap.
"""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload.inplace import reload_weights


class DraftSwap:
    def swap_draft(self: Any, folder: str) -> None:
        """Load the draft in `folder` over the one in service. Its embedding is frozen, and may be the target's own."""
        tensors = load_file(Path(folder, "model.safetensors"))
        tensors.pop("embed_tokens.weight", None)
        with set_current_vllm_config(self.vllm_config):
            reload_weights(self.vllm_config, self.model_runner.get_draft_model(), tensors.items(), None, True)
