"""Reads prompts, accounts for every row, and splits them into training, selection and test."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from distill.data.chat import messages_of, render
from distill.data.readers import BadRow, Source, read_rows
from distill.errors import require
from distill.files import digest
from distill.progress import progress

log = logging.getLogger(__name__)

Prompt = tuple[int, ...]

_MAX_BAD_SHARE = 0.5
_WARNINGS = 5


@dataclass
class Reading:
    """The distinct prompts of a source, in its order, and what became of the other rows."""

    prompts: list[Prompt] = field(default_factory=list)
    rejected: Counter[str] = field(default_factory=Counter)

    def exclude(self, others: list[Prompt], reason: str) -> None:
        unwanted = set(others)
        kept = [prompt for prompt in self.prompts if prompt not in unwanted]
        self.rejected += Counter({reason: len(self.prompts) - len(kept)})
        self.prompts = kept

    def counts(self) -> dict[str, Any]:
        kept = len(self.prompts)
        return {"read": kept + self.rejected.total(), "kept": kept, "rejected": dict(self.rejected)}


def read_prompts(source: Source, tokenizer: Any, max_tokens: int) -> Reading:
    reading, seen, faults = Reading(), set(), []
    for place, row in progress("Reading prompts", read_rows(source), unit=" rows", delay=5):
        try:
            prompt = tuple(render(tokenizer, messages_of(row)))
            if not prompt:
                raise BadRow("empty prompt")
            if len(prompt) > max_tokens:
                raise BadRow(f"longer than {max_tokens} tokens (data.max_prompt_tokens, or the target's context)")
        except BadRow as reason:
            reading.rejected[str(reason)] += 1
            faults.append(f"{place}: {reason}")
            continue
        if prompt in seen:
            reading.rejected["duplicate"] += 1
        else:
            seen.add(prompt)
            reading.prompts.append(prompt)
    read = reading.counts()["read"]
    require(read, f"{source.path} holds no rows.")
    require(
        len(faults) <= _MAX_BAD_SHARE * read,
        f"{len(faults)} of {read} rows are unusable, first {faults[0] if faults else ''}.\n"
        'Each line should be a JSON object such as {"prompt": "..."}.',
    )
    for fault in faults[:_WARNINGS]:
        log.warning("Skipped %s", fault)
    if len(faults) > _WARNINGS:
        log.warning("Skipped %d more rows; data.json counts them by reason.", len(faults) - _WARNINGS)
    return reading


@dataclass
class Splits:
    training: list[Prompt]
    selection: list[Prompt]
    test: list[Prompt]


def split(prompts: list[Prompt], test: list[Prompt] | None = None) -> Splits:
    """Hold out selection and test prompts; the latter also when `test` replaces them, for a later evaluation.

    The order comes from the prompts' content alone. So no seed, limit or shuffled file moves a training prompt
    into the test, and runs that differ in those share their replies.
    """
    require(
        len(prompts) >= 3,
        f"The data holds {len(prompts)} usable prompts, and splitting it takes at least 3. Add prompts.",
    )
    ordered = sorted(prompts, key=digest)
    size = min(1000, max(1, len(ordered) // 20, min(8, len(ordered) // 5)))
    selection, held_out, training = ordered[:size], ordered[size : 2 * size], ordered[2 * size :]
    return Splits(training, selection, held_out if test is None else test)
