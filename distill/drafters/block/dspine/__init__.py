"""Implements the DSpine family: a causal DFlash in which each slot gets a message from the slot before it."""

from distill.drafters.block.dspine.model import Dspine
from distill.drafters.block.dspine.recipe import DspineRecipe
