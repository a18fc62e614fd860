"""Holds the settings for fine-tuning the MTP head that a target ships with."""

from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from distill import atomic, require
from distill.drafters import Corpus, Traits
from distill.drafters.mtp.config import MtpTraits
from distill.drafters.mtp.files import HeadFiles
from distill.drafters.mtp.model import Mtp
from distill.drafters.recipe import FeedbackRecipe
from distill.targets import FINAL, Pretrained, Target


@dataclass
class MtpRecipe(FeedbackRecipe):
    """Starts from the target's own head, or from `init`. The embedding and the output head stay the target's."""

    stable_name = "distill.drafters.mtp.MtpRecipe"
    family = Mtp
    family_traits = MtpTraits("mtp")
    takes_dialogues = True

    depth: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.vocab_size is None, "Engines give an MTP head the target's vocabulary. Unset drafter.vocab_size.")

    @property
    def default_lr(self) -> float:
        return 1e-3 if self.lora_rank else 1e-4

    def feature_layers(self, target: Pretrained) -> tuple[int, ...]:
        self.traits(target)
        return (FINAL,)

    def traits(self, target: Pretrained) -> Traits:
        return Mtp.traits(self.saved() or target.base or target, target)

    def new(self, target: Target, corpus: Corpus) -> Mtp:
        return Mtp.load(target.pretrained.base or target.pretrained, target)

    @classmethod
    def ships_with(cls, target: Pretrained) -> bool:
        return HeadFiles(target.base or target).seem_to_hold_one

    @classmethod
    def extract(cls, target: Pretrained, root: Path) -> Path:
        (files := HeadFiles(target.base or target)).require_head()
        folder = root / files.key / "native"
        with FileLock(folder.parent / "lock"):
            if not folder.exists():
                with atomic(folder, is_model=True) as scratch:
                    scratch.mkdir()
                    files.write(scratch, {})
                    target.copy_tokenizer(scratch)
        return folder
