"""Holds one draft for three adapters against a draft for each, and a job for 20 adapters against one for 2.

The adapters are LoRAs that are trained here, briefly, to write the data's answers in three styles.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

from bench.common import show
from bench.traffic.jobs import Jobs, Row, count_rounds
from distill import terms_of
from distill.data import Chat
from eval.inputs import Inputs
from eval.stats import paired_ratio, pooled_accept_length

_STEPS = 40
_BATCH = 2
_STYLES: dict[str, Callable[[str], str]] = {
    "terse": lambda answer: answer,
    "steps": lambda answer: "\n".join(f"Step {n}: {line}" for n, line in enumerate(answer.lower().splitlines(), 1)),
    "record": lambda answer: json.dumps({"working": answer.splitlines()[:-1], "result": answer.split()[-1]}),
}


def compare_with_own_drafts(jobs: Jobs) -> None:
    adapters = _train_adapters(jobs)
    named = _override(adapters)
    questions = iter(_questions(jobs, len(adapters) * (jobs.rows + jobs.tested)))
    tests = {name: _rows(itertools.islice(questions, jobs.tested), [name]) for name in adapters}
    training = {name: _rows(itertools.islice(questions, jobs.rows), [name]) for name in adapters}
    inputs, documents = jobs.answer("adapters-test", itertools.chain(*tests.values()), named)
    # One cache, since all drafts learn the same replies. A row's part of the split hardly depends on the other rows.
    settings = named, "run.test=false", f"cache.dir={jobs.folder / 'adapters-cache'}"
    shared = jobs.run("adapters-shared", itertools.chain(*training.values()), *settings).folder
    rows = []
    for name in adapters:
        alone = jobs.run(f"adapters-{name}", training[name], *settings).folder
        own = [each for each in documents if terms_of(each.prompt).adapter == name]
        counts = [count_rounds(run, inputs, own) for run in (shared, alone)]
        ratio = paired_ratio(*counts)
        interval = f"{ratio.value:.0%} ({ratio.low or 0:.0%} to {ratio.high or 0:.0%})"
        rows.append([name, *map(pooled_accept_length, counts), interval])
    show("Accept length on each adapter", ["Adapter", "Shared draft", "Its own draft", "Ratio"], rows)


def compare_adapter_counts(jobs: Jobs) -> None:
    trained = list(_train_adapters(jobs).values())
    questions = _questions(jobs, jobs.rows)
    rows = []
    for count in (2, 20):
        adapters = {f"a{number}": trained[number % 2] for number in range(count)}  # Each name is loaded by itself.
        job = jobs.run(f"many-{count}", _rows(questions, list(adapters)), _override(adapters))
        rows.append([count, job.seconds, job.peak_gb])
    show("A whole job on the same rows", ["Adapters", "Seconds", "Peak, GB"], rows)


def _questions(jobs: Jobs, count: int) -> list[str]:
    """Return questions that the adapters were not trained on."""
    return [question for question, _ in jobs.exchanges(_STEPS * _BATCH + count)[_STEPS * _BATCH :]]


def _rows(questions: Iterable[str], names: Sequence[str]) -> list[Row]:
    return [{"model": name, "question": question} for name, question in zip(itertools.cycle(names), questions)]


def _override(adapters: Mapping[str, Path]) -> str:
    return "target.adapters={" + ",".join(f"{name}:{path}" for name, path in adapters.items()) + "}"


def _train_adapters(jobs: Jobs) -> dict[str, Path]:
    """Return the folder of each style's adapter, and train those that are missing."""
    folders = {name: jobs.folder / "lora" / name for name in _STYLES}
    for name, folder in folders.items():
        if not folder.exists():
            exchanges = [(question, _STYLES[name](answer)) for question, answer in jobs.exchanges(_STEPS * _BATCH)]
            _train_adapter(Inputs(jobs.config), exchanges, folder)
    return folders


def _train_adapter(inputs: Inputs, exchanges: Sequence[tuple[str, str]], folder: Path) -> None:
    torch.manual_seed(0)
    device = inputs.runtime.device
    model = get_peft_model(inputs.pretrained.load(torch.float32, device), LoraConfig(r=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-3)
    for number, (question, answer) in enumerate(exchanges, 1):
        chat = Chat([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
        prompt = inputs.renderer.prompt(chat, 1)
        reply = inputs.renderer.reply(chat, 1, prompt)
        tokens = torch.tensor([prompt + reply], device=device)
        with inputs.runtime.autocast(training=True):
            logits = model(tokens[:, :-1], logits_to_keep=len(reply)).logits[0]
        F.cross_entropy(logits.float(), tokens[0, len(prompt) :]).backward()
        if number % _BATCH == 0:
            optimizer.step()
            optimizer.zero_grad()
    model.save_pretrained(folder)
