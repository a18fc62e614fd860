"""`draftsmith prepare` runs only the main job's data stages, and previews what training will see."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.text import Text

from conf.entry import run_command
from conf.runs import restore_settings, run_folder
from conf.schema import Config
from distill import Document, pieces, printable, require
from distill.data import Conversation
from distill.run import RunFolder, ranks
from eval.inputs import Inputs, resolve_incumbent
from eval.judges import open_judge
from train.budget import Budget
from train.data.corpus import NOTHING_TO_LEARN, CorpusBuilder, logged_documents
from train.data.launched import open_remote
from train.stages.replies import build_corpus
from train.stages.start import open_run

_DOCUMENTS = 3
_CHARACTERS = 400


def show_documents(documents: Iterable[Document], tokenizer: Any) -> None:
    console = Console(highlight=False, soft_wrap=True)
    for number, document in enumerate(itertools.islice(documents, _DOCUMENTS), 1):
        # The reply's first token comes from the target's prefill, so no draft predicts it.
        ids = document.prompt + document.reply
        context = len(document.prompt) + 1
        before, supervised = (_shorten(text) for text in pieces(tokenizer, ids, [context, len(ids)]))
        note = f"{len(document.anchors)} supervised, in [[ ]]" if document.reply else "its reply is not written yet"
        console.print(Text(f"\nSample {number}: {len(ids)} tokens; {note}", "bold"))
        console.print(Text.assemble((before, "dim"), (f"[[{supervised}]]" if document.reply else "", "green")))


def _shorten(text: str) -> str:
    half = _CHARACTERS // 2
    return printable(text if len(text) <= _CHARACTERS else f"{text[:half]} ... {text[-half:]}")


def prepare(config: Config) -> None:
    """Read the prompts, fill the caches unless this is a dry run, and show a few training documents."""
    config = replace(config, serve=replace(config.serve, launch=False))  # Preparing tests nothing in an engine.
    run = RunFolder(run_folder(config))
    config = resolve_incumbent(restore_settings(config, run.path))
    budget = Budget(config, run)
    with open_run(config, run, budget, reread=True) as (inputs, data), open_remote(inputs, run) as remote:
        if config.dry_run:
            documents = _documents_in_data(inputs, data.splits.training)
        else:
            judge = open_judge(inputs, run.path, remote)
            judge.load()
            corpus, _ = build_corpus(run, CorpusBuilder(inputs, remote), data, judge=judge, budget=budget)
            documents = (turn for document in corpus.documents for turn in document.turns())
        ranks.on_main(lambda: show_documents(documents, inputs.pretrained.tokenizer))


def _documents_in_data(inputs: Inputs, conversations: Sequence[Conversation]) -> Iterable[Document]:
    """Return the documents as far as the data gives them: with logged replies, or with none."""
    replies = inputs.config.replies
    if replies.source != "logged":
        return (Document(conversation.prompt, ()) for conversation in conversations)
    turns = ([turn] for conversation in conversations for turn in inputs.renderer.turns(conversation, logged=True))
    groups = logged_documents(turns, inputs.pretrained.context_length, replies.max_new_tokens)
    documents = list(itertools.islice(itertools.chain.from_iterable(groups), _DOCUMENTS))
    require(documents, NOTHING_TO_LEARN)
    return documents


def main() -> None:
    run_command(prepare)


if __name__ == "__main__":
    main()
