"""Trains the EAGLE-3 and the DSpark of speculators. Importing this file needs that package."""

import math
from argparse import Namespace
from pathlib import Path

import torch
from loguru import logger
from speculators import SpeculatorModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.config import TrainConfig
from speculators.train.data import CollateFn
from speculators.train.optimizers import build_optimizers
from torch import Tensor, nn
from transformers import AutoConfig, get_linear_schedule_with_warmup

from bench.peers.learner import PeerLearner, reply_mask
from bench.peers.trials import EAGLE3
from distill import Document

_CLIP = 1.0  # Its trainer has no key for this.
_ROWS = 16  # A pass is padded to a multiple, since oneDNN compiles a kernel for each new shape.

logger.disable("speculators")  # It logs each file of the target that it reads.


class Speculators(PeerLearner):
    """Takes every setting that is not named here from the package's own defaults for the family."""

    def build(self) -> None:
        self.is_eagle = self.trial.kind == EAGLE3
        given = {
            "speculator_type": "eagle3" if self.is_eagle else "dspark",
            "verifier_name_or_path": str(self.target.pretrained.folder),
            "target_layer_ids": list(self.terms.taps),
            "draft_vocab_size": len(self.maps["d2t"]),
            "block_size": self.block_size,
            "mask_token_id": self.mask_token,
            "lr": self.trial.rate,
            "draft_attn_impl": "sdpa",  # FlexAttention has no backward on a CPU.
            "loss_implementation": "eager",  # The fused losses need Triton.
        }
        keys = TrainConfig.from_flat(given | self.trial.settings).flatten()
        family = SpeculatorModel.registry[keys["speculator_type"]]
        decoder = AutoConfig.for_model(keys["draft_arch"], **self.layer)
        is_reduced = len(self.maps["d2t"]) < self.target.vocab_size
        self.draft = family.from_training_args(decoder, **(self.maps if is_reduced else {}), **keys)
        self.draft.verifier_norm = nn.Identity()  # The cache holds the target's final states after their norm.
        for head in (self.draft.lm_head, self.draft.verifier_lm_head):
            head.to(self.dtype)  # They are frozen, and autocast would round them again in every pass.
        self.options, _ = family.get_trainer_kwargs(**keys)
        self.optimizers = build_optimizers(self.draft, Namespace(**keys))
        warmup = int(self.steps * (keys["scheduler_warmup_ratio"] or 0.01))  # As its trainer reckons.
        self.schedules = [get_linear_schedule_with_warmup(each, warmup, self.steps) for each in self.optimizers]
        self.parts = [self.draft, *self.optimizers, *self.schedules]

    def forward(self, document: Document, taps: Tensor, final: Tensor) -> tuple[Tensor, Tensor]:
        sample = {
            "hidden_states": taps,
            "input_ids": torch.tensor(document.tokens),
            "verifier_last_hidden_states": final,
            "loss_mask": reply_mask(document),
            "lengths": torch.tensor([document.length]),
            "position_ids": torch.arange(document.length),
        }
        # DSpark takes no anchor from a pack's last rows, and would pad its anchors up to `max_anchors`.
        rows = document.length + (0 if self.is_eagle else self.block_size)
        options = self.options | ({} if self.is_eagle else {"max_anchors": len(document.anchors)})
        collate = CollateFn(
            _ROWS * math.ceil(rows / _ROWS),
            final.shape[-1],
            dtype=self.dtype,
            preprocess=shift_batch if self.is_eagle else None,
        )
        batch = collate([sample])
        with self.target.runtime.autocast():
            _, loss, metrics = self.draft(**{name: batch[name] for name in batch if name != "error_records"}, **options)
        first = "full_acc_0" if self.is_eagle else "position_0_acc"
        return loss, metrics[f"{first}_sum"] / metrics[f"{first}_total"]

    def update(self) -> None:
        nn.utils.clip_grad_norm_(self.draft.parameters(), _CLIP)
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    def save(self, folder: Path) -> None:
        self.draft.save_pretrained(folder)
