"""Implements the DFlash2 family: DFlash with convolutions along the block, and a selector among its top tokens."""

from distill.drafters.block.dflash2.model import Dflash2
from distill.drafters.block.dflash2.recipe import Dflash2Recipe
