"""Runs the training loop, and keeps the checkpoints whose decoded accept length is highest."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from tqdm.contrib.logging import logging_redirect_tqdm

from conf.schema import SelectConfig
from distill import UserError, log
from distill.progress import progress as progress_bar
from distill.run import CollectiveExit, deferred_signals, ranks
from train.data.feed import NoFeatures
from train.step import Trainer
from train.stored.resume import CHECKPOINTS, Progress, Saver, checkpoint_checksum, load_snapshot

_TOLERATED_GAP = 0.15


class Evaluation(NamedTuple):
    """Holds what a checkpoint reaches on the selection prompts."""

    accept_length: float  # Really decoded, with the saved draft. With no prediction beside it, it is replayed.
    predicted_accept_length: float | None  # By the training code, on the same replies.


UNMEASURED = Evaluation(0.0, None)


class Metrics(Protocol):
    """Declares what the loop needs of a tracker."""

    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def rewind(self, step: float) -> None: ...


def train(
    trainer: Trainer, evaluate: Callable[[Path], Evaluation], select: SelectConfig, tracker: Metrics, folder: Path
) -> dict[str, Path]:
    """Train or resume, and return the finalists. `evaluate` saves the draft at a given path and decodes with it."""
    config = trainer.config
    progress = load_snapshot(folder, trainer)
    trainer.pace(progress.step, progress.seconds)
    tracker.rewind(progress.step - 1 if progress.unlogged else progress.step)
    saved = time.monotonic()
    bar = progress_bar("Training", total=trainer.steps, initial=progress.step, unit="step")

    def due() -> int:
        return progress.step * select.evaluations // trainer.steps

    with bar, logging_redirect_tqdm(), deferred_signals() as received, Saver(folder, trainer) as saver:
        while (evaluating := due() > progress.evaluations) or progress.step < trainer.steps:
            if evaluating:
                metrics = progress.unlogged | _evaluate_checkpoint(
                    progress, evaluate, finalists=select.finalists, folder=folder
                )
                progress.unlogged = {}
                progress.evaluations = due()
                tracker.log(progress.step, metrics)
            else:
                metrics = _take_step(trainer, progress, saver)
                if due() > progress.evaluations:
                    progress.unlogged = metrics
                elif progress.step == 1 or progress.step % config.log_every == 0:
                    tracker.log(progress.step, metrics)
                bar.total = trainer.steps
                bar.set_postfix_str(f"loss {metrics['train/loss']:.3f}", refresh=False)
                bar.update()
            # A signal reaches the ranks at different times, or only some of them.
            number, unsaved = ranks.highest(received(), time.monotonic() - saved)
            # Save before an evaluation too, since that may outlast the time that a signal leaves.
            urgent = bool(evaluating or progress.unlogged or number)
            if urgent or unsaved > 60 * config.save_minutes:
                trainer.require_finite(progress.step)
                saver.save(progress, wait=urgent)
                saved = time.monotonic()
            if number:
                log.warning("Stopped by a signal, and saved after step %d. The same command resumes.", progress.step)
                raise CollectiveExit(128 + int(number))
    return {name: folder / CHECKPOINTS / name for name in progress.shortlist}


def _take_step(trainer: Trainer, progress: Progress, saver: Saver) -> dict[str, float]:
    try:
        metrics = trainer.step(progress.step)
    except NoFeatures as error:  # On every rank, and before the step has changed anything.
        saver.save(progress)
        raise UserError(f"{error} The run is saved after step {progress.step}, and the same command resumes.") from None
    progress.step += 1
    progress.seconds += metrics["train/step_seconds"]
    trainer.pace(progress.step, progress.seconds)
    return metrics | {"train/seconds": progress.seconds}


def _evaluate_checkpoint(
    progress: Progress, evaluate: Callable[[Path], Evaluation], *, finalists: int, folder: Path
) -> dict[str, float]:
    """Evaluate the present weights, update the shortlist of finalists, and return the metrics to log."""
    name = f"step-{progress.step}"
    evaluation = evaluate(folder / CHECKPOINTS / name)
    if evaluation != UNMEASURED:
        _log_evaluation(progress.step, evaluation)
    scores = [(name, evaluation.accept_length), *progress.shortlist.items()]  # In a tie, the later checkpoint wins.
    progress.shortlist = dict(sorted(scores, key=lambda item: -item[1])[:finalists])
    checksums = progress.checksums | {name: ranks.on_main(lambda: checkpoint_checksum(folder, name))}
    progress.checksums = {finalist: checksums[finalist] for finalist in progress.shortlist}
    return {f"select/{key}": value for key, value in evaluation._asdict().items() if value is not None}


def _log_evaluation(step: int, evaluation: Evaluation) -> None:
    decoded, predicted = evaluation
    if predicted is None:
        log.info("Step %d: accept length %.2f by replay.", step, decoded)
        return
    log.info("Step %d: accept length %.2f decoded, %.2f predicted.", step, decoded, predicted)
    if abs(decoded - predicted) > _TOLERATED_GAP * predicted:
        log.warning(
            "Training and decoding disagree: the saved draft does not do what the trained one does. "
            "When sampling, few selection tokens (select.limit) can also part them by chance."
        )
