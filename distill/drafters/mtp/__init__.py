"""Implements the multi-token prediction (MTP) heads that some targets ship with."""

from distill.drafters.mtp.files import extract_head, ships_head
from distill.drafters.mtp.model import Mtp
from distill.drafters.mtp.recipe import MtpRecipe
