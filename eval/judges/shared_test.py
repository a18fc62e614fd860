"""Shares a test's prompts among the replicas, and stores each one's runs, so that a killed job loses at most one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from distill import UserError, log, read_json, write_json
from distill.data import Conversation
from distill.files import FORMAT_VERSION, remove
from distill.marks import prompt_record, read_prompt
from distill.run import ranks
from distill.run.folder import UNFINISHED_TEST
from distill.runtime import Runtime
from eval.decode import Decoded
from eval.measure import Timed

TimeEach = Callable[[Mapping[int, Conversation]], Iterator[tuple[int, Timed]]]


def timing_replicas(runtime: Runtime) -> list[int]:
    """Return the replicas that may time at once: one on each device, and only on devices like the first's."""
    own = ranks.replica() if runtime.device.type == "cuda" else ranks.host()
    described = runtime.describe() | ({"threads": None} if runtime.device.type == "cuda" else {})
    everyone = ranks.concatenate([(own, described)])
    first_on = dict[int | str, int]()
    for replica, (device, kind) in enumerate(everyone):
        if kind == everyone[0][1]:
            first_on.setdefault(device, replica)
    return list(first_on.values())


class SharedTest:
    """Keeps an unfinished test in a run's folder, with a file for each prompt. Every rank must make the same calls."""

    def __init__(self, run: Path | None, key: str) -> None:
        """`key` is a hash of the test's conditions. What was stored under others is deleted."""
        self._folder = run and run / UNFINISHED_TEST / key
        ranks.on_main(self._remove_others)

    def once(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return what the first replica measures, or has measured in an earlier job, while the others rest."""
        if (stored := ranks.on_main(lambda: self._read(name))) is not None:
            return stored
        measured = ranks.on_first_replica(measure)

        def store() -> None:
            if self._folder:  # Any runs there were made with another measurement.
                remove(self._folder)
            self._write(name, measured)

        ranks.on_main(store)
        return measured

    def run(self, prompts: Sequence[Conversation], time_each: TimeEach, replicas: Sequence[int]) -> list[Timed]:
        """Have these replicas time the prompts that are left, and return the runs of all prompts, in their order."""
        timed = ranks.on_main(lambda: self._finished(len(prompts)))
        if timed:
            log.info("Resuming the test after %d of its %d prompts.", len(timed), len(prompts))
        left = [number for number in range(len(prompts)) if number not in timed]
        own = left[replicas.index(ranks.replica()) :: len(replicas)] if ranks.replica() in replicas else []

        def work() -> dict[int, Timed]:
            done = {}
            for number, runs in time_each({number: prompts[number] for number in own}):
                done[number] = runs
                if ranks.leads_replica():
                    self._write(str(number), [list(map(_run_record, turns)) for turns in runs])
            return done

        for done in ranks.on_chosen(bool(own), work).values():
            timed |= done
        return [timed[number] for number in range(len(prompts))]

    def _finished(self, count: int) -> dict[int, Timed]:
        finished = {}
        for number in range(count):
            with suppress(TypeError, KeyError):  # The file is missing, damaged or another release's. It is timed again.
                finished[number] = [list(map(_parse_run, turns)) for turns in self._read(str(number))]
        return finished

    def _read(self, name: str) -> Any:
        with suppress(UserError):
            return self._folder and read_json(self._folder / f"{name}.json", FORMAT_VERSION).get("value")
        return None

    def _write(self, name: str, value: Any) -> None:
        if self._folder:
            write_json(self._folder / f"{name}.json", {"format_version": FORMAT_VERSION, "value": value}, verbatim=True)

    def _remove_others(self) -> None:
        for path in self._folder.parent.glob("*") if self._folder else ():
            if path != self._folder:
                remove(path)


def _run_record(run: Decoded) -> dict[str, Any]:
    return asdict(run) | prompt_record(run.prompt_ids, "prompt_ids")


def _parse_run(record: dict[str, Any]) -> Decoded:
    prompt = read_prompt(record, "prompt_ids")
    others = {name: value for name, value in record.items() if name not in ("prompt_ids", "terms")}
    return Decoded(list(prompt), **others)
