"""Puts the draft families behind one interface."""

from distill.drafters.base import Corpus, Drafter, Proposer, Unroll, cast_parameters
from distill.drafters.checkpoint import is_reduced, open_draft, read_tensors, save_flat, stored_tensors
from distill.drafters.layers import checked_taps, copy_layers, decoder_settings, heads, require_copyable
from distill.drafters.loading import LOOKUP, load_draft, planned_traits, saved_traits, shipped_families
from distill.drafters.proposal import DEFAULT_DEPTH, Level, Proposal, Shape, ancestry
from distill.drafters.recipe import Recipe
from distill.drafters.tapped import TappedDrafter, TappedRecipe
from distill.drafters.traits import FULL_VOCABULARY, Rules, Traits
from distill.drafters.vocab import choose_vocabulary, coverage, require_same_tokens, vocabulary_maps
