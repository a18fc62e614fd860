"""Begins a cycle: takes the new rows, replays the draft in service on them, and decides whether to train."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime

import numpy as np

from conf.keys import set_values
from distill import UserError, digest
from distill.data import Conversation, Data, Limits, Logs, Splits
from distill.drafters.loading import require_fitting
from distill.marks import read_prompt
from distill.run import RunFolder, ranks
from distill.run.leaks import Seen
from distill.targets import Pretrained
from eval.counts import Change, Counted, unpaired_changes
from eval.decode import Decoded
from eval.diagnosis import count_rounds
from eval.inputs import Inputs
from eval.judges import open_local_judge
from eval.prompts import read_training_on_main
from train.data.launched import open_remote
from train.live.folder import KEPT, PROMOTED, Cycle, LiveFolder
from train.stages.start import earlier_drafts


class DriftCheck:
    """Reads the logs, and tells their rows apart by the cycle that first took them.

    Every rank must use it alike. Only rank 0 holds the rows, and the others get what it finds.
    """

    def __init__(self, inputs: Inputs, live: LiveFolder) -> None:
        reading = read_training_on_main(inputs)
        summary = ranks.on_main(reading.counts)
        self._inputs = inputs.with_traffic(summary)
        self._inputs.enable_vision_if_needed(Data(Splits(), summary))
        self._live = live
        self._logs = Logs(reading)
        self._keys = [entry.key for entry in reading.entries]
        self._history = ranks.on_main(live.history)
        self._number = ranks.on_main(live.next_number)
        self._in_service = ranks.on_main(live.in_service)
        self._first_seen = live.first_seen(self._keys, self._number)
        self._new = self._rows_after(self._number - 1)
        self.new_rows = ranks.on_main(lambda: len(self._new))

    def _rows_after(self, cycle: int) -> list[int]:
        return np.flatnonzero(self._first_seen > cycle).tolist()

    def decide(self, command: str) -> tuple[Cycle, Data | None]:
        """Return the new cycle, and the prompts to train on unless it keeps the draft."""
        settings = self._inputs.config.refresh
        cycle = Cycle(
            cycle=self._number,
            time=datetime.now(UTC).isoformat(timespec="seconds"),
            setting=ranks.on_main(self._setting),
            command=command,
            new_rows=self.new_rows,
            in_service=self._in_service,
        )
        trained = next((each for each in reversed(self._history) if each.action != KEPT), None)
        run = usable_run(self._live, cycle, self._inputs.pretrained)
        if trained and trained.setting != cycle.setting:
            reason = "The target, its template or the sampling has changed."
            return replace(cycle, drifted=True, reason=reason), self._split(0)
        is_untried = not trained or (not run and (trained.command != command or trained.action == PROMOTED))
        conversations = ranks.on_main(lambda: self._logs.count_conversations(self._new))
        if conversations < settings.min_conversations and not is_untried:
            self._first_seen[self._new] = np.iinfo(np.int32).max  # A killed cycle may have noted them.
            return self._keep(cycle, f"Fewer than {settings.min_conversations} conversations are new, so they wait.")
        if not (run and trained):
            return replace(cycle, reason="There was no draft for this target."), self._split(0)

        changes = self._replay(run)
        cycle = replace(cycle, accept_length=changes[0].accept_length, slices=list(map(asdict, changes)))
        released = cycle.in_service or 0
        if drops := [each for each in changes if each.is_drop(settings.drift)]:
            reason = f"The accept length has fallen since the draft's release, on {drops[0]}."
            # The new traffic began after the last cycle that found no drift, or far less of it.
            level = changes[0].accept_length / (1 - min(settings.drift, 0.5))
            measured = (each for each in self._history if each.slices)
            quiet = [each.cycle for each in measured if not each.drifted or (each.accept_length or 0) > level]
            return replace(cycle, drifted=True, reason=reason), self._split(max([released, *quiet]))
        since, rows = ranks.on_main(lambda: (len(self._rows_after(trained.cycle)), len(self._keys)))
        if since >= settings.growth * (rows - since):
            reason = f"Nothing has drifted, but {since} rows are new since the last training."
            return replace(cycle, reason=reason), self._split(released)
        return self._keep(cycle, f"The accept length is {changes[0].ratio} of that at release, and little is new.")

    def _setting(self) -> str:
        inputs = self._inputs
        target = [inputs.pretrained.fingerprint, inputs.adapter_weights, sorted(inputs.pretrained.stop_tokens)]
        return digest([target, inputs.renderer.key, asdict(inputs.config.sampling)])

    def _keep(self, cycle: Cycle, reason: str) -> tuple[Cycle, None]:
        ranks.on_main(lambda: self._live.keep_first_seen(self._keys, self._first_seen))
        return replace(cycle, action=KEPT, reason=reason), None

    def _seen(self) -> Seen:
        own = [str(self._live.run(self._in_service).best)] if self._in_service else []
        return Seen([*own, *earlier_drafts(self._inputs)], self._inputs.renderer)

    def _split(self, after: int) -> Data:
        """Split the rows that came after a cycle, and mix older ones into their training."""
        config = self._inputs.config
        self._inputs.unload()

        def split() -> Data:
            self._live.keep_first_seen(self._keys, self._first_seen)
            data = self._logs.split(
                self._rows_after(after),
                Limits(config.data.limit, config.select.limit, config.eval.limit),
                is_seen=self._seen(),
                old_share=config.refresh.old_share,
                seed=config.seed + self._number,
            )
            # The rows lie in a file of this process, which cannot be sent.
            training = list(data.splits.training) if ranks.count() > 1 else data.splits.training
            return replace(data, splits=replace(data.splits, training=training))

        return ranks.on_main(split)

    def _replay(self, run: RunFolder) -> list[Change]:
        """Replay a run's draft along the target's replies to a sample of the new rows, as its own test did."""
        report = ranks.on_main(lambda: run.read("report.json"))
        config = self._inputs.config
        inputs = self._inputs.with_config(set_values(config, {"eval.max_new_tokens": report["max_new_tokens"]}))
        prompts = ranks.on_main(lambda: self._logs.sample(self._new, config.eval.limit, self._seen()))
        scratch = RunFolder(self._live.cycles)
        with open_remote(inputs, scratch) as remote:
            judge = open_local_judge(inputs, scratch.path, remote)
            judge.connect()

            def count() -> list[Counted]:
                replies = {each.prompt: each.reply for each in judge.replies_to([each.prompt for each in prompts])}
                runs = [_as_run(each, replies[each.prompt]) for each in prompts if each.prompt in replies]
                depth = len(report["replayed_accept_lengths"])
                return count_rounds(inputs, runs, str(run.best), depth=depth, features=judge.features)

            return ranks.on_first_replica(lambda: unpaired_changes(count(), _counts_at_release(run)))


def usable_run(live: LiveFolder, cycle: Cycle, target: Pretrained) -> RunFolder | None:
    """Return the run of the draft in service, unless there is none or it cannot serve the present target."""
    if cycle.in_service:
        with suppress(UserError):
            require_fitting(str(live.run(cycle.in_service).best), target)
            return live.run(cycle.in_service)
    return None


def _as_run(prompt: Conversation, reply: Sequence[int]) -> Decoded:
    return Decoded(
        list(prompt.prompt),
        list(reply),
        conversation=prompt.group,
        category=prompt.category,
        source=prompt.source,
        weight=prompt.weight,
    )


def _counts_at_release(run: RunFolder) -> list[Counted]:
    counts = []
    for row in run.samples():
        labels = {key: row[key] for key in ("category", "source", "weight")}
        prompt = Conversation(read_prompt(row, "prompt_ids"), group=row["conversation"], **labels)
        counts.append(Counted(_as_run(prompt, row["output_ids"]), row["replayed_rounds"]))
    return counts
