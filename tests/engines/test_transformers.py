"""transformers' own speculative decoding, started by the model card's code. It runs with `make test`."""

import pytest
import torch

from tests import served


def generated(code, prompts):
    """Each prompt's output, and how many passes the target made."""
    scope = {}
    passes = []
    results = []
    exec(code, scope)
    target = scope["target"]
    target.register_forward_hook(lambda *_: passes.append(None))
    for prompt in prompts:
        passes.clear()
        tokens = torch.tensor([prompt])
        options = scope["options"] | {"do_sample": False}
        output = target.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=served.LENGTH, **options
        )
        results.append((output[0, len(prompt) :].tolist(), len(passes)))
    return results


@pytest.mark.parametrize("wrong", [False, True], ids=["as-saved", "wrong-tap"])
def test_dflash_takes_our_rounds(runs, tmp_path, wrong):
    run = runs["dflash"]
    code = served.from_card(run / "best", "transformers")
    if wrong:
        code = code.replace(str(run / "best"), str(served.with_a_wrong_tap(run, tmp_path / "wrong")))
    outputs, passes = zip(*generated(code, served.prompts(run)), strict=True)
    expected = served.expected(run, runs.target)
    assert list(outputs) == [counts.output for counts in expected]
    # With equal outputs, equal steps mean equally many accepted tokens. One pass is the prefill.
    assert ([count - 1 for count in passes] == [counts.steps for counts in expected]) != wrong


def test_lm_takes_our_rounds(runs, monkeypatch):
    """Its first pass verifies too, so it starts from our first anchor."""
    run = runs["lm"]
    pairs = [(p, c) for p, c in zip(served.prompts(run), served.expected(run, runs.target), strict=True) if c.steps]
    monkeypatch.setattr(served, "LENGTH", served.LENGTH - 1)
    results = generated(served.from_card(run / "best", "transformers"), [(*p, c.output[0]) for p, c in pairs])
    assert results == [(counts.output[1:], counts.steps) for _, counts in pairs]
