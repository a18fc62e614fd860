"""Loads the target, runs it with a cache and taps, and writes replies with it."""

from distill.targets.ends import Ends, FrozenHead, after_head, linear_of
from distill.targets.generation import ReplyWriter, stored_form
from distill.targets.pretrained import Pretrained
from distill.targets.support import require_supported
from distill.targets.target import FINAL, Features, Target, decoder_layers
