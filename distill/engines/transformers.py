"""Writes the code that loads a draft for transformers' own assisted generation."""

from distill.engines.base import Deployment, Engine

_STANDALONE = """\
draft = AutoModelForCausalLM.from_pretrained({draft!r}).to(target.device)
draft.generation_config.update(num_assistant_tokens={depth}, assistant_confidence_threshold=0)
options = {{"assistant_model": draft}}"""


class Transformers(Engine):
    name = "transformers"
    title = "transformers"
    position = 4

    def instructions(self, deployment: Deployment) -> tuple[str, str]:
        """Return Python that ends with the `options` to pass to `target.generate`."""
        target = deployment.target
        depth = deployment.depth
        own = deployment.draft.engine_options(self.name, depth)
        classes = ", ".join(filter(None, ("AutoModelForCausalLM", own.get("class"))))
        revision = f", revision={target.revision!r}" if target.revision else ""
        options = revision + ", trust_remote_code=True" * target.trust_remote_code + f", dtype={deployment.dtype!r}"
        load = f"target = AutoModelForCausalLM.from_pretrained({target.name!r}{options})"
        use = own.get("code", _STANDALONE).format(draft=deployment.place, depth=depth, width=depth + 1)
        return "python", f"from transformers import {classes}\n\n{load}\n{use}\n# target.generate(**inputs, **options)"
