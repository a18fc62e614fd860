"""From a config to the prompts and the target, the same way in every command."""

from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from conf.schema import Config, Prompts
from distill.data.prompts import Reading, Splits, read_prompts, split
from distill.data.readers import Source
from distill.errors import UserError, require
from distill.pretrained import Pretrained
from distill.runtime.device import Runtime
from distill.target import Target, require_supported
from eval.measure import Bench

_BUNDLED = "bundled:"


def open_target(config: Config) -> Pretrained:
    """The target's config and tokenizer. No weights are read."""
    if config.target.model is None:
        raise UserError("No target is set. Pass target.model=<hub id or folder>, or try +experiment=quickstart.")
    Runtime.choose(**vars(config.runtime))  # Refuses an impossible device before any long work.
    source = Pretrained(config.target.model, config.target.revision, config.target.trust_remote_code)
    require_supported(source)
    return source


def load_bench(config: Config, source: Pretrained) -> Bench:
    target = Target(source, Runtime.choose(**vars(config.runtime)))
    return Bench(target, config.sampling, config.eval.max_new_tokens, config.seed, config.eval.min_confidence)


@dataclass(frozen=True)
class Data:
    splits: Splits
    summary: dict[str, Any]  # The content of data.json.


def read_data(config: Config, target: Pretrained) -> Data:
    """Training, selection and test prompts, disjoint and cut to their limits."""
    require(config.data.path, "No training prompts are set. Pass data.path=<JSONL file or hub data set>.")
    reading = _read(config.data, config, target)
    test = _read(config.eval, config, target) if config.eval.path else None
    if test:
        reading.exclude(test.prompts, "also a test prompt")
        require(reading.prompts, "Every training prompt is also in eval.path. Unset it to test on a held-out part.")
    whole = split(reading.prompts, test.prompts if test else None)
    splits = Splits(
        whole.training[: config.data.limit], whole.selection[: config.select.limit], whole.test[: config.eval.limit]
    )
    used = {name: len(prompts) for name, prompts in vars(splits).items()}
    return Data(splits, {"format_version": 1, **reading.counts(), "used": used, "eval": test and test.counts()})


def read_test_data(config: Config, target: Pretrained) -> Data:
    """The same test prompts as `read_data`, without reading the training data unless they come from it."""
    require(config.eval.path or config.data.path, "No prompts are set. Pass eval.path=<JSONL file or hub data set>.")
    if not config.eval.path:
        return read_data(config, target)
    reading = _read(config.eval, config, target)
    test = reading.prompts[: config.eval.limit]
    return Data(Splits([], [], test), {"format_version": 1, **reading.counts(), "used": {"test": len(test)}})


def _read(prompts: Prompts, config: Config, target: Pretrained) -> Reading:
    path = str(prompts.path)
    if path.startswith(_BUNDLED):
        path = str(files("conf") / "prompts" / f"{path.removeprefix(_BUNDLED)}.jsonl")
    longest_reply = max(config.eval.max_new_tokens, config.reply_tokens)
    require(
        longest_reply < target.context_length,
        f"{target.name} has a context of {target.context_length} tokens. Lower max_new_tokens from {longest_reply}.",
    )
    max_tokens = min(config.data.max_prompt_tokens, target.context_length - longest_reply)
    return read_prompts(Source(path, prompts.name, prompts.split), target.tokenizer, max_tokens)
