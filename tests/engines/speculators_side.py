"""Runs in speculators' own environment: saves a random draft by its classes, or loads ours, and writes its logits."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorsConfig, VerifierConfig
from speculators.models import dflash, dflash2, dspark, eagle3
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig

CLASSES = {
    "eagle3": (eagle3.Eagle3SpeculatorConfig, eagle3.Eagle3DraftModel),
    "dflash": (dflash.DFlashSpeculatorConfig, dflash.DFlashDraftModel),
    "dflash2": (dflash2.DFlash2SpeculatorConfig, dflash2.DFlash2DraftModel),
    "dspark": (dspark.DSparkSpeculatorConfig, dspark.DSparkDraftModel),
}


def make(case):
    target = AutoConfig.from_pretrained(case["target"])
    config_class, model_class = CLASSES[case["family"]]
    sizes = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim rope_parameters"
    decoder = AutoConfig.for_model(**case["decoder"], **{name: getattr(target, name) for name in sizes.split()})
    decoder._attn_implementation = "sdpa"
    about = SpeculatorsConfig(
        algorithm=case["family"],
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=case["target"], architectures=target.architectures),
    )
    model = model_class(config_class(transformer_layer_config=decoder, speculators_config=about, **case["options"]))
    size = case["options"]["draft_vocab_size"]
    if size < target.vocab_size:
        kept = torch.randperm(target.vocab_size)[:size].sort().values
        members = torch.zeros(target.vocab_size, dtype=torch.bool).index_fill_(0, kept, True)
        model.load_vocab_mappings(members, kept - torch.arange(size))
    model.load_verifier_weights()
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.normal_(float(parameter.ndim == 1), 0.1)
    model.save_pretrained(case["folder"])
    return model


def opened(case):
    config = CLASSES[case["family"]][0].from_pretrained(case["folder"])
    config.transformer_layer_config._attn_implementation = "sdpa"
    return SpeculatorModel.from_pretrained(case["folder"], config=config)


def logits(model, family, tokens, taps, anchors):
    """[anchors, depth, draft vocabulary]"""
    if family == "eagle3":
        seen = []
        model.lm_head.register_forward_hook(lambda _, __, output: seen.append(output[0]))
        model(taps[None, :-1], tokens[None, 1:], torch.zeros_like(tokens[None, 1:]), ttt_steps=3)
        return torch.stack(seen, 1)[anchors - 1]
    supervised = torch.zeros_like(tokens).index_fill_(0, anchors, 1)
    final = taps[None, :, : model.hidden_size]
    inputs = taps[None], tokens[None], supervised[None], final, torch.zeros_like(tokens[None])
    hidden, scores, _, _, rows = model._backbone_forward(*inputs, max_anchors=len(anchors))
    hidden, scores, block = (x.view(len(anchors), model.block_size, -1) for x in (hidden, scores, tokens[rows]))
    if not model.config.sample_from_anchor:
        hidden = hidden[:, 1:]
        scores = scores[:, 1:]
        block = block[:, :-1]
    if family == "dspark":
        scores = scores + model.markov_head.block_bias(prev_token_ids=block[..., 0], hidden_states=hidden)
    if family == "dflash2":
        candidates, chosen = model.candidate_selector.select(scores, hidden, block[..., 0])
        scores = torch.full_like(scores, -torch.inf).scatter(-1, candidates, chosen)
    return scores


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for case in json.loads(Path(sys.argv[1]).read_text()):
        model = (make if "options" in case else opened)(case).float().eval()
        save_file({"logits": logits(model, case["family"], **load_file(case["inputs"])).contiguous()}, case["outputs"])
