"""The training loop. It keeps the checkpoints whose real accept length is highest."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tqdm.contrib.logging import logging_redirect_tqdm

from conf import ranks
from conf.schema import SelectConfig
from conf.signals import deferred_signals, stop
from distill.progress import progress
from train.resume import CHECKPOINTS, Progress, load_state, save_state
from train.step import Trainer
from train.tracker import Tracker

_TOLERATED_GAP = 0.15

log = logging.getLogger(__name__)


class Evaluation(NamedTuple):
    accept_length: float  # Really decoded, with the saved draft.
    predicted_accept_length: float  # By the training code, on the same replies.


def train(
    trainer: Trainer, evaluate: Callable[[Path], Evaluation], select: SelectConfig, tracker: Tracker, folder: Path
) -> dict[str, Path]:
    """Train, or go on training, and return the finalists.

    `evaluate` saves the draft at the path that it is given, and decodes with it.
    """
    config, checkpoints, state = trainer.config, folder / CHECKPOINTS, load_state(folder, trainer)
    trainer.pace(state.step, state.seconds)
    tracker.rewind(state.step)
    saved, bar = time.monotonic(), progress("Training", total=trainer.steps, initial=state.step, unit="step")
    with bar, logging_redirect_tqdm(), deferred_signals() as received:
        while state.step < trainer.steps:
            metrics = trainer.step(state.step)
            state.step += 1
            state.seconds += metrics["train/step_seconds"]
            metrics["train/seconds"] = state.seconds
            trainer.pace(state.step, state.seconds)
            due = state.step * select.evaluations // trainer.steps
            evaluating = due > state.evaluations
            if evaluating:
                trainer.require_finite(state.step)
                evaluation = _announced(state.step, evaluate(checkpoints / f"step-{state.step}"))
                metrics |= {f"select/{key}": value for key, value in evaluation._asdict().items()}
                state.shortlist, state.evaluations = _shortlist(state, evaluation, select.finalists), due
            if evaluating or state.step == 1 or state.step % config.log_every == 0:
                tracker.log(state.step, metrics)
            # A signal reaches the ranks at different times, or only some of them.
            number, unsaved = ranks.highest(received(), time.monotonic() - saved)
            if evaluating or number or unsaved > 60 * config.save_minutes:
                trainer.require_finite(state.step)
                save_state(folder, trainer, state)
                saved = time.monotonic()
            if number:
                log.warning("Stopped by a signal, and saved after step %d. The same command resumes.", state.step)
                stop(int(number))
            bar.total = trainer.steps
            bar.set_postfix_str(f"loss {metrics['train/loss']:.3f}", refresh=False)
            bar.update()
    return {name: checkpoints / name for name in state.shortlist}


def _shortlist(state: Progress, evaluation: Evaluation, size: int) -> dict[str, float]:
    scores = [(f"step-{state.step}", evaluation.accept_length), *state.shortlist.items()]  # Of equals, the later wins.
    return dict(sorted(scores, key=lambda item: -item[1])[:size])


def _announced(step: int, evaluation: Evaluation) -> Evaluation:
    decoded, predicted = evaluation
    log.info("Step %d: accept length %.2f decoded, %.2f predicted.", step, decoded, predicted)
    if abs(decoded - predicted) > _TOLERATED_GAP * predicted:
        log.warning(
            "Training and decoding disagree: the saved draft does not do what the trained one does. "
            "When sampling, few selection tokens (select.limit) can also part them by chance."
        )
    return evaluation
