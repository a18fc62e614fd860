"""Describes SGLang: what it serves, its command, and its counters."""

import base64
import math
import pickle
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from distill import UserError, digest, read_json, write_json
from distill.drafters import Traits
from distill.drafters.checkpoint import stored_tensors
from distill.drafters.tables import EMBEDDING, HEAD, MASK, OWN_TABLES, TABLES, own_tables
from distill.engines import rules
from distill.engines.base import Engine
from distill.engines.client import Client
from distill.engines.launch import Deployment, Flags, Launch, Speculation, Workload, is_python, read_size, split_words
from distill.engines.rules import Family, Taps
from distill.engines.waves import Counters, EngineRequest, fetch_metrics, read_count
from distill.formats.scaled import gets_scaled_embeddings
from distill.marks import Terms
from distill.targets import Pretrained
from distill.targets.pretrained import attention_sizes, layer_configs

_SPECULATIVE_SLOTS = 48  # Its limit under speculation, unless --max-running-requests sets one.
_UNCOUNTED_BYTES = 2 << 30  # Of a draft's cache. They come out of the memory that SGLang leaves for activations.
_VALUE_BYTES = 2
_GRAMMAR_FIELDS = {"json": "json_schema", "regex": "regex", "gbnf": "ebnf"}


def _refuse_eagle3_options(draft: Traits, target: Pretrained) -> Iterator[str]:
    if draft.layout.norm_before_residual:
        yield "norm_before_residual, which it would skip"
    if len(draft.layout.taps) == 1:
        yield "EAGLE-3 with only one tap, whose projection it would skip"


def _refuse_tap_zero(draft: Traits, target: Pretrained) -> Iterator[str]:
    if 0 in draft.layout.taps:
        yield "a block drafter that taps layer 0; raise drafter.taps"


def _refuse_unscaled_mask(draft: Traits, target: Pretrained) -> Iterator[str]:
    if MASK in own_tables(draft.config) and gets_scaled_embeddings(draft, target):
        yield "dspark with its own mask vector on a Gemma"


def _ignore_first_token(draft: Traits, depth: int) -> Iterator[str]:
    yield "the prompt's first token in a standalone draft"


def _reads_other_taps(draft: Traits, pretrained: Pretrained, target: Pretrained) -> bool:
    stored = read_json(pretrained.folder / "config.json").get("eagle_config") or {}
    return stored.get("eagle_aux_hidden_state_layer_ids") != draft.layout.sglang_ids(target.config.model_type)


def _is_unscaled(draft: Traits, pretrained: Pretrained, target: Pretrained) -> bool:
    stored = read_json(pretrained.folder / "config.json")
    return gets_scaled_embeddings(draft, target) and EMBEDDING not in stored.get(OWN_TABLES, ())


def _pool_limit(draft: Traits, target: Pretrained, devices: int = 1) -> int | None:
    """Return how many tokens the KV pool may hold beside this draft, or None if SGLang's own size is right.

    SGLang fills the memory with its pool, and counts each layer of a draft that is not parallel as one of the target's.
    """
    if draft.parallel or draft.native or draft.config is None:
        return None
    counted = max(_count_cached_values(layer, devices) for layer in layer_configs(target.config))
    uncounted = sum(_count_cached_values(layer, devices) - counted for layer in layer_configs(draft.config))
    if uncounted <= 0:
        return None
    context = Workload(target, drafts=(draft,)).short_context or target.context_length
    return max(_UNCOUNTED_BYTES // (_VALUE_BYTES * uncounted), context)


def _count_cached_values(layer: Any, devices: int) -> int:
    """Count the values that one token takes in a layer's cache on each device."""
    if rank := getattr(layer, "kv_lora_rank", None):
        return int(rank + layer.qk_rope_head_dim)
    _, kv_heads, dim = attention_sizes(layer)
    return 2 * max(1, kv_heads // devices) * dim


def _chain_options(draft: Traits, depth: int) -> dict[str, str]:
    """Return the options that ask for a chain of `depth` tokens, without their prefix `--speculative-`."""
    if draft.family == "dspark":
        return {"dspark-block-size": str(depth)}  # Unlike its count of draft tokens, this leaves out the anchor.
    options = {} if draft.parallel else {"num-steps": str(depth), "eagle-topk": "1"}
    options["num-draft-tokens"] = str(depth + 1)
    window = getattr(draft.config, "sliding_window", None)
    if draft.family == "eagle3" and window:  # It reads none from the config, and leaves out the token itself.
        options["draft-window-size"] = str(window - 1)
    return options


def _fetch_info(client: Client) -> dict[str, Any]:
    for path in ("/server_info", "/get_server_info"):  # The second is the older name.
        with suppress(UserError):
            return client.json(path)
    return {}


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
    position = 2
    families: ClassVar = {
        "eagle3": Family(
            "EAGLE3",
            refuses=(_refuse_eagle3_options, rules.refuse_qwen3_layer),
            shared_tables=(EMBEDDING,),
            misreads=_reads_other_taps,
        ),
        "dflash": Family(
            "DFLASH", refuses=(_refuse_tap_zero,), ignores=(rules.ignore_reduced,), shared_tables=(EMBEDDING,)
        ),
        "dflash2": Family(
            "DFLASH",  # Its config tells it from DFlash.
            refuses=(_refuse_tap_zero, rules.refuse_from_anchor),
            ignores=(rules.ignore_reduced,),
            shared_tables=(EMBEDDING, HEAD),
        ),
        "dspark": Family(
            "DSPARK",
            refuses=(rules.refuse_reduced, _refuse_tap_zero, rules.refuse_no_markov_head, _refuse_unscaled_mask),
            shared_tables=TABLES,
            misreads=_is_unscaled,
        ),
        "lm": Family(
            "STANDALONE", refuses=(rules.refuse_other_vocab_size,), ignores=(rules.ignore_reduced, _ignore_first_token)
        ),
        "mtp": Family("NEXTN"),
    }
    grows_trees = True

    tool_choice = None
    program = "sglang"
    parts = ("../lib/python*/*-packages/sglang*.dist-info/RECORD",)
    model_flag = "--model-path"
    own_flags = (
        *("--model", "--model-path", "--speculative-algorithm", "--speculative-draft-model-path"),
        *("--speculative-num-steps", "--speculative-eagle-topk", "--speculative-num-draft-tokens"),
        *("--speculative-draft-model-quantization", "--speculative-ngram-max-bfs-breadth"),
    )
    devices_flags = ("--tp-size", "--tensor-parallel-size", "--tp")
    slots_flag = "--max-running-requests"
    names_caches = True
    owner = "sglang"
    dtypes = (None, "fp8")

    def tapped_targets(self, draft: Traits) -> Taps:
        opened = (*rules.OPEN_TARGETS, "phi3", "deepseek_v3", "glm_moe_dsa")
        closed = (
            *rules.CLOSED_TARGETS,
            *("cohere", "granite", "mixtral", "glm4", "phi", "gemma", "smollm3", "granitemoehybrid"),
            *("llava", "mistral3", "qwen2_vl"),
        )
        # Parallel drafts get their taps through another hook, and these targets have only one of the two.
        only_serial = ("qwen2", "qwen2_moe", "gemma3_text", "gemma3", "qwen2_5_vl")
        only_parallel = ("nemotron_h", "lfm2")
        if draft.parallel:
            return Taps(opened + only_parallel, closed + only_serial)
        return Taps(opened + only_serial, closed + only_parallel)

    def shared_tables(self, draft: Traits, target: Pretrained) -> tuple[str, ...]:
        if gets_scaled_embeddings(draft, target):
            return HEAD, MASK  # An export's embedding is the very one that SGLang gives it.
        return super().shared_tables(draft, target)

    def samples_drafts(self, draft: Traits) -> bool:
        return not draft.standalone and not draft.parallel

    def serves_adapters(self, draft: Traits) -> bool:
        return not draft.standalone

    def verifies_blocks(self, draft: Traits) -> bool:
        return not draft.standalone

    def entry_words(self, program: list[str], model: str) -> list[str]:
        if is_python(program):
            program = [*program, "-m", "sglang.launch_server"]
        elif Path(program[-1]).name == "sglang":
            program = [*program, "serve"]
        return super().entry_words(program, model)

    def draft_flags(self, launch: Launch, speculation: Speculation) -> list[str]:
        switches = []
        if draft := launch.draft:
            options = {"algorithm": str(self.method(draft)), "draft-model-path": launch.place}
            options |= _chain_options(draft, speculation.depth)
            options["draft-model-quantization"] = speculation.dtype or "unquant"  # Or it takes --quantization.
            if speculation.samples and self.samples_drafts(draft):
                switches.append("use-rejection-sampling")
            if speculation.verifies_blocks and self.verifies_blocks(draft):
                switches.append("use-block-verification")
        else:  # A chain with its anchor, and not a tree.
            width = str(speculation.depth + 1)
            options = {"algorithm": "NGRAM", "ngram-max-bfs-breadth": "1", "num-draft-tokens": width}
        if speculation.schedule:  # With one candidate per batch size, its adaptation has nothing to choose.
            steps = {str(first): {"candidate_steps": [depth]} for first, _, depth in speculation.schedule}
            path = launch.folder / f"depths-{digest(steps)[:8]}.json"
            write_json(path, steps, is_model=True)
            options["adaptive-config"] = str(path)
            switches.append("adaptive")
        words = [word for name, value in options.items() for word in (f"--speculative-{name}", value)]
        return words + [f"--speculative-{switch}" for switch in switches]

    def adapter_flags(self, launch: Launch) -> list[str]:
        return ["--lora-paths", *launch.workload.named_adapters, "--enable-lora"]

    def limit_flags(self, workload: Workload) -> Flags:
        flags: Flags = {}
        limits = (_pool_limit(draft, workload.target, workload.devices) for draft in workload.drafts)
        if limit := min(filter(None, limits), default=None):
            flags["--max-total-tokens",] = [str(max(limit, workload.concurrency * workload.longest))]
        if workload.short_context:
            flags["--context-length",] = [str(workload.short_context)]  # Or it refuses to start.
        return flags

    def timing_flags(self, workload: Workload) -> Flags:
        flags = workload.hub_flags() | {("--dtype",): ["bfloat16"]}  # Or an fp32 draft would run in fp16.
        if workload.concurrency > _SPECULATIVE_SLOTS:
            flags["--max-running-requests",] = [str(workload.concurrency)]
        return flags

    def devices(self, arguments: Any) -> int:
        """Return the size of one attention group, of which data parallel attention makes several."""
        is_grouped = "--enable-dp-attention" in split_words(arguments, "serve.args")
        groups = read_size(arguments, ("--dp-size", "--data-parallel-size", "--dp")) if is_grouped else 1
        return max(1, super().devices(arguments) // groups)

    def sampling_options(self, draft: Traits) -> list[dict[str, Any]]:
        options = []
        change = {}
        if self.samples_drafts(draft):
            change = {"samples": True}
            options.append(change)
        if self.verifies_blocks(draft):
            options.append(change | {"verifies_blocks": True})
        return options

    def schedules(self, draft: Traits) -> bool:
        return not draft.standalone and not draft.parallel

    def card_program(self) -> list[str]:
        return ["python"]

    def card_flags(self, deployment: Deployment) -> list[str]:
        # Its GPU kernels take no fp32. Without --dtype, it would run an fp32 draft in fp16 beside a bf16 target.
        dtype = "bfloat16" if deployment.dtype == "float32" else deployment.dtype
        return replace(deployment, dtype=dtype).model_flags()

    def needed_version(self, draft: Traits) -> str:
        return "The commands are for SGLang 1.0.1, whose parser takes them. They have not run on a GPU."

    def notes(self, deployment: Deployment) -> Iterator[str]:
        yield from super().notes(deployment)
        if _pool_limit(deployment.draft, deployment.target):
            yield (
                "SGLang reserves too little memory for this draft's cache, so --max-total-tokens limits its pool. "
                "To raise that limit, or if the server runs out of memory, lower --mem-fraction-static."
            )

    def generate(self, client: Client, request: EngineRequest) -> tuple[list[int], Counters]:
        # A seed would send the baseline to a slower sampler, and be dropped by the server that speculates.
        settings = self.sampling_fields(request.sampling) | {"max_new_tokens": request.max_new_tokens, **request.fields}
        adapter = {"lora_path": settings.pop("lora_path")} if "lora_path" in settings else {}
        body = adapter | {
            "input_ids": request.prompt,
            "sampling_params": settings,
            "cache_salt": request.cache_name or uuid.uuid4().hex,
        }
        reply = client.json("/generate", body)
        return reply["output_ids"], Counters(
            steps=read_count(reply["meta_info"], "spec_verify_ct"),
            proposed=read_count(reply["meta_info"], "spec_num_proposed_drafts"),
            accepted=read_count(reply["meta_info"], "spec_num_correct_drafts"),
        )

    def terms_fields(self, client: Client, terms: Terms) -> dict[str, Any]:
        fields = {"lora_path": terms.adapter, "stop": list(terms.stop)}
        if terms.grammar:
            fields[_GRAMMAR_FIELDS[terms.grammar.kind]] = terms.grammar.text
        return {name: value for name, value in fields.items() if value}

    def forget_replies(self, client: Client) -> None:
        if _fetch_info(client).get("speculative_algorithm") == "NGRAM":  # Its lookup searches all that it has served.
            client.text("/flush_cache?timeout=10", {})

    def lifetime_counters(self, client: Client) -> Counters:
        totals = fetch_metrics(client, "sglang")
        steps = totals.get("spec_verify_calls", 0)
        in_rounds = totals.get("generation_tokens", 0) - totals.get("num_requests", 0)  # Prefills give the others.
        depth = max(0, read_count(_fetch_info(client), "speculative_num_draft_tokens") - 1)  # Less the anchor.
        return Counters(steps=steps, proposed=steps * depth, accepted=in_rounds - steps if steps else 0)

    def swaps(self, draft: Traits, *, same_vocabulary: bool) -> bool:
        """As it starts, SGLang copies the map of a vocabulary, and some of a block drafter's weights."""
        return draft.family == "eagle3" and same_vocabulary

    def swap(self, client: Client, folder: Path) -> None:
        """Send the tensors. Its route that loads a folder would put that into the target too."""
        info = _fetch_info(client)
        ranks = (read_count(info, "tp_size") or 1) * (read_count(info, "pp_size") or 1)
        tensors = stored_tensors(Pretrained(str(folder)))
        own = [(name, tensor) for name, tensor in tensors if not name.startswith((EMBEDDING, "d2t", "t2d"))]
        blob = base64.b64encode(pickle.dumps(own)).decode()
        with ExitStack() as undo:
            undo.callback(client.text, "/continue_generation", {})
            client.text("/pause_generation", {"mode": "retract"})
            client.text("/begin_weight_update", {"selector": "draft"})
            undo.callback(client.text, "/end_weight_update", {})
            client.text(
                "/update_weights_from_tensor", {"selector": "draft", "serialized_named_tensors": [blob] * ranks}
            )

    def slots(self, client: Client) -> float:
        """Return the slots that its schedulers have, which memory can hold below the number that was asked for."""
        info = _fetch_info(client)
        schedulers = info.get("internal_states") or ()
        actual = sum(read_count(each, "effective_max_running_requests_per_dp") for each in schedulers)
        is_plain = info and not info.get("speculative_algorithm")
        asked = info.get("max_running_requests") or (math.inf if is_plain else _SPECULATIVE_SLOTS)
        return min(actual or asked, info.get("max_running_requests_cap") or math.inf)


ENGINE = Sglang()
