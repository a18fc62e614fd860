"""Reads the prompts for a plan, and gives the sizes of the splits that the real run would have."""

from dataclasses import dataclass, replace
from typing import Any

from conf.schema import Config
from conf.sources import SELF
from distill import UserError, require
from distill.data import Conversation, Data, Limits, held_out_count, only_test
from eval.inputs import Inputs
from eval.prompts import read_data, read_section
from train.timing import sample_prompts


@dataclass(frozen=True)
class RunSizes:
    """Holds a sample of a run's prompts, and the number of prompts in each of its splits."""

    sample: list[Conversation]
    summary: dict[str, Any]  # The content of data.json.

    @property
    def count(self) -> int:
        return self.summary["used"]["training"]

    def apply(self, config: Config) -> Config:
        """Return the config with the real numbers of held-out prompts in place of their limits."""
        used = self.summary["used"]
        select = replace(config.select, limit=used["selection"])
        return replace(config, select=select, eval=replace(config.eval, limit=used["test"]))


def read_sizes(inputs: Inputs) -> RunSizes:
    """Split the prompts as the run would. Where they only stand for the run's, work out what its splits would hold."""
    config = inputs.config
    require(config.data.path or config.eval.path, "No prompts are set. Pass a few as data.path=<file or hub data set>.")
    is_split = bool(config.data.path) and config.data.path != SELF
    try:
        data = read_data(inputs) if is_split else _unsplit_data(inputs)
    except UserError:
        data = _unsplit_data(inputs)
        if held_out_count(data.summary["conversations"]):  # Then it is not that they are too few to split.
            raise
        is_split = False
    inputs.enable_vision_if_needed(data)
    used = data.summary["used"]
    if config.plan.prompts or not is_split:
        count = config.plan.prompts or config.data.limit or used["training"]
        held_out = held_out_count(round(count / 0.9))
        tested = used["test"] if is_split and config.eval.path else min(held_out, config.eval.limit or held_out)
        used = {"training": count, "selection": min(held_out, config.select.limit), "test": tested}
    return RunSizes(sample_prompts(data.splits.training), data.summary | {"used": used})


def _unsplit_data(inputs: Inputs) -> Data:
    """Read whatever prompts there are, all as training prompts."""
    config = inputs.config
    if config.data.path == SELF:  # Bundled short requests stand in for the prompts that the target would write.
        bundled = replace(config, data=replace(config.data, path="bundled:python_tasks"))
        reading = read_section(inputs.with_config(bundled), "data")
    else:
        reading = read_section(inputs, "data" if config.data.path else "eval")
    data = only_test(reading, Limits(test=1))
    summary = data.summary | {"used": data.summary["used"] | {"training": len(reading.conversations)}}
    return Data(replace(data.splits, training=reading.conversations), summary)
