"""Provides the device, the precision, KV caches and the fast paths."""

from distill.runtime.attention import IMPLEMENTATION, Layer, PackedStep, Step, masked_attention, sliding_window
from distill.runtime.cache import CachedStep, CachePool, KVCache
from distill.runtime.chained import ChainAttention
from distill.runtime.device import Runtime, needing_memory, returning_memory
from distill.runtime.joined import JoinedInputs
from distill.runtime.paged import PagedCache
from distill.runtime.unrolled import UnrolledAttention, in_blocks
