"""`python launch/dashboard.py ENTITY [PROJECT]` saves the W&B workspace. It needs the `dashboard` extra and a login."""

import argparse
from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

_RIVALS = "lookup", "sibling", "incumbent"


def workspace(entity: str, project: str, depth: int = 7) -> Any:
    def lines(title: str, *metrics: str) -> Any:
        return panels.LinePlot(title=title, x="step", y=list(metrics))

    sections = {
        "Result": [
            panels.BarPlot(title="Speedup", metrics=["test/speedup_low", "test/speedup", "test/speedup_high"]),
            panels.BarPlot(title="Accept length and depth", metrics=["test/accept_length", "test/depth"]),
            panels.ScatterPlot(title="Speedup by accept length", x="test/accept_length", y="test/speedup"),
            panels.BarPlot(title="Score on the selection prompts", metrics=["select/score"]),
            panels.WeavePanelSummaryTable(table_name="select/table"),
        ],
        "Acceptance": [
            lines("Accept length on the selection prompts", "select/accept_length", "select/predicted_accept_length"),
            lines("Accept length on the training batch", "train/predicted_accept_length"),
            lines("Acceptance by depth", *(f"train/acceptance_{d}" for d in range(1, depth + 1))),
        ],
        "Optimisation": [
            lines("Loss", "train/loss"),
            lines("Learning rate", "train/lr"),
            lines("Gradient norm", "train/grad_norm"),
        ],
        "Alternatives": [
            panels.BarPlot(title="Speedup", metrics=["test/speedup", *(f"test/{name}/speedup" for name in _RIVALS)])
        ],
        "Replies": [panels.LinePlot(title="Replies", x="replies/seconds", y=["replies/written", "replies/prompts"])],
        "Speed": [lines("Tokens a second", "train/tokens_per_second"), lines("Step, seconds", "train/step_seconds")],
    }
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Draftsmith",
        sections=[workspaces.Section(name=name, panels=shown, is_open=True) for name, shown in sections.items()],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entity")
    parser.add_argument("project", nargs="?", default="draftsmith")
    parser.add_argument("--depth", type=int, default=7, help="the runs' largest drafter.depth")
    print(workspace(**vars(parser.parse_args())).save().url)
