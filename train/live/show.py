"""Shows a live folder's history on a page, and sends each cycle to W&B."""

from collections.abc import Sequence

from conf.schema import Config
from distill import write_text
from eval.report.display import fill_page
from eval.report.tables import Table
from train.live.folder import PROMOTED, Cycle, LiveFolder
from train.wandb_run import WandbRun

_LENGTHS = {
    "accept_length": "In service",
    "new_accept_length": "Newly trained",
    "served_accept_length": "By the server",
}


def write_page(live: LiveFolder, history: Sequence[Cycle], target: str) -> None:
    from eval.report.plots import history_plot  # Slow to import.

    columns = ["Cycle", "Time", "Action", "New rows", *_LENGTHS.values(), "Reason"]
    in_service = live.in_service()
    page = fill_page(
        "history.html",
        [history_plot([each.record() for each in history])],
        target=target,
        summary=f"The draft of cycle {in_service} is in service." if in_service else "No draft has been promoted.",
        cycles=Table("Cycles, the latest first, with their accept lengths", columns, list(map(_cells, history[::-1]))),
    )
    write_text(live.path / "history.html", page)


def _cells(cycle: Cycle) -> list[str]:
    lengths = [f"{value:.2f}" if (value := getattr(cycle, key)) else "" for key in _LENGTHS]
    action = str(cycle.action).replace("_", " ")
    return [str(cycle.cycle), cycle.time, action, str(cycle.new_rows), *lengths, cycle.reason]


def log_cycle(config: Config, live: LiveFolder, cycle: Cycle) -> None:
    """Add a cycle to the folder's one W&B run, whose steps are the cycles."""
    figures = {key: getattr(cycle, key) for key in (*_LENGTHS, "new_rows", "seconds")}
    figures |= {"drifted": int(cycle.drifted), "promoted": int(cycle.action == PROMOTED)}
    figures |= {f"{each['kind']}/{each['name']}": each["accept_length"] for each in cycle.slices[1:]}
    run = WandbRun(config, live.path)
    run.start()
    run.log({"step": cycle.cycle} | {f"live/{key}": value for key, value in figures.items() if value is not None})
    run.finish(None)
