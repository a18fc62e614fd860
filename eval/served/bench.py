"""Sends the same requests to servers with different settings, and stores each result.

Only one server runs at a time, since an engine takes all the memory of its devices. Settings still take turns, so
that a drifting machine slows all alike: after every wave if the engine starts quickly, or else in the order A B B A.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from conf.schema import ServerConfig
from distill import Prompt, Sampling, UserError, digest, log, read_json, require, write_json
from distill.drafters import LOOKUP
from distill.engines.client import Client
from distill.engines.process import EngineFailed, Process, running
from distill.engines.server import Counters, Server, Wave
from distill.progress import progress
from distill.run.origin import fingerprint_of
from eval.served.commands import PLAIN, Commands, Setting

FORMAT_VERSION = 1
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


class Trial(NamedTuple):
    """Compares settings. Each gets every turn: a few waves that are sent to one server in a row."""

    settings: Sequence[Setting]
    turns: Sequence[Sequence[Load]]


Results = dict[Setting, list[list[Wave]]]  # For each setting and turn, the waves.


class EngineBench:
    """Starts servers as they are needed. Leaving its `with` block stops the last one."""

    def __init__(self, commands: Commands, sampling: Sampling, seed: int, client: ServerConfig, hardware: str) -> None:
        self.commands = commands
        self.sampling = sampling
        self.seed = seed
        self.hardware = hardware
        self._client = replace(client, retries=0)  # A retry would spoil the timing.
        self._held = ExitStack()
        self._warm = set[int]()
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

        return self._stored(PLAIN, _START, start)

    @property
    def starts_quickly(self) -> bool:
        return self.start_seconds < QUICK_START

    def run(self, label: str, trials: Sequence[Trial], optional: bool = False) -> list[Results]:
        """Return each trial's results. If drafts are `optional`, a setting that the engine fails on is left out."""
        places = [(index, turn) for index, trial in enumerate(trials) for turn in range(len(trial.turns))]
        halves = [[(i, turn) for i, turn in places if 2 * turn // len(trials[i].turns) == half] for half in (0, 1)]
        settings = list(dict.fromkeys(setting for trial in trials for setting in trial.settings))
        order = [
            (setting, index, turn)
            for number, block in enumerate([[place] for place in places] if self.starts_quickly else halves)
            for setting in (reversed(settings) if number % 2 else settings)
            for index, turn in block
            if setting in trials[index].settings
        ]
        results: list[Results] = [{setting: [] for setting in trial.settings} for trial in trials]
        # A result is reused only beside the same others, or the two sides would come from different days.
        names = [f"{label} {digest(list(map(self._identity, trial.settings)))}" for trial in trials]
        failed = set()
        for setting, index, turn in progress(f"{label} in {self.commands.engine.title}", order):
            try:
                if setting not in failed:
                    waves = self.serve(setting, trials[index].turns[turn], f"{names[index]} {turn}")
                    results[index][setting].append(waves)
            except EngineFailed as error:
                if not optional or setting == PLAIN:
                    raise
                log.warning("Warning: a setting is left out. %s", error)
                failed.add(setting)
        return [{setting: turns for setting, turns in each.items() if setting not in failed} for each in results]

    def serve(self, setting: Setting, loads: Sequence[Load], name: str) -> list[Wave]:
        """Send waves to the server with this setting, unless their results are stored under this `name` already."""

        def send() -> list[dict[str, Any]]:
            with self._serving(setting) as server:
                self._warm_up(server, loads[0])
                salt = digest([name, loads])
                waves = [_send(server, load, salt) for load in loads]
            is_fair = setting.draft or not any(wave.counters.proposed for wave in waves)
            require(is_fair, "The server with no draft speculates. Turn that off in serve.args or its environment.")
            return [asdict(wave) | {"prompts": None} for wave in waves]

        stored = zip(loads, self._stored(setting, [name, loads], send), strict=True)
        return [Wave(**row | {"prompts": x.prompts, "counters": Counters(*row["counters"])}) for x, row in stored]

    def _warm_up(self, server: Server, load: Load) -> None:
        if load.concurrency not in self._warm:
            # One is long, so that the prefill's kernels are compiled too. Cut at its start, it matches no timed prompt.
            longest = max(load.prompts, key=len)
            short = [prompt[-_WARM_UP_TOKENS:] for prompt in load.prompts[1 : load.concurrency]]
            server.serve([longest[1:] or longest, *short], load.concurrency)
            self._warm.add(load.concurrency)

    def _identity(self, setting: Setting) -> tuple[list[str], str | None]:
        return self.commands.of(setting), setting.draft and fingerprint_of(setting.draft)

    def _stored(self, setting: Setting, inputs: Any, measure: Callable[[], Any]) -> Any:
        conditions = _METHOD, self.commands.key, self.hardware, asdict(self.sampling), self.seed
        key = digest([conditions, self._identity(setting), inputs])
        path = self.commands.folder / "measurements" / f"{key}.json"
        with suppress(UserError, KeyError):  # A damaged one is measured again.
            result = read_json(path, FORMAT_VERSION)["result"]
            if not self._has_reused and inputs != _START:  # Each step of a job looks that one up.
                log.info("Reusing measurements from %s. Delete that folder to measure again.", path.parent)
                self._has_reused = True
            return result
        write_json(path, {"format_version": FORMAT_VERSION, "result": (result := measure())})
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
        started = running(commands.of(setting), commands.folder / "server.log", commands.serve.start_minutes)
        try:
            process = self._held.enter_context(started)
        except EngineFailed as error:
            fix = self.fix(setting) if error.is_refusal else "If it is only slow, raise serve.start_minutes."
            raise EngineFailed(f"{error}\n{fix}") from None
        kind = commands.engine.server
        assert kind
        listed = Client(process.url, self._client).models()  # Aliases and adapters follow the model.
        client = Client(process.url, replace(self._client, model=listed[0].get("id") if listed else None))
        server = kind(client, self.sampling, _WARM_UP_TOKENS, self.seed)
        needed = commands.workload.concurrency
        if (slots := server.slots()) < needed:  # A draft takes memory, so its server can have fewer.
            self._stop()
            fix = f"Raise its {server.slots_flag} or its memory in serve.args."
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
        self._held.close()


def _send(server: Server, load: Load, salt: str) -> Wave:
    """Serve one wave. A steady one is sent at least twice, since a kernel can be compiled during any first use."""
    server = replace(server, max_new_tokens=load.tokens, cache_name=salt if load.cached else None)
    waves = [server.serve(load.prompts, load.concurrency)]
    while load.steady and len(waves) < _MOST_SENDINGS and sum(w.seconds for w in waves[:-1]) < _STEADY_SECONDS:
        waves.append(server.serve(load.prompts, load.concurrency))
        waves.sort(key=lambda wave: wave.seconds)  # The slowest comes last, and does not count towards the time.
    return waves[(len(waves) - 1) // 2]
