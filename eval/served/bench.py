"""Sends the same waves of requests to servers with different settings: ones that it starts, or ones that are running.

The settings take turns, so that a drifting machine slows all alike: after every wave if a change of server is quick,
or else in the order A B B A.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from conf.schema import Config, ServerConfig
from distill import Prompt, Sampling, UserError, digest, log, read_json, require, write_json
from distill.drafters import LOOKUP
from distill.engines import connect, engines
from distill.engines.client import Client
from distill.engines.process import EngineFailed, Process, running
from distill.engines.server import Server, opening
from distill.engines.waves import Counters, Wave
from distill.files import FORMAT_VERSION
from distill.progress import progress
from distill.run.origin import fingerprint_of
from eval.served.commands import PLAIN, Commands, Setting

GIVEN_DRAFT = Setting("given")  # Stands for the setting of a running server that speculates, which it does not tell.
_METHOD = 2  # It is raised when requests are sent in another way, so that stored waves are not reused.
QUICK_START = 10.0  # Seconds.
_WARM_UP_TOKENS = 8
_START = "start"
_STEADY_SECONDS = 1.0
_MOST_SENDINGS = 9


class Load(NamedTuple):
    """Describes one wave of requests."""

    prompts: Sequence[Prompt]
    concurrency: int
    tokens: int
    cached: bool = False  # Whether it may reuse the prefill of the cached waves before it in its turn.
    steady: bool = False  # Whether it is sent several times, and the median counts.
    prefixes: Sequence[int] = ()  # For each prompt, the tokens that are warm.


class Trial(NamedTuple):
    """Compares settings. Each gets every turn: a few waves that are sent to one server in a row."""

    settings: Sequence[Setting]
    turns: Sequence[Sequence[Load]]


Results = dict[Setting, list[list[Wave]]]  # For each setting and turn, the waves.


class WaveSender(ABC):
    """Sends trials to an engine's servers. They never work at once, and take turns in going first."""

    title: str  # The engine's.
    prefixes: Collection[Prompt] = ()  # Those that are warm in timings.

    def warm_lengths(self, prompts: Sequence[Prompt]) -> list[int]:
        """Return the length of the longest of `prefixes` that each prompt continues, or nothing if none does."""
        lengths = [
            max((len(each) for each in self.prefixes if prompt[:-1][: len(each)] == each), default=0)
            for prompt in prompts
        ]
        return lengths if any(lengths) else []

    @property
    @abstractmethod
    def starts_quickly(self) -> bool:
        """Return whether it costs little to change from one server to another."""

    @abstractmethod
    def serve(self, setting: Setting, loads: Sequence[Load], name: str) -> list[Wave]:
        """Send one turn's waves to the server with this setting. `name` tells the turn from all others."""

    def run(self, label: str, trials: Sequence[Trial], optional: bool = False) -> list[Results]:
        """Return each trial's results. If drafts are `optional`, a setting that the engine fails on is left out."""
        order = _alternate(trials, after_every_turn=self.starts_quickly)
        results: list[Results] = [{setting: [] for setting in trial.settings} for trial in trials]
        names = [self._name_trial(label, trial) for trial in trials]
        failed = set()
        for setting, index, turn in progress(f"{label} in {self.title}", order):
            if setting in failed:
                continue
            try:
                results[index][setting].append(self.serve(setting, trials[index].turns[turn], f"{names[index]} {turn}"))
            except EngineFailed as error:
                if not optional or setting == PLAIN:
                    raise
                log.warning("Warning: a setting is left out. %s", error)
                failed.add(setting)
        return [{setting: turns for setting, turns in each.items() if setting not in failed} for each in results]

    def _name_trial(self, label: str, trial: Trial) -> str:
        return label


def _alternate(trials: Sequence[Trial], after_every_turn: bool) -> list[tuple[Setting, int, int]]:
    """Return each setting with the index of a trial and of one of its turns, in the order in which to send them.

    Every setting serves a block of turns, and in the next block their order is reversed. A block is one turn, or else
    one half of every trial.
    """
    places = [(index, turn) for index, trial in enumerate(trials) for turn in range(len(trial.turns))]
    if after_every_turn:
        blocks = [[place] for place in places]
    else:
        first_half = [(index, turn) for index, turn in places if 2 * turn < len(trials[index].turns)]
        blocks = [first_half, [place for place in places if place not in first_half]]
    settings = list(dict.fromkeys(setting for trial in trials for setting in trial.settings))
    order = []
    for block in blocks:
        for setting in settings:
            order += [(setting, index, turn) for index, turn in block if setting in trials[index].settings]
        settings.reverse()
    return order


class RunningServers(WaveSender):
    """Sends trials to servers that the user has started: one with a draft, and perhaps one with none."""

    starts_quickly = True

    def __init__(self, drafting: Server, plain: Server | None = None) -> None:
        self.engine = drafting.engine
        self.title = drafting.engine.title
        self.drafting = drafting
        self.plain = plain
        self._servers = {GIVEN_DRAFT: drafting, PLAIN: plain} if plain else {GIVEN_DRAFT: drafting}
        self._warm = set[tuple[Setting, int]]()

    @classmethod
    def connect(cls, config: Config) -> Self:
        """Reach the servers at `server.url` and `serve.baseline_url`."""
        urls = filter(None, (config.server.url, config.serve.baseline_url))
        names, clients = zip(*(connect(url, config.server, config.serve.engine) for url in urls), strict=True)
        fault = f"The servers are {names[0]} and {names[-1]}. The baseline needs the same engine."
        require(names[0] == names[-1], fault)
        engine = engines()[names[0]]
        tokens = config.eval.max_new_tokens
        servers = [Server(engine, each, config.sampling, max_new_tokens=tokens, seed=config.seed) for each in clients]
        return cls(*servers)

    def require_roles(self, prompts: Sequence[Prompt]) -> None:
        """Require that only one server speculates. Try several prompts, as a reply may end before its first round."""
        drafts = any(self.drafting.serve([prompt]).counters.proposed for prompt in prompts[:8])
        fix = "Start it with the command in the draft's README.md, and see its log."
        require(drafts, f"{self.drafting.client.root} drafted no token, so speculation is off there. {fix}")
        if self.plain and self.plain.serve(prompts[:2]).counters.proposed:
            raise UserError(f"serve.baseline_url, {self.plain.client.root}, speculates too. Start it without a draft.")

    def usable_levels(self, concurrency: Sequence[int]) -> list[int]:
        """Return the levels that the servers have slots for, and always 1: only a lone request has own counters."""
        slots = min(server.slots() for server in self._servers.values())
        asked = sorted({1, *concurrency})
        if asked[-1] > slots:
            effect = f"so higher levels of concurrency are left out. Raise its {self.engine.slots_flag}."
            log.warning("Warning: a server has %d slots, %s", slots, effect)
        return [count for count in asked if count <= slots]

    def serve(self, setting: Setting, loads: Sequence[Load], name: str) -> list[Wave]:
        server = self._servers[setting]
        concurrency = loads[0].concurrency
        if (setting, concurrency) not in self._warm:
            server.serve(loads[0].prompts[:concurrency], concurrency)
            self._warm.add((setting, concurrency))
        return [send_wave(server, load, name) for load in loads]


class EngineBench(WaveSender):
    """Starts servers as they are needed, and stores each result. Leaving its `with` block stops the last server.

    Only one server runs at a time, since an engine takes all the memory of its devices.
    """

    def __init__(self, commands: Commands, sampling: Sampling, seed: int, client: ServerConfig, hardware: str) -> None:
        self.commands = commands
        self.title = commands.engine.title
        self.sampling = sampling
        self.seed = seed
        self.hardware = hardware
        self._client = replace(client, retries=0)  # A retry would spoil the timing.
        self._held = ExitStack()
        self._warm = set[int]()
        self._sent = set[Prompt]()  # To the running server.
        self._has_reused = False
        self._current: tuple[Setting, Process, Server] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    @cached_property
    def start_seconds(self) -> float:
        """Start the server with no draft, and return how long it took to start."""

        def start() -> float:
            began = time.monotonic()
            with self._serving(PLAIN):
                return time.monotonic() - began

        return self._load_or_measure(PLAIN, _START, start)

    @property
    def starts_quickly(self) -> bool:
        return self.start_seconds < QUICK_START

    def serve(self, setting: Setting, loads: Sequence[Load], name: str) -> list[Wave]:
        """Send waves to the server with this setting, unless their results are stored under this `name` already."""

        def send() -> list[dict[str, Any]]:
            if any(map(self._would_find_own_text, loads)):
                self._stop()
            with self._serving(setting) as server:
                self._sent.update(prompt for load in loads for prompt in load.prompts)
                self._warm_up(server, loads[0])
                cache_name = digest([name, loads])
                waves = [send_wave(server, load, cache_name) for load in loads]
            is_fair = setting.draft or not any(wave.counters.proposed for wave in waves)
            require(is_fair, "The server with no draft speculates. Turn that off in serve.args or its environment.")
            return [asdict(wave) | {"prompts": None} for wave in waves]

        rows = self._load_or_measure(setting, [name, loads], send)
        return [
            Wave(**row | {"prompts": load.prompts, "counters": Counters(*row["counters"])})
            for load, row in zip(loads, rows, strict=True)
        ]

    def _would_find_own_text(self, load: Load) -> bool:
        """Return whether a wave with warm prefixes needs a new server, since the running one has cached more of it."""
        if self.commands.engine.names_caches:
            return False
        openings = (
            opening(prompt, prefix) for prompt, prefix in zip(load.prompts, load.prefixes, strict=False) if prefix
        )
        return any(sent[: len(each)] == each for each in openings for sent in self._sent)

    def _name_trial(self, label: str, trial: Trial) -> str:
        # A result is reused only beside the same others, or the two sides would come from different days.
        return f"{label} {digest(list(map(self._identity, trial.settings)))}"

    def _warm_up(self, server: Server, load: Load) -> None:
        if load.concurrency not in self._warm:
            # One is long, so that the prefill's kernels are compiled too. Cut at its start, it matches no timed prompt.
            longest = max(load.prompts, key=len)
            short = [prompt[-_WARM_UP_TOKENS:] for prompt in load.prompts[1 : load.concurrency]]
            server.serve([longest[1:] or longest, *short], load.concurrency)
            self._warm.add(load.concurrency)

    def _identity(self, setting: Setting) -> tuple[list[str], str | None]:
        return self.commands.command(setting), setting.draft and fingerprint_of(setting.draft)

    def _load_or_measure(self, setting: Setting, inputs: Any, measure: Callable[[], Any]) -> Any:
        conditions = _METHOD, self.commands.key, self.hardware, asdict(self.sampling), self.seed
        key = digest([conditions, self._identity(setting), inputs])
        path = self.commands.folder / "measurements" / f"{key}.json"
        with suppress(UserError, KeyError):  # A damaged one is measured again.
            result = read_json(path, FORMAT_VERSION)["result"]
            if not self._has_reused and inputs != _START:  # Each step of a job looks that one up.
                log.info("Reusing measurements from %s. Delete that folder to measure again.", path.parent)
                self._has_reused = True
            return result
        result = measure()
        write_json(path, {"format_version": FORMAT_VERSION, "result": result})
        return result

    @contextmanager
    def _serving(self, setting: Setting) -> Iterator[Server]:
        """Yield the server with this setting, started if it is not the running one. A failure quotes its log."""
        if not self._current or self._current[0] != setting:
            self._start(setting)
        assert self._current
        _, process, server = self._current
        try:
            yield server
        except UserError as error:
            failure = process.failure(str(error))
            fix = self._fix_for_requests(setting, has_ended=process.has_ended())
            self._stop()
            raise EngineFailed(f"{failure}\n{fix}") from None

    def _start(self, setting: Setting) -> None:
        """Start the server with this setting in place of the running one, and check that it has enough slots."""
        commands = self.commands
        self._stop()
        started = running(commands.command(setting), commands.folder / "server.log", commands.serve.start_minutes)
        try:
            process = self._held.enter_context(started)
        except EngineFailed as error:
            fix = self.fix(setting) if error.is_refusal else "If it is only slow, raise serve.start_minutes."
            raise EngineFailed(f"{error}\n{fix}") from None
        listed = Client(process.url, self._client).models()  # Aliases and adapters follow the model.
        client = Client(process.url, replace(self._client, model=listed[0].get("id") if listed else None))
        server = Server(commands.engine, client, self.sampling, max_new_tokens=_WARM_UP_TOKENS, seed=self.seed)
        needed = commands.workload.concurrency
        slots = server.slots()
        if slots < needed:  # A draft takes memory, so its server can have fewer.
            self._stop()
            fix = f"Raise its {commands.engine.slots_flag} or its memory in serve.args."
            raise EngineFailed(f"The engine has {slots} slots, and serve.concurrency asks for {needed}. {fix}")
        self._current = setting, process, server

    def fix(self, setting: Setting) -> str:
        """Say what to do about a server that does not take this setting."""
        if setting.draft is None:
            return "Check serve.command, serve.model and serve.args."
        commands = self.commands
        needs = "" if setting.draft == LOOKUP else commands.engine.needed_version(commands.traits(setting.draft))
        fix = "Name a newer one in serve.command, or choose another drafter."
        return " ".join(filter(None, ("The engine works without speculation, so it may be too old.", needs, fix)))

    @staticmethod
    def _fix_for_requests(setting: Setting, has_ended: bool) -> str:
        """Say what to do about a server that started, and then failed a request."""
        server = "The server that speculates" if setting.draft else "The server with no draft"
        if has_ended:
            return f"{server} started, and then crashed. If it ran out of memory, lower serve.concurrency."
        return f"{server} started and is still running, but it hangs or fails a request."

    def _stop(self) -> None:
        self._current = None
        self._warm.clear()
        self._sent.clear()
        self._held.close()


def send_wave(server: Server, load: Load, cache_name: str) -> Wave:
    """Serve one wave. A steady one is sent at least twice, since a kernel can be compiled during any first use."""
    server = replace(
        server, max_new_tokens=load.tokens, cache_name=cache_name if load.cached else None, prefixes=load.prefixes
    )
    waves = [server.serve(load.prompts, load.concurrency)]
    while load.steady and len(waves) < _MOST_SENDINGS:
        if sum(wave.seconds for wave in waves[:-1]) >= _STEADY_SECONDS:
            break
        waves.append(server.serve(load.prompts, load.concurrency))
        waves.sort(key=lambda wave: wave.seconds)  # The slowest comes last, and does not count towards the time.
    return waves[(len(waves) - 1) // 2]
