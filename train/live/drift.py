"""Begins a cycle: takes the new rows, replays the draft in service on them, and decides whether to train."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime

import numpy as np

from distill import digest
from distill.data import Conversation, Data, Limits, Logs, Splits
from distill.marks import read_prompt
from distill.run import RunFolder, ranks
from distill.run.leaks import Seen
from eval.counts import Change, Counted, unpaired_changes
from eval.decode import Decoded
from eval.diagnosis import count_rounds
from eval.inputs import Inputs
from eval.judges import open_local_judge
from eval.prompts import read_training
from eval.report.view import Report
from train.data.launched import open_remote
from train.live.folder import KEPT, Cycle, LiveFolder
from train.stages.start import earlier_drafts


class DriftCheck:
    """Reads the logs, and tells their rows apart by the cycle that first took them. Every rank must use it alike."""

    def __init__(self, inputs: Inputs, live: LiveFolder) -> None:
        reading = read_training(inputs)
        self._inputs = inputs.with_traffic(reading.counts())
        self._inputs.enable_vision_if_needed(Data(Splits(), reading.counts()))
        self._live = live
        self._logs = Logs(reading)
        self._keys = [entry.key for entry in reading.entries]
        self._history, self._number, self._in_service = ranks.on_main(
            lambda: (live.history(), live.next_number(), live.in_service())
        )
        self._first_seen = ranks.on_main(lambda: live.first_seen(self._keys, self._number))
        self.new_rows = self._rows_after(self._number - 1)

    def _rows_after(self, cycle: int) -> list[int]:
        return np.flatnonzero(self._first_seen > cycle).tolist()

    def decide(self) -> tuple[Cycle, Data | None]:
        """Return the new cycle, and the prompts to train on unless it keeps the draft."""
        settings = self._inputs.config.refresh
        now = datetime.now(UTC).isoformat(timespec="seconds")
        cycle = Cycle(self._number, now, self._setting(), new_rows=len(self.new_rows), in_service=self._in_service)
        trained = next((each for each in reversed(self._history) if each.action != KEPT), None)
        if self._in_service is None:
            cycle.reason = "There was no draft."
            return cycle, self._split(0)
        if trained is None or trained.setting != cycle.setting:
            cycle.drifted = True
            cycle.reason = "The target, its template or the sampling has changed."
            return cycle, self._split(0)
        if self._logs.count_conversations(self.new_rows) < settings.min_conversations:
            reason = f"Fewer than {settings.min_conversations} conversations are new, and they wait for the next cycle."
            self._first_seen[self.new_rows] = np.iinfo(np.int32).max  # A killed cycle may have noted them.
            self._keep_rows()
            return replace(cycle, action=KEPT, reason=reason), None

        changes = self._replay(self._live.run(self._in_service))
        cycle.accept_length = changes[0].accept_length
        cycle.slices = list(map(asdict, changes))
        if drops := [each for each in changes if each.is_drop(settings.drift)]:
            cycle.drifted = True
            cycle.reason = f"The accept length has fallen since the draft's release, on {drops[0]}."
            quiet = [each.cycle for each in self._history if each.slices and not each.drifted]
            return cycle, self._split(max([self._in_service, *quiet]))
        since = len(self._rows_after(trained.cycle))
        if since >= settings.growth * (len(self._keys) - since):
            cycle.reason = f"Nothing has drifted, but {since} rows are new since the last training."
            return cycle, self._split(self._in_service)
        self._keep_rows()
        reason = f"The accept length is {changes[0].ratio} of that at the draft's release, and little is new."
        return replace(cycle, action=KEPT, reason=reason), None

    def _setting(self) -> str:
        inputs = self._inputs
        target = ranks.on_main(lambda: [inputs.pretrained.fingerprint, inputs.adapter_weights])
        return digest(
            [target, sorted(inputs.pretrained.stop_tokens), inputs.renderer.key, asdict(inputs.config.sampling)]
        )

    def _keep_rows(self) -> None:
        ranks.on_main(lambda: self._live.keep_first_seen(self._keys, self._first_seen))

    def _seen(self) -> Seen:
        own = [str(self._live.run(self._in_service).best)] if self._in_service else []
        return Seen([*own, *earlier_drafts(self._inputs)], self._inputs.renderer)

    def _split(self, after: int) -> Data:
        """Split the rows that came after a cycle, and mix older ones into their training."""
        config = self._inputs.config
        self._inputs.unload()
        self._keep_rows()
        return self._logs.split(
            self._rows_after(after),
            Limits(config.data.limit, config.select.limit, config.eval.limit),
            is_seen=self._seen(),
            old_share=config.refresh.old_share,
            seed=config.seed + self._number,
        )

    def _replay(self, run: RunFolder) -> list[Change]:
        """Replay a run's draft along the target's replies to a sample of the new rows, as its own test did."""
        report = Report(run.read("report.json"))
        config = self._inputs.config
        inputs = self._inputs.with_config(
            replace(config, eval=replace(config.eval, max_new_tokens=report["max_new_tokens"]))
        )
        prompts = self._logs.sample(self.new_rows, config.eval.limit, self._seen())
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
