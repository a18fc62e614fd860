"""The library holds targets, drafters, objectives, data, engines and jobs. It knows neither Hydra nor W&B."""

from distill.batch import Batch
from distill.documents import Dialogue, Document, shared_length, tally
from distill.errors import UserError, first_line, log, require
from distill.files import atomic, digest, file_digest, read_json, write_json, write_text
from distill.findings import Finding
from distill.marks import Prompt, image_key, strip_marks, terms_of, with_terms, without_terms
from distill.sampling import Sampler, Sampling, argmax
from distill.secrets import redacted
from distill.text import loops, pieces, printable, without_prose
