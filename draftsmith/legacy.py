"""Released functions whose arguments have changed, written on today's code. `distill.forwarding` leads here."""

import shlex
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf.runs import flatten, require_unchanged, run_folder
from conf.schema import Config
from distill import Document
from distill.data import Conversation, Data, Renderer, Turn
from distill.data.prompts import Reading
from distill.drafters import Corpus, Drafter, shipped_families, traits
from distill.engines import engines
from distill.engines.base import Deployment, Limits
from distill.engines.llama_cpp import LlamaCpp
from distill.job import ranks
from distill.job.folder import locked, read_settings, write_settings
from distill.objectives.base import Teacher
from distill.targets import Pretrained, Target
from eval.inputs import find_drafts, target_for
from eval.measure import Bench, Prompts
from eval.plan import measure_plan, run_plan
from eval.run import report_on_drafts, run_evaluation
from eval.verdict import exit_code
from train.distill import run_job
from train.forecast import log_round_costs, step_cost
from train.inputs import TrainingInputs
from train.job import Job
from train.predict import Replay, pooled
from train.state.corpus import KeptDocuments, stored_corpus
from train.state.snapshot import load_data
from train.step import Trainer

FAMILIES = {name: tuple(each.family for each in engine.families()) for name, engine in engines().items()}
SERVERS = {name: engine.server for name, engine in engines().items() if engine.server}


class _ByFamily(type):
    def __call__(cls, family: str, reduced: bool = False, config: Any = None, layout: Any = None) -> Any:
        _, known = shipped_families().get(family, (None, traits.Traits(family)))
        return type(known)(family, reduced, config, layout)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, traits.Traits)


class Traits(traits.Traits, metaclass=_ByFamily):
    """Builds the traits of the family that it is given by name."""


def _inputs(config: Config, opened: Pretrained | Target | None = None) -> TrainingInputs:
    inputs = TrainingInputs(config)
    if isinstance(opened, Target):
        inputs.source, inputs.target = opened.source, opened
    elif opened is not None:
        inputs.source = opened
    return inputs


def join(config: Config) -> None:
    ranks.connect(config.target.shards, config.runtime.device, config.distributed.timeout_minutes)


def open_run(config: Config, job: str | None = None) -> AbstractContextManager[Path]:
    return locked(run_folder(config, job))


def open_measurement(config: Config, job: str, summary: dict[str, Any]) -> AbstractContextManager[Path]:
    return locked(run_folder(config, job), summary)


def record_settings(folder: Path, settings: dict[str, Any], fingerprint: str, config: Config) -> None:
    write_settings(folder, settings, fingerprint, flatten(config))


def require_same_settings(folder: Path, settings: dict[str, Any]) -> None:
    stored = read_settings(folder).get("settings", settings)
    pairs = {key: (stored.get(key, "default"), settings.get(key, "default")) for key in stored | settings}
    require_unchanged(folder, {key: pair for key, pair in pairs.items() if pair[0] != pair[1]})


def open_target(config: Config) -> Pretrained:
    return _inputs(config).source


def load_bench(config: Config, source: Pretrained) -> Bench:
    return _inputs(config, source).bench


def renderer_of(config: Config, target: Pretrained) -> Renderer:
    return _inputs(config, target).renderer


def read_data(config: Config, target: Pretrained) -> Data:
    return _inputs(config, target).read_data()


def read_test_data(config: Config, target: Pretrained) -> Data:
    return _inputs(config, target).read_test_data()


def read_section(config: Config, target: Pretrained, section: str) -> Reading:
    return _inputs(config, target).read_section(section)


def drafts_of(config: Config) -> list[str]:
    return find_drafts(config.draft)


def with_target_of(drafts: Sequence[str], config: Config) -> Config:
    return replace(config, target=target_for(drafts, config.target))


def report_on(
    config: Config,
    bench: Bench,
    drafts: Sequence[str],
    depths: Sequence[int],
    nodes: Sequence[int],
    prompts: Prompts,
    folder: Path,
    **extra: Any,
) -> dict[str, Any]:
    arguments = config.eval, bench, drafts, depths, nodes, prompts, folder
    return ranks.on_first_replica(lambda: report_on_drafts(*arguments, **extra))


def preflight(config: Config, bench: Bench, conversations: Sequence[Conversation]) -> None:
    log_round_costs(config.drafter, bench, conversations, config.eval.depths, config.plan.accept_lengths)


def make_plan(config: Config, bench: Bench, conversations: Sequence[Conversation], count: int) -> dict[str, Any]:
    inputs = _inputs(config, bench.target)
    inputs.bench = bench
    return measure_plan(inputs, conversations, count)


def training_cost(config: Config, target: Target, documents: Sequence[Document]) -> dict[str, float]:
    return step_cost(_inputs(config, target), documents)


def limits(engine: str, draft: traits.Traits, target: Pretrained, depth: int) -> Limits:
    return engines()[engine].limits(draft, target, depth)


def require_servable(config: Config, target: Pretrained) -> None:
    if config.serve.engine:
        _inputs(config, target).check()


def _instructions(engine: str, family: str, target: Pretrained, draft: str, depth: int, dtype: str) -> str:
    return engines()[engine].instructions(Deployment(Traits(family), target, draft, depth, dtype))[1]


def vllm(family: str, target: Pretrained, draft: str, depth: int, dtype: str) -> list[str]:
    return shlex.split(_instructions("vllm", family, target, draft, depth, dtype))


def sglang(family: str, target: Pretrained, draft: str, depth: int, dtype: str) -> list[str]:
    return shlex.split(_instructions("sglang", family, target, draft, depth, dtype))


def transformers(family: str, target: Pretrained, draft: str, depth: int, dtype: str) -> str:
    return _instructions("transformers", family, target, draft, depth, dtype)


def llama_cpp(family: str, target: str, draft: str, depth: int) -> list[str]:
    return LlamaCpp().command(Traits(family), target, draft, depth)


def check_target(config: Config) -> Pretrained:
    inputs = _inputs(config)
    inputs.check()
    return inputs.source


def check_inputs(config: Config) -> tuple[Pretrained, Data]:
    source = check_target(config)
    return source, read_data(config, source)


def record_data(config: Config, data: Data, folder: Path) -> dict[str, Any]:
    job = Job(config, folder)
    job.record_data(data)
    return job.settings


def build_corpus(
    config: Config, target: Target, conversations: Sequence[Conversation], held_out: Container[int] = ()
) -> Corpus:
    return _inputs(config, target).corpus(conversations, held_out)


def restored_corpus(config: Config, target: Target, documents: Sequence[Document], key: str) -> Corpus:
    return _inputs(config, target).corpus_builder().from_documents(documents, key)


def logged_documents(config: Config, target: Pretrained, turns: Iterable[Turn]) -> Iterator[Document]:
    return _inputs(config, target).logged_documents(turns)


def build_trainer(config: Config, target: Target, corpus: Corpus) -> Trainer:
    return _inputs(config, target).trainer(corpus)


def inputs_key(config: Config, target: Pretrained) -> str:
    return _inputs(config, target).prompts_key


def kept_data(config: Config, inputs: str) -> Data | None:
    return load_data(run_folder(config), inputs)


def kept_documents(folder: Path) -> KeptDocuments | None:
    path = ranks.on_main(lambda: stored_corpus(folder))
    return KeptDocuments(path) if path else None


def predicted_accept_length(drafter: Drafter, teacher: Teacher, corpus: Corpus, depth: int) -> float:
    return pooled(Replay(teacher.target, teacher.sampling).counts(drafter, corpus, depth))


def distill(config: Config) -> int:
    return exit_code(run_job(config))


def evaluate(config: Config) -> int:
    return exit_code(run_evaluation(config))


def plan(config: Config) -> None:
    run_plan(config)
