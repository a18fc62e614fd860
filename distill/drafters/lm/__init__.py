"""Implements the family of standalone language models."""

from distill.drafters.lm.model import Lm
from distill.drafters.lm.recipe import LmRecipe
