"""One draft serves many LoRA adapters, each of which answers its own rows as it would if it were merged."""

import json
from pathlib import Path

import gguf
import pytest
import torch
from torch.testing import assert_close

import draftsmith
from distill import Document, Sampler, UserError, strip_marks, terms_of, with_terms
from distill.marks import Terms
from distill.runtime import Runtime
from distill.targets import Pretrained, ReplyWriter, Target
from distill.targets.lora import adapters_of
from eval.decode import PLAIN, Decoding
from tests import tiny
from tests.terms import save_adapter, save_byte_model
from train.data.features import TargetFeatures
from train.data.stored_corpus import CORPUS, KeptDocuments

TAPS = (1, 2)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    settings = {"sql": {}, "chat-2": {"r": 12, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]}}
    folders = {name: tmp_path_factory.mktemp("lora") for name in settings}
    return {name: str(save_adapter(folders[name], base, len(name), **own)) for name, own in settings.items()}


@pytest.fixture(scope="module")
def merged(base, adapters):
    return {name: tiny.load_target(folder, stops=True) for name, folder in (adapters | {None: base}).items()}


def load(base, adapters, kernels="auto", general=False):
    return Target(Pretrained(str(base), adapters=adapters), Runtime.choose("cpu", kernels=kernels), general=general)


def merged_reply(merged, prompt, length):
    ((document, _),) = ReplyWriter(merged[terms_of(prompt).adapter], tiny.GREEDY, length).write(
        [tuple(strip_marks(prompt))]
    )
    return document.reply


@pytest.mark.parametrize(("kernels", "general"), [("auto", False), ("stock", False), ("auto", True)])
def test_replies_features_and_interleaved_decoding_are_those_of_each_merged_adapter(
    base, adapters, merged, kernels, general
):
    target = load(base, adapters, kernels, general)
    prompts = [with_terms(prompt, Terms(name)) for prompt in tiny.prompts(2) for name in merged]
    expected = {prompt: merged_reply(merged, prompt, 8) for prompt in prompts}
    assert len(set(expected.values())) == len(prompts)
    assert {each.prompt: each.reply for each, _ in ReplyWriter(target, tiny.GREEDY, 8).write(prompts)} == expected

    documents = [Document(*each) for each in expected.items()]
    alone = [
        TargetFeatures(merged[terms_of(each.prompt).adapter], TAPS)(
            [Document(tuple(strip_marks(each.prompt)), each.reply)]
        )
        for each in documents
    ]
    assert_close(
        TargetFeatures(target, TAPS)(documents).taps, torch.cat([each.taps for each in alone]), atol=1e-3, rtol=0.01
    )

    runs = [Decoding(target, prompt, Sampler(tiny.GREEDY)) for prompt in prompts]
    for run in runs * 3:
        run.round(PLAIN)
    assert [tuple(run.result.output_ids) for run in runs] == [reply[:4] for reply in expected.values()]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"use_dora": True}, "use_dora"), ({"target_modules": ["q_proj", "lm_head"]}, "more than the layers")],
)
def test_an_adapter_that_cannot_be_served_beside_others_is_refused(base, tmp_path, settings, reason):
    target = Pretrained(str(base), adapters={"x": str(save_adapter(tmp_path, base, 0, **settings))})
    with pytest.raises(UserError, match=reason):
        assert adapters_of(target)["x"].fingerprint


@pytest.mark.parametrize("sizes", [{"hidden_size": 16}, {"num_hidden_layers": 5}])
def test_an_adapter_of_another_base_is_refused(base, tmp_path, sizes):
    other = tiny.save_model(tmp_path / "other", **sizes)
    with pytest.raises(UserError, match="does not fit"):
        load(base, {"x": str(save_adapter(tmp_path / "lora", other, 0))})


def test_a_job_trains_tests_and_serves_each_row_with_its_adapter(command, small_job, base, adapters, merged):
    models = ["sql", "base:chat-2", "unheard-of"]
    rows = [{"model": models[number % 3], "prompt": f"{number} {number * 7919}"} for number in range(60)]
    named = ",".join(f"{name}:{place}" for name, place in adapters.items())
    job = [
        f"target.model={base}",
        f"target.adapters={{{named}}}",
        f"data.path={tiny.write_rows(Path('log.jsonl'), rows)}",
    ]
    command("plan", *small_job, *job, "run.dir=plan")
    command("distill", *small_job, *job, "eval.limit=12", "run.dir=run")
    documents = list(KeptDocuments(Path("run", CORPUS)))
    assert {terms_of(each.prompt).adapter for each in documents} == {"sql", "chat-2", None}
    assert all(each.reply[:6] == merged_reply(merged, each.prompt, 6) for each in documents)
    assert list(tiny.read("run/data.json")["lost"]) == [
        "a model that is not in target.adapters, for which the base answers"
    ]

    command("eval", "draft=run", "run.dir=again")
    for run in ("run", "again"):
        slices = tiny.read(f"{run}/report.json")["slices"]["adapter"]
        assert sorted(row["name"] for row in slices) == ["(none)", "chat-2", "sql"]
    reply = draftsmith.load("run").generate("a", 6, model="sql")
    assert tuple(reply.output_ids) == merged_reply(merged, with_terms(reply.prompt_ids, Terms("sql")), 6)

    card = Path("run/best/README.md").read_text()
    pairs = " ".join(f"{name}={place}" for name, place in adapters.items())
    assert f"--lora-modules {pairs} --enable-lora --max-lora-rank 16 --max-loras 2" in card
    assert f"--lora-paths {pairs} --enable-lora" in card
    assert "--lora-scaled export/gguf/adapters/sql.gguf:0,export/gguf/adapters/chat-2.gguf:0" in card
    command("export", "draft=run", "format=gguf", "run.dir=export")
    assert len(gguf.GGUFReader("export/gguf/adapters/chat-2.gguf").tensors) == 4 * 2 * 2


def test_an_adapter_with_new_weights_gets_new_replies(command, small_job, base, tmp_path):
    rows = [{"model": "a", "prompt": f"{number} {number * 7919}"} for number in range(30)]
    job = [*small_job, f"target.model={base}", f"target.adapters.a={tmp_path}/a"]
    job.append(f"data.path={tiny.write_rows(Path('log.jsonl'), rows)}")
    replies = []
    for seed in range(2):
        save_adapter(tmp_path / "a", base, seed)
        command("distill", *job, "run.test=false", f"run.dir=run{seed}")
        replies.append(json.dumps(sorted(each.reply for each in KeptDocuments(Path(f"run{seed}", CORPUS)))))
    assert replies[0] != replies[1]
