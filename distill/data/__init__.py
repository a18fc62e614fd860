"""Reads, renders and splits prompts. Other packages import only what stands here.

`prompts.read_prompts` takes a source through these steps, and `splitting/` divides the result:

    files/      file to rows
    rows/       row to `Chat`, with the adapters in vendors/
    template/   `Chat` to tokens
    linking.py  rows to real conversations
"""

from distill.data.conversation import Chat, Conversation, Turn
from distill.data.files.listing import EVERY_SPLIT
from distill.data.files.sources import Source, source_files
from distill.data.generated import NEEDS_TEMPLATE, SelfPrompts, write_drawings
from distill.data.linking import Linker, assign_groups, hash_words, plain_words
from distill.data.prompts import Reading, read_prompts
from distill.data.rows.fields import FIELDS
from distill.data.rows.parse import parse_chat, parse_request_fields, parse_row
from distill.data.rows.prefill import append_reply, request_flags
from distill.data.rows.responses import parse_choice
from distill.data.rows.terms import TermsReader
from distill.data.sharing import mean_prefix, with_prefixes
from distill.data.splitting.held_out import HeldOutRow, sample_held_out
from distill.data.splitting.recent import Logs
from distill.data.splitting.splits import (
    Data,
    IsSeen,
    Limits,
    Splits,
    held_out_count,
    only_test,
    split_data,
    unseen_rows,
)
from distill.data.spool import Lazy, Spool
from distill.data.survey import length_summary, logged_sampling
from distill.data.team import Team
from distill.data.template.renderer import Renderer, has_reply
from distill.data.template.text import Template, request_form
from distill.data.template.turns import PieceTokenizer
from distill.data.values import BadRow, batches
