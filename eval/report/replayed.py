"""Builds the report of a job that cannot decode, since its target's layers are in a server."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from distill import write_text
from distill.drafters import open_draft
from distill.engines.launcher import Speculation
from eval.measure import Bench
from eval.report import DEFINITIONS, FORMAT_VERSION
from eval.report.provenance import origin_of, setting
from eval.served.replay import Replay

_KEPT = ("stop_tokens", "sampling", "template", "template_args", "runtime", "versions")


def replayed_report(
    bench: Bench,
    draft: str,
    replays: Sequence[Replay],
    depths: Sequence[int],
    depth: int,
    native: Sequence[Replay] = (),
) -> dict[str, Any]:
    """Build the report on a draft at `depth` from its replay along the server's replies. It has no speedup.

    `native` holds the replay of the target's own head, if it has one.
    """

    def row(depth: int) -> dict[str, Any]:
        beside = {"native_accept_length": _accept_length(native, depth)} if native else {}
        return {"draft": draft, "depth": depth, "accept_length": _accept_length(replays, depth), **beside}

    now, (source, config) = setting(bench), open_draft(draft)
    return {
        "format_version": FORMAT_VERSION,
        **row(depth),
        "replayed": list(map(row, sorted({*depths, depth}))),
        **dict.fromkeys(("speedup", "decode_only_speedup", "identical_outputs")),
        **dict.fromkeys(("prompts", "conversations"), len(replays)),
        "target": {"model": now["target"], "revision": now["revision"], "fingerprint": now["fingerprint"]},
        "draft_identity": {"architectures": config.get("architectures"), "fingerprint": source.fingerprint},
        **{key: now[key] for key in _KEPT},
        **{key: getattr(bench, key) for key in ("max_new_tokens", "min_confidence", "block_verification")},
        "trained_for": origin_of(draft),
        "warnings": [],
        "definitions": {"accept_length": DEFINITIONS["accept_length"]},
    }


def write_replayed_samples(folder: Path, replays: Sequence[Replay], depth: int) -> None:
    def rows() -> Iterator[dict[str, Any]]:
        for replay in replays:
            document = replay.document
            yield {"prompt_ids": document.prompt, "output_ids": document.reply, "rounds": _rounds(replay, depth)}

    write_text(folder / "samples.jsonl", "".join(json.dumps(row) + "\n" for row in rows()))


def _accept_length(replays: Sequence[Replay], depth: int) -> float:
    rounds = [count for replay in replays for count in _rounds(replay, depth)]
    return sum(rounds) / len(rounds) if rounds else 1.0


def _rounds(replay: Replay, depth: int) -> list[int]:
    return [each.emitted for each in replay.rounds(Speculation(depth))]
