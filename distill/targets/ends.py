"""HANDOVER"""

from distill.targets.partial import PARTIAL, load_ends, logit_factor  # noqa: F401
from distill.targets.partial import PartialCheckpoint as Ends  # noqa: F401
