"""`draftsmith refresh live=DIR` runs one unattended cycle: it checks for drift, trains on, gates and promotes."""

import time
from pathlib import Path
from typing import Any

from conf.entry import run_command
from conf.extend import continue_draft
from conf.keys import set_values
from conf.overrides import public_overrides
from conf.schema import Config
from conf.sources import local_files
from distill import UserError, digest, log, printable, require
from distill.data import Data
from distill.files import as_private_as, remove
from distill.run import ranks
from distill.targets import Pretrained
from eval.inputs import Inputs
from eval.report.view import Report
from train.build import require_trainable
from train.data.stored_corpus import stored_corpus
from train.derive import with_placement
from train.distill import run_job
from train.live.drift import DriftCheck, usable_run
from train.live.folder import PROMOTED, ROLLED_BACK, Cycle, LiveFolder
from train.live.promotion import complete_draft, gate, promote
from train.live.service import Service
from train.live.show import log_cycle, write_page
from train.stored.prompts import load_data

_ROLLED_BACK_CODE = 4  # As for `do_not_ship`.


def run_cycle(config: Config) -> dict[str, Any]:
    """Run one cycle, or finish the one that was interrupted, and return its line of history.jsonl."""
    require(config.live, "No folder is set. Pass live=<folder>, which will hold the draft to serve.")
    began = time.monotonic()
    live = LiveFolder(Path(str(config.live)).expanduser().absolute())
    config = _with_live_settings(config, live)
    inputs = with_placement(Inputs(config, ends_only=config.has_remote_layers))
    require_trainable(inputs)
    is_timed = config.serve.launch or not (inputs.ends_only or config.target.shards > 1)
    require(is_timed, "Only an engine can time a target that is sharded or in a server. Add serve.launch=true.")
    service = Service(config, inputs.pretrained)
    config = set_values(config, {"refresh.restart": None})  # It may hold a password, and a run stores its config.
    if config.dry_run:
        new_rows = DriftCheck(inputs, live).new_rows
        log.info("The logs have %d rows that no cycle has taken.", new_rows)
        return {"new_rows": new_rows}
    with as_private_as(local_files(config)), live.locked():
        cycle, data = _resumed(inputs, live) or DriftCheck(inputs, live).decide(_command(config))
        if data:
            ranks.on_main(service.begin_watching if cycle.in_service else lambda: None)
            _train_and_gate(
                config, live, cycle, data, target=inputs.pretrained, keeps_vocabulary=service.keeps_vocabulary
            )
        return ranks.on_main(lambda: _conclude(config, live, cycle, service=service, began=began))


def _with_live_settings(config: Config, live: LiveFolder) -> Config:
    """Return the config with the keys that a cycle decides, and with its own defaults."""
    fixed = {"run.dir": None, "run.test": True, "eval.path": None, "eval.incumbent": None}
    if ignored := list(filter(config.is_given, fixed)):
        log.warning("Warning: a cycle chooses its own folder and test, and ignores %s.", " and ".join(ignored))
    defaults = {"cache.dir": str(live.cache), "eval.outlook": False}
    return set_values(config, fixed | {key: value for key, value in defaults.items() if not config.is_given(key)})


def _command(config: Config) -> str:
    return digest(sorted(public_overrides(config.overrides)))


def _resumed(inputs: Inputs, live: LiveFolder) -> tuple[Cycle, Data | None] | None:
    """Return an interrupted cycle that can go on, with its prompts if it was still training."""

    def find() -> tuple[Cycle, Data | None] | None:
        cycle = live.pending()
        if cycle and cycle.action:
            return cycle, None
        run = live.run(cycle.cycle if cycle else live.next_number())
        can_go_on = cycle and cycle.command == _command(inputs.config) and cycle.in_service == live.in_service()
        if cycle and can_go_on and stored_corpus(run.path) and (data := load_data(run.path, None, inputs.renderer)):
            log.info("Going on with cycle %d.", cycle.cycle)
            return cycle, data
        remove(run.path)
        live.prune_cache(inputs.config.refresh.cache_gb)
        return None

    return ranks.on_main(find)


def _train_and_gate(
    config: Config, live: LiveFolder, cycle: Cycle, data: Data, *, target: Pretrained, keeps_vocabulary: bool
) -> None:
    """Train the cycle's draft, and give the cycle its action. A run that fails is deleted, or it would fail again."""
    run = live.run(cycle.cycle)
    log.info("Cycle %d trains. %s", cycle.cycle, printable(cycle.reason))
    ranks.on_main(lambda: live.keep_pending(cycle))
    values: dict[str, Any] = {"run.dir": str(run.path)}
    if earlier := usable_run(live, cycle, target):
        config = continue_draft(config, earlier)
        values["eval.incumbent"] = str(earlier.best)
        values |= {} if config.is_given("eval.lookup") else {"eval.lookup": False}
        values |= {"drafter.new_vocabulary": False} if keeps_vocabulary else {}
    try:
        report = Report(run_job(set_values(config, values), data))
        gate(cycle, report, has_incumbent="eval.incumbent" in values)
        if cycle.action == PROMOTED:
            ranks.on_main(lambda: complete_draft(config, live, cycle, target))
        ranks.on_main(lambda: live.keep_pending(cycle))
    except (UserError, OSError):
        if ranks.is_main():
            remove(run.path)
            live.prune_cache(config.refresh.cache_gb)
        raise


def _conclude(config: Config, live: LiveFolder, cycle: Cycle, *, service: Service, began: float) -> dict[str, Any]:
    fault = promote(live, cycle, service) if cycle.action in (PROMOTED, ROLLED_BACK) else None
    cycle.seconds = time.monotonic() - began
    live.append(cycle)
    live.prune(config.refresh.keep, config.refresh.cache_gb)
    write_page(live, live.history(), str(config.target.model))
    log_cycle(config, live, cycle)
    log.info("Cycle %d: %s. %s", cycle.cycle, str(cycle.action).replace("_", " "), printable(cycle.reason))
    if live.in_service():
        log.info("The draft to serve is %s.", live.current)
    require(not fault, str(fault))
    return cycle.record()


def main() -> None:
    run_command(lambda config: _ROLLED_BACK_CODE if run_cycle(config).get("action") == ROLLED_BACK else 0)


if __name__ == "__main__":
    main()
