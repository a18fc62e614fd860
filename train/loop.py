"""The training loop. It keeps the checkpoints whose real accept length is highest."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tqdm.contrib.logging import logging_redirect_tqdm

from conf.schema import SelectConfig
from distill.files import remove
from distill.progress import progress
from train.resume import load_state, save_state
from train.step import Trainer
from train.tracker import Tracker

STATE_FILE = "state.safetensors"
CHECKPOINTS = "checkpoints"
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
    config, checkpoints = trainer.config, folder / CHECKPOINTS
    state = load_state(folder / STATE_FILE, trainer)
    trainer.pace(state.step, state.seconds)
    tracker.rewind(state.step)
    saved = time.monotonic()
    with progress("Training", total=trainer.steps, initial=state.step, unit="step") as bar, logging_redirect_tqdm():
        while state.step < trainer.steps:
            metrics = trainer.step(state.step)
            state.step += 1
            state.seconds += metrics["train/step_seconds"]
            metrics["train/seconds"] = state.seconds
            trainer.pace(state.step, state.seconds)
            due = state.step * select.evaluations // trainer.steps
            evaluating = due > state.evaluations
            if evaluating:
                name, state.evaluations = f"step-{state.step}", due
                evaluation = _announced(state.step, evaluate(checkpoints / name))
                metrics |= {f"select/{key}": value for key, value in evaluation._asdict().items()}
                scores = [(name, evaluation.accept_length), *state.shortlist.items()]  # Of equals, the later wins.
                state.shortlist = dict(sorted(scores, key=lambda item: -item[1])[: select.finalists])
            if evaluating or state.step == 1 or state.step % config.log_every == 0:
                tracker.log(state.step, metrics)
            if evaluating or time.monotonic() - saved > 60 * config.save_minutes:
                save_state(folder / STATE_FILE, trainer, state)
                saved = time.monotonic()
                for path in checkpoints.glob("step-*"):  # Only now, so that a saved state never names a missing one.
                    if path.name not in state.shortlist:
                        remove(path)
            bar.total = trainer.steps
            bar.set_postfix_str(f"loss {metrics['train/loss']:.3f}", refresh=False)
            bar.update()
    return {name: checkpoints / name for name in state.shortlist}


def _announced(step: int, evaluation: Evaluation) -> Evaluation:
    decoded, predicted = evaluation
    log.info("Step %d: accept length %.2f decoded, %.2f predicted.", step, decoded, predicted)
    if abs(decoded - predicted) > _TOLERATED_GAP * predicted:
        log.warning(
            "Training and decoding disagree: the saved draft does not do what the trained one does. "
            "When sampling, few selection tokens (select.limit) can also part them by chance."
        )
    return evaluation
