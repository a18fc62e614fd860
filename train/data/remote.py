"""Reaches a target whose layers are in a server, as `features.mode=server` asks."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from conf.schema import Config, ServerConfig
from distill import Document, Finding, Prompt, digest, read_json, require, write_json
from distill.engines import engines
from distill.engines.launch import Launch, StatesExport, Workload
from distill.run import ranks
from distill.targets import FINAL, Features, Pretrained
from eval.inputs import Inputs
from train.data.feature_server import FeatureServers, folder_name, segment_texts
from train.data.features import FeatureReader
from train.data.reply_server import ReplyServers, ServerWriter

ENGINE = "vllm"  # The one that hands over the states of chosen layers.
SHARED_MEMORY = Path("/dev/shm")
_PROBES = 3
_CANDIDATES = 3


def server_command(pretrained: Pretrained, layers: Sequence[int], config: Config | None = None) -> str:
    """Return the command of a vLLM that hands over the states that enter these layers, sized for a job."""
    engine = engines()[ENGINE]
    launch = Launch(
        program=engine.card_program(),
        model=pretrained.name,
        workload=Workload(pretrained, longest=longest_request(pretrained, config) if config else 0),
        flags=engine.with_devices(None, engine.devices(config.serve.args)) if config else (),
        feeds_training=True,
        states=StatesExport(layers, SHARED_MEMORY / folder_name(layers)),
    )
    return shlex.join(engine.command(launch))


def longest_request(pretrained: Pretrained, config: Config) -> int:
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
        self._servers: FeatureServers | None = None

    @property
    def servers(self) -> FeatureServers:
        config = self.inputs.config
        if self._servers is None:
            urls = list(dict.fromkeys([str(config.server.url), *config.features.urls]))
            self._servers = self._reach(urls, config.server)
        return self._servers

    @property
    def _start(self) -> str:
        """Say how to get a server that hands over the right states."""
        return f"Start it as: {server_command(self.inputs.pretrained, self.layers, self.inputs.config)}"

    def _reach(self, urls: Sequence[str], settings: ServerConfig) -> FeatureServers:
        return FeatureServers(
            urls,
            settings,
            folder=self.inputs.config.features.dir,
            layers=self.layers,
            hidden=self.inputs.pretrained.config.hidden_size,
            start=self._start,
        )

    def connect(self) -> None:
        """Let all ranks reach the servers. Every rank must call this. Running ones need nothing."""

    def release(self) -> None:
        """Free the devices that the job's own servers hold. Every rank must call this. Running ones are left alone."""

    def reply_servers(self) -> ReplyServers:
        """Return the servers that write the training replies. Every rank must call this."""
        return ReplyServers(self.servers.clients, self.servers.take)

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
        writer = ServerWriter(self.inputs, config.eval.max_new_tokens, config.seed, servers=self._held_out_servers())
        path = config.cache.path / "held-out-v1" / f"{digest([writer.setting, prompts])}.json"
        if not path.exists():
            written = {document.prompt: document.reply for document, _ in writer.write(prompts, lambda: None)}
            write_json(path, {"replies": list(map(written.get, prompts))})
        pairs = zip(prompts, read_json(path)["replies"], strict=True)
        return [Document(prompt, tuple(reply)) for prompt, reply in pairs if reply]

    def _held_out_servers(self) -> ReplyServers:
        return self.reply_servers()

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
