"""The training loop. It keeps the checkpoints whose real accept length is highest."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from conf.schema import SelectConfig
from distill.files import remove
from distill.progress import progress
from train.resume import load_state, save_state
from train.step import Trainer
from train.tracker import Tracker

STATE_FILE = "state.safetensors"
CHECKPOINTS = "checkpoints"


def train(
    trainer: Trainer, evaluate: Callable[[Path], float], select: SelectConfig, tracker: Tracker, folder: Path
) -> list[Path]:
    """Train, or go on training, and return the finalists.

    `evaluate` saves the draft at the path that it is given, and returns its accept length.
    """
    config, steps, checkpoints = trainer.config, trainer.steps, folder / CHECKPOINTS
    evaluations = {math.ceil(steps * (index + 1) / select.evaluations) for index in range(select.evaluations)}
    state = load_state(folder / STATE_FILE, trainer)
    tracker.rewind(state.step)
    saved = time.monotonic()
    with progress("Training", total=steps, initial=state.step, unit="step") as bar:
        while state.step < steps:
            metrics = trainer.step(state.step)
            state.step += 1
            evaluating = state.step in evaluations
            if evaluating:
                name = f"step-{state.step}"
                metrics["select/accept_length"] = state.shortlist[name] = evaluate(checkpoints / name)
                latest_first = reversed(sorted(state.shortlist, key=lambda name: int(name.removeprefix("step-"))))
                finalists = sorted(latest_first, key=lambda name: -state.shortlist[name])[: select.finalists]
                state.shortlist = {name: state.shortlist[name] for name in finalists}
            if evaluating or state.step == 1 or state.step % config.log_every == 0:
                tracker.log(state.step, metrics)
            if evaluating or time.monotonic() - saved > 60 * config.save_minutes:
                save_state(folder / STATE_FILE, trainer, state)
                saved = time.monotonic()
                for path in checkpoints.glob("*"):  # Only now, so that a saved state never names a missing one.
                    if path.name not in state.shortlist:
                        remove(path)
            best = f", accept length {max(state.shortlist.values()):.2f}" if state.shortlist else ""
            bar.set_postfix_str(f"loss {metrics['train/loss']:.3f}{best}", refresh=False)
            bar.update()
    return [checkpoints / name for name in state.shortlist]
