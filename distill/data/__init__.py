"""Reads, renders and splits prompts. Training and evaluation share this code."""

from distill.data.conversation import Chat, Conversation, Turn
from distill.data.readers import Source, files_of
from distill.data.render import Renderer
from distill.data.splits import Data, Splits
from distill.data.spool import Spool
