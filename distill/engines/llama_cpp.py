"""Describes llama.cpp: what it serves, its command, and its counters."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import Qwen3Config

from distill import Prompt, Sampling
from distill.drafters import Traits, decoder_settings
from distill.engines.base import CLOSED_TARGETS, OPEN_TARGETS, Deployment, Engine
from distill.engines.launcher import Flags, Launcher, Speculation, Workload
from distill.engines.server import Counters, Server, Wave, count_in
from distill.formats.gguf_models import GGUF_MODELS, has_gguf_rope
from distill.targets import Pretrained

_LEAST_CONTEXT = 8192  # The measured command goes on the card, where it has to serve longer texts than the test's.


class LlamaCppServer(Server):
    owner = "llamacpp"
    slots_flag = "-np"

    @classmethod
    def sampling_fields(cls, sampling: Sampling) -> dict[str, Any]:
        """Name the samplers, since by default the temperature comes after top-p. Those left out do not run."""
        samplers = {"samplers": ["temperature", "top_k", "top_p"], "mirostat": 0, "dynatemp_range": 0}
        return asdict(sampling) | samplers | {"min_p": 0, "repeat_penalty": 1}

    def generate(self, prompt: Prompt, seed: int) -> tuple[list[int], Counters]:
        body = {"prompt": prompt, "n_predict": self.max_new_tokens, "seed": seed, "return_tokens": True}
        body["cache_prompt"] = self.cache_name is not None
        reply = self.client.json("/completion", body | self.sampling_fields(self.sampling))
        timings = reply["timings"]
        return reply["tokens"], Counters(0, count_in(timings, "draft_n"), count_in(timings, "draft_n_accepted"))

    def slots(self) -> float:
        return self.client.json("/props").get("total_slots") or math.inf

    def depth(self, alone: Sequence[Wave]) -> int:
        """Infer the depth that best explains the tokens drafted, since llama.cpp never drafts past a reply's limit."""

        def drafted(depth: int, wave: Wave) -> float:
            pace = (wave.tokens - 1) / max(1, wave.rounds)
            return sum(min(depth, self.max_new_tokens - 2 - number * pace) for number in range(wave.rounds))

        least = super().depth(alone)
        candidates = range(max(1, least - 1), 2 * least + 1)
        return min(candidates, key=lambda d: abs(sum(drafted(d, wave) - wave.counters.proposed for wave in alone)))

    def totals(self) -> dict[str, int]:
        return self._metrics("llamacpp") if self.client.json("/props").get("endpoint_metrics") else {}

    def counters(self, before: dict[str, int], replies: Counters, tokens: int) -> Counters:
        """Add the steps from the totals that newer builds keep, unless other requests have moved those totals too."""
        after = self.totals()
        names = "spec_decode_num_drafts", "spec_decode_num_draft_tokens"
        steps, proposed = (after.get(name, 0) - before.get(name, 0) for name in names)
        return replies._replace(steps=steps if proposed == replies.proposed else 0)


class LlamaCppLauncher(Launcher):
    program = "llama-server"
    model_flag = "-m"
    parts = "lib*.so*", "../lib/libggml*", "../lib/libllama*"
    own_flags = (
        *("-m", "--model", "-md", "--model-draft", "--spec-draft-model", "-hfd", "--spec-draft-hf", "--spec-default"),
        *("--spec-type", "--spec-draft-n-max", "--spec-draft-p-min"),
    )
    dtypes = ("q8_0", "bf16", "q4_0")
    cuts_chains = True
    adds_lookup = True

    def usual_flags(self, workload: Workload) -> Flags:
        flags: Flags = {("--metrics",): [], ("--parallel", "-np"): [str(workload.concurrency)]}
        # With a cache per slot, it splits a batch whose requests verify different numbers of tokens.
        flags["--kv-unified", "-kvu", "--no-kv-unified", "-no-kvu"] = []
        # All slots share the context. Left unset, it shrinks to fit a GPU, and the more so beside a draft.
        least = min(_LEAST_CONTEXT, workload.target.context_length)
        flags["--ctx-size", "-c"] = [str(max(least, workload.concurrency * workload.longest))]
        return flags

    def draft_flags(self, draft: Traits | None, place: str, speculation: Speculation, folder: Path) -> list[str]:
        depth = speculation.depth
        match = speculation.lookup
        kinds = ["ngram-simple"] * bool(match) + ([str(LlamaCpp().method(draft))] if draft else [])
        flags = [*(["-md", place] if draft else []), "--spec-type", ",".join(kinds)]
        if draft:
            flags += ["--spec-draft-n-max", str(depth), "--spec-draft-p-min", f"{speculation.min_confidence:g}"]
        if match:  # It drops a proposal that is shorter than the match.
            flags += ["--spec-ngram-simple-size-n", str(match), "--spec-ngram-simple-size-m", str(max(depth, match))]
        return flags + ["--spec-draft-sampling", "probabilistic"] * speculation.samples

    def sampling_options(self, draft: Traits) -> list[dict[str, Any]]:
        return [{"samples": True}]  # It has no effect on some families, which the timing then shows.


class LlamaCpp(Engine):
    name = "llama.cpp"
    title = "llama.cpp"
    position = 3
    formats = ("gguf",)
    server = LlamaCppServer
    launcher = LlamaCppLauncher()

    def tapped_targets(self, draft: Traits) -> tuple[tuple[str, ...], tuple[str, ...]]:
        closed = ("qwen2", "qwen2_moe", "gemma", "gemma3_text", "phi", "phi3", "smollm3", "cohere", "glm4", "olmo3")
        opened = "mixtral", "granite", "granitemoehybrid", "nemotron_h", "lfm2"
        return OPEN_TARGETS + opened, (*CLOSED_TARGETS, *closed, "deepseek_v3", "glm_moe_dsa")

    def warnings(self, draft: Traits, target: Pretrained) -> Iterator[str]:
        yield from super().warnings(draft, target)
        decoder = draft.config or Qwen3Config(**decoder_settings(target.config))
        is_written = draft.native or (decoder.model_type in GGUF_MODELS and has_gguf_rope(decoder))
        if not is_written or "converter" in draft.engine_options(self.name, 1):
            yield "train.export writes no GGUF of this draft's architecture or RoPE. Use llama.cpp's converter."

    def needed_version(self, draft: Traits) -> str:
        if draft.standalone:
            return "It needs build b9222 or later."
        return "It needs a build from commit f5e6915 or later. Build b9222, which conda-forge has, cannot load it."

    def instructions(self, deployment: Deployment) -> tuple[str, str]:
        """Return the export or the download that gives the GGUF files, followed by the server's command."""
        place = deployment.place
        model = deployment.target
        commands = []
        files = Path(place)
        has_target = (deployment.folder / "target.gguf").exists()
        if flag := deployment.draft.engine_options(self.name, deployment.depth).get("converter"):
            files = Path()
            has_target = False
            commands.append(["python", "convert_hf_to_gguf.py", place, flag, "--outfile", "draft.gguf"])
        elif deployment.format == "native":
            files = Path("export/gguf")
            is_plain = not model.is_quantised and model.whole_config is model.config
            has_target = is_plain and model.config.model_type in GGUF_MODELS and has_gguf_rope(model.config)
            commands.append(deployment.export_command("gguf"))
        elif not files.is_absolute():
            files = Path(files.name)
            has_target = False
            commands.append(["hf", "download", place, "--local-dir", str(files)])
        target = str(files / "target.gguf") if has_target else "YOUR_TARGET.gguf"
        draft = str(files / "draft.gguf")
        commands.append(self.command(deployment.draft, target, draft, deployment.depth, deployment.tuned))
        return "bash", "\n".join(map(shlex.join, commands))

    def command(
        self, draft: Traits, target_file: str, draft_file: str, depth: int, tuned: Speculation | None = None
    ) -> list[str]:
        """Return the server's command. It names the port, since the default differs between builds."""
        chain = self.launcher.draft_flags(draft, draft_file, tuned or Speculation(depth), Path())
        return ["llama-server", "-m", target_file, *chain, "--metrics", "--port", "8080"]
