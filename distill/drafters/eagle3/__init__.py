"""Implements the EAGLE-3 family."""

from distill.drafters.eagle3.model import Eagle3
from distill.drafters.eagle3.recipe import Eagle3Recipe
