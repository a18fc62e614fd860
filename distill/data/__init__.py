"""Reads, renders and splits prompts. Training and evaluation share this code."""

from distill.data.chat import Template
from distill.data.chat import as_request as request_form
from distill.data.conversation import Chat, Conversation, Turn
from distill.data.drawings import write_drawings
from distill.data.fields import FIELDS
from distill.data.held_out import Request as HeldOutRow
from distill.data.held_out import sample as sample_held_out
from distill.data.linking import Linker
from distill.data.linking import hash_of as hash_words
from distill.data.linking import with_groups as assign_groups
from distill.data.listing import EVERY_SPLIT
from distill.data.pieces import PieceTokenizer
from distill.data.prefill import request_flags
from distill.data.prefill import with_reply as append_reply
from distill.data.prompts import Reading, read_prompts
from distill.data.readers import Source
from distill.data.readers import files_of as source_files
from distill.data.render import Renderer, has_reply
from distill.data.responses import reply_of as parse_choice
from distill.data.rows import BadRow, batches
from distill.data.self_prompts import NEEDS_TEMPLATE, SelfPrompts
from distill.data.shapes import parse_chat, parse_row
from distill.data.similar import words_of as plain_words
from distill.data.splits import Data, IsSeen, Limits, Splits, held_out_count, only_test, split_data
from distill.data.splits import unseen as unseen_rows
from distill.data.spool import Lazy, Spool
from distill.data.survey import logged_sampling
from distill.data.survey import spread as length_summary

files_of = source_files  # HANDOVER
