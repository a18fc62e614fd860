"""`python -m train.prepare` runs only the main job's data stages, and previews what training will see."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.text import Text

from conf.entry import run_command
from conf.schema import Config, ServeConfig
from distill import Document, pieces, printable, require
from distill.run import ranks
from train.data.corpus import NOTHING_TO_LEARN
from train.job import Job

_DOCUMENTS = 3
_CHARACTERS = 400


def show_documents(documents: Iterable[Document], tokenizer: Any) -> None:
    console = Console(highlight=False, soft_wrap=True)
    for number, document in enumerate(itertools.islice(documents, _DOCUMENTS), 1):
        # The reply's first token comes from the target's prefill, so no draft predicts it.
        ids = document.prompt + document.reply
        context = len(document.prompt) + 1
        before, supervised = (_shortened(text) for text in pieces(tokenizer, ids, [context, len(ids)]))
        note = f"{len(document.anchors)} supervised, in [[ ]]" if document.reply else "its reply is not written yet"
        console.print(Text(f"\nSample {number}: {len(ids)} tokens; {note}", "bold"))
        console.print(Text.assemble((before, "dim"), (f"[[{supervised}]]" if document.reply else "", "green")))


def _shortened(text: str) -> str:
    half = _CHARACTERS // 2
    return printable(text if len(text) <= _CHARACTERS else f"{text[:half]} ... {text[-half:]}")


def prepare(config: Config) -> None:
    """Read the prompts, fill the caches unless this is a dry run, and show a few training documents."""
    serve = ServeConfig(engine=config.serve.engine)  # Preparing needs no engine on this node.
    with Job(replace(config, serve=serve)) as job:
        job.open_folder(job.read_prompts())
        training = job.data.splits.training
        if not config.dry_run:
            shown: Iterable[Document] = (turn for each in job.training_corpus().documents for turn in each.turns())
        elif config.replies.source == "logged":
            turns = (turn for conversation in training for turn in job.renderer.turns(conversation, logged=True))
            shown = list(itertools.islice(job.logged_documents(turns), 3))
            require(shown, NOTHING_TO_LEARN)
        else:
            shown = (Document(conversation.prompt, ()) for conversation in training)
        ranks.on_main(lambda: show_documents(shown, job.pretrained.tokenizer))


def main() -> None:
    run_command(prepare)


if __name__ == "__main__":
    main()
