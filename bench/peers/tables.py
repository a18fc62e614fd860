"""Prints the results, with all that qualifies them."""

from collections.abc import Collection

from bench.common import show
from bench.peers.contest import LENGTH_POWER, Contest, Search, replies_needed
from bench.peers.entries import STAND_INS, VERSIONS
from bench.peers.learner import Terms
from bench.peers.trials import BLOCK, DEPTH, EAGLE3, OURS, Outcome, Trial

TITLES = {EAGLE3: "EAGLE-3", BLOCK: "Block drafter"}
_COLUMNS = ("Trainer", "Replies", "Steps", "CPU seconds", "Accept length", "Accepted tokens over the best peer's")


def describe(trial: Trial) -> str:
    """Return a peer's settings in words."""
    keys = [f"{key}={value}" for key, value in trial.settings.items()]
    return ", ".join([f"rate {trial.rate:g}", f"batch {trial.batch_size}", *keys])


def show_search(search: Search) -> None:
    entry = search.entry
    first = search.outcomes[0]
    sizes = f"{first.trial.replies:,} replies, scored on {len(first.counts)} selection replies"
    rows = [
        [describe(each.trial), round(each.seconds), each.accept_length, "best" if each.trial == search.best else ""]
        for each in search.outcomes
    ]
    title = f"{entry.side}, {TITLES[entry.kind]}: the search, on {sizes}"
    show(title, ["Settings", "CPU seconds", "Accept length", ""], rows)
    if not search.is_bracketed:
        print("The best rate is at an end of those that were tried, so this peer may do better.\n")


def show_contest(contest: Contest) -> None:
    """Print the main table of one kind of draft, and what the peers ran with."""
    rows = [_row(_name(each), each) for each in contest.peers]
    rows += [_row(f"{_name(each)}, in the best peer's time", each) for each in contest.longer]
    if contest.equal_steps:
        rows.append(_row(f"{OURS}, equal replies and steps", contest.equal_steps, contest.best))
    if contest.equal_time:
        rows.append(_row(f"{OURS}, equal replies and time", contest.equal_time, contest.best_in_time))
    rows += [_row(f"{OURS}, by default", each, contest.best) for each in contest.fewer_replies]
    scored = f"a chain of {DEPTH} on {len(contest.best.counts)} test replies, with 95% intervals"
    show(f"{TITLES[contest.kind]}: {scored}", _COLUMNS, rows)
    if contest.fewer_replies:
        print(_replies_sentence(contest))
    for each in contest.peers:
        check = f"{each.own_accuracy or 0:.1%} by its own count, and {each.accuracy:.1%} in our replay"
        print(f"{_name(each)}: {describe(each.trial)}. On a few replies, its first tokens are right in {check}.")
    print()


def _name(outcome: Outcome) -> str:
    return f"{outcome.trial.side} {VERSIONS[outcome.trial.side]}"


def _row(name: str, outcome: Outcome, peer: Outcome | None = None) -> list[object]:
    ratio = (outcome.accepted_over(peer) or "undefined") if peer else ""
    length = str(outcome.interval).replace("x", "")
    return [name, f"{outcome.trial.replies:,}", outcome.steps, round(outcome.seconds), length, ratio]


def _replies_sentence(contest: Contest) -> str:
    best = contest.best
    fewest = contest.fewer_replies[0]
    goal = f"For the {best.accept_length:.2f} that {best.trial.side} gets from {best.trial.replies:,} replies"
    if needed := replies_needed(contest.fewer_replies, best.accept_length):
        return f"{goal}, our default recipe needs about {needed:,.0f}, by interpolation between the runs above."
    if fewest.accept_length >= best.accept_length:
        return f"{goal}, our default recipe needs at most {fewest.trial.replies:,}."
    return f"{goal}, our default recipe needs more than that."


def show_conditions(terms: Terms, *, precision: str, sides: Collection[str], block: str) -> None:
    """Print what all sides shared, what stood in for a GPU, and who was left out."""
    shared = f"the taps {list(terms.taps)}, cached features, products in {precision} and one layer"
    print(f"All sides have {shared}. Each peer's layer has the sizes of our EAGLE-3's.")
    print(f"The draft vocabulary has {terms.vocab_size:,} tokens, except in SpecForge's DSpark, which scores all.")
    print(f"The peers' block drafters are DSparks. Ours is `{block}`. Nothing of ours is tuned here.")
    print("Each peer runs one epoch. Ours chooses its epochs, except at equal steps.")
    print(f"A rate found on fewer replies is lowered with the power {LENGTH_POWER} of their number, as ours is.")
    for side, stand_ins in STAND_INS.items():
        if side in sides:
            print(f"{side} runs its own model, loss and optimiser in a loop of ours, with {stand_ins}.")
    for side in (*VERSIONS, OURS):
        if side not in sides:
            print(f"{side} was left out by --sides.")
    print("The peers are written for GPUs. Their speed on a CPU is not their speed on a GPU.")
