"""Reaches a target whose layers are in a server, as `features.mode=server` asks."""

import json
import shlex
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conf.schema import Config
from distill import Document, Finding, Prompt, digest, read_json, require, write_json
from distill.engines import engines
from distill.run import ranks
from distill.targets import FINAL, Features, Pretrained
from eval.inputs import Inputs
from train.data.feature_server import FeatureServers, folder_name, segment_texts
from train.data.features import FeatureReader
from train.data.reply_server import ServerWriter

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


def exported_layers(config: Config, pretrained: Pretrained) -> list[int]:
    """Return the layers that a server has to hand over. The last is what leaves the model's last layer."""
    taps = {*config.drafter.feature_layers(pretrained), *config.features.taps}
    return [*sorted(taps - {FINAL}), pretrained.config.num_hidden_layers]


class RemoteTarget:
    """Gives the features and replies of a target whose layers are in servers. It connects when it is first used."""

    def __init__(self, inputs: Inputs) -> None:
        config = inputs.config
        self.inputs = inputs
        self.layers = exported_layers(config, inputs.pretrained)
        self._start = f"Start it as: {server_command(inputs.pretrained, self.layers, config)}"

    @cached_property
    def servers(self) -> FeatureServers:
        config = self.inputs.config
        return FeatureServers(
            list(dict.fromkeys([str(config.server.url), *config.features.urls])),
            config.server,
            folder=config.features.dir,
            layers=self.layers,
            hidden=self.inputs.pretrained.config.hidden_size,
            start=self._start,
        )

    def check(self) -> None:
        """Refuse a server whose states do not give its own next token through the target's head."""
        ends = self.inputs.ends
        for turn in range(_PROBES * len(self.servers.clients)):
            probe = tuple((3 + turn + 7 * place) % ends.vocab_size for place in range(8))
            rows, token = self.servers.fetch(probe)
            likeliest = ends.logits(self._split(rows, ()).final[-1:])[0].topk(_CANDIDATES).indices.tolist()
            url = self.servers.urls[turn % len(self.servers.urls)]
            fault = f"The states of {url} do not lead to its own next token through {ends.pretrained.name}'s head"
            require(
                token in (None, *likeliest), f"{fault}, so it has another model or another last layer. {self._start}"
            )

    def findings(self) -> list[Finding]:
        """Say if the answers so far have not shown which layers the server hands over."""
        if self.servers.are_layers_known:
            return []
        fault = f"It is not known that the server hands over the layers {self.layers}"
        fix = f"Put {folder_name(self.layers)} in its shared_storage_path, to state that it does."
        return [Finding("layers_unknown", f"{fault}; with others, the draft is useless. {fix}")]

    def features(self, documents: Sequence[Document], taps: tuple[int, ...]) -> Features:
        """Return the documents' features, concatenated."""
        texts = [text for document in documents for text in segment_texts(document)]
        return self._split(torch.cat([self.servers.rows(*text) for text in texts]), taps)

    def replies_to(self, prompts: Sequence[Prompt]) -> list[Document]:
        """Return the replies to held-out prompts. They are cached, so that all checkpoints are ranked on the same."""
        config = self.inputs.config
        writer = ServerWriter(self.inputs, config.eval.max_new_tokens, config.seed, servers=self.servers)
        path = config.cache.path / "held-out-v1" / f"{digest([writer.setting, prompts])}.json"
        if not path.exists():
            written = {document.prompt: document.reply for document, _ in writer.write(prompts, lambda: None)}
            write_json(path, {"replies": list(map(written.get, prompts))})
        pairs = zip(prompts, read_json(path)["replies"], strict=True)
        return [Document(prompt, tuple(reply)) for prompt, reply in pairs if reply]

    @torch.no_grad()
    def _split(self, rows: Tensor, taps: tuple[int, ...]) -> Features:
        """Turn a server's rows [tokens, layers, hidden] into features."""
        missing = sorted({*taps} - {FINAL, *self.layers})
        fault = f"The server does not hand over the layers {missing}."
        require(not missing, f"{fault} Add them to it and to features.taps.")
        ends = self.inputs.ends
        rows = rows.to(ends.runtime.device, ends.runtime.dtype)
        final = ends.norm(rows[:, -1])
        tapped = [final if tap == FINAL else rows[:, self.layers.index(tap)] for tap in taps]
        return Features(torch.cat(tapped, -1) if taps else final[:, :0], final)


class FetchedFeatures(FeatureReader):
    """Fetches each step's features from the servers, a step ahead. Nothing is cached."""

    def __init__(self, remote: RemoteTarget, taps: tuple[int, ...]) -> None:
        self.remote = remote
        self.taps = taps

    def __call__(self, documents: Sequence[Document]) -> Features:
        features = self.remote.features(documents, self.taps)
        return Features(*(part.bfloat16().to(part.dtype) for part in features))  # Rounded as a cache would round them.

    def prefetch(self, step: int, documents: Sequence[Document]) -> None:
        self.remote.servers.prefetch(step, documents)

    def wait(self, step: int) -> str | None:
        return next(filter(None, ranks.gather(self.remote.servers.wait(step))), None)
