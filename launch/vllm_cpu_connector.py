"""Lets a CPU build of vLLM hand over hidden states. Its own connector needs pinned memory and CUDA events.

Put this folder on the server's PYTHONPATH, and in --kv-transfer-config set `kv_connector` to "CpuConnector" and
`kv_connector_module_path` to "vllm_cpu_connector".
"""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import ExampleHiddenStatesConnector


class CpuConnector(ExampleHiddenStatesConnector):
    def _submit_async_write(self, pending: Any) -> None:
        """Write a finished request's states at once, and then release the lock that its reader waits for."""
        if not self._is_tp_rank_zero:
            return
        blocks = self._kv_cache[torch.tensor(pending.block_ids)]  # [blocks, layers, tokens, hidden]
        rows = blocks.transpose(1, 2).flatten(0, 1)[: len(pending.token_ids)]
        Path(pending.filename).parent.mkdir(parents=True, exist_ok=True)
        save_file({"hidden_states": rows.contiguous(), "token_ids": pending.token_ids}, pending.filename)
        if (lock := self._lock_fds.pop(pending.req_id, None)) is not None:
            os.close(lock)
        self._req_copy_events[pending.req_id] = SimpleNamespace(query=lambda: True)
