"""Reaches a target whose layers are in servers that the job starts, as `features.mode=engine` asks.

Each node has its own, on loopback. They start when the node's first rank needs them, so a job with nothing left to do
starts none.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from conf.schema import ServerConfig
from distill import Document, UserError
from distill.engines.client import Client
from distill.run import RunFolder, ranks
from distill.targets import FINAL, Features
from eval.inputs import Inputs
from train.data.feature_server import FeatureServers
from train.data.own_servers import REPLIES, STATES, STATES_IN_FLIGHT, OwnServers
from train.data.remote import RemoteTarget
from train.data.reply_server import ReplyServers, Tidy

_RETRIES = 2  # A server on loopback that does not answer has crashed, and nobody starts it again.
_SECONDS_PER_TOKEN = 0.5  # Ten times a large model's step at a full batch, since a request may also wait its turn.


@contextmanager
def open_remote(inputs: Inputs, run: RunFolder) -> Iterator[RemoteTarget | None]:
    """Yield the servers that have the target's layers, if any do. Those that the job starts end with the block."""
    if inputs.config.features.mode != "engine":
        yield RemoteTarget(inputs) if inputs.ends_only else None
        return
    remote = LaunchedTarget(inputs, run)
    try:
        yield remote
    except UserError as error:
        raise remote.own.explain(error) from None
    else:
        remote.release()
    finally:
        remote.disconnect(waits=False)
        remote.own.stop()


class _OwnReplyServers(ReplyServers):
    """Names the model as the job does, since the servers' addresses and aliases must not decide what is cached."""

    fix = "Check serve.args, and the log in the run's folder `engine`."
    unsent = ("logprobs",)  # vLLM returns the ids anyway, and these would slow it.

    def __init__(self, name: str, start: Callable[[], Sequence[Client]], tidy: Tidy = lambda _: None) -> None:
        super().__init__((), tidy)
        self.askers = ranks.node_leaders()
        self._name = name
        self._start = start

    def clients(self) -> Sequence[Client]:
        self._clients = self._clients or self._start()
        return self._clients

    def model(self) -> str:
        return self._name


class LaunchedTarget(RemoteTarget):
    """Gives the replies from all the GPUs, and then the features from those that the ranks do not train on."""

    _start = "Check serve.command and serve.args."

    def __init__(self, inputs: Inputs, run: RunFolder) -> None:
        super().__init__(inputs)
        self.own = OwnServers(inputs, self.layers, run.path.absolute() / "engine")
        self._run = run
        self._leader = ranks.on_this_node()[0]

    @property
    def servers(self) -> FeatureServers:
        if self._servers is None:
            assert ranks.rank() == self._leader, "the other ranks have to `connect` first"
            self._servers = self._reach_own(self.own.serve(STATES))
            super().check()
        return self._servers

    def features(self, documents: Sequence[Document], taps: tuple[int, ...]) -> Features:
        if missing := {*taps} - {FINAL, *self.layers}:  # A rival's, which only the first rank replays, after training.
            self.disconnect(waits=True)
            self.own.stop()
            self.layers = self.own.layers = sorted({*self.layers, *missing})
        return super().features(documents, taps)

    def check(self) -> None:
        """Refuse nodes that cannot run the servers, unless the run has a report and may well need none."""
        if not ranks.on_main((self._run.path / "report.json").exists):
            ranks.on_chosen(ranks.rank() == self._leader, self.own.require_startable)

    def connect(self) -> None:
        urls = ranks.on_chosen(ranks.rank() == self._leader, lambda: self.servers.urls)[self._leader]
        self._servers = self._servers or self._reach_own(urls)

    def disconnect(self, *, waits: bool) -> None:
        if self._servers:
            self._servers.close(waits=waits)
        self._servers = None

    def release(self) -> None:
        self.disconnect(waits=True)
        ranks.gather(None)  # No rank has a request under way.
        self.own.stop()

    def reply_servers(self) -> ReplyServers:
        self.disconnect(waits=True)
        self.inputs.unload()
        ranks.gather(None)  # Every rank has freed its device.

        def start() -> list[Client]:
            urls = self.own.serve(REPLIES)
            settings = self._settings(urls[0])
            return [Client(url, settings) for url in urls]

        return _OwnReplyServers(self.inputs.pretrained.name, start)

    def _held_out_servers(self) -> ReplyServers:
        name = self.inputs.pretrained.name
        return _OwnReplyServers(name, lambda: self.servers.clients, lambda response: self.servers.take(response))

    def _reach_own(self, urls: Sequence[str]) -> FeatureServers:
        settings = self._settings(urls[0])
        share = math.ceil(STATES_IN_FLIGHT / len(ranks.on_this_node()))
        return self._reach(urls, replace(settings, concurrency=min(settings.concurrency, share)))

    def _settings(self, url: str) -> ServerConfig:
        """Return the `server` keys, with defaults that suit the job's own servers, of which `url` is one."""
        config = self.inputs.config
        settings = config.server
        if not config.is_given("server.retries"):
            settings = replace(settings, retries=_RETRIES)
        if not config.is_given("server.timeout"):
            tokens = max(config.reply_tokens, config.eval.max_new_tokens)
            settings = replace(settings, timeout=max(settings.timeout, _SECONDS_PER_TOKEN * tokens))
        listed = Client(url, settings).models()  # Aliases and adapters follow the model.
        return replace(settings, model=listed[0].get("id") if listed else None)
