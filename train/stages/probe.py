"""Trains the probe: the run's draft again, on a share of its prompts and steps. The outlook compares the two."""

import math
from dataclasses import replace
from pathlib import Path

from conf.schema import SelectConfig
from distill import UserError, atomic, log
from distill.data.spool import View
from distill.files import remove
from distill.run import RunFolder, ranks
from distill.run.folder import PROBE, UNFINISHED_PROBE
from eval.judges import Judge
from train.build import build_trainer
from train.data.corpus import CorpusBuilder
from train.data.remote import RemoteTarget
from train.data.stored_corpus import KeptDocuments, stored_corpus
from train.forecast import probe_share
from train.loop import UNMEASURED, Evaluation, train


class _NoMetrics:
    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def rewind(self, step: float) -> None: ...


def train_probe(run: RunFolder, judge: Judge, steps: int, *, remote: RemoteTarget | None) -> str | None:
    """Return the folder of the probe of a run of so many steps, or None if it has none. Train it if it is missing."""
    share = probe_share(judge.inputs.config, steps)
    folder = run.path / PROBE
    if share and not ranks.on_main(folder.exists) and (corpus := ranks.on_main(lambda: stored_corpus(run.path))):
        log.info("For the outlook, training again on %.0f%% of the prompts and steps.", 100 * share)
        try:
            _train(run, judge, KeptDocuments(corpus), steps=math.ceil(share * steps), share=share, remote=remote)
        except UserError as error:  # The run's own draft is whole, and has to get its report.
            log.warning("Warning: the outlook goes without its probe. %s", error)
    return str(folder) if share and ranks.on_main(folder.exists) else None


def _train(
    run: RunFolder, judge: Judge, documents: KeptDocuments, *, steps: int, share: float, remote: RemoteTarget | None
) -> None:
    inputs = judge.inputs
    scratch = run.path / UNFINISHED_PROBE
    summary = ranks.on_main(lambda: run.read("data.json"))
    # A prompt's variants follow it at this distance, and go with it.
    prompts = summary["used"]["training"] if summary.get("variants") else len(documents)
    chosen = [index for index in range(len(documents)) if index % prompts < share * prompts]
    judge.connect()
    corpus = CorpusBuilder(inputs, remote).from_documents(View(documents, chosen))
    settings = replace(inputs.config.train, max_steps=steps, minutes=None)
    trainer = build_trainer(inputs, corpus, settings, engine=run.settings()["config"].get("serve.engine"))

    def save(path: Path) -> Evaluation:
        def write() -> None:
            with atomic(path, is_model=True) as written:
                written.mkdir()
                drafter.save(written)

        with trainer.parallel.gathered() as drafter:
            ranks.on_main(write)
        return UNMEASURED

    (saved,) = train(trainer, save, SelectConfig(evaluations=1), tracker=_NoMetrics(), folder=scratch).values()

    def keep() -> None:
        saved.rename(run.path / PROBE)
        remove(scratch)

    ranks.on_main(keep)
