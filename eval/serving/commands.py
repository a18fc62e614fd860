"""The command that serves a draft in each engine, as a chain of the given depth."""

import json

from distill.pretrained import Pretrained

_DFLASH = """\
names = {{"^fc": "encoder.fc", "^hidden_norm": "encoder.output_norm_enc"}}
draft = MuseGlimmerAssistantModel.from_pretrained({draft!r}, key_mapping=names, block_size={width}).to(target.device)
options = {{"assistant_model": draft, "speculation_type": "dflash"}}"""
_LM = """\
draft = AutoModelForCausalLM.from_pretrained({draft!r}).to(target.device)
draft.generation_config.update(num_assistant_tokens={depth}, assistant_confidence_threshold=0)
options = {{"assistant_model": draft}}"""


def vllm(family: str, target: Pretrained, draft: str, depth: int, dtype: str) -> list[str]:
    settings = {"method": "draft_model" if family == "lm" else family, "model": draft, "num_speculative_tokens": depth}
    return ["vllm", "serve", target.name, *_options(target, dtype), "--speculative-config", json.dumps(settings)]


def sglang(family: str, target: Pretrained, draft: str, depth: int, dtype: str) -> list[str]:
    flags = {"algorithm": "STANDALONE" if family == "lm" else family.upper(), "draft-model-path": draft}
    if family in ("lm", "eagle3"):
        flags |= {"num-steps": str(depth), "eagle-topk": "1"}
    # Its draft tokens count the anchor, and DSpark's block size does not.
    flags |= {"dspark-block-size": str(depth)} if family == "dspark" else {"num-draft-tokens": str(depth + 1)}
    words = (word for flag, value in flags.items() for word in (f"--speculative-{flag}", value))
    return ["python", "-m", "sglang.launch_server", "--model-path", target.name, *_options(target, dtype), *words]


def llama_cpp(family: str, target: str, draft: str, depth: int) -> list[str]:
    kind = "draft-simple" if family == "lm" else f"draft-{family}"
    chain = ["--spec-draft-n-max", str(depth), "--spec-draft-p-min", "0"]
    # Its default port differs between builds.
    return ["llama-server", "-m", target, "-md", draft, "--spec-type", kind, *chain, "--metrics", "--port", "8080"]


def transformers(family: str, target: Pretrained, draft: str, depth: int, dtype: str) -> str:
    """Python, which ends with the `options` to pass to `target.generate`."""
    classes = "AutoModelForCausalLM" + ", MuseGlimmerAssistantModel" * (family == "dflash")
    revision = f", revision={target.revision!r}" if target.revision else ""
    trust = ", trust_remote_code=True" * target.trust_remote_code
    load = f"target = AutoModelForCausalLM.from_pretrained({target.name!r}{revision}{trust}, dtype={dtype!r})"
    use = (_LM if family == "lm" else _DFLASH).format(draft=draft, depth=depth, width=depth + 1)
    return f"from transformers import {classes}\n\n{load}\n{use}\n# target.generate(**inputs, **options)"


def _options(target: Pretrained, dtype: str) -> list[str]:
    """Left to choose, SGLang would run an fp32 draft in fp16 beside a bf16 target."""
    revision = ["--revision", target.revision] if target.revision else []
    return ["--dtype", dtype, *revision, *["--trust-remote-code"] * target.trust_remote_code]
