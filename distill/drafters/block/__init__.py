"""Implements the DFlash and DSpark families, which share one model, and DFlash2, which extends it."""

from distill.drafters.block.dflash2 import Dflash2Recipe
from distill.drafters.block.model import Block
from distill.drafters.block.recipe import DflashRecipe, DsparkRecipe
