"""The prompts that a target writes for itself."""

import json

import pytest

from distill import Document, UserError
from distill.data import SelfPrompts
from distill.targets import ReplyWriter
from tests import chats, tiny


def test_attempts_at_one_prefix_differ_and_are_not_written_twice(target, tmp_path, monkeypatch):
    prompts = SelfPrompts(
        tmp_path, chats.renderer("<s>{{ messages[0].content }}", max_tokens=9), weights="w", count=3, seed=0
    )
    with pytest.raises(UserError, match="of the target's 32 attempts"):  # Eight tokens are too short for a prompt.
        prompts.write(lambda: target)
    (path,) = prompts.folder.glob("attempts-*.json")
    assert len(set(map(json.dumps, tiny.read(path)["ids"]))) > 24
    monkeypatch.setattr(ReplyWriter, "write", None)
    with pytest.raises(UserError, match="of the target's 32 attempts"):
        prompts.write(lambda: target)


@pytest.mark.parametrize("ending", ["<|end|>", "[/INST]It is late"])
def test_a_users_turn_need_not_end_in_a_stop_token(target, tmp_path, monkeypatch, ending):
    renderer = chats.renderer("<s>{{ messages[0].content }}" + ending[:7])
    renderer.tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    texts = {"What is\nthe time now?", "Where is my parcel?", "Name three rivers."}
    attempts = [*(text + ending for text in texts), "This one never ends"]
    documents = [Document((1,), tuple(renderer.tokenizer.encode(text, add_special_tokens=False))) for text in attempts]
    monkeypatch.setattr(ReplyWriter, "write", lambda *_: ((document, None) for document in documents))
    prompts = SelfPrompts(tmp_path, renderer, weights="w", count=4, seed=0)
    prompts.write(lambda: target)
    assert {json.loads(row)["prompt"] for row in prompts.path.read_text().splitlines()} == texts
