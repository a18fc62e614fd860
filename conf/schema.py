"""Declares every config key, with its type, default and allowed values. docs/reference.md says what each means.

When a new key's default changes what is trained, give its field `metadata={"absent": value}`, with the value that
trains as before. Runs that began without the key then resume with that value.

train/derive/ gives a training job its own value for each key marked `derived`, unless the user or a preset has set
it. Where the key's default `asks` for that, as null or auto do, the user may also set the default.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import MISSING

from distill import Sampling, require

Rule = tuple[Callable[[Any], object], str]  # A test of a value, and the words for the values that pass it.


class Derived(NamedTuple):
    value: Any
    reason: str


class Extended(NamedTuple):
    """Says what the runs before this one have done, where it extends one."""

    began_anew: bool  # The first of them started from random weights.
    drawn: int  # The documents in all their steps.


def _range(low: float, high: float = math.inf) -> Rule:
    words = f"{low} or more" if high == math.inf else f"a value from {low} to {high}"
    return lambda value: isinstance(value, int | float) and low <= value <= high and math.isfinite(value), words


def _list(low: float, high: float, example: str, *, may_be_empty: bool = False) -> Rule:
    words = "a list of values " + (f"of {low} or more" if high == math.inf else f"from {low} to {high}")
    fits = _range(low, high)[0]
    return lambda values: (values or may_be_empty) and all(map(fits, values)), f"{words}, such as {example}"


def _one_of(*choices: str) -> Rule:
    return choices.__contains__, f"one of {', '.join(choices)}"


_COUNT = _range(1)
_SHARE = _range(0, 1)
_POSITIVE: Rule = (lambda value: 0 < value < math.inf, "a value above 0")


def _key(default: Any, *rules: Rule, **metadata: Any) -> Any:
    """Declare a key with its default, and the rules that any value but null must pass."""
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata | {"rules": rules})
    return field(default=default, metadata=metadata | {"rules": rules})


def _no_key(default: Any) -> Any:
    """Declare a field that Hydra does not see."""
    return field(default=default, compare=False, metadata={"omegaconf_ignore": True})


def key_names(section: Any) -> list[str]:
    """Return the names of those fields of a dataclass that are config keys."""
    return [key.name for key in fields(section) if not key.metadata.get("omegaconf_ignore")]


def overlaps(key: str, other: str) -> bool:
    """Return whether two dotted keys are equal, or one lies below the other."""
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


class _Section:
    """Checks a section's keys against their rules. The section's name comes from its class."""

    def __post_init__(self: Any) -> None:
        section = type(self).__name__.removesuffix("Config").lower()
        for key in fields(self):
            name = f"{section}.{key.name}".lstrip(".")
            value = getattr(self, key.name)
            for passes, wanted in key.metadata.get("rules", ()):
                require(value is None or passes(value), f"{name} is {value}; use {wanted}.")


def _require_plain_url(key: str, url: str | None) -> None:
    plain = url is None or re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url)
    require(plain, f"{key} must look like http://localhost:8000/v1, with no password or query in it.")


def _require_variable(key: str, name: str | None) -> None:
    is_name = name is None or re.fullmatch(r"[A-Z_][A-Z0-9_]*", name)
    require(is_name, f"{key} must be the name of an environment variable, in capitals, not the key.")


@dataclass
class TargetConfig(_Section):
    model: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    shards: int = _key(1, _COUNT)
    general_path: bool = False
    adapters: dict[str, str] = field(default_factory=dict)


@dataclass
class DistributedConfig(_Section):
    fsdp: bool = False
    timeout_minutes: float = _key(10.0, _POSITIVE)


@dataclass
class RuntimeConfig(_Section):
    device: str = _key("auto", (re.compile(r"auto|cpu|cuda(:\d+)?").fullmatch, "auto, cpu, cuda or cuda:N"))
    precision: str = _key("auto", _one_of("auto", "fp32", "bf16"))
    kernels: str = _key("auto", _one_of("auto", "native", "onednn", "stock"))
    cuda_graphs: bool = True
    attention: str = _key("sdpa", _one_of("sdpa", "flex"))
    training_precision: str | None = _key("auto", _one_of("auto", "fp32", "bf16", "int16"), absent=None)
    hub_kernels: bool = False


@dataclass
class PromptsConfig(_Section):
    """Holds the keys that `data` and `eval` share."""

    path: Any = None  # One source, or a list of sources or of their settings.
    name: str | None = None
    split: str = "train"
    limit: int | None = _key(None, _COUNT)
    streaming: bool = False
    fields: dict[str, str] = field(default_factory=dict)


@dataclass
class DataConfig(PromptsConfig):
    max_prompt_tokens: int = _key(4096, _COUNT)
    max_bad_share: float = _key(0.5, _SHARE)
    template: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    image_args: dict[str, Any] = field(default_factory=dict)
    fetch_images: bool = False
    constraints: bool = _key(True, absent=False)


@dataclass
class EvalConfig(PromptsConfig):
    split: str = "test"
    limit: int | None = _key(48, _COUNT)
    max_new_tokens: int = _key(256, _range(2), derived=True)
    depths: list[int] = _key([3, 5, 7], _list(1, math.inf, "[3,5]"), derived=True)
    tree_nodes: list[int] = _key([], _list(1, 512, "[16]", may_be_empty=True))
    min_confidence: float = _key(0.0, _SHARE)
    block_verification: bool = False
    lookup: bool = True
    min_speedup: float | None = _key(None, _POSITIVE)
    with_lookup: bool = False
    incumbent: str | None = None
    sibling: str | None = None
    native: bool = True
    prefix_cache: bool = True
    outlook: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.depths = sorted(set(self.depths))
        self.tree_nodes = sorted(set(self.tree_nodes))

    def depths_up_to(self, deepest: int) -> list[int]:
        """Return `depths`, continued in two steps if a block drafter was trained for a deeper proposal."""
        last = self.depths[-1]
        return sorted({*self.depths, math.ceil((last + deepest) / 2), deepest}) if deepest > last else self.depths


@dataclass
class PlanConfig(_Section):
    accept_lengths: list[float] = _key([1.5, 2.0, 3.0, 4.0], _list(1, math.inf, "[2,3.5]"))
    max_batch: int = _key(256, _COUNT)
    prompts: int | None = _key(None, _COUNT)
    acceptance: float = _key(0.75, _SHARE)
    device: str | None = None  # The kind of GPU that a plan on paper is for; the plan checks it.
    devices: int | None = _key(None, _COUNT)
    reply_tokens: int | None = _key(None, _range(2))


@dataclass
class RepliesConfig(_Section):
    source: str = _key("target", _one_of("target", "logged", "server"))
    max_new_tokens: int | None = _key(None, _range(2), derived=True, asks=True)
    per_prompt: int | None = _key(None, _COUNT, derived=True, asks=True, absent=1)
    batch_size: int | None = _key(None, _COUNT)
    seed: int | None = None
    staged: bool = False


@dataclass
class ServeConfig(_Section):
    engine: str | None = None  # conf/compose.py checks it, so that this file need not import the engines.
    baseline_url: str | None = None
    concurrency: list[int] = _key([1, 4, 16], _list(1, 1024, "[1,8]"))
    launch: bool = False
    command: Any = None  # A program, a command line, or a list of words.
    model: str | None = None
    args: Any = None  # A command line, or a list of words.
    start_minutes: float = _key(30.0, _POSITIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_plain_url("serve.baseline_url", self.baseline_url)


@dataclass
class ExportConfig(_Section):
    dtype: str = _key("auto", _one_of("auto", "f32", "f16", "bf16", "q8_0", "q4_0"))
    target: bool = True
    push: str | None = _key(None, (re.compile(r"\w[\w.-]*/\w[\w.-]*").fullmatch, "a hub id, such as my-team/my-draft"))
    private: bool = True
    report: str | None = None


@dataclass
class ServerConfig(_Section):
    url: str | None = None
    model: str | None = None
    api: str = _key("completions", _one_of("completions", "chat"))
    key_variable: str | None = None
    concurrency: int = _key(16, _COUNT, derived=True)
    timeout: float = _key(600.0, _POSITIVE)
    retries: int = _key(6, _range(0))
    extra: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        # These messages do not quote the value, which may hold a key.
        _require_plain_url("server.url", self.url)
        _require_variable("server.key_variable", self.key_variable)
        secret = any(re.search("api.?key|authorization|secret|password", name.lower()) for name in self.extra)
        require(not secret, "server.extra is stored with the run. Put the key in the variable server.key_variable.")


@dataclass
class FeaturesConfig(_Section):
    mode: str = _key("auto", _one_of("auto", "online", "cache", "server", "engine"), derived=True, asks=True)
    max_gb: float = _key(100.0, _range(0))
    taps: list[int] = field(default_factory=list)
    urls: list[str] = field(default_factory=list)
    dir: str | None = None
    devices: int | None = _key(None, _COUNT, derived=True, asks=True)  # Of each server that the job starts.

    def __post_init__(self) -> None:
        super().__post_init__()
        for url in self.urls:
            _require_plain_url("features.urls", url)


@dataclass
class CacheConfig:
    dir: str = "runs/cache"

    @property
    def path(self) -> Path:
        return Path(self.dir).expanduser()


@dataclass
class TrainConfig(_Section):
    max_steps: int | None = _key(None, _COUNT)
    minutes: float | None = _key(None, _POSITIVE)
    epochs: float = _key(3.0, _POSITIVE, derived=True)
    batch_size: int = _key(8, _COUNT, derived=True)
    micro_batch_tokens: int = _key(4096, _COUNT, derived=True)
    micro_batch_anchors: int | None = _key(None, _COUNT, derived=True)
    max_anchors: int | None = _key(None, _COUNT, derived=True)
    optimizer: str = _key("muon", _one_of("muon", "adamw"))
    lr: float | None = _key(None, _POSITIVE, derived=True, asks=True)
    warmup: float = _key(0.03, _SHARE)
    decay: float = _key(0.5, _SHARE, derived=True)
    weight_decay: float = _key(0.0, _range(0), derived=True)
    clip: float = _key(1.0, _POSITIVE)
    depth_decay: float = _key(0.8, _POSITIVE, _SHARE)
    greedy_temperature: float = _key(1.0, _POSITIVE, derived=True)
    chunk: int = _key(512, _COUNT, derived=True)
    checkpoint_activations: bool = False
    log_every: int = _key(10, _COUNT)
    save_minutes: float = _key(5.0, _range(0))
    keep_states: int = _key(2, _COUNT)
    on_policy: float = _key(0.0, _SHARE, absent=0.0)
    state_weight: float = _key(0.0, _range(0), absent=0.0, derived=True)
    momentum: float = _key(0.9, _range(0, 0.999), absent=0.9, derived=True)
    muon_block: int | None = _key(None, _COUNT, absent=None, derived=True)
    shortlist: int | None = _key(None, _COUNT, absent=None, derived=True)
    share_prefixes: bool = _key(True, absent=False)
    compile: bool = False


@dataclass
class SelectConfig(_Section):
    limit: int = _key(16, _COUNT)
    evaluations: int = _key(4, _COUNT)
    finalists: int = _key(2, _COUNT)
    timed_limit: int = _key(8, _COUNT)


@dataclass
class RunConfig(_Section):
    dir: str | None = None
    name: str | None = None
    test: bool = True
    minutes: float | None = _key(None, _POSITIVE)
    extend: str | None = _key(None, absent=None)


@dataclass
class RefreshConfig(_Section):
    min_conversations: int = _key(16, _range(3))
    drift: float = _key(0.1, _SHARE)
    growth: float = _key(0.5, _range(0))
    old_share: float = _key(0.5, _range(0, 0.95))
    keep: int = _key(5, _COUNT)
    cache_gb: float = _key(20.0, _range(0))
    server: str | None = None
    key_variable: str | None = None
    restart: Any = None  # A command line, or a list of words.
    watch_rounds: int = _key(2000, _COUNT)
    watch_minutes: float = _key(10.0, _POSITIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_plain_url("refresh.server", self.server)
        _require_variable("refresh.key_variable", self.key_variable)


@dataclass
class WandbConfig(_Section):
    mode: str = _key("auto", _one_of("auto", "online", "offline", "disabled"))
    project: str = "draftsmith"
    entity: str | None = None
    group: str | None = None
    artifacts: list[str] = _key([], ({"report", "draft"}.issuperset, "[report], [draft] or [report,draft]"))
    prompt_text: bool = False


@dataclass
class Config(_Section):
    """Holds all the settings of a command, with one section per group of keys."""

    seed: int = _key(0, (lambda seed: 0 <= seed < 1 << 63, "a value from 0 to 2^63 - 1"))
    draft: Any = None  # One draft, or a list of drafts to rank.
    dry_run: bool = False
    live: str | None = None  # The folder of `draftsmith refresh`.
    format: str = _key("gguf", (("gguf", "speculators", "native").__contains__, "gguf, speculators or native"))
    target: TargetConfig = field(default_factory=TargetConfig)
    drafter: Any = MISSING  # A Recipe, once built from its `_target_`.
    objective: Any = MISSING  # Likewise an Objective.
    sampling: Sampling = field(default_factory=Sampling)
    data: DataConfig = field(default_factory=DataConfig)
    replies: RepliesConfig = field(default_factory=RepliesConfig)
    server: ServerConfig = field(default_factory=ServerConfig)
    serve: ServeConfig = field(default_factory=ServeConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    features: FeaturesConfig = field(default_factory=FeaturesConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    select: SelectConfig = field(default_factory=SelectConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    distributed: DistributedConfig = field(default_factory=DistributedConfig)
    run: RunConfig = field(default_factory=RunConfig)
    refresh: RefreshConfig = field(default_factory=RefreshConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    # The rest are no keys, and say where the values came from.
    given: frozenset[str] = _no_key(frozenset())  # The keys that the user's overrides and files set, even to defaults.
    presets: tuple[str, ...] = _no_key(())  # The user's choices among the groups, such as "drafter=lm".
    overrides: tuple[str, ...] = _no_key(())  # Those of the command line.
    search_flags: tuple[str, ...] = _no_key(())  # Such as --config-dir. Hydra takes them after a command's overrides.
    keeps_sampling: bool = _no_key(False)  # Whether `sampling` is a stored run's or draft's, which logs do not change.
    has_begun: bool = _no_key(False)  # Whether these are a stored run's settings, which are not derived again.
    derived: Mapping[str, Derived] = field(default_factory=dict, compare=False, metadata={"omegaconf_ignore": True})
    extends: Extended | None = _no_key(None)
    label: str = _no_key("")  # In a sweep, the overrides that it varies.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.features.mode == "server":
            self.server = replace(self.server, url=self.server.url or next(iter(self.features.urls), None))
            require(self.server.url, "features.mode=server needs server.url, the address of a running vLLM.")
        if self.features.mode == "engine":
            names_server = self.server.url or self.features.urls or self.features.dir
            fix = "Unset server.url, features.urls and features.dir, or use features.mode=server."
            require(not names_server, f"features.mode=engine starts its own servers. {fix}")
        if self.has_remote_layers:
            require(not self.run.minutes, "run.minutes times the target here. With a server, set train.minutes.")
            if self.replies.source == "target":
                self.replies = replace(self.replies, source="server")
        has_server = self.server.url or self.has_remote_layers
        require(has_server or self.replies.source != "server", "replies.source=server needs server.url.")
        require(not (self.run.minutes and self.train.minutes), "run.minutes sizes training too. Unset train.minutes.")
        fault = "replies.per_prompt needs new replies to token ids, which logs and a chat API cannot give."
        require(self.takes_variants or self.replies_per_prompt == 1, f"{fault} Unset it.")

    def is_given(self, key: str) -> bool:
        """Return whether the user has set this key, one below it, or a mapping that holds it.

        A group's name, such as "target", is also given if the user has chosen one of its presets.
        """
        return self.has_preset(key) or any(overlaps(key, given) for given in self.given)

    def has_preset(self, group: str) -> bool:
        """Return whether the user has chosen a preset of this group, as in `data=gsm8k`."""
        return any(preset.startswith(f"{group}=") for preset in self.presets)

    @property
    def has_remote_layers(self) -> bool:
        """Return whether a server runs the target's layers for training: the user's, or one that the job starts."""
        return self.features.mode in ("server", "engine")

    @property
    def reply_tokens(self) -> int:
        return self.replies.max_new_tokens or self.eval.max_new_tokens

    @property
    def takes_variants(self) -> bool:
        """Return whether the writer of replies can answer prompts that exist only as token ids."""
        return self.replies.source == "target" or (self.replies.source == "server" and self.server.api != "chat")

    @property
    def replies_per_prompt(self) -> int:
        return self.replies.per_prompt or 1

    @property
    def reply_seed(self) -> int:
        return self.seed if self.replies.seed is None else self.replies.seed
