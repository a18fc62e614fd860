"""Describes llama.cpp: what it serves, its command, and its counters."""

import functools
import json
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from transformers import Qwen3Config

from distill import Sampling, require
from distill.drafters import Traits
from distill.drafters.layers import decoder_settings
from distill.engines import rules
from distill.engines.base import Engine
from distill.engines.client import Client
from distill.engines.launch import EXPORT_FOLDER, Deployment, Flags, Instructions, Launch, Speculation, Workload
from distill.engines.rules import Family, Taps
from distill.engines.waves import Counters, EngineRequest, Totals, Wave, fetch_metrics, read_count
from distill.formats import FLAT
from distill.formats.gguf_models import adapter_file, is_writable
from distill.marks import Terms
from distill.targets import Pretrained

_LEAST_CONTEXT = 8192  # The measured command goes on the card, where it has to serve longer texts than the test's.


def _refuse_eagle3_options(draft: Traits, target: Pretrained) -> Iterator[str]:
    if draft.layout.fc_norm:
        yield "fc_norm; train a new draft with drafter.fc_norm=false"
    if draft.layout.norm_output:
        yield "norm_output, which it would skip; train a new draft with drafter.norm_output=false"
    if len(draft.layout.taps) != 3:
        yield "EAGLE-3 with other than three taps"


def _refuse_many_candidates(draft: Traits, target: Pretrained) -> Iterator[str]:
    """llama.cpp returns a slot's candidates and all their pairs' scores in one row of the hidden size."""
    top_k = draft.layout.sizes.selector_top_k
    size = target.config.hidden_size
    widest = max((k for k in range(1, top_k + 1) if k * (k + 1) <= size), default=1)
    if widest < top_k:
        yield f"{top_k} candidates at a hidden size of {size}; set drafter.selector_top_k={widest}"


def _ignore_window(draft: Traits, depth: int) -> Iterator[str]:
    if getattr(draft.config, "sliding_window", None):
        yield "the draft's sliding window"


def _ignore_mixed_causality(draft: Traits, depth: int) -> Iterator[str]:
    """llama.cpp has one switch for all layers."""
    causal = rules.causal_layers(draft)
    if any(causal) and not all(causal):
        yield "that layers of the block are causal"


def _needs_converter(draft: Any) -> bool:
    """Return whether a draft is a native head that only llama.cpp's own converter writes."""
    return draft.native and not draft.has_gguf


@functools.lru_cache(maxsize=8)
def _adapter_ids(client: Client) -> dict[str, int]:
    """Return the ids of a server's adapters, by the names of their files."""
    return {Path(each["path"]).name: each["id"] for each in json.loads(client.text("/lora-adapters"))}


_BLOCK_IGNORES = (rules.ignore_depths_past_block, _ignore_mixed_causality)


class LlamaCpp(Engine):
    name = "llama.cpp"
    title = "llama.cpp"
    position = 3
    formats = ("gguf",)
    families: ClassVar = {
        "eagle3": Family(
            "draft-eagle3", refuses=(_refuse_eagle3_options, rules.refuse_qwen3_layer), ignores=(_ignore_window,)
        ),
        "dflash": Family("draft-dflash", ignores=_BLOCK_IGNORES),
        "dflash2": Family(
            "draft-dflash2", refuses=(rules.refuse_from_anchor, _refuse_many_candidates), ignores=_BLOCK_IGNORES
        ),
        "dspark": Family("draft-dspark", refuses=(rules.refuse_no_markov_head,), ignores=_BLOCK_IGNORES),
        "lm": Family("draft-simple", ignores=(rules.ignore_reduced,)),
        "mtp": Family("draft-mtp"),
    }

    tool_choice = None
    program = "llama-server"
    parts = ("lib*.so*", "../lib/libggml*", "../lib/libllama*")
    model_flag = "-m"
    own_flags = (
        *("-m", "--model", "-md", "--model-draft", "--spec-draft-model", "-hfd", "--spec-draft-hf", "--spec-default"),
        *("--spec-type", "--spec-draft-n-max", "--spec-draft-p-min"),
    )
    slots_flag = "-np"
    owner = "llamacpp"
    dtypes = ("q8_0", "bf16", "q4_0")
    cuts_chains = True
    adds_lookup = True

    def tapped_targets(self, draft: Traits) -> Taps:
        closed = ("qwen2", "qwen2_moe", "gemma", "gemma3_text", "phi", "phi3", "smollm3", "cohere", "glm4", "olmo3")
        return Taps(
            open=(*rules.OPEN_TARGETS, "mixtral", "granite", "granitemoehybrid", "nemotron_h", "lfm2"),
            closed=(*rules.CLOSED_TARGETS, *closed, "deepseek_v3", "glm_moe_dsa"),
        )

    def serves_adapters(self, draft: Traits) -> bool:
        return True

    def adapter_flags(self, launch: Launch) -> list[str]:
        # At a scale of 0, an adapter applies only to the requests that ask for it.
        return ["--lora-scaled", ",".join(f"{path}:0" for path in launch.adapter_files)]

    def notes(self, deployment: Deployment) -> Iterator[str]:
        yield from super().notes(deployment)
        if names := list(deployment.target.adapters):
            ids = ", ".join(f"{number} for {name}" for number, name in enumerate(names))
            yield f'A request chooses its adapter with "lora": [{{"id": N, "scale": 1}}], where N is {ids}.'

    def warnings(self, draft: Traits, target: Pretrained) -> Iterator[str]:
        yield from super().warnings(draft, target)
        decoder = draft.config or Qwen3Config(**decoder_settings(target.config))
        if _needs_converter(draft) or not (draft.native or is_writable(decoder)):
            yield "`draftsmith export` writes no GGUF of this draft's architecture or RoPE. Use llama.cpp's converter."

    def draft_flags(self, launch: Launch, speculation: Speculation) -> list[str]:
        depth = speculation.depth
        match = speculation.lookup
        kinds = ["ngram-simple"] if match else []
        if launch.draft:
            kinds.append(str(self.method(launch.draft)))
            flags = ["-md", launch.place, "--spec-type", ",".join(kinds)]
            flags += ["--spec-draft-n-max", str(depth), "--spec-draft-p-min", f"{speculation.min_confidence:g}"]
        else:
            flags = ["--spec-type", ",".join(kinds)]
        if match:  # It drops a proposal that is shorter than the match.
            flags += ["--spec-ngram-simple-size-n", str(match), "--spec-ngram-simple-size-m", str(max(depth, match))]
        if speculation.samples:
            flags += ["--spec-draft-sampling", "probabilistic"]
        return flags

    def timing_flags(self, workload: Workload) -> Flags:
        least = min(_LEAST_CONTEXT, workload.target.context_length)
        return {
            ("--metrics",): [],
            ("--parallel", "-np"): [str(workload.concurrency)],
            # With a cache per slot, it splits a batch whose requests verify different numbers of tokens.
            ("--kv-unified", "-kvu", "--no-kv-unified", "-no-kvu"): [],
            # All slots share the context. Left unset, it shrinks to fit a GPU, and the more so beside a draft.
            ("--ctx-size", "-c"): [str(max(least, workload.concurrency * workload.longest))],
        }

    def sampling_options(self, draft: Traits) -> list[dict[str, Any]]:
        return [{"samples": True}]  # It has no effect on some families, which the timing then shows.

    def instructions(self, deployment: Deployment) -> Instructions:
        """Return the export, conversion or download that gives the GGUF files, followed by the server's command."""
        target = deployment.target
        commands = []
        export = None
        files = Path(deployment.place)
        has_target = False
        if _needs_converter(deployment.draft):
            files = Path()
            commands.append(["python", "convert_hf_to_gguf.py", deployment.place, "--mtp", "--outfile", "draft.gguf"])
        elif deployment.format == FLAT:
            export = "gguf"
            files = Path(EXPORT_FOLDER, export)
            has_target = not target.is_quantised and target.whole_config is target.config and is_writable(target.config)
        elif files.is_absolute():
            has_target = (deployment.folder / "target.gguf").exists()
        else:
            files = Path(files.name)
            commands.append(["hf", "download", deployment.place, "--local-dir", str(files)])
        launch = Launch(
            program=[self.program],
            model=str(files / "target.gguf") if has_target else "YOUR_TARGET.gguf",
            workload=deployment.workload,
            speculation=deployment.tuned or Speculation(deployment.depth),
            draft=deployment.draft,
            place=str(files / "draft.gguf"),
            adapter_files=[
                str(files / adapter_file(name)) if has_target else f"YOUR_{name}.gguf" for name in target.adapters
            ],
        )
        commands.append([*self.command(launch), "--metrics", "--port", "8080"])  # The usual port differs by build.
        return Instructions("\n".join(map(shlex.join, commands)), export=export)

    def needed_version(self, draft: Traits) -> str:
        if draft.standalone:
            return "It needs build b9222 or later."
        return "It needs a build from commit f5e6915 or later. Build b9222, which conda-forge has, cannot load it."

    def generate(self, client: Client, request: EngineRequest) -> tuple[list[int], Counters]:
        body = {
            "prompt": request.prompt,
            "n_predict": request.max_new_tokens,
            "seed": request.seed,
            "return_tokens": True,
            "cache_prompt": request.cache_name is not None,
            **request.fields,
        }
        # Greedy traffic meets the server's default top-k first, and so pays for no softmax over the whole vocabulary.
        greedy = {"samplers": ["top_k"], "top_k": 1} if request.sampling.greedy else {}
        reply = client.json("/completion", body | self.sampling_fields(request.sampling) | greedy)
        timings = reply["timings"]
        counters = Counters(proposed=read_count(timings, "draft_n"), accepted=read_count(timings, "draft_n_accepted"))
        return reply["tokens"], counters

    def sampling_fields(self, sampling: Sampling) -> dict[str, Any]:
        """Name the samplers, since by default the temperature comes after top-p. Those left out do not run."""
        samplers = {"samplers": ["temperature", "top_k", "top_p"], "mirostat": 0, "dynatemp_range": 0}
        return asdict(sampling) | samplers | {"min_p": 0, "repeat_penalty": 1}

    def terms_fields(self, client: Client, terms: Terms) -> dict[str, Any]:
        fields: dict[str, Any] = {"stop": list(terms.stop)} if terms.stop else {}
        if terms.grammar:
            kind, text = terms.grammar
            require(kind != "regex", "llama.cpp takes no regex, which some requests have. Set data.constraints=false.")
            fields |= {"json_schema": json.loads(text)} if kind == "json" else {"grammar": text}
        if terms.adapter:
            name = adapter_file(terms.adapter).name
            require(name in _adapter_ids(client), f"{client.root} has no adapter in a file named {name}.")
            fields["lora"] = [{"id": _adapter_ids(client)[name], "scale": 1}]
        return fields

    def totals(self, client: Client) -> Totals:
        return fetch_metrics(client, "llamacpp") if client.json("/props").get("endpoint_metrics") else {}

    def counters(self, client: Client, before: Totals, replies: Counters, tokens: int) -> Counters:
        """Add the steps from the totals that newer builds keep, unless other requests have moved those totals too."""
        moved = {name: value - before.get(name, 0) for name, value in self.totals(client).items()}
        is_quiet = moved.get("spec_decode_num_draft_tokens", 0) == replies.proposed
        return replies._replace(steps=moved.get("spec_decode_num_drafts", 0) if is_quiet else 0)

    def slots(self, client: Client) -> float:
        return client.json("/props").get("total_slots") or math.inf

    def infer_depth(self, alone: Sequence[Wave], max_new_tokens: int) -> int:
        """Infer the depth that best explains the tokens drafted, since llama.cpp never drafts past a reply's limit."""

        def expected_proposals(depth: int, wave: Wave) -> float:
            pace = (wave.tokens - 1) / max(1, wave.rounds)
            return sum(min(depth, max_new_tokens - 2 - number * pace) for number in range(wave.rounds))

        def error(depth: int) -> float:
            return abs(sum(expected_proposals(depth, wave) - wave.counters.proposed for wave in alone))

        least = super().infer_depth(alone, max_new_tokens)
        return min(range(max(1, least - 1), 2 * least + 1), key=error)


ENGINE = LlamaCpp()
