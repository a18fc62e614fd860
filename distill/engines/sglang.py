"""Describes SGLang: what it serves, its command, and its counters."""

import math
import shlex
import uuid
from contextlib import suppress
from dataclasses import replace

from distill import Prompt, UserError
from distill.drafters import Traits
from distill.engines.base import CLOSED_TARGETS, OPEN_TARGETS, Deployment, Engine
from distill.engines.server import Counters, Server
from distill.sampling import NO_PENALTIES

_SPECULATIVE_SLOTS = 48  # Its limit under speculation, unless --max-running-requests sets one.


class SglangServer(Server):
    owner, slots_flag = "sglang", "--max-running-requests"

    def generate(self, prompt: Prompt, seed: int) -> tuple[list[int], Counters]:
        options = vars(self.sampling) | {"top_k": self.sampling.top_k or -1, "max_new_tokens": self.max_new_tokens}
        body = {"input_ids": prompt, "sampling_params": options | NO_PENALTIES | {"sampling_seed": seed}}
        reply = self.client.json("/generate", body | {"cache_salt": uuid.uuid4().hex})
        names = ("spec_verify_ct", "spec_num_proposed_drafts", "spec_num_correct_drafts")  # Absent with no round.
        return reply["output_ids"], Counters(*(reply["meta_info"].get(name, 0) for name in names))

    def slots(self) -> float:
        for path in ("/server_info", "/get_server_info"):  # The second is the older name.
            with suppress(UserError):
                info = self.client.json(path)
                usual = _SPECULATIVE_SLOTS if info.get("speculative_algorithm") else math.inf
                return info.get("max_running_requests") or usual
        return _SPECULATIVE_SLOTS


class Sglang(Engine):
    name, title, position = "sglang", "SGLang", 2
    server, grows_trees = SglangServer, True

    def tapped_targets(self, draft: Traits) -> tuple[tuple[str, ...], tuple[str, ...]]:
        opened = (*OPEN_TARGETS, "phi3", "deepseek_v3")
        closed = (*CLOSED_TARGETS, "cohere", "granite", "mixtral", "glm4", "phi", "gemma", "smollm3")
        some = ("qwen2", "qwen2_moe", "gemma3_text")  # These lack the hook that parallel drafts use.
        return (opened, closed + some) if draft.parallel else (opened + some, closed)

    def samples_drafts(self, draft: Traits) -> bool:
        return not draft.standalone and not draft.parallel

    def verifies_blocks(self, draft: Traits) -> bool:
        return not draft.standalone

    def instructions(self, deployment: Deployment) -> tuple[str, str]:
        draft, target, depth = deployment.draft, deployment.target, deployment.depth
        flags = {"algorithm": str(self.method(draft)), "draft-model-path": deployment.place}
        flags |= {} if draft.parallel else {"num-steps": str(depth), "eagle-topk": "1"}
        flags |= draft.engine_options(self.name, depth) or {"num-draft-tokens": str(depth + 1)}  # With the anchor.
        # Its GPU kernels take no fp32. Without --dtype, it would run an fp32 draft in fp16 beside a bf16 target.
        model = replace(deployment, dtype="bfloat16") if deployment.dtype == "float32" else deployment
        words = ["python", "-m", "sglang.launch_server", "--model-path", target.name, *model.model_flags()]
        words += [word for flag, value in flags.items() for word in (f"--speculative-{flag}", value)]
        words += ["--speculative-use-rejection-sampling"] * (deployment.samples and self.samples_drafts(draft))
        words += ["--speculative-use-block-verification"] * (deployment.verifies_blocks and self.verifies_blocks(draft))
        if deployment.short_context:
            words += ["--context-length", str(deployment.short_context)]  # Or it refuses to start.
        return "bash", shlex.join(words)
