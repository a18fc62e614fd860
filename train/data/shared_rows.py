"""Keeps documents' features in a store, with the rows of each shared prefix once.

An entry holds the last rows of its document or prefix. The rows before are those of the prefix that ends there.
"""

import itertools

from torch import Tensor

from distill import Document, digest
from distill.documents import Rows
from distill.prefixes import Cuts
from train.data.store import Store


def _key(document: Document, length: int) -> str:
    return digest(["prefix", document.prompt[:length]])


def _tail_key(key: str) -> str:
    """Return the key of a document's last rows. Its own always has all, as earlier releases on one cache expect."""
    return digest(["tail", key])


def put_rows(store: Store, document: Document, rows: Tensor, cuts: Cuts = ()) -> None:
    """Store a document's features [tokens, ...], and those of any of its prefixes that the store lacks."""
    for start, end in itertools.pairwise((0, *cuts)):
        if (key := _key(document, end)) not in store:
            store[key] = rows[start:end].clone()
    if cuts:
        store[_tail_key(document.key)] = rows[cuts[-1] :].clone()
    if not (cuts and has_rows(store, document)):  # A stored prefix may also rest on one that is lost.
        store[document.key] = rows


def get_rows(store: Store, wanted: Rows) -> list[Tensor] | None:
    """Return some of a document's features in consecutive parts, or None if the store lacks any."""
    document, places = wanted
    parts = []
    key = document.key
    key = key if key in store else _tail_key(key)
    end = document.length
    while key in store:
        rows = store[key]
        start = end - len(rows)
        parts.append(rows[max(0, places.start - start) : max(0, places.stop - start)])
        if start <= places.start:
            return parts[::-1]
        key = _key(document, start)
        end = start
    return None


def has_rows(store: Store, document: Document) -> bool:
    return get_rows(store, Rows(document, range(document.length))) is not None
