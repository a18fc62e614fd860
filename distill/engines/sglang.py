"""Describes SGLang: what it serves, its command, and its counters."""

import math
import shlex
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from distill import Prompt, UserError, digest, write_json
from distill.drafters import Traits
from distill.engines.base import CLOSED_TARGETS, OPEN_TARGETS, Deployment, Engine
from distill.engines.launcher import Flags, Launcher, Speculation, Workload, is_python, size_in, words_of
from distill.engines.server import Counters, Server, count_in
from distill.targets import Pretrained
from distill.targets.pretrained import attention_sizes, layer_configs

_SPECULATIVE_SLOTS = 48  # Its limit under speculation, unless --max-running-requests sets one.
_UNCOUNTED_BYTES = 2 << 30  # Of a draft's cache. They come out of the memory that SGLang leaves for activations.
_VALUE_BYTES = 2


class SglangServer(Server):
    owner = "sglang"
    slots_flag = "--max-running-requests"

    def generate(self, prompt: Prompt, seed: int) -> tuple[list[int], Counters]:
        # A seed would send the baseline to a slower sampler, and be dropped by the server that speculates.
        options = self.sampling_fields(self.sampling) | {"max_new_tokens": self.max_new_tokens}
        body = {"input_ids": prompt, "sampling_params": options, "cache_salt": self.cache_name or uuid.uuid4().hex}
        reply = self.client.json("/generate", body)
        names = ("spec_verify_ct", "spec_num_proposed_drafts", "spec_num_correct_drafts")
        return reply["output_ids"], Counters(*(count_in(reply["meta_info"], name) for name in names))

    def forget_replies(self) -> None:
        if self._info.get("speculative_algorithm") == "NGRAM":  # Its lookup searches all that it has served.
            self.client.text("/flush_cache?timeout=10", {})

    def slots(self) -> float:
        """Return the slots that its schedulers have, which memory can hold below the number that was asked for."""
        states = self._info.get("internal_states") or ()
        actual = sum(count_in(state, "effective_max_running_requests_per_dp") for state in states)
        is_plain = self._info and not self._info.get("speculative_algorithm")
        asked = self._info.get("max_running_requests") or (math.inf if is_plain else _SPECULATIVE_SLOTS)
        return min(actual or asked, self._info.get("max_running_requests_cap") or math.inf)

    @cached_property
    def _info(self) -> dict[str, Any]:
        for path in ("/server_info", "/get_server_info"):  # The second is the older name.
            with suppress(UserError):
                return self.client.json(path)
        return {}


def pool_limit(draft: Traits, target: Pretrained, devices: int = 1) -> int | None:
    """Return how many tokens the KV pool may hold beside this draft, or None if SGLang's own size is right.

    SGLang fills the memory with its pool, and counts each layer of a draft that is not parallel as one of the target's.
    """
    if draft.parallel or draft.native or draft.config is None:
        return None
    counted = max(_cached_values(layer, devices) for layer in layer_configs(target.config))
    uncounted = sum(_cached_values(layer, devices) - counted for layer in layer_configs(draft.config))
    if uncounted <= 0:
        return None
    context = Deployment(draft, target, "", 1).short_context or target.context_length
    return max(_UNCOUNTED_BYTES // (_VALUE_BYTES * uncounted), context)


def _cached_values(layer: Any, devices: int) -> int:
    """Count the values that one token takes in a layer's cache on each device."""
    if rank := getattr(layer, "kv_lora_rank", None):
        return int(rank + layer.qk_rope_head_dim)
    _, kv_heads, dim = attention_sizes(layer)
    return 2 * max(1, kv_heads // devices) * dim


class SglangLauncher(Launcher):
    program = "sglang"
    model_flag = "--model-path"
    parts = ("../lib/python*/*-packages/sglang*.dist-info/RECORD",)
    own_flags = (
        *("--model", "--model-path", "--speculative-algorithm", "--speculative-draft-model-path"),
        *("--speculative-num-steps", "--speculative-eagle-topk", "--speculative-num-draft-tokens"),
        *("--speculative-draft-model-quantization", "--speculative-ngram-max-bfs-breadth"),
    )
    devices_flags = "--tp-size", "--tensor-parallel-size", "--tp"
    dtypes = None, "fp8"

    def serving(self, program: list[str], model: str) -> list[str]:
        entry = (
            ["-m", "sglang.launch_server"] if is_python(program) else ["serve"] * (Path(program[-1]).name == "sglang")
        )
        return super().serving([*program, *entry], model)

    def devices(self, arguments: Any) -> int:
        """Return the size of one attention group, of which data parallel attention makes several."""
        is_grouped = "--enable-dp-attention" in words_of(arguments, "serve.args")
        groups = size_in(arguments, ("--dp-size", "--data-parallel-size", "--dp")) if is_grouped else 1
        return max(1, super().devices(arguments) // groups)

    def usual_flags(self, workload: Workload) -> Flags:
        flags = workload.hub_flags() | {("--dtype",): ["bfloat16"]}  # Or an fp32 draft would run in fp16.
        if workload.concurrency > _SPECULATIVE_SLOTS:
            flags["--max-running-requests",] = [str(workload.concurrency)]
        limits = (pool_limit(draft, workload.target, workload.devices) for draft in workload.drafts)
        if limit := min(filter(None, limits), default=None):
            flags["--max-total-tokens",] = [str(max(limit, workload.concurrency * workload.longest))]
        return flags | ({("--context-length",): [str(workload.short_context)]} if workload.short_context else {})

    def draft_flags(self, draft: Traits | None, place: str, speculation: Speculation, folder: Path) -> list[str]:
        depth = speculation.depth
        engine = Sglang()
        width = {"num-draft-tokens": str(depth + 1)}  # With the anchor.
        flags = {"algorithm": "NGRAM", "ngram-max-bfs-breadth": "1"} | width  # A chain, and not a tree.
        switches: list[str] = []
        if draft:
            flags = {"algorithm": str(engine.method(draft)), "draft-model-path": place}
            flags |= {} if draft.parallel else {"num-steps": str(depth), "eagle-topk": "1"}
            flags |= draft.engine_options(engine.name, depth) or width
            flags |= {"draft-model-quantization": speculation.dtype or "unquant"}  # Or it takes --quantization.
            switches += ["use-rejection-sampling"] * (speculation.samples and engine.samples_drafts(draft))
            switches += ["use-block-verification"] * (speculation.verifies_blocks and engine.verifies_blocks(draft))
        if speculation.schedule:  # With one candidate per batch size, its adaptation has nothing to choose.
            steps = {str(first): {"candidate_steps": [depth]} for first, _, depth in speculation.schedule}
            write_json(path := folder / f"depths-{digest(steps)[:8]}.json", steps, is_model=True)
            flags["adaptive-config"] = str(path)
            switches = [*switches, "adaptive"]
        words = [word for flag, value in flags.items() for word in (f"--speculative-{flag}", value)]
        return words + [f"--speculative-{switch}" for switch in switches]

    def sampling_options(self, draft: Traits) -> list[dict[str, Any]]:
        samples = {"samples": True} if Sglang().samples_drafts(draft) else {}
        return [samples] * bool(samples) + [samples | {"verifies_blocks": True}] * Sglang().verifies_blocks(draft)

    def schedules(self, draft: Traits) -> bool:
        return not draft.standalone and not draft.parallel


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
    position = 2
    server = SglangServer
    launcher = SglangLauncher()
    grows_trees = True

    def tapped_targets(self, draft: Traits) -> tuple[tuple[str, ...], tuple[str, ...]]:
        opened = (*OPEN_TARGETS, "phi3", "deepseek_v3", "glm_moe_dsa")
        closed = (
            *CLOSED_TARGETS,
            *("cohere", "granite", "mixtral", "glm4", "phi", "gemma", "smollm3", "granitemoehybrid"),
            *("llava", "mistral3", "qwen2_vl"),
        )
        # These lack the hook that parallel drafts use.
        some = ("qwen2", "qwen2_moe", "gemma3_text", "gemma3", "qwen2_5_vl")
        others = ("nemotron_h", "lfm2")  # These have only that hook.
        return (opened + others, closed + some) if draft.parallel else (opened + some, closed + others)

    def samples_drafts(self, draft: Traits) -> bool:
        return not draft.standalone and not draft.parallel

    def verifies_blocks(self, draft: Traits) -> bool:
        return not draft.standalone

    def needed_version(self, draft: Traits) -> str:
        return "The commands are for SGLang 1.0.1, whose parser takes them. They have not run on a GPU."

    def notes(self, deployment: Deployment) -> Iterator[str]:
        yield from super().notes(deployment)
        if pool_limit(deployment.draft, deployment.target):
            yield (
                "SGLang reserves too little memory for this draft's cache, so --max-total-tokens limits its pool. "
                "To raise that limit, or if the server runs out of memory, lower --mem-fraction-static."
            )

    def instructions(self, deployment: Deployment) -> tuple[str, str]:
        exporting, model = deployment.for_engine(self.name)
        # Its GPU kernels take no fp32. Without --dtype, it would run an fp32 draft in fp16 beside a bf16 target.
        model = replace(model, dtype="bfloat16") if model.dtype == "float32" else model
        words = [*self.launcher.serving(["python"], model.target.name), *model.model_flags()]
        words += self.launcher.draft_flags(model.draft, model.place, model.speculation, Path())
        if limit := pool_limit(deployment.draft, deployment.target):
            words += ["--max-total-tokens", str(limit)]
        if deployment.short_context:
            words += ["--context-length", str(deployment.short_context)]  # Or it refuses to start.
        return "bash", exporting + shlex.join(words)
