"""Holds the three judges that choose and test a draft: our own loop, a replay, and the user's engine."""

from pathlib import Path

from eval.inputs import Inputs
from eval.judges.base import Choice, Judge, LocalJudge
from eval.judges.engine import EngineJudge
from eval.judges.loop import LoopJudge
from eval.judges.replay import Remote, ReplayJudge
from eval.judges.sharded import ShardedJudge


def open_judge(inputs: Inputs, folder: Path, remote: Remote | None = None) -> Judge:
    """Return the judge that the config asks for. `remote` is the server that has the target's layers, if one does."""
    local = open_local_judge(inputs, folder, remote)
    return EngineJudge(local, folder) if inputs.config.serve.launch else local


def open_local_judge(inputs: Inputs, folder: Path, remote: Remote | None = None) -> LocalJudge:
    """Return the judge that needs no engine."""
    loop = ShardedJudge if inputs.config.target.shards > 1 else LoopJudge
    return ReplayJudge(inputs, remote) if remote else loop(inputs, folder)
