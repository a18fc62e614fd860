"""Implements the DFlash and DSpark families, which share one model."""

from distill.drafters.block.model import Block
from distill.drafters.block.recipe import DflashRecipe, DsparkRecipe
