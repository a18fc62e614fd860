"""Draws the report's plots as SVG."""

import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from distill import printable
from eval.report.engine import pays
from eval.report.view import Record, Report
from eval.report.words import draft_name

_BLUE = "#2563a8"
_ORANGE = "#d9822b"
_GREEN = "#2f8f5b"
_GREY = "#8a929c"
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # Drafts' names are the user's text.
}

T = TypeVar("T")
Plot = Callable[[Axes, Report], None]


def plots(report: Report) -> Iterator[tuple[str, bytes]]:
    """Yield the title and SVG of each plot that the report has the figures for."""
    if report.get("outlook"):
        yield "Outlook", _render(_draw_outlook, report)
    if not report.is_decoded:
        return
    if report.is_tuned:
        yield f"Speedup by concurrency, in {report['engine']}", _render(_draw_by_concurrency, report)
        yield f"Per-user latency by concurrency, in {report['engine']}", _render(_draw_latency, report)
    by_field: dict[str, tuple[str, Plot]] = {
        "test": ("Speedup by depth, in our loop" if report.is_tuned else "Speedup by depth", _draw_by_depth),
        "positions": ("Acceptance by position", _draw_positions),
        "histogram": ("Tokens per round", _draw_histogram),
        "accept_lengths": ("Accept length per prompt", _draw_per_prompt),
        "speculative": ("Where the time goes", _draw_time),
        "training_curve": ("Training", _draw_training),
    }
    for field, (title, plot) in by_field.items():
        if report.get(field):
            yield title, _render(plot, report)


def history_plot(history: Sequence[Record]) -> tuple[str, bytes]:
    """Return the title and SVG of the plot of a live folder's cycles."""
    return "Accept length over time", _render(_draw_history, history)


def _render(plot: Callable[[Axes, T], None], shown: T) -> bytes:
    svg = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        figure = Figure((4.4, 2.8))
        figure.subplots_adjust(left=0.15, bottom=0.17, right=0.87, top=0.95)
        plot(figure.subplots(), shown)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()


def _speedups(rows: list[Record]) -> tuple[list[float], list[list[float]]]:
    """Return the rows' speedups, and how far their intervals reach below and above."""
    estimates = [row["speedup"] for row in rows]
    below = [each["value"] - (each["low"] or each["value"]) for each in estimates]
    above = [(each["high"] or each["value"]) - each["value"] for each in estimates]
    return [each["value"] for each in estimates], [below, above]


def _draw_by_concurrency(axes: Axes, report: Report) -> None:
    rows = report["concurrency"]
    levels = _draw_levels(axes, report)
    if any(not row["depth"] for row in rows):
        best = _speedups([row["best_draft"] for row in rows])
        axes.errorbar(levels, *best, linestyle=":", marker="x", capsize=3, color=_ORANGE, label="the draft at its best")
    axes.errorbar(levels, *_speedups(rows), marker="o", capsize=3, color=_BLUE, label="chosen")
    for level, row in zip(levels, rows, strict=True):
        axes.annotate(f"depth {row['depth']}", (level, row["speedup"]["value"]), (5, 5), textcoords="offset points")
    axes.axhline(1, color=_GREY, linewidth=1)
    axes.set(ylabel="speedup")
    axes.legend()


def _draw_latency(axes: Axes, report: Report) -> None:
    rows = report["concurrency"]
    levels = _draw_levels(axes, report)
    axes.plot(levels, [1e3 * row["baseline"]["seconds_per_token"] for row in rows], "s-", color=_GREY, label="no draft")
    axes.plot(levels, [1e3 * row["seconds_per_token"] for row in rows], "o-", color=_BLUE, label="chosen")
    axes.set(ylabel="ms per token", ylim=(0, None))
    axes.legend()


def _draw_levels(axes: Axes, report: Report) -> list[int]:
    """Put the levels of concurrency on the x axis, and shade those at which speculation does not pay."""
    rows = report["concurrency"]
    levels = [row["concurrency"] for row in rows]
    label = "does not pay"
    axes.set_xscale("log", base=2)
    axes.set_xticks(levels, list(map(str, levels)))
    axes.set(xlabel="concurrency", xlim=(levels[0] / 1.3, levels[-1] * 1.3))
    axes.minorticks_off()
    for level in (row["concurrency"] for row in rows if not pays(row)):
        axes.axvspan(level / 1.25, level * 1.25, color=_ORANGE, alpha=0.12, linewidth=0, label=label)
        label = ""
    return levels


def _draw_by_depth(axes: Axes, report: Report) -> None:
    chosen_earlier = len(report["test"]) == 1 and report.get("selection")
    lines = defaultdict(list)
    for row in report["selection"] if chosen_earlier else report["test"]:
        tree = f", tree of {row['nodes']}" if row.get("nodes") else ""
        lines[printable(draft_name(row["draft"], report)) + tree].append(row)
    for place, (name, rows) in enumerate(lines.items()):
        depths = [row["depth"] + 0.08 * (place - (len(lines) - 1) / 2) for row in rows]
        colour = (_BLUE, _ORANGE, _GREEN)[place] if place < 3 else f"C{place}"
        axes.errorbar(depths, *_speedups(rows), marker="o", capsize=3, color=colour, label=f" {name}")
        decode_only = [(row.get("decode_only_speedup") or {}).get("value", float("nan")) for row in rows]
        axes.plot(depths, decode_only, ":x", color=colour, label=None if place else " decode only")
    axes.axhline(1, color=_GREY, linewidth=1)
    axes.set(xlabel="depth, on the selection prompts" if chosen_earlier else "depth", ylabel="speedup")
    axes.set_xticks(sorted({row["depth"] for rows in lines.values() for row in rows}))
    axes.legend()


def _draw_positions(axes: Axes, report: Report) -> None:
    rows = report["positions"]
    places = [row["position"] for row in rows]
    axes.bar(places, [row["cumulative"] or 0 for row in rows], color=_BLUE, label="cumulative")
    conditional = [float("nan") if row["conditional"] is None else row["conditional"] for row in rows]
    axes.plot(places, conditional, "o-", color=_ORANGE, label="conditional")
    axes.set(xlabel="position in the proposal", ylabel="accepted", ylim=(0, 1.15), yticks=[0, 0.25, 0.5, 0.75, 1])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(ncols=2, loc="upper center")


def _draw_histogram(axes: Axes, report: Report) -> None:
    rows = report["histogram"]
    axes.bar([row["tokens"] for row in rows], [row["rounds"] for row in rows], color=_BLUE)
    axes.set(xlabel="tokens emitted", ylabel="rounds")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_per_prompt(axes: Axes, report: Report) -> None:
    axes.hist(list(filter(None, report["accept_lengths"]["per_prompt"])), bins=16, color=_BLUE, rwidth=0.9)
    axes.axvline(report.own_headline["accept_length"], color=_ORANGE, label="pooled")
    axes.set(xlabel="accept length", ylabel="prompts")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()


def _draw_time(axes: Axes, report: Report) -> None:
    sides = (report["speculative"], report["baseline"])
    left = [0.0, 0.0]
    for part, colour in zip(("prefill", "draft", "verify", "rest"), (_GREEN, _ORANGE, _BLUE, _GREY), strict=True):
        widths = [1e3 * side["seconds"][part] / side["tokens"] for side in sides]
        axes.barh(["draft", "plain"], widths, 0.6, left, color=colour, label=part)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.set(xlabel="ms per token", ylim=(-0.5, 1.9), xlim=(0, 1.05 * max(left)))
    axes.legend(ncols=4, loc="upper center", columnspacing=1, handlelength=1)


def _draw_training(axes: Axes, report: Report) -> None:
    rows = report["training_curve"]
    right = axes.twinx()
    axes.plot([row["step"] for row in rows], [row["train/loss"] for row in rows], color=_GREY, linewidth=1)
    axes.set(xlabel="step", ylabel="loss")
    rows = [row for row in rows if "select/accept_length" in row]
    steps = [row["step"] for row in rows]
    decoded = [row["select/accept_length"] for row in rows]
    right.plot(steps, decoded, "o-", color=_BLUE, label="decoded")
    right.plot(steps, [row["select/predicted_accept_length"] for row in rows], "x", color=_ORANGE, label="predicted")
    right.set(ylabel="accept length", ylim=(1, 1.1 * max([1, *decoded])))
    right.spines.right.set_visible(True)
    right.legend(loc="center right")


def _draw_outlook(axes: Axes, report: Report) -> None:
    now = report.own_headline["accept_length"]
    scales = [1, *(row["scale"] for row in report["outlook"])]
    lines = {key: [now, *(row["accept_length"][key] for row in report["outlook"])] for key in ("value", "low", "high")}
    axes.fill_between(scales, lines["low"], lines["high"], color=_BLUE, alpha=0.15, linewidth=0)
    axes.plot(scales, lines["value"], "o:", color=_BLUE, label="forecast")
    axes.plot(1, now, "o", color=_ORANGE, label="measured")
    axes.set_xscale("log")
    axes.set_xticks(scales, [f"{scale}x" for scale in scales])
    axes.minorticks_off()
    axes.set(xlabel="prompts", ylabel="accept length")
    axes.legend()


def _draw_history(axes: Axes, history: Sequence[Record]) -> None:
    series = {
        "accept_length": ("in service", "o-", _BLUE),
        "new_accept_length": ("newly trained", "^", _GREEN),
        "served_accept_length": ("by the server", "x", _ORANGE),
    }
    for key, (label, style, colour) in series.items():
        if rows := [row for row in history if row.get(key)]:
            times: Any = [datetime.fromisoformat(row["time"]) for row in rows]
            axes.plot(times, [row[key] for row in rows], style, color=colour, label=label)
            axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
            axes.legend()
    axes.set(ylabel="accept length", ylim=(1, None))
