"""Takes speculators' steps for bench.train_step. It runs in that package's environment, and imports nothing of ours.

Each line on standard input names a number of documents per pass, and is answered once a step is taken.
"""

import json
import sys

import torch
from safetensors.torch import load_file
from speculators.models.eagle3.core import Eagle3DraftModel
from transformers import AutoConfig


def serve(tensor_file: str, job: dict) -> None:
    tensors = load_file(tensor_file)
    config = AutoConfig.from_pretrained(job["target"])
    config.num_hidden_layers = 1
    config.tie_word_embeddings = False
    settings = {
        "ttt_steps": job["depth"],
        "ttt_step_loss_decay": 0.8,
        "loss_fn": "kl_div",
        "loss_implementation": "eager",
    }
    model = Eagle3DraftModel.from_training_args(
        config,
        t2d=tensors["t2d"],
        d2t=tensors["d2t"],
        verifier_name_or_path=job["target"],
        draft_vocab_size=len(tensors["d2t"]),
        target_layer_ids=job["taps"],
        norm_before_residual=False,
        draft_attn_impl="sdpa",
        **settings,
    ).float()
    model.lm_head.requires_grad_(job["train_head"])
    options, _ = Eagle3DraftModel.get_trainer_kwargs(**settings)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-4, fused=True)
    print("ready", sum(parameter.numel() for parameter in trainable), flush=True)
    names = ("hidden_states", "input_ids", "document_ids", "loss_mask", "verifier_last_hidden_states")
    for line in sys.stdin:
        for group in tensors["document_ids"].unique().split(int(line)):
            rows = torch.isin(tensors["document_ids"], group)
            model(**{name: tensors[name][rows][None] for name in names}, **options)[1].backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print("done", flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], json.loads(sys.argv[2]))
