"""Vision-language targets, on text alone and on rows with images."""

import base64
import functools
import http.server
import io
import shutil
import threading
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers import AutoModelForImageTextToText as ImageTextToText

import draftsmith
from conf.compose import compose_config
from distill import Document, Sampler, image_key, strip_marks
from distill.data import Source, parse_row, read_prompts, write_drawings
from distill.drafters import Corpus, Shape
from distill.formats.merged import write_merged
from distill.images import decode_image
from distill.targets import Pretrained, ReplyWriter, stored_form
from eval.decode import decode
from eval.inputs import Inputs
from eval.prompts import read_test_data
from tests import jobs, tiny, vision
from train.data.features import TargetFeatures
from train.data.stored_corpus import KeptDocuments


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return functools.cache(lambda kind: vision.save(root / kind, kind))


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(30):
        (tmp_path / f"data/{number}.png").write_bytes(vision.picture(number))
    return [tmp_path / f"data/{number}.png" for number in range(30)]


def inputs_for(model, folder, *settings):
    return Inputs(compose_config([f"target.model={model}", f"cache.dir={folder}", "runtime.device=cpu", *settings], {}))


def read(inputs, folder, rows, **fields):
    path = tiny.write_rows(folder / "data/rows.jsonl", rows)
    return read_prompts([Source(str(path), fields=fields)], inputs.renderer, max_bad_share=1)


@pytest.mark.parametrize("kind", vision.KINDS)
def test_a_wrapper_works_on_text(saved, kind, tmp_path):
    target = tiny.load_target(saved(kind))
    assert target.is_general == (kind == "qwen3_5")
    recipe = tiny.RECIPES["eagle3"]
    prompt = (1, 5, 4, 9, 12)
    data = Corpus([Document(prompt, (7, 8, 9, 10))], TargetFeatures(target, recipe.feature_layers(target.pretrained)))
    draft = tiny.reloaded(tiny.trained(target, recipe, data=data, max_steps=1, batch_size=1).drafter, tmp_path, target)
    output = decode(target, prompt, 8, Sampler(tiny.GREEDY), draft, Shape(3)).output_ids
    assert output == tiny.generate(saved(kind), prompt, 8, loader=ImageTextToText)


@pytest.mark.parametrize("kind", vision.KINDS)
def test_replies_and_features_in_a_batch_are_those_of_each_row_alone(saved, kind, pictures, tmp_path):
    inputs = inputs_for(saved(kind), tmp_path)
    chats = [vision.asking("w5 w6", pictures[0]), vision.asking("w5 w6", pictures[1]), vision.asking("w5 w6")]
    chats += [vision.asking("w7 w8 w9 w10", *pictures[2:4]), vision.asking("w7", pictures[5])]
    prompts = [each.prompt for each in read(inputs, tmp_path, [{"messages": chat} for chat in chats]).conversations]
    expected = {prompt: vision.generate(saved(kind), chat, 14) for prompt, chat in zip(prompts, chats, strict=True)}
    assert expected[prompts[0]][1] != expected[prompts[1]][1]
    for document, features in ReplyWriter(inputs.target, tiny.GREEDY, 14, taps=(1,)).write(prompts):
        assert (strip_marks(document.prompt), list(document.reply)) == expected.pop(document.prompt)
        alone = stored_form(inputs.target.forward_packed([document.marked_tokens], (1,)))
        assert_close(features, alone, atol=0.02, rtol=0.02)
    assert not expected


@pytest.mark.parametrize(("kind", "family"), [("gemma3", "dflash"), ("qwen3_5", "eagle3")])
def test_a_draft_trains_and_is_lossless_with_images(saved, kind, family, pictures, tmp_path):
    inputs = inputs_for(saved(kind), tmp_path)
    chat = vision.asking("w5 w6", pictures[0])
    (prompt,) = (each.prompt for each in read(inputs, tmp_path, [{"messages": chat}]).conversations)
    target = inputs.target
    _, reply = vision.generate(saved(kind), chat, 12)
    recipe = tiny.RECIPES[family]
    data = Corpus([Document(prompt, tuple(reply))], TargetFeatures(target, recipe.feature_layers(target.pretrained)))
    trainer = tiny.trained(target, recipe, data=data, max_steps=6, batch_size=1)
    draft = tiny.reloaded(trainer.drafter, tmp_path / "draft", target)
    run = decode(target, prompt, 12, Sampler(tiny.GREEDY), draft, Shape(3))
    assert run.output_ids == reply
    assert max(run.rounds) > 1


def test_the_whole_job_resumes_and_is_lossless_with_images(saved, pictures, command, small_job):
    kind = "idefics3"
    data = tiny.write_rows("data/rows.jsonl", [{"prompt": "w5 w6", "image": path.name} for path in pictures])
    job = (
        "distill",
        *small_job,
        f"target.model={saved(kind)}",
        f"data.path={data}",
        "select.evaluations=1",
        "run.dir=run",
    )
    jobs.interrupt(command, 3, *job, "features.mode=online")
    command(*job, "eval.with_lookup=true")
    report = tiny.read("run/report.json")
    samples = tiny.read("run/samples.jsonl")
    assert (report["prompts_trained_on"], tiny.read("run/data.json")["with_images"]) == (0, 30)
    assert "serve.launch" not in Path("run/best/README.md").read_text()
    decoder = draftsmith.load("run")
    for sample in samples:
        chat = vision.asking("w5 w6", *sample["images"])
        assert (sample["prompt_ids"], sample["output_ids"]) == vision.generate(saved(kind), chat, 12)
        assert decoder.generate(chat, 12).output_ids == sample["output_ids"]

    evaluation = "eval", "draft=run", f"eval.path={data}", "eval.limit=2", "eval.max_new_tokens=4"
    with pytest.raises(SystemExit, match="serves chains and no trees"):
        command(*evaluation, "eval.tree_nodes=[4]")
    Path(samples[0]["images"][0]).write_bytes(vision.picture(99))
    with pytest.raises(SystemExit, match="has changed or gone"):
        command(*job, "eval.lookup=false")
    shutil.rmtree("runs/cache")
    with pytest.raises(SystemExit, match="no record of a prompt's images"):
        command(*job, "eval.lookup=false")


def test_every_way_to_give_an_image_gives_the_same_prompt(saved, pictures, tmp_path):
    inputs = inputs_for(saved("idefics3"), tmp_path)
    content = vision.picture(0)
    text = {"type": "text", "text": "w5"}
    url = vision.data_url(content)
    encoded = base64.b64encode(content).decode()

    def said(*parts):
        return [{"role": "user", "content": list(parts)}]

    rows = [
        {"prompt": "w5", "image": "0.png"},
        {"question": "w5", "Image Path": str(pictures[0])},
        {"prompt": "w5", "images": f'["{url}"]'},
        {"conversations": [{"from": "human", "value": "<image>\nw5"}], "image": "0.png"},
        {"messages": said({"type": "image"}, text), "images": [{"path": "0.png"}]},
        {"body": {"messages": said({"type": "image_url", "image_url": {"url": url, "detail": "low"}}, text)}},
        {"messages": said({"type": "image_url", "image_url": f"file://{pictures[0]}"}, text)},
        {"model": "m", "input": said({"type": "input_image", "image_url": url}, text)},
        {"messages": said({"type": "image", "source": {"type": "base64", "data": encoded}}, text)},
        {"messages": said({"image": {"format": "png", "source": {"bytes": encoded}}}, {"text": "w5"})},
        {"contents": [{"parts": [{"inline_data": {"mime_type": "image/png", "data": encoded}}, {"text": "w5"}]}]},
        {"messages": [{"role": "user", "content": "w5", "images": [base64.urlsafe_b64encode(content).decode()]}]},
    ]
    reading = read(inputs, tmp_path, rows)
    assert (reading.counts()["rejected"], reading.counts()["lost"]) == ({"duplicate": len(rows) - 1}, {})
    (prompt,) = (each.prompt for each in reading.conversations)
    assert image_key(prompt)
    assert read(inputs, tmp_path, [{"prompt": "w5", "scan": "0.png"}], images="scan").conversations[0].prompt == prompt
    nested = read(inputs, tmp_path, [{"prompt": "w5", "meta": {"scan": "0.png"}}], images="meta.scan")
    assert nested.conversations[0].prompt == prompt
    table = pyarrow.Table.from_pylist([{"prompt": "w5", "image": {"bytes": content, "path": "gone.png"}}])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert read_prompts([Source(str(tmp_path / "rows.parquet"))], inputs.renderer).conversations[0].prompt == prompt
    whole = inputs_for(saved("idefics3"), tmp_path, "+data.image_args.do_image_splitting=false")
    assert len(read(whole, tmp_path, rows[:1]).conversations[0].prompt) < len(prompt)


def test_json_that_speaks_of_images_stays_text_and_no_place_for_one_stays_empty(saved, pictures, tmp_path):
    def with_result(text):
        call = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {"image": "w8"}}]}
        return {"messages": [{"role": "user", "content": "w5"}, call, {"role": "tool", "content": text}]}

    rows = [
        *map(with_result, ('{"image": "nginx"}', '{"image": null}', '[{"type": "image"}]')),
        {"prompt": '{"image": "w9"}'},
    ]
    rows += [{"prompt": "w6", "usage": {"images": 2}, "response_format": {"properties": {"image": {"type": "string"}}}}]
    inputs = inputs_for(saved("idefics3"), tmp_path)
    seen = [each.content for each in read(inputs, tmp_path, rows).conversations]
    assert seen[0] == parse_row(rows[0], {}).content
    assert all(chat in [parse_row(row, {}).content for row in rows] for chat in seen)
    assert not inputs.images.used
    rows = [{"prompt": "<image> w4", "image": None}, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}]
    rows += [{"prompt": "w5", "image": "a caption " * 40}, {"prompt": "w5", "image": "0.png", "image_path": "0.png"}]
    reading = read(inputs, tmp_path, rows)
    assert sorted(reading.rejected.values()) == [1, 2]
    assert len(reading.conversations[0].content.images()) == 1


def test_the_plan_and_a_target_that_was_loaded_first_take_images(saved, pictures, small_job, tmp_path, monkeypatch):
    data = tiny.write_rows(
        tmp_path / "data/rows.jsonl", [{"prompt": "w5", "image": path.name} for path in pictures[:9]]
    )
    inputs = inputs_for(saved("idefics3"), tmp_path, f"eval.path={data}")
    assert not inputs.target.images
    inputs.enable_vision_if_needed(read_test_data(inputs))
    assert inputs.target.images
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("train.plan.REPEATS", 1)
    assert draftsmith.plan(*small_job, f"target.model={saved('idefics3')}", f"data.path={data}", "plan.max_batch=1")[
        "drafts"
    ]


def test_bad_images_cost_their_rows_and_a_url_is_fetched_only_if_asked(saved, pictures, tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "data"))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    pictures[2].write_bytes(vision.picture(2)[:100])
    names = "0.png", "none.png", "2.png", "rows.jsonl", f"http://127.0.0.1:{server.server_port}/1.png"
    rows = [*({"prompt": "w5", "image": name} for name in names), {"prompt": "<image> <image>", "image": "0.png"}]
    try:
        assert read(inputs_for(saved("idefics3"), tmp_path), tmp_path, rows).counts()["rejected"] == {
            "an image file that is missing": 1,
            "an image that does not decode": 2,
            "an image at a URL": 1,
            "the number of images differs from the number of places for them": 1,
        }
        assert not asked
        fetching = inputs_for(saved("idefics3"), tmp_path, "data.fetch_images=true")
        rows = [rows[4], {"prompt": "w5", "image": "1.png"}, {"prompt": "w5", "image": names[4] + "x"}]
        assert read(fetching, tmp_path, rows).counts()["rejected"] == {
            "duplicate": 1,
            "an image that did not download": 1,
        }
    finally:
        server.shutdown()


def test_a_photo_is_turned_upright_and_a_clear_ground_is_white():
    photo = Image.new("RGBA", (4, 2))
    exif = Image.Exif()
    exif[0x0112] = 6
    photo.save(file := io.BytesIO(), "PNG", exif=exif)
    image = decode_image(file.getvalue())
    assert (image.size, image.getpixel((0, 0))) == ((2, 4), (255, 255, 255))


def test_the_drawings_of_two_splits_differ_and_the_experiment_runs_on_them(saved, command, tmp_path):
    train, test = (write_drawings(tmp_path, split, 20).parent for split in ("train", "test"))
    assert len({path.read_bytes() for folder in (train, test) for path in folder.glob("*.png")}) == 40
    sizes = "data.limit=6 train.max_steps=2 eval.limit=2 eval.max_new_tokens=8 select.limit=1 runtime.device=cpu"
    command("distill", "+experiment=smolvlm_256m", f"target.model={saved('idefics3')}", "run.dir=run", *sizes.split())
    assert tiny.read("run/report.json")["identical_outputs"] == 2


def test_an_image_can_belong_to_a_later_turn(saved, pictures, command, small_job):
    rows = [{"turns": [f"w5 w{10 + n}", "<image> w6"], "image": str(path)} for n, path in enumerate(pictures)]
    job = f"target.model={saved('idefics3')}", f"data.path={tiny.write_rows('turns.jsonl', rows)}"
    command("distill", *small_job, *job, "run.dir=run", "select.evaluations=1", "replies.max_new_tokens=8")
    documents = KeptDocuments(Path("run/corpus.safetensors"))
    assert {image_key(each.prompt) is None for each in documents} == {True, False}
    report = tiny.read("run/report.json")
    assert report["identical_outputs"] == report["prompts"] > 3


def test_an_adapter_for_the_text_model_is_merged_into_the_whole_one(saved, tmp_path):
    base = Pretrained(str(saved("gemma3")))
    tokens = torch.tensor([[3, 4, 5, 6]])
    text = AutoModelForCausalLM.from_config(base.config).eval()
    whole = base.load()
    text.model = whole.get_decoder()
    text.lm_head = whole.lm_head
    text.name_or_path = base.name
    adapted = get_peft_model(text, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    write_merged(tmp_path / "merged", Pretrained(str(tmp_path / "adapter")))
    merged = Pretrained(str(tmp_path / "merged"))
    assert (merged.whole_config.model_type, merged.sees_images) == ("gemma3", True)
    assert_close(merged.load(whole=True)(tokens).logits, adapted(tokens).logits, atol=1e-3, rtol=1e-3)


def test_a_held_prefix_does_not_hide_the_image_that_follows_it(saved, pictures, tmp_path):
    inputs = inputs_for(saved(vision.KINDS[0]), tmp_path)
    (row,) = read(inputs, tmp_path, [{"messages": vision.asking("w5 w6", pictures[0])}]).conversations
    document = Document(row.prompt, (7, 8, 9))
    target = inputs.target
    inputs.prefixes.start(target.new_cache(), row.prompt[:1], (1,))

    features = inputs.prefixes.features_of(target.new_cache(), document, (1,))

    assert image_key(row.prompt[:1]) is None
    assert_close(features, target.features_of(target.new_cache(), document, (1,)))
