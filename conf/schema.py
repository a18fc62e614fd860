"""Every config key, with its type, default and allowed values. docs/configuration.md says what each means."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from distill.errors import require
from distill.runtime.device import KERNELS, PRECISIONS
from distill.sampling import Sampling


class _Rules:
    """Checks on the keys of one section. A key that is null passes."""

    def __init__(self, section: str, values: object) -> None:
        self.section, self.values = section, vars(values)

    def between(self, low: float, high: float, *keys: str) -> None:
        wanted = f"{low} or more" if high == math.inf else f"a value from {low} to {high}"
        for key in keys:
            value = self.values[key]
            self._require(value is None or (low <= value <= high and math.isfinite(value)), key, wanted)

    def at_least(self, low: float, *keys: str) -> None:
        self.between(low, math.inf, *keys)

    def positive(self, *keys: str) -> None:
        for key in keys:
            self._require(self.values[key] is None or 0 < self.values[key] < math.inf, key, "a value above 0")

    def each_between(self, low: float, high: float, key: str, example: str) -> None:
        values, wanted = self.values[key], f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        holds = values and all(isinstance(v, int | float) and low <= v <= high and math.isfinite(v) for v in values)
        self._require(bool(holds), key, f"a list of values {wanted}, such as {example}")

    def one_of(self, key: str, *choices: str) -> None:
        self._require(self.values[key] in choices, key, f"one of {', '.join(choices)}")

    def _require(self, holds: bool, key: str, wanted: str) -> None:
        require(holds, f"{self.section}.{key} is {self.values[key]}; use {wanted}.")


@dataclass
class TargetConfig:
    model: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    shards: int = 1

    def __post_init__(self) -> None:
        _Rules("target", self).at_least(1, "shards")


@dataclass
class DistributedConfig:
    fsdp: bool = False
    timeout_minutes: float = 10.0

    def __post_init__(self) -> None:
        _Rules("distributed", self).positive("timeout_minutes")


@dataclass
class RuntimeConfig:
    device: str = "auto"
    precision: str = "auto"
    kernels: str = "auto"
    cuda_graphs: bool = True
    attention: str = "sdpa"

    def __post_init__(self) -> None:
        known = re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device)
        require(known, f"runtime.device is {self.device}; use auto, cpu, cuda or cuda:N.")
        rules = _Rules("runtime", self)
        rules.one_of("precision", "auto", *PRECISIONS)
        rules.one_of("kernels", "auto", *KERNELS)
        rules.one_of("attention", "sdpa", "flex")


@dataclass
class Prompts:
    path: Any = None  # One source, or a list of sources or of their settings.
    name: str | None = None
    split: str = "train"
    limit: int | None = None
    streaming: bool = False
    fields: dict[str, str] = field(default_factory=dict)


@dataclass
class DataConfig(Prompts):
    max_prompt_tokens: int = 4096
    max_bad_share: float = 0.5
    template: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        rules = _Rules("data", self)
        rules.at_least(1, "limit", "max_prompt_tokens")
        rules.between(0, 1, "max_bad_share")


@dataclass
class EvalConfig(Prompts):
    split: str = "test"
    limit: int | None = 48
    max_new_tokens: int = 256
    depths: list[int] = field(default_factory=lambda: [3, 5, 7])
    tree_nodes: list[int] = field(default_factory=list)
    min_confidence: float = 0.0
    block_verification: bool = False
    lookup: bool = True
    min_speedup: float | None = None

    def __post_init__(self) -> None:
        rules = _Rules("eval", self)
        rules.at_least(1, "limit")
        rules.at_least(2, "max_new_tokens")
        rules.between(0, 1, "min_confidence")
        rules.positive("min_speedup")
        rules.each_between(1, math.inf, "depths", "[3,5]")
        if self.tree_nodes:
            rules.each_between(1, 512, "tree_nodes", "[16]")
        self.depths, self.tree_nodes = sorted(set(self.depths)), sorted(set(self.tree_nodes))


@dataclass
class PlanConfig:
    accept_lengths: list[float] = field(default_factory=lambda: [1.5, 2.0, 3.0, 4.0])
    max_batch: int = 256
    prompts: int | None = None

    def __post_init__(self) -> None:
        rules = _Rules("plan", self)
        rules.each_between(1, math.inf, "accept_lengths", "[2,3.5]")
        rules.at_least(1, "max_batch", "prompts")


@dataclass
class RepliesConfig:
    source: str = "target"
    max_new_tokens: int | None = None
    batch_size: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        rules = _Rules("replies", self)
        rules.one_of("source", "target", "logged", "server")
        rules.at_least(2, "max_new_tokens")
        rules.at_least(1, "batch_size")


def _require_plain_url(key: str, url: str | None) -> None:
    plain = url is None or re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url)
    require(plain, f"{key} must look like http://localhost:8000/v1, with no password or query in it.")


@dataclass
class ServeConfig:
    engine: str | None = None
    baseline_url: str | None = None
    concurrency: list[int] = field(default_factory=lambda: [1, 4, 16])

    def __post_init__(self) -> None:
        rules = _Rules("serve", self)
        if self.engine is not None:
            self.engine = re.sub(r"llama[_-]?cpp", "llama.cpp", self.engine.lower())
            rules.one_of("engine", "vllm", "sglang", "llama.cpp", "transformers")
        rules.each_between(1, 1024, "concurrency", "[1,8]")
        _require_plain_url("serve.baseline_url", self.baseline_url)


@dataclass
class ExportConfig:
    dtype: str = "auto"
    target: bool = True
    push: str | None = None
    private: bool = True
    report: str | None = None

    def __post_init__(self) -> None:
        _Rules("export", self).one_of("dtype", "auto", "f32", "f16", "bf16", "q8_0")
        named = self.push is None or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.push)
        require(named, f"export.push is {self.push}; use a hub id, such as my-team/my-draft.")


@dataclass
class ServerConfig:
    url: str | None = None
    model: str | None = None
    api: str = "completions"
    key_variable: str = "OPENAI_API_KEY"
    concurrency: int = 16
    timeout: float = 600.0
    retries: int = 6
    extra: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        rules = _Rules("server", self)
        rules.one_of("api", "completions", "chat")
        rules.at_least(1, "concurrency")
        rules.at_least(0, "retries")
        rules.positive("timeout")
        # Neither message quotes the value, which may hold a key.
        _require_plain_url("server.url", self.url)
        named = re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable)
        require(named, "server.key_variable must be the name of an environment variable, in capitals, not the key.")
        secret = any(re.search("api.?key|authorization|secret|password", name.lower()) for name in self.extra)
        require(not secret, "server.extra is stored with the run. Put the key in the variable server.key_variable.")


@dataclass
class FeaturesConfig:
    mode: str = "auto"
    max_gb: float = 100.0
    taps: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        rules = _Rules("features", self)
        rules.one_of("mode", "auto", "online", "cache")
        rules.at_least(0, "max_gb")


@dataclass
class CacheConfig:
    dir: str = "runs/cache"


@dataclass
class TrainConfig:
    max_steps: int | None = None
    minutes: float | None = None
    epochs: float = 3.0
    batch_size: int = 8
    micro_batch_tokens: int = 4096
    micro_batch_anchors: int | None = None
    max_anchors: int | None = None
    optimizer: str = "muon"
    lr: float | None = None
    warmup: float = 0.03
    decay: float = 0.5
    weight_decay: float = 0.0
    clip: float = 1.0
    depth_decay: float = 0.8
    greedy_temperature: float = 1.0
    chunk: int = 512
    checkpoint_activations: bool = False
    log_every: int = 10
    save_minutes: float = 5.0
    keep_states: int = 2

    def __post_init__(self) -> None:
        rules = _Rules("train", self)
        rules.at_least(1, "max_steps", "batch_size", "max_anchors", "chunk", "log_every")
        rules.at_least(1, "micro_batch_tokens", "micro_batch_anchors")
        rules.at_least(1, "keep_states")
        rules.positive("minutes", "epochs", "lr", "clip", "depth_decay", "greedy_temperature")
        rules.at_least(0, "weight_decay", "save_minutes")
        rules.between(0, 1, "warmup", "decay", "depth_decay")
        rules.one_of("optimizer", "muon", "adamw")


@dataclass
class SelectConfig:
    limit: int = 16
    evaluations: int = 4
    finalists: int = 2
    timed_limit: int = 8

    def __post_init__(self) -> None:
        _Rules("select", self).at_least(1, "limit", "evaluations", "finalists", "timed_limit")


@dataclass
class RunConfig:
    dir: str | None = None
    name: str | None = None
    test: bool = True


@dataclass
class WandbConfig:
    mode: str = "auto"
    project: str = "draftsmith"
    entity: str | None = None
    group: str | None = None
    artifacts: list[str] = field(default_factory=list)
    prompt_text: bool = False

    def __post_init__(self) -> None:
        _Rules("wandb", self).one_of("mode", "auto", "online", "offline", "disabled")
        known = set(self.artifacts) <= {"report", "draft"}
        require(known, f"wandb.artifacts is {self.artifacts}; use [report], [draft] or [report,draft].")


@dataclass
class Config:
    seed: int = 0
    draft: Any = None  # One, or a list to rank.
    dry_run: bool = False
    format: str = "gguf"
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
    wandb: WandbConfig = field(default_factory=WandbConfig)

    def __post_init__(self) -> None:
        require(0 <= self.seed < 1 << 63, f"seed is {self.seed}; use a value from 0 to 2^63 - 1.")
        known = self.format in ("gguf", "speculators", "native")
        require(known, f"format is {self.format}; use gguf, speculators or native.")
        require(self.server.url or self.replies.source != "server", "replies.source=server needs server.url.")

    @property
    def reply_tokens(self) -> int:
        return self.replies.max_new_tokens or self.eval.max_new_tokens

    @property
    def reply_seed(self) -> int:
        return self.seed if self.replies.seed is None else self.replies.seed


ConfigStore.instance().store(name="schema", node=Config)
