"""Gates a newly trained draft, makes it current, and takes it back if the server does worse with it."""

from contextlib import suppress
from dataclasses import replace

from conf.schema import Config
from distill import UserError, atomic, log
from distill.drafters import open_draft, saved_traits
from distill.drafters.loading import require_loadable
from distill.engines import engines
from distill.formats import FLAT
from distill.targets import Pretrained
from eval.report.card import Card
from eval.report.verdict import explain_replacement, explain_speed
from eval.report.view import Report
from eval.result import INCUMBENT
from train.export import write_ggufs
from train.live.folder import PROMOTED, REJECTED, ROLLED_BACK, Cycle, LiveFolder
from train.live.service import Service, shortfall


def gate(cycle: Cycle, report: Report, *, has_incumbent: bool) -> None:
    """Give the cycle its action. A first draft has to earn `ship`, and a later one has to replace the incumbent."""
    cycle.new_accept_length = report.own_headline["accept_length"]
    passes = report["replace"] == "yes" if has_incumbent else report["verdict"] == "ship"
    cycle.action = PROMOTED if passes else REJECTED
    if report.blocking:
        cycle.add_reason(report.blocking[0].text)
    elif has_incumbent:
        cycle.add_reason(explain_replacement(report))
    else:
        cycle.add_reason(explain_speed(report))
    if has_incumbent and cycle.accept_length is None:
        cycle.accept_length = report[INCUMBENT].get("accept_length")


def complete_draft(config: Config, live: LiveFolder, cycle: Cycle, target: Pretrained) -> None:
    """Check that the cycle's draft loads, and write the file beside it that its engine needs, if any."""
    run = live.run(cycle.cycle)
    name = str(run.best)
    require_loadable(name, target)
    engine = engines().get(str(config.serve.engine))
    if engine and engine.misreads(saved_traits(name, target), open_draft(name)[0], target):
        raise UserError(f"{engine.name} reads this kind of draft rightly only from an export, so it cannot be current.")
    if engine and FLAT not in engine.formats:
        report = Report(run.read("report.json"))
        card = Card(
            draft=saved_traits(name, target),
            target=target,
            report=report,
            depth=report.chain_depth,
            place=name,
            format="gguf",
        )
        with atomic(run.path / "gguf", is_model=True) as scratch:
            scratch.mkdir()
            write_ggufs(scratch, open_draft(name)[0], card, settings=replace(config.export, target=False))
        (run.path / "gguf" / "draft.gguf").replace(run.best / "draft.gguf")
        (run.path / "gguf").rmdir()


def promote(live: LiveFolder, cycle: Cycle, service: Service) -> str | None:
    """Make the cycle's draft current and put it into service, or roll it back. Return what is left wrong, if anything.

    Each step can be repeated, so the next cycle finishes what a kill has interrupted.
    """
    run = live.run(cycle.cycle)
    before = cycle.in_service
    if cycle.action == PROMOTED:
        earlier = service.earlier()
        live.switch(cycle.cycle)
        if not (before or service.restarts):  # No server can have been started on the folder yet.
            return None
        try:
            service.install(run.best, live.run(before).best if before else None)
            watched = service.watch()
        except UserError as error:
            fault: str | None = str(error)
        else:
            cycle.served_accept_length = watched.accept_length if watched else None
            by_depth = run.read("report.json")["replayed_accept_lengths"]
            fault = shortfall(watched, earlier, by_depth) if watched else None
            if service.is_watched and not watched:
                cycle.add_reason("The server had too few rounds to confirm it.")
        if not fault:
            return None
        cycle.add_reason(fault)
        if not before:
            return f"{fault} There is no earlier draft to go back to."
        cycle.action = ROLLED_BACK
        log.warning("Warning: %s Rolling back.", fault)
        with suppress(UserError):  # A full disk must not stop the rollback.
            live.keep_pending(cycle)
    assert before
    live.switch(before)
    try:
        service.install(live.run(before).best, run.best)
    except UserError as error:
        return f"{live.current} is the earlier draft again, but the server may not have it. {error}"
    return None
