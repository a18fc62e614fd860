"""Lets a running vLLM take other weights for its draft. It runs in vLLM's workers, and needs nothing else of ours.

Start vLLM with VLLM_SERVER_DEV_MODE=1 and --worker-extension-cls draftsmith.vllm_worker.DraftSwap.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload.inplace import reload_weights

_TABLES = ("embed_tokens", "lm_head")


class DraftSwap:
    def swap_draft(self: Any, folder: str) -> None:
        """Load the draft in `folder` over the one in service."""
        draft = self.model_runner.get_draft_model()
        targets = set(self.model_runner.get_model().modules())
        # A reload would spoil the tables that the draft shares with the target, so those are taken out meanwhile.
        tables = ((name, module) for name, module in draft.named_modules() if name.endswith(_TABLES))
        shared = {name: module for name, module in tables if module in targets}
        frozen = ("embed_tokens", *(name.rpartition(".")[2] for name in shared))
        tensors = load_file(Path(folder, "model.safetensors"))
        own = [(name, tensor) for name, tensor in tensors.items() if not name.startswith(frozen)]
        try:
            for name in shared:
                draft.set_submodule(name, torch.nn.Identity())
            with set_current_vllm_config(self.vllm_config):
                reload_weights(self.vllm_config, draft, own, None, True)
        finally:
            for name, module in shared.items():
                draft.set_submodule(name, module)
