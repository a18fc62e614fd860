"""Provides a target whose layers are in a server. Only its embedding, its last norm and its head are loaded here."""

import json
import shlex
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from conf.schema import Config
from distill import Document, UserError, require
from distill.engines import engines
from distill.runtime import Runtime
from distill.runtime.fused import use_fast_kernels
from distill.targets import FINAL, Features, Pretrained, Target
from distill.targets.ends import load_ends, logit_factor
from distill.targets.general import ModelCaches
from train.data.feature_server import StateServers, folder_name, texts_of

_PROBES = 3
_CANDIDATES = 3


def server_command(pretrained: Pretrained, layers: Sequence[int], config: Config | None = None) -> str:
    """Return the command of a vLLM that hands over the states that enter these layers, sized for a job."""
    ids = {"hf_config": {"eagle_aux_hidden_state_layer_ids": list(layers)}}
    method = {"method": "extract_hidden_states", "num_speculative_tokens": 1, "draft_model_config": ids}
    connector: dict[str, Any] = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
    connector["kv_connector_extra_config"] = {"shared_storage_path": f"/dev/shm/{folder_name(layers)}"}
    flags = ["--no-enable-prefix-caching", "--no-enable-chunked-prefill"]
    flags += ["--revision", pretrained.revision] if pretrained.revision else []
    flags += ["--trust-remote-code"] if pretrained.trust_remote_code else []
    if config:
        # Without chunks, it reserves the activations and states of one prefill of its whole context.
        flags += ["--max-model-len", str(_longest_request(pretrained, config))]
        if (devices := engines()["vllm"].host(pretrained, config.serve).devices) > 1:
            flags += ["--tensor-parallel-size", str(devices)]
    settings = "--speculative-config", json.dumps(method), "--kv-transfer-config", json.dumps(connector)
    return shlex.join(["vllm", "serve", pretrained.name, *flags, *settings])


def _longest_request(pretrained: Pretrained, config: Config) -> int:
    """Return the tokens of the longest prompt with its reply, and of the one that a request for states generates."""
    if config.replies.source == "logged" and not config.replies.max_new_tokens:
        return pretrained.context_length  # Only the context cuts a logged reply.
    reply = max(config.reply_tokens, config.eval.max_new_tokens) + 1  # A server's reply may gain an end token.
    return min(pretrained.context_length, config.data.max_prompt_tokens + reply + 1)


def served_layers(pretrained: Pretrained, taps: Sequence[int]) -> list[int]:
    """Return the layers that a server has to hand over. The last is what leaves the model's last layer."""
    return [*sorted({*taps} - {FINAL}), pretrained.config.num_hidden_layers]


class _NoCaches(ModelCaches):
    def lend(self, owner: Any) -> Any:
        return None


class ServedTarget(Target):
    """Gives features and logits like any target, but cannot decode."""

    has_layers = False

    def __init__(self, pretrained: Pretrained, runtime: Runtime, config: Config, taps: Sequence[int]) -> None:
        self.pretrained = pretrained
        self.config = pretrained.config
        self.runtime = runtime
        self.stop_tokens = pretrained.stop_tokens
        self.embedding, self._norm, head = load_ends(pretrained, runtime.dtype, runtime.device)
        self.head_weight = head.weight
        self.head_bias = head.bias
        self.vocab_size = len(head.weight)
        self._head = use_fast_kernels(head, runtime.kernels)
        self._mesh = None
        self.caches = _NoCaches(None)
        self.layers = served_layers(pretrained, taps)
        self._factor = logit_factor(pretrained.config)
        start = f"Start it as: {server_command(pretrained, self.layers, config)}"
        urls = list(dict.fromkeys([str(config.server.url), *config.features.urls]))
        self.servers = StateServers(
            urls, config.server, config.features.dir, self.layers, self.config.hidden_size, start
        )
        for turn in range(_PROBES * len(urls)):
            rows, token = self.servers.fetch(tuple((3 + turn + 7 * place) % self.vocab_size for place in range(8)))
            best = self.logits(self._features(rows, ()).final[-1:])[0].topk(_CANDIDATES).indices.tolist()
            url = urls[turn % len(urls)]
            fault = f"The states of {url} do not lead to its own next token through {pretrained.name}'s head"
            require(token in (None, *best), f"{fault}, so it has another model or another last layer. {start}")

    @property
    def warnings(self) -> list[str]:
        fault = (
            f"It is not known that the server hands over the layers {self.layers}; with others, the draft is useless."
        )
        fix = f"Put {folder_name(self.layers)} in its shared_storage_path, to state that it does."
        return [] if self.servers.are_layers_known else [f"{fault} {fix}"]

    def for_training(self) -> Self:
        return self

    def new_cache(self, rows: int = 1, capacity: int = 256) -> Any:
        return None

    def forward(self, *arguments: Any, **options: Any) -> Features:
        raise UserError("This needs the target's layers, which features.mode=server leaves in the server.")

    def features_of(self, cache: Any, document: Document, taps: tuple[int, ...]) -> Features:
        return self._features(torch.cat([self.servers.rows(*segment) for segment in texts_of(document)]), taps)

    def forward_packed(self, sequences: Sequence[Sequence[int]], taps: tuple[int, ...]) -> Features:
        return self._features(torch.cat([self.servers.rows(tuple(each), 0) for each in sequences]), taps)

    @torch.no_grad()
    def _features(self, rows: Tensor, taps: tuple[int, ...]) -> Features:
        missing = sorted({*taps} - {FINAL, *self.layers})
        require(
            not missing, f"The server does not hand over the layers {missing}. Add them to it and to features.taps."
        )
        rows = rows.to(self.runtime.device, self.runtime.dtype)
        final = self._norm(rows[:, -1])
        tapped = [final if tap == FINAL else rows[:, self.layers.index(tap)] for tap in taps]
        return Features(torch.cat(tapped, -1) if taps else final[:, :0], final)
