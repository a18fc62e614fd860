"""Lists the commands, and writes their `--help`. It imports no torch, so that `draftsmith --help` answers at once."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from operator import attrgetter

import yaml

_ENGINE = "The engine that will serve the draft, such as vllm, sglang or llama.cpp."
_WIDTH = 100


@dataclass(frozen=True)
class Command:
    module: str  # Its `main` runs the command.
    summary: str
    details: str
    example: str  # The arguments of a typical call.
    keys: dict[str, str]  # The main keys, with what each means for this command.


_TARGET = {"target.model": "The model to speed up: a hub id or a folder."}
_DATA = {
    "data.path": "The prompts: a file, a folder, a glob or a hub data set, or a list of them.",
    "data.limit": "Use at most this many training conversations.",
}
_DRAFTER = {"drafter": "The draft's family, or a fixed shape of it. Sizes that it leaves unset are derived."}
_TEMPERATURE = {
    "sampling.temperature": "0 is greedy. Unless you set it, your logs or the target's generation config decide."
}
_TEST = {
    "eval.path": "The test prompts. Unset, they are those that the draft's run held out.",
    "eval.limit": "Use at most this many test prompts.",
    "eval.max_new_tokens": "The length limit of each reply.",
}
_MIN_SPEEDUP = {"eval.min_speedup": "The speedup that the verdict asks for, in place of 1. It also sets the exit code."}
_DEVICE = {"runtime.device": "cpu, cuda or cuda:N."}
_FOLDER = {"run.dir": "Where the results go. Unset, it is a folder under runs/ that is named by the settings."}

COMMANDS = {
    "plan": Command(
        module="eval.plan",
        summary="Forecast whether a draft can give a speedup, and what training will cost",
        details="It times the target and an untrained draft on this machine, and says which accept length the draft "
        "needs to break even. It trains nothing, and writes plan.json. Give it the same keys as distill.",
        example="target.model=HuggingFaceTB/SmolLM2-135M-Instruct data.path=prompts.jsonl",
        keys={
            **_TARGET,
            **_DATA,
            **_DRAFTER,
            "eval.depths": "The numbers of tokens to propose in a round; each is timed.",
            "plan.accept_lengths": "The accept lengths for which to predict the speedup.",
            "plan.prompts": "The number of training prompts to budget for. Unset, it is those in the data.",
            "dry_run": "With plan.device, plan on paper, with no weights and no GPU. Otherwise only check the inputs.",
            "plan.device": "The GPU that a plan on paper is for, such as h100.",
            "plan.devices": "How many of them there are.",
            "plan.reply_tokens": "The mean length of a reply that a plan on paper assumes.",
            "serve.engine": _ENGINE,
            "serve.launch": "Start that engine, and time the rounds in it too.",
            **_DEVICE,
        },
    ),
    "prepare": Command(
        module="train.prepare",
        summary="Read the prompts, write the target's replies, and preview what training will see",
        details="It fills the cache of replies and features, which distill then reuses. This step is optional, since "
        "distill does the same work if it finds no cache.",
        example="target.model=HuggingFaceTB/SmolLM2-135M-Instruct data.path=prompts.jsonl dry_run=true",
        keys={
            **_TARGET,
            **_DATA,
            "data.fields": "Your data's own column names, such as data.fields.prompt=text.",
            "dry_run": "Only check the config and the data, and show the preview. No weights load.",
            "replies.source": "Who writes the replies: target, logged (those in your data) or server.",
            "replies.max_new_tokens": "The length limit of each reply. Unset, it is derived.",
            "replies.per_prompt": "Replies for each prompt; all but one answer a variant of it. Unset, it is derived.",
            "server.url": "For replies.source=server: an address such as http://localhost:8000/v1.",
            **_TEMPERATURE,
            "features.mode": "cache stores the target's hidden states, online computes them in each step, and engine "
            "starts vLLM for them.",
            "cache.dir": "Where replies and features are kept. Runs can share it.",
        },
    ),
    "distill": Command(
        module="train.distill",
        summary="Train a draft for a target, select the fastest checkpoint, and test it",
        details="The target replies to your prompts, and the draft learns from those replies. The run's folder gets "
        "the draft in best/, and a report with its speedup and a verdict. Settings that you leave unset are derived, "
        "and printed with their reasons. Repeat the command to resume it.",
        example="target.model=HuggingFaceTB/SmolLM2-135M-Instruct data.path=prompts.jsonl",
        keys={
            "+experiment": "A target, data and a budget. quickstart runs on a CPU, and needs no other key.",
            **_TARGET,
            **_DATA,
            **_DRAFTER,
            **_TEMPERATURE,
            "run.minutes": "A budget for the whole job, which sizes its replies, training and test.",
            "run.extend": "A finished run to go on from, with its settings and more steps, time or data.",
            "train.lr": "The peak learning rate. Unset, it is derived from the target's width and the steps.",
            "eval.depths": "The numbers of tokens to propose in a round; the fastest is selected.",
            "serve.engine": _ENGINE,
            "serve.launch": "Start that engine, and let it choose the settings and give the verdict.",
            "dry_run": "Only check the config and the data. No weights load.",
            **_DEVICE,
            **_FOLDER,
        },
    ),
    "eval": Command(
        module="eval.run",
        summary="Measure a draft's speedup over plain decoding, or rank several drafts",
        details="It decodes the same prompts with and without the draft, and writes a report with the accept length, "
        "the speedup and a verdict. The target defaults to the one that the draft was trained for.",
        example="draft=runs/mine eval.path=other.jsonl",
        keys={
            "draft": "A run's or a draft's folder, a hub id, lookup or native; or a list or glob of them.",
            **_TARGET,
            **_TEST,
            "eval.depths": "The numbers of tokens to propose in a round; the fastest is reported.",
            "sampling.temperature": "0 is greedy. Unless you set it, it is what the draft was trained for.",
            "eval.incumbent": "The draft in service, or lookup. The verdict says whether to replace it.",
            **_MIN_SPEEDUP,
            "serve.engine": _ENGINE,
            "serve.launch": "Start that engine, and measure in it.",
            **_DEVICE,
            **_FOLDER,
        },
    ),
    "export": Command(
        module="train.export",
        summary="Write a draft in the format that an engine loads, with its model card",
        details="It refuses a draft that the engine cannot serve. The card holds the measured figures and the command "
        "that serves the draft.",
        example="draft=runs/mine format=gguf export.dtype=q8_0",
        keys={
            "draft": "A run's or a draft's folder, or a hub id.",
            "format": "gguf (for llama.cpp), speculators (for vLLM) or native.",
            "export.dtype": "The type of a GGUF's matrices: auto (as stored), f32, f16, bf16, q8_0 or q4_0.",
            "export.target": "Also write the target as GGUF.",
            "export.report": "The folder of an eval, for the card's figures. Unset, it is the draft's run.",
            "export.push": "A hub id to upload the export to.",
            "export.private": "Whether a new repository on the hub is private.",
            "serve.engine": "Also check that this engine can serve the draft.",
            **_FOLDER,
        },
    ),
    "refresh": Command(
        module="train.refresh",
        summary="Keep a draft fast on a growing folder of logs, in one unattended cycle",
        details="It replays the draft in service on the new rows, and trains on from it if it has drifted or much is "
        "new. A draft that is better on recent conversations becomes current in the live folder, and goes into your "
        "server if you name one. It takes the keys of distill. Run it from cron or SLURM.",
        example="live=live target.model=HuggingFaceTB/SmolLM2-135M-Instruct data.path=logs",
        keys={
            "live": "The folder that holds current, which is the draft to serve, and the history.",
            **_TARGET,
            **_DATA,
            "run.minutes": "A budget for each training.",
            "refresh.drift": "Train if the accept length has fallen by this share, in all or in a slice.",
            "refresh.growth": "Train if the logs have grown by this share since the last training.",
            "refresh.keep": "How many earlier drafts to keep.",
            "serve.engine": _ENGINE,
            "refresh.server": "The address of your server, whose counters confirm a new draft.",
            "refresh.restart": "Your command that restarts it, for a draft that it cannot take in place.",
            "dry_run": "Only check the config, and count the new rows. No weights load.",
        },
    ),
    "engine": Command(
        module="eval.engine",
        summary="Measure a draft through vLLM, SGLang or llama.cpp servers that you have started",
        details="It sends test prompts to the server with the draft, and reads the accept length from its counters. "
        "With a second server that has no draft, it also measures the speedup.",
        example="draft=runs/mine server.url=http://localhost:8000 serve.baseline_url=http://localhost:8001",
        keys={
            "server.url": "The server with the draft.",
            "serve.baseline_url": "A server of the same target with no draft.",
            "draft": "The draft that it serves, whose accept length in our own loop is then compared.",
            "serve.engine": "The server's engine. It is needed only if the server does not say which it is.",
            "serve.concurrency": "The numbers of requests to send at once. 1 is always measured too.",
            "server.key_variable": "The environment variable that holds the API key, if one is needed.",
            **_TEST,
            **_MIN_SPEEDUP,
            **_FOLDER,
        },
    ),
}


def asks_for_help(arguments: Sequence[str]) -> bool:
    return "--help" in arguments or "-h" in arguments


def overview() -> str:
    """Return the text of `draftsmith --help`."""
    return "\n\n".join(
        [
            "Draftsmith trains draft models for speculative decoding, and selects them by measured speedup.",
            "Usage: draftsmith <command> [key=value ...]",
            "Commands:\n" + _table({name: command.summary for name, command in COMMANDS.items()}),
            "A first run, on a CPU:\n  draftsmith distill +experiment=quickstart",
            "`draftsmith <command> --help` explains a command and its main keys.",
        ]
    )


def command_help(name: str) -> str:
    """Return the text of `draftsmith <name> --help`."""
    command = COMMANDS[name]
    keys = {_with_default(key): meaning for key, meaning in command.keys.items()}
    more = {
        "--cfg job": "Print all keys with their values, and stop. docs/reference.md explains each.",
        "--multirun": "Run a sweep, such as --multirun seed=1,2.",
        "--config-dir DIR": "Also take experiments and presets from this folder.",
    }
    parts = [
        textwrap.fill(f"{command.summary}. {command.details}", _WIDTH),
        f"Usage: draftsmith {name} [key=value ...]\n       python -m {command.module} [key=value ...]",
        f"Example:\n  draftsmith {name} {command.example}",
        f"Main keys, with their defaults:\n{_table(keys)}",
    ]
    presets = {key: ", ".join(_presets(key)) for key in command.keys if _presets(key)}
    if presets:
        parts.append(f"Choices:\n{_table(presets)}")
    return "\n\n".join([*parts, f"Flags:\n{_table(more)}"])


def _presets(group: str) -> list[str]:
    """Return the presets in a group's folder, or none if there is no such group."""
    folder = files("conf") / group.lstrip("+")
    return sorted(path.name.removesuffix(".yaml") for path in folder.iterdir()) if folder.is_dir() else []


def _with_default(key: str) -> str:
    """Return `key=default` as a user would type it, or the key alone if it is unset by default."""
    from conf.schema import Config  # It needs torch, which the overview must not wait for.

    if _presets(key):
        entries = yaml.safe_load((files("conf") / "config.yaml").read_text())["defaults"]
        default = next((entry[key] for entry in entries if isinstance(entry, dict) and key in entry), None)
    else:
        default = attrgetter(key)(Config())
    if default in (None, {}):
        return key
    return f"{key}={default if isinstance(default, str) else json.dumps(default, separators=(',', ':'))}"


def _table(rows: dict[str, str]) -> str:
    column = max(map(len, rows)) + 4
    return "\n".join(
        textwrap.fill(text, _WIDTH, initial_indent=f"  {name}".ljust(column), subsequent_indent=" " * column)
        for name, text in rows.items()
    )
