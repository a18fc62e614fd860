"""A job is a list of stages. Each stores its result, so that a repeated job goes on after the last finished one."""

from abc import ABC, abstractmethod
from typing import Any

from distill.run import ranks


class Stage(ABC):
    """Defines one part of a job: how its result is found on disk, computed and stored, and on which ranks."""

    on_one_replica = False  # Whether the other replicas rest during `compute`, as they must during a timing.

    def load(self) -> Any:
        """Return what is stored for the present inputs, or None. Runs on rank 0, which sends it to the others."""
        return None

    def restore(self, stored: Any) -> Any:
        """Turn what `load` found into the stage's result. Runs on every rank."""
        return stored

    def begin(self) -> None:  # noqa: B027
        """Get ready when nothing is stored, before the earlier stages run. Runs on every rank."""

    @abstractmethod
    def compute(self, given: Any) -> Any:
        """Compute the stage's result from that of the stage before it."""

    def save(self, result: Any) -> None:  # noqa: B027
        """Store a new result. Runs on rank 0."""


def run_stages(*stages: Stage) -> Any:
    """Return the last stage's result, running only the stages after the last one whose result is stored."""
    *earlier, stage = stages
    if (stored := ranks.on_main(stage.load)) is not None:
        return stage.restore(stored)
    stage.begin()
    given = run_stages(*earlier) if earlier else None
    result = ranks.on_first_replica(lambda: stage.compute(given)) if stage.on_one_replica else stage.compute(given)
    ranks.on_main(lambda: stage.save(result))
    return result
