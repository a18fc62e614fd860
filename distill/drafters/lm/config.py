"""Describes a standalone draft."""

from distill.drafters.traits import Traits

VOCABULARY_FILE = "draft_vocabulary.json"


class LmTraits(Traits):
    standalone = True
    extra_files = (VOCABULARY_FILE,)
