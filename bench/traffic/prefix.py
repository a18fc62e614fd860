"""Times the same job with a system prompt of about 2,000 tokens, and with none."""

import itertools
from typing import Any

from bench.common import show
from bench.traffic.jobs import Jobs
from distill import read_json, tally
from eval.inputs import Inputs
from train.data.stored_corpus import CORPUS, KeptDocuments

_TOKENS = 2000
_TOPICS = ("money", "time", "distance", "weight", "ages", "shares", "rates", "areas", "stock", "wages")
_RULES = (
    "name each quantity before you use it",
    "keep the units in every line",
    "write one calculation per line",
    "check the result against the question",
    "round only at the very end",
    "say which figures you were given",
    "end with the answer in a whole sentence",
    "use no symbol that a child would not know",
    "do not assume facts that are not stated",
    "show how a percentage was worked out",
    "convert all figures to one unit first",
)


def compare_with_prefix(jobs: Jobs) -> None:
    questions = [question for question, _ in jobs.exchanges(2 * jobs.rows)]
    systems = {"none": {}, "long": {"system": _system_prompt(Inputs(jobs.config).pretrained.tokenizer)}}
    rows = []
    for name, system in systems.items():
        job = jobs.run(f"prefix-{name}", ({"question": each} | system for each in questions), f"data.limit={jobs.rows}")
        report = read_json(job.folder / "report.json")
        reply_tokens = tally(KeptDocuments(job.folder / CORPUS)).replies.total()
        cold = report["cold_speedup"] or report["speedup"]
        rows.append([name, reply_tokens, job.seconds, job.cache_gb, report["speedup"]["value"], cold["value"]])
    columns = ["System prompt", "Reply tokens", "Seconds", "Cache, GB", "Speedup", "Cold"]
    show("A whole job, with and without a shared prefix", columns, rows)


def _system_prompt(tokenizer: Any) -> str:
    rules = (f"In a question about {topic}, {rule}." for rule, topic in itertools.product(_RULES, _TOPICS))
    text = "You help pupils with sums.\n" + "\n".join(f"{number}. {rule}" for number, rule in enumerate(rules, 1))
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:_TOKENS])
