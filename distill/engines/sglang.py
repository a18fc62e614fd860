"""Describes SGLang: what it serves, its command, and its counters."""

import math
import shlex
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill import Prompt, UserError, digest, write_json
from distill.drafters import Traits
from distill.engines.base import CLOSED_TARGETS, OPEN_TARGETS, Deployment, Engine
from distill.engines.launcher import Flags, Launcher, Speculation, Workload, is_python
from distill.engines.server import Counters, Server
from distill.sampling import NO_PENALTIES

_SPECULATIVE_SLOTS = 48  # Its limit under speculation, unless --max-running-requests sets one.


class SglangServer(Server):
    owner, slots_flag = "sglang", "--max-running-requests"

    def generate(self, prompt: Prompt, seed: int) -> tuple[list[int], Counters]:
        options = vars(self.sampling) | {"top_k": self.sampling.top_k or -1, "max_new_tokens": self.max_new_tokens}
        body = {"input_ids": prompt, "sampling_params": options | NO_PENALTIES | {"sampling_seed": seed}}
        reply = self.client.json("/generate", body | {"cache_salt": self.cache_name or uuid.uuid4().hex})
        names = ("spec_verify_ct", "spec_num_proposed_drafts", "spec_num_correct_drafts")  # Absent with no round.
        return reply["output_ids"], Counters(*(reply["meta_info"].get(name, 0) for name in names))

    def slots(self) -> float:
        for path in ("/server_info", "/get_server_info"):  # The second is the older name.
            with suppress(UserError):
                info = self.client.json(path)
                usual = _SPECULATIVE_SLOTS if info.get("speculative_algorithm") else math.inf
                return info.get("max_running_requests") or usual
        return _SPECULATIVE_SLOTS


class SglangLauncher(Launcher):
    program, model_flag = "sglang", "--model-path"
    parts = ("../lib/python*/*-packages/sglang*.dist-info/RECORD",)
    own_flags = (
        *("--model", "--model-path", "--speculative-algorithm", "--speculative-draft-model-path"),
        *("--speculative-num-steps", "--speculative-eagle-topk", "--speculative-num-draft-tokens"),
    )
    dtypes = None, "fp8"

    def serving(self, program: list[str], model: str) -> list[str]:
        entry = (
            ["-m", "sglang.launch_server"] if is_python(program) else ["serve"] * (Path(program[-1]).name == "sglang")
        )
        return super().serving([*program, *entry], model)

    def usual_flags(self, workload: Workload) -> Flags:
        flags = workload.hub_flags() | {("--dtype",): ["bfloat16"]}  # Or an fp32 draft would run in fp16.
        if workload.concurrency > _SPECULATIVE_SLOTS:
            flags["--max-running-requests",] = [str(workload.concurrency)]
        return flags | ({("--context-length",): [str(workload.short_context)]} if workload.short_context else {})

    def draft_flags(self, draft: Traits | None, place: str, speculation: Speculation, folder: Path) -> list[str]:
        depth, engine = speculation.depth, Sglang()
        width = {"num-draft-tokens": str(depth + 1)}  # With the anchor.
        flags, switches = {"algorithm": "NGRAM"} | width, []
        if draft:
            flags = {"algorithm": str(engine.method(draft)), "draft-model-path": place}
            flags |= {} if draft.parallel else {"num-steps": str(depth), "eagle-topk": "1"}
            flags |= draft.engine_options(engine.name, depth) or width
            flags |= {"draft-model-quantization": speculation.dtype} if speculation.dtype else {}
            switches += ["use-rejection-sampling"] * (speculation.samples and engine.samples_drafts(draft))
            switches += ["use-block-verification"] * (speculation.verifies_blocks and engine.verifies_blocks(draft))
        if speculation.schedule:  # With one candidate per batch size, its adaptation has nothing to choose.
            steps = {str(first): {"candidate_steps": [depth]} for first, _, depth in speculation.schedule}
            write_json(path := folder / f"depths-{digest(steps)[:8]}.json", steps)
            flags["adaptive-config"], switches = str(path), [*switches, "adaptive"]
        words = [word for flag, value in flags.items() for word in (f"--speculative-{flag}", value)]
        return words + [f"--speculative-{switch}" for switch in switches]

    def sampling_options(self, draft: Traits) -> list[dict[str, Any]]:
        samples = {"samples": True} if Sglang().samples_drafts(draft) else {}
        return [samples] * bool(samples) + [samples | {"verifies_blocks": True}] * Sglang().verifies_blocks(draft)

    def schedules(self, draft: Traits) -> bool:
        return not draft.standalone and not draft.parallel


class Sglang(Engine):
    name, title, position = "sglang", "SGLang", 2
    server, launcher, grows_trees = SglangServer, SglangLauncher(), True

    def tapped_targets(self, draft: Traits) -> tuple[tuple[str, ...], tuple[str, ...]]:
        opened = (*OPEN_TARGETS, "phi3", "deepseek_v3", "glm_moe_dsa")
        closed = (
            *CLOSED_TARGETS,
            "cohere",
            "granite",
            "mixtral",
            "glm4",
            "phi",
            "gemma",
            "smollm3",
            "granitemoehybrid",
        )
        some = ("qwen2", "qwen2_moe", "gemma3_text")  # These lack the hook that parallel drafts use.
        others = ("nemotron_h", "lfm2")  # These have only that hook.
        return (opened + others, closed + some) if draft.parallel else (opened + some, closed + others)

    def samples_drafts(self, draft: Traits) -> bool:
        return not draft.standalone and not draft.parallel

    def verifies_blocks(self, draft: Traits) -> bool:
        return not draft.standalone

    def needed_version(self, draft: Traits) -> str:
        return "The commands are for SGLang 1.0.1, and have run only against a stand-in for it."

    def instructions(self, deployment: Deployment) -> tuple[str, str]:
        merging, model = deployment.merged()
        # Its GPU kernels take no fp32. Without --dtype, it would run an fp32 draft in fp16 beside a bf16 target.
        model = replace(model, dtype="bfloat16") if model.dtype == "float32" else model
        words = [*self.launcher.serving(["python"], model.target.name), *model.model_flags()]
        words += self.launcher.draft_flags(model.draft, model.place, model.speculation, Path())
        if deployment.short_context:
            words += ["--context-length", str(deployment.short_context)]  # Or it refuses to start.
        return "bash", merging + shlex.join(words)
