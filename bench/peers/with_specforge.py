"""Trains the EAGLE-3 and the DSpark of SpecForge. Importing this file needs that package."""

import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from specforge.config.schema import TrainingConfig
from specforge.runtime.contracts import TrainBatch
from torch import Tensor, nn
from transformers import LlamaConfig, Qwen3Config

from bench.peers.learner import PeerLearner, reply_mask
from bench.peers.trials import EAGLE3
from distill import Document, log


def _import_for_cpu(name: str) -> Any:
    """Import a module of SpecForge uncompiled, as ours runs, and with a blank where its GPU kernels import Triton."""
    import torch._dynamo  # noqa: F401  It must not take the blank for Triton.

    blanks = {each: mock.MagicMock() for each in ("triton", "triton.language") if each not in sys.modules}
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
        importlib.import_module("specforge.modeling.draft")
        sys.modules.update(blanks)
        try:
            importlib.import_module("specforge.core.loss")
        finally:
            for each in blanks:
                del sys.modules[each]
        return importlib.import_module(f"specforge.{name}")


drafts = _import_for_cpu("modeling.draft")
eagle3 = _import_for_cpu("algorithms.eagle3.model")
blocks = _import_for_cpu("algorithms.common.dflash_family_model")
strategies = _import_for_cpu("training.strategies.base")
target_head = _import_for_cpu("modeling.target.target_head")
optimizer = _import_for_cpu("optimizer")
# The package's own reference for its Triton loss.
eagle3.LogSoftmaxLoss = SimpleNamespace(apply=_import_for_cpu("core.loss")._compute_loss)
optimizer.print_on_rank0 = log.debug  # Its own needs a process group.


class SpecForge(PeerLearner):
    """Takes every setting that is not named here from the package's own defaults."""

    def build(self) -> None:
        self.is_eagle = self.trial.kind == EAGLE3
        keys = TrainingConfig(learning_rate=self.trial.rate, attention_backend="sdpa", **self.trial.settings)
        # Its own loader of the head takes only a checkpoint with an index of shards.
        head = target_head.TargetHead(str(self.target.pretrained.folder)).requires_grad_(False).to(self.dtype)
        head.fc.weight.copy_(self.target.head_weight)
        self.strategy = self._eagle3(keys, head) if self.is_eagle else self._dspark(keys, head)
        self.draft = self.strategy.trainable_module().to(self.dtype).draft_model
        self.optimizer = optimizer.BF16Optimizer(
            self.draft,
            lr=keys.learning_rate,
            max_grad_norm=keys.max_grad_norm,
            total_steps=self.steps,
            warmup_ratio=keys.warmup_ratio,
            lr_scheduler=keys.lr_scheduler,
        )
        self.parts = [self.draft, self.optimizer]

    def _eagle3(self, keys: TrainingConfig, head: nn.Module) -> Any:
        config = LlamaConfig(
            **self.layer,
            draft_vocab_size=len(self.maps["d2t"]),
            eagle_config={"eagle_aux_hidden_state_layer_ids": self._layer_ids()},
        )
        draft = drafts.LlamaForCausalLMEagle3(config, attention_backend=keys.attention_backend)
        draft.load_state_dict(self.maps | {"embed_tokens.weight": self.target.embedding.weight}, strict=False)
        draft.freeze_embedding()
        model = eagle3.OnlineEagle3Model(
            draft, length=keys.ttt_length, attention_backend=keys.attention_backend, lk_loss_type=keys.lk_loss_type
        )
        return strategies.Eagle3TrainStrategy(model, target_head=head, compact_teacher=keys.compact_teacher)

    def _dspark(self, keys: TrainingConfig, head: nn.Module) -> Any:
        """Build DSpark, whose heads have no defaults here, with speculators' and ours. It scores all tokens."""
        is_grouped = self.layer["num_key_value_heads"] < self.layer["num_attention_heads"]
        own = {
            "target_layer_ids": self._layer_ids(),
            "mask_token_id": self.mask_token,
            "attention_mode": "gqa" if is_grouped else "mha",
            "markov_rank": 256,
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
        config = Qwen3Config(
            **self.layer,
            block_size=self.block_size,
            num_target_layers=self.target.config.num_hidden_layers,
            dflash_config=own,
            attn_implementation=keys.attention_backend,
        )
        model = blocks.OnlineDSparkModel(
            drafts.DSparkDraftModel(config),
            target_lm_head=head.fc,
            target_embed_tokens=nn.Embedding.from_pretrained(self.target.embedding.weight.detach().clone()),
            mask_token_id=self.mask_token,
            block_size=self.block_size,
            attention_backend=keys.attention_backend,
            num_anchors=keys.num_anchors,
            loss_decay_gamma=keys.loss_decay_gamma,
            dspark_ce_loss_alpha=keys.dspark_ce_loss_alpha,
            dspark_l1_loss_alpha=keys.dspark_l1_loss_alpha,
            dspark_confidence_head_alpha=keys.dspark_confidence_head_alpha,
            objective_chunk_blocks=keys.objective_chunk_blocks,
        )
        return strategies.DSparkTrainStrategy(model)

    def _layer_ids(self) -> list[int]:
        """Return the taps as SpecForge counts them, by layers' outputs."""
        return [tap - 1 for tap in self.terms.taps]

    def forward(self, document: Document, taps: Tensor, final: Tensor) -> tuple[Tensor, Tensor]:
        tensors = (_eagle3_tensors if self.is_eagle else _dspark_tensors)(document, taps, final)
        batch = TrainBatch(
            sample_ids=[""],
            strategy=self.strategy.name,
            tensors={name: tensor[None] for name, tensor in tensors.items()},
            metadata={"target_repr": "hidden_state"},
        )
        output = self.strategy.forward_loss(batch)
        if self.is_eagle:
            return output.loss, output.metrics["acces"][0]
        right, anchors = output.ratio_metrics["accuracy_position"]
        return output.loss, right[0] / anchors[0]

    def update(self) -> None:
        self.optimizer.step()

    def save(self, folder: Path) -> None:
        self.draft.save_pretrained(folder)


def _eagle3_tensors(document: Document, taps: Tensor, final: Tensor) -> dict[str, Tensor]:
    return {
        "input_ids": torch.tensor(document.tokens),
        "attention_mask": torch.ones(document.length, dtype=torch.long),
        "loss_mask": reply_mask(document).roll(-1).long(),  # Row t reads token t + 1, which is the anchor.
        "hidden_state": taps,
        "target": final,
    }


def _dspark_tensors(document: Document, taps: Tensor, final: Tensor) -> dict[str, Tensor]:
    """Add a row for the reply's last token. It is only a label, so nothing reads its features."""
    return {
        "input_ids": torch.tensor([*document.tokens, document.reply[-1]]),
        "loss_mask": F.pad(reply_mask(document).long(), (0, 1), value=1),
        "hidden_states": F.pad(taps, (0, 0, 0, 1)),
        "target_last_hidden_states": F.pad(final, (0, 0, 0, 1)),
    }
