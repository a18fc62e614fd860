import json
import shlex
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from distill.drafters import load_draft
from distill.formats import gguf_file
from tests import exports, served, tiny
from tests.distill.test_own_tables import distributions

RECIPES = tiny.RECIPES | {"dflash2": replace(tiny.RECIPES["dflash2"], vocab_size=None)}


@pytest.fixture(scope="module")
def drafts(runs, tmp_path_factory):
    """Gives the folder of an untrained draft of a family, for the tests that need no report."""
    target = tiny.load_target(runs.target)
    return cache(lambda family: exports.save(tmp_path_factory.mktemp(family) / "draft", target, RECIPES[family]))


@pytest.fixture
def export(command, runs):
    return lambda draft, *settings: command("export", f"draft={draft}", f"target.model={runs.target}", *settings)


def edit(folder, **fields):
    (folder / "config.json").write_text(json.dumps(tiny.read(folder / "config.json") | fields))


def test_an_eagle3_gguf_has_absolute_ids_interleaved_rows_and_the_taps(command, runs):
    command("export", f"draft={runs['eagle3']}", "format=gguf")
    (folder,) = Path("runs").glob("*-export-*/gguf")
    reader = gguf.GGUFReader(folder / "draft.gguf")
    saved = load_file(runs["eagle3"] / "best/model.safetensors")
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    assert reader.get_field("eagle3.target_layers").contents() == [1, 3, 5]
    assert tensors["d2t"].tolist() == saved["t2d"].nonzero()[:, 0].tolist()
    assert np.array_equal(tensors["blk.0.attn_q.weight"][:4], saved["midlayer.self_attn.q_proj.weight"][[0, 16, 1, 17]])
    assert (folder / "tokenizer.json").read_bytes() == (runs.target / "tokenizer.json").read_bytes()
    assert served.from_card(folder, "llama.cpp")[1:5:2] == ["-m", "-md"]
    assert all(Path(path).is_file() for path in served.from_card(folder, "llama.cpp")[2:5:2])


@pytest.mark.parametrize(("family", "dtype"), [("dspark", "q8_0"), ("dflash", "bf16"), ("lm", "f16")])
def test_matrices_take_the_type_and_vectors_stay_fp32(export, drafts, family, dtype):
    export(drafts(family), f"export.dtype={dtype}", "export.target=false", "run.dir=out")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("out/gguf/draft.gguf").tensors}
    assert (types["blk.0.ffn_up.weight"], types["output_norm.weight"]) == (dtype.upper(), "F32")
    assert not Path("out/gguf/target.gguf").exists()


def test_an_export_that_reads_back_wrongly_is_dropped_and_the_earlier_one_kept(export, drafts, monkeypatch):
    export(drafts("dflash"), "run.dir=out")
    before = Path("out/gguf/draft.gguf").read_bytes()
    monkeypatch.setattr(gguf_file.gguf, "quantize", lambda data, _: data * 1.01)
    with pytest.raises(SystemExit, match="reads back with other"):
        export(drafts("dflash"), "run.dir=out")
    assert Path("out/gguf/draft.gguf").read_bytes() == before


@pytest.mark.parametrize("family", ["eagle3", "dflash", "dflash2", "dspark", "dspine"])
def test_the_speculators_layout_decodes_the_same_and_warm_starts(export, drafts, runs, tmp_path, family):
    export(drafts(family), "format=speculators", "run.dir=out")
    assert "transformer_layer_config" in tiny.read("out/speculators/config.json")
    target = tiny.load_target(runs.target)
    expected = distributions(load_draft(str(drafts(family)), target), target)
    assert torch.equal(distributions(load_draft("out/speculators", target), target), expected)

    flat = exports.export(tmp_path / "out/speculators", target.pretrained, "native")
    assert tiny.read(flat / "config.json") == tiny.read(drafts(family) / "config.json")

    recipe = replace(RECIPES[family], init="out/speculators", new_vocabulary=False)
    warm = recipe.build(target, tiny.corpus(target, recipe, count=2, length=6))
    torch.testing.assert_close(distributions(tiny.reloaded(warm, tmp_path / "warm", target), target), expected)


def test_a_block_that_predicts_from_its_anchor_keeps_doing_so_when_saved_again(target, tmp_path):
    tiny.reloaded(tiny.trainer(target, tiny.RECIPES["dflash"]).drafter, tmp_path / "a", target)
    edit(tmp_path / "a", architectures=["Qwen3DSparkModel"], markov_rank=0, num_anchors=512)
    published = tiny.trainer(target, type(tiny.RECIPES["dflash"])(init=str(tmp_path / "a"), depth=3)).drafter
    assert tiny.reloaded(published, tmp_path / "b", target).layout.from_anchor


def test_a_checkpoint_in_shards_loads(target, tmp_path):
    whole = tiny.reloaded(tiny.trainer(target, tiny.RECIPES["dflash"]).drafter, tmp_path, target)
    tensors = load_file(tmp_path / "model.safetensors")
    places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for part in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == part}, tmp_path / part)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (tmp_path / "model.safetensors").unlink()
    assert torch.equal(load_draft(str(tmp_path), target).norm.weight, whole.norm.weight)


def test_the_card_has_the_figures_and_commands_that_survive_an_odd_path(command, runs, tmp_path):
    command("export", f"draft={runs['eagle3']}", "format=native", 'run.dir="it\'s ```; a run"')
    folder = tmp_path / "it's ```; a run" / "native"
    card = (folder / "README.md").read_text()
    report = tiny.read(runs["eagle3"] / "report.json")
    assert f"| 3 | {report['accept_length']:.2f} | {report['speedup']['value']:.2f}x" in card
    assert "It cannot serve the eagle3 family" in card
    (serve,) = (shlex.split(line) for line in card.splitlines() if line.startswith("vllm"))
    assert json.loads(serve[-1]) == {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 3}
    (again,) = (shlex.split(line) for line in card.splitlines() if line.startswith("draftsmith export"))
    command(*again[1:])
    assert Path("export/gguf/draft.gguf").exists()


def test_a_push_is_private_and_its_card_names_the_hub(command, runs, monkeypatch):
    calls = {}

    class Hub:
        def create_repo(self, name, **options):
            calls.update(options)

        def repo_info(self, name):
            return SimpleNamespace(private=name != "team/open")

        def upload_folder(self, repo_id, folder_path, **_):
            calls[repo_id] = served.from_card(folder_path, "vLLM")[-1]

    monkeypatch.setattr(huggingface_hub, "HfApi", Hub)
    job = ["export", f"draft={runs['eagle3']}", "format=native", "export.push=team/draft", "run.dir=out"]
    command(*job)
    assert (calls["private"], json.loads(calls["team/draft"])["model"]) == (True, "team/draft")
    with pytest.raises(SystemExit, match="it is public"):
        command(*job, "export.push=team/open")
    monkeypatch.delattr(Hub, "upload_folder")
    with pytest.raises(SystemExit, match=r"The export is in .*pushing it to team/draft failed"):
        command(*job)


def test_refusals_name_their_cause(export, drafts, tmp_path):
    variant = shutil.copytree(drafts("eagle3"), tmp_path / "variant")
    edit(variant, norm_output=True)
    export(drafts("lm"), "run.dir=mine")
    Path("mine/gguf/quantised.gguf").touch()
    for arguments, cause in (
        ([variant], "llama.cpp cannot serve norm_output"),
        ([drafts("lm"), "format=speculators"], "no lm family"),
        ([drafts("lm"), "format=onnx"], "use gguf, speculators or native"),
        ([drafts("lm"), "run.dir=mine"], "holds quantised.gguf, which would be overwritten"),
        (["lookup"], "one draft with weights"),
    ):
        with pytest.raises(SystemExit, match=cause):
            export(*arguments)


def test_what_an_engine_cannot_serve_is_said_before_training(command, small_job, caplog):
    with pytest.raises(SystemExit, match="the eagle3 family"):
        command("distill", *small_job, "serve.engine=transformers", "dry_run=true")
    command("distill", *small_job, "serve.engine=llamacpp", "eval.tree_nodes=[8]", "dry_run=true")
    assert "llama.cpp ignores eval.tree_nodes" in caplog.text


@pytest.mark.parametrize(("family", "form"), [("eagle3", "native"), ("dspark", "speculators"), ("lm", "gguf")])
def test_a_draft_that_lacks_a_tensor_is_not_exported(export, drafts, family, form):
    path = shutil.copytree(drafts(family), Path("cut")) / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if "up_proj" not in name}, path)
    with pytest.raises(SystemExit, match="up_proj"):
        export("cut", f"format={form}")


def test_a_card_has_figures_only_of_this_draft_on_this_target(command, runs, drafts, tmp_path):
    def is_measured(draft, *settings):
        command("export", f"draft={draft}", "format=native", "run.dir=out", *settings)
        return "| Accept length |" in Path("out/native/README.md").read_text()

    copy = shutil.copytree(runs["eagle3"] / "best", "copy")
    tuned = shutil.copytree(runs.target, tmp_path / "tuned")
    assert not is_measured(copy)
    assert is_measured(copy, f"export.report={runs['eagle3']}")
    assert is_measured(runs["eagle3"], f"target.model={tuned}")
    edit(tuned, rms_norm_eps=0.1)
    assert not is_measured(runs["eagle3"], f"target.model={tuned}")
    with pytest.raises(SystemExit, match="no report of this draft"):
        is_measured(drafts("eagle3"), f"target.model={runs.target}", f"export.report={runs['eagle3']}")


def test_the_cards_export_keeps_the_targets_revision(export, drafts):
    export(drafts("lm"), "format=native", "run.dir=out", "target.revision=abc")
    assert "target.revision=abc format=gguf" in Path("out/native/README.md").read_text()
