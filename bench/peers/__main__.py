"""Trains the drafts of speculators and SpecForge and ours on the same replies, and replays all on the same others.

`data.limit` replies train, `select.limit` choose the peers' settings, and `eval.limit` score. Each finished trial is
kept in `--folder`, and ours only until our source changes. With `--minutes` the command pauses then, and a repeat goes
on. If a peer is missing, the error says how to install it into the folder that `--packages` names.
"""

import argparse
import sys
from pathlib import Path

from bench.common import run_benchmark
from bench.peers.arena import Arena, Paused
from bench.peers.contest import train_ours, train_peers, try_fewer_replies
from bench.peers.entries import ENTRIES, VERSIONS
from bench.peers.tables import TITLES, describe, show_conditions, show_contest, show_search
from bench.peers.trials import BLOCK, EAGLE3, OURS, Outcome, Results, Trial
from conf.schema import Config
from distill import log, require

PAUSED = 75  # The exit code that asks for another try.


def compare_with_peers(config: Config, options: argparse.Namespace) -> int:
    sides = _chosen("--sides", options.sides, [*VERSIONS, OURS])
    kinds = _chosen("--kinds", options.kinds, [*TITLES])
    require(set(sides) - {OURS}, f"--sides names no peer. Add {' or '.join(VERSIONS)}.")
    if options.packages:
        sys.path.append(str(Path(options.packages).expanduser()))  # Last, so that it replaces none of our packages.
    arena = Arena(config, block=options.block.split(), minutes=options.minutes)

    def run_and_log(trial: Trial, paused: Path) -> Outcome:
        outcome = arena.run(trial, paused)
        name = trial.side if trial.side == OURS else f"{trial.side} ({describe(trial)})"
        work = f"{trial.replies} replies, {outcome.steps} steps, {outcome.seconds:.0f} s"
        log.info("%s, %s, %s: %.3f", TITLES[trial.kind], name, work, outcome.accept_length)
        return outcome

    run = Results(Path(options.folder), arena.context, run_and_log)
    contests = []
    try:
        for kind in kinds:
            entries = [each for each in ENTRIES if each.kind == kind and each.side in sides]
            replies = min(arena.replies, options.block_replies or arena.replies) if kind == BLOCK else arena.replies
            contests.append(train_peers(entries, run, replies, search_replies=options.search_replies))
        for contest in contests if OURS in sides else ():
            train_ours(contest, run)
            if contest.kind == EAGLE3:
                try_fewer_replies(contest, run)
    except Paused:
        print(f"Paused after --minutes {options.minutes:g}. Repeat the command to go on.")
        return PAUSED
    for contest in contests:
        for search in contest.searches:
            show_search(search)
    for contest in contests:
        show_contest(contest)
    show_conditions(arena.terms, precision=arena.precision, sides=sides, block=options.block)
    return 0


def _chosen(option: str, text: str, known: list[str]) -> list[str]:
    """Return the known names that an option lists, in their own order and spelling."""
    names = text.lower().replace(",", " ").split()
    chosen = [each for each in known if each.lower() in names]
    require(chosen and len(chosen) == len(set(names)), f"{option} is '{text}'; choose from {', '.join(known)}.")
    return chosen


if __name__ == "__main__":
    run_benchmark(
        compare_with_peers,
        packages="",
        folder="runs/peers",
        sides=",".join([*VERSIONS, OURS]),
        kinds=",".join(TITLES),
        block="drafter=dspark",
        block_replies=0,
        search_replies=0,
        minutes=0.0,
    )
