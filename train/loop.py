"""Runs the training loop, and keeps the checkpoints whose decoded accept length is highest."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from tqdm.contrib.logging import logging_redirect_tqdm

from conf.schema import SelectConfig
from distill import UserError, log
from distill.progress import progress
from distill.run import CollectiveExit, deferred_signals, ranks
from train.data.feed import NoFeatures
from train.step import Trainer
from train.stored.resume import CHECKPOINTS, Progress, Saver, checkpoint_checksum, load_state

_TOLERATED_GAP = 0.15


class Evaluation(NamedTuple):
    accept_length: float  # Really decoded, with the saved draft. With no prediction beside it, it is replayed.
    predicted_accept_length: float | None  # By the training code, on the same replies.


class Metrics(Protocol):
    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def rewind(self, step: float) -> None: ...


def train(
    trainer: Trainer, evaluate: Callable[[Path], Evaluation], select: SelectConfig, tracker: Metrics, folder: Path
) -> dict[str, Path]:
    """Train or resume, and return the finalists. `evaluate` saves the draft at a given path and decodes with it."""
    config = trainer.config
    state = load_state(folder, trainer)
    trainer.pace(state.step, state.seconds)
    tracker.rewind(state.step - bool(state.unlogged))
    saved = time.monotonic()
    bar = progress("Training", total=trainer.steps, initial=state.step, unit="step")

    def due() -> int:
        return state.step * select.evaluations // trainer.steps

    with bar, logging_redirect_tqdm(), deferred_signals() as received, Saver(folder, trainer) as saver:
        while (evaluating := due() > state.evaluations) or state.step < trainer.steps:
            if evaluating:
                metrics = state.unlogged | _judge(state, evaluate, select.finalists, folder)
                state.unlogged = {}
                state.evaluations = due()
                tracker.log(state.step, metrics)
            else:
                metrics = _advance(trainer, state, saver)
                if due() > state.evaluations:
                    state.unlogged = metrics
                elif state.step == 1 or state.step % config.log_every == 0:
                    tracker.log(state.step, metrics)
                bar.total = trainer.steps
                bar.set_postfix_str(f"loss {metrics['train/loss']:.3f}", refresh=False)
                bar.update()
            # A signal reaches the ranks at different times, or only some of them.
            number, unsaved = ranks.highest(received(), time.monotonic() - saved)
            # Save before an evaluation too, since that may outlast the time that a signal leaves.
            urgent = bool(evaluating or state.unlogged or number)
            if urgent or unsaved > 60 * config.save_minutes:
                trainer.require_finite(state.step)
                saver.save(state, wait=urgent)
                saved = time.monotonic()
            if number:
                log.warning("Stopped by a signal, and saved after step %d. The same command resumes.", state.step)
                raise CollectiveExit(128 + int(number))
    return {name: folder / CHECKPOINTS / name for name in state.shortlist}


def _advance(trainer: Trainer, state: Progress, saver: Saver) -> dict[str, float]:
    try:
        metrics = trainer.step(state.step)
    except NoFeatures as error:  # On every rank, and before the step has changed anything.
        saver.save(state)
        raise UserError(f"{error} The run is saved after step {state.step}, and the same command resumes.") from None
    state.step += 1
    state.seconds += metrics["train/step_seconds"]
    trainer.pace(state.step, state.seconds)
    return metrics | {"train/seconds": state.seconds}


def _judge(state: Progress, evaluate: Callable[[Path], Evaluation], finalists: int, folder: Path) -> dict[str, float]:
    """Evaluate the present weights, update the shortlist of finalists, and return the metrics to log."""
    name = f"step-{state.step}"
    evaluation = _announced(state.step, evaluate(folder / CHECKPOINTS / name))
    scores = [(name, evaluation.accept_length), *state.shortlist.items()]  # In a tie, the later checkpoint wins.
    state.shortlist = dict(sorted(scores, key=lambda item: -item[1])[:finalists])
    checksums = state.checksums | {name: ranks.on_main(lambda: checkpoint_checksum(folder, name))}
    state.checksums = {finalist: checksums[finalist] for finalist in state.shortlist}
    return {f"select/{key}": value for key, value in evaluation._asdict().items() if value is not None}


def _announced(step: int, evaluation: Evaluation) -> Evaluation:
    decoded, predicted = evaluation
    if predicted is None:
        log.info("Step %d: accept length %.2f by replay.", step, decoded)
        return evaluation
    log.info("Step %d: accept length %.2f decoded, %.2f predicted.", step, decoded, predicted)
    if abs(decoded - predicted) > _TOLERATED_GAP * predicted:
        log.warning(
            "Training and decoding disagree: the saved draft does not do what the trained one does. "
            "When sampling, few selection tokens (select.limit) can also part them by chance."
        )
    return evaluation
