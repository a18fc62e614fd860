"""Keeps the import paths and names of earlier releases working. Nothing else in the source uses them.

When a public name moves or changes, add it to a table here. When its arguments change, give the new function a new
name, and forward the old name to an adapter in `draftsmith.legacy`.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pkgutil import resolve_name
from types import ModuleType
from typing import Any


def _same(module: str, *names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names}


def _legacy(*names: str) -> dict[str, str]:
    return _same("draftsmith.legacy", *names)


# A released module, and the module that it is now. One with no successor gets its names from NAMES alone.
MODULES: dict[str, str | None] = {
    **{f"conf.{name}": f"distill.job.{name}" for name in ("ranks", "signals")},
    **{f"distill.{name}": f"distill.targets.{name}" for name in ("generation", "head", "pretrained", "target")},
    **{f"distill.{name}": f"distill.drafters.{name}" for name in ("checkpoint", "proposal", "vocab")},
    "distill.optim": "train.optim",
    "distill.repetition": "distill.text",
    "distill.objectives.auto": "distill.objectives.mix",
    **dict.fromkeys(("distill.drafters.inherit", "distill.drafters.lora"), "distill.drafters.layers"),
    **dict.fromkeys(("eval.report.page", "eval.report.terminal"), "eval.report.display"),
    **dict.fromkeys(("train.tracker", "train.wandb_run"), "train.tracking"),
    "distill.drafters.fields": "distill.drafters.checkpoint",
    "distill.drafters.growth": "distill.drafters.proposal",
    **dict.fromkeys(("eval.report.outputs", "eval.report.slices"), "eval.report.figures"),
    "eval.report.plan": "eval.report.words",
    "eval.report.counts": "eval.stats",
    "train.preview": "train.prepare",
    "distill.runtime.sharding": "distill.targets.sharding",
    "distill.drafters.block_config": "distill.drafters.block.config",
    "distill.drafters.block_recipes": "distill.drafters.block.recipe",
    "distill.drafters.eagle3_config": "distill.drafters.eagle3.config",
    "eval.budget": "train.forecast",
    "eval.client": "distill.engines.client",
    "eval.predict": "train.predict",
    "eval.serving.servers": "distill.engines.server",
    "eval.serving.waves": "distill.engines.server",
    "train.cli": "draftsmith.cli",
    **{f"train.{n}": f"train.data.{n}" for n in ("corpus", "features", "feed", "replies", "server", "store")},
    **{f"train.{name}": f"train.state.{name}" for name in ("resume", "snapshot")},
    "train.sealed": "distill.files",
    "train.formats.card": "eval.report.card",
    **{f"train.formats.gguf_{name}": f"distill.formats.gguf_{name}" for name in ("file", "models", "tokenizer")},
    **dict.fromkeys(("train.formats.native", "train.formats.speculators"), "distill.formats.layouts"),
    **dict.fromkeys(("distill.drafters.saved", "eval.serving", "eval.serving.commands", "eval.serving.limits")),
    "train.formats": None,
}

# By today's module: each released name that it no longer defines, and where that is now.
NAMES: dict[str, dict[str, str]] = {
    "conf.runs": _same("distill.job.folder", "SETTINGS_FILE", "require_same_weights")
    | _legacy("open_measurement", "open_run", "record_settings", "require_same_settings"),
    "distill.batch": _same("distill.documents", "Prompt", "shared_length"),
    "distill.data.shapes": _same("distill.data.fields", "FIELDS", "prompt_fields"),
    "distill.drafters.block": _same("distill.drafters.block.model", "BlockLayer"),
    "distill.drafters.eagle3": _same("distill.drafters.eagle3.model", "Eagle3Layer", "NormedResidualLayer"),
    "distill.drafters.lm": _same("distill.drafters.lm.config", "VOCABULARY_FILE"),
    "distill.drafters.saved": _same("distill.drafters.loading", "planned_traits", "require_fitting", "saved_traits")
    | _legacy("Traits"),
    "distill.engines.server": {
        "LlamaCpp": "distill.engines.llama_cpp:LlamaCppServer",
        "Sglang": "distill.engines.sglang:SglangServer",
        "Vllm": "distill.engines.vllm:VllmServer",
        **_same("distill.engines", "connect"),
        **_legacy("SERVERS"),
    },
    "distill.files": {"damage": "distill.checksums:find_damage", "seal": "distill.checksums:save_with_checksum"},
    "distill.job.ranks": _legacy("join"),
    "distill.job.signals": {"AgreedStop": "distill.job.signals:CollectiveExit"},
    "distill.runtime.fused": {"tune": "distill.runtime.fused:use_fast_kernels"},
    "eval.inputs": _same("distill.data.splits", "FORMAT_VERSION", "Data", "Splits")
    | _legacy("load_bench", "open_target", "read_data", "read_section", "read_test_data", "renderer_of"),
    "eval.measure": {"Arm": "eval.measure:Decoder"},
    "eval.plan": _legacy("make_plan", "plan", "preflight") | _same("eval.costs", "typical"),
    "eval.report.figures": {"by_reach": "eval.report.figures:by_context"},
    "eval.report.words": {"races": "eval.report.words:comparisons"},
    "eval.run": _legacy("drafts_of", "evaluate", "report_on", "with_target_of"),
    "eval.select": {"Race": "eval.select:Comparison"},
    "eval.serving.commands": _legacy("llama_cpp", "sglang", "transformers", "vllm"),
    "eval.serving.limits": _same("distill.formats.gguf_models", "GGUF_MODELS", "has_gguf_rope")
    | _same("distill.engines.base", "Limits")
    | _legacy("FAMILIES", "limits", "require_servable"),
    "eval.verdict": {"explained": "eval.verdict:explain_verdict", "judged": "eval.verdict:with_verdict"},
    "train.data.corpus": _legacy("build_corpus", "logged_documents", "restored_corpus"),
    "train.distill": _legacy("distill"),
    "train.forecast": _legacy("training_cost"),
    "train.predict": _legacy("predicted_accept_length"),
    "train.prepare": _legacy("check_inputs", "check_target", "record_data"),
    "train.state.snapshot": _legacy("inputs_key", "kept_data", "kept_documents")
    | _same("train.state.corpus", "CORPUS", "KeptDocuments", "keep_corpus"),
    "train.step": _legacy("build_trainer"),
}

# By today's class: the released names of its methods and fields, and today's.
MEMBERS: dict[str, dict[str, str]] = {
    "distill.batch:Batch": {"reach": "remaining"},
    "distill.drafters.base:Drafter": {"tuned": "prepare_for_inference"},
    "distill.drafters.block.model:Block": {"nudge": "markov_bias", "read_block": "forward_block"},
    "distill.drafters.lm.model:Lm": {"read": "forward_cached"},
    "distill.targets.head:FrozenHead": {"tuned": "prepare_for_inference"},
    "distill.targets.target:Target": {"agreed": "broadcast", "read": "forward", "read_packed": "forward_packed"},
    "eval.measure:Bench": {"arm": "decoder"},
    "train.data.store:Store": {"agree": "sync"},
}

# By today's function: the released names of its arguments, and today's.
ARGUMENTS: dict[str, dict[str, str]] = {
    "distill.batch:Batch.__init__": {"reach": "remaining"},
    "distill.runtime.unrolled:UnrolledAttention.__init__": {"reach": "window"},
    "eval.measure:Bench.count": {"arm": "decoder"},
    "eval.measure:Bench.time": {"arms": "decoders"},
    **{f"eval.report:{name}": {"race": "comparison"} for name in ("build_report", "write_samples")},
    **{f"eval.report.figures:{name}": {"race": "comparison"} for name in ("looping", "slices")},
    "eval.report.provenance:describe": {"race": "comparison"},
}

_EXTENDED = {*NAMES, *(path.partition(":")[0] for path in (*MEMBERS, *ARGUMENTS))}


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _OldModule(), is_package=any(old.startswith(f"{name}.") for old in MODULES))
        spec = PathFinder.find_spec(name, path) if name in _EXTENDED else None
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _ExtendedModule(name, str(spec.origin))
        return spec


class _OldModule(Loader):
    def exec_module(self, module: ModuleType) -> None:
        if successor := MODULES[module.__name__]:
            sys.modules[module.__name__] = importlib.import_module(successor)
        else:
            _add_old_names(module)


class _ExtendedModule(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_names(module)


def _add_old_names(module: Any) -> None:
    moved = NAMES.get(module.__name__, {})

    def missing(name: str) -> Any:
        if name == "__all__":  # For `import *`.
            return [key for key in (*vars(module), *moved) if not key.startswith("_")]
        if name not in moved:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return resolve_name(moved[name])

    module.__getattr__ = missing
    for table, extend in ((MEMBERS, _alias_members), (ARGUMENTS, _alias_arguments)):
        for path, renamed in table.items():
            if path.startswith(f"{module.__name__}:"):
                *outer, name = path.partition(":")[2].split(".")
                owner = functools.reduce(getattr, outer, module)
                setattr(owner, name, extend(getattr(owner, name), renamed))


def _alias_members(base: Any, renamed: dict[str, str]) -> Any:
    """Give a class and each later subclass both names, so that overriding either one takes effect."""

    def mirror(cls: type) -> None:
        for old, new in renamed.items():
            nearest: Any = next(
                (vars(c) for c in cls.__mro__ if old in vars(c) or new in vars(c)), {}
            )  # It may be a mixin.
            if (old in nearest) != (new in nearest):
                defined, other = (old, new) if old in nearest else (new, old)
                setattr(cls, other, nearest[defined])

    def on_subclass(cls: type, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)
        mirror(cls)

    for old, new in renamed.items():
        setattr(base, old, vars(base).get(new) or property(functools.partial(lambda name, x: getattr(x, name), new)))
    base.__init_subclass__ = classmethod(on_subclass)
    return base


def _alias_arguments(function: Callable[..., Any], renamed: dict[str, str]) -> Callable[..., Any]:
    """Accept both names of an argument. Tools that inspect the function see the released one."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        moved = {new: keywords.pop(old) for old, new in renamed.items() if old in keywords}
        return function(*arguments, **keywords | moved)

    signature, released = inspect.signature(function), {new: old for old, new in renamed.items()}
    parameters = [each.replace(name=released.get(name, name)) for name, each in signature.parameters.items()]
    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call


sys.meta_path.insert(0, _Finder())
