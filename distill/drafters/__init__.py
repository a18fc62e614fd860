"""Puts the draft families behind one interface."""

from distill.drafters.base import Corpus, Drafter, Drafting, HasHeadInput, Proposer, Unroll, cast_parameters, copy_draft
from distill.drafters.checkpoint import is_reduced, open_draft, read_tensors, save_flat, stored_tensors
from distill.drafters.layers import checked_taps, decoder_settings, hidden_linears
from distill.drafters.loading import (
    LOOKUP,
    load_draft,
    planned_traits,
    saved_traits,
    shipped_families,
    untrained_sibling,
)
from distill.drafters.proposal import DEFAULT_DEPTH, Level, Proposal, Shape, ancestry
from distill.drafters.recipe import Deepening, Recipe
from distill.drafters.tapped import TappedDrafter, TappedRecipe
from distill.drafters.traits import Traits
from distill.drafters.vocab import choose_vocabulary, coverage, require_same_tokens, vocabulary_maps
