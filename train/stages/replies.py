"""Gets a reply to each training prompt. The result is the corpus, which is stored in corpus.safetensors."""

from dataclasses import replace

from distill import Finding, UserError, log, require, tally
from distill.data import Data, length_summary
from distill.drafters import Corpus
from distill.run import RunFolder, ranks
from eval.judges import Judge
from eval.report.plan import unused_replies
from train.budget import Budget
from train.data.check import TOLERATED_SHARE, check_replies
from train.data.corpus import CorpusBuilder
from train.data.remote import RemoteTarget
from train.data.replies import ReplyCache, ReplyMeter
from train.data.reply_server import ServerWriter
from train.data.stored_corpus import KeptDocuments, keep_corpus, stored_corpus, use_stored_documents
from train.data.variants import Variants
from train.forecast import unused_share
from train.stages.start import accept_prompts, keep_prompts, note_findings, read_prompts, write_summary
from train.stored.laps import Laps
from train.stored.resume import could_continue, saved_snapshots
from train.tracking import Tracker


def get_corpus(
    run: RunFolder,
    judge: Judge,
    data: Data,
    *,
    remote: RemoteTarget | None,
    budget: Budget,
    tracker: Tracker,
    laps: Laps,
) -> Corpus:
    """Return the run's stored corpus, or build, check and store it."""
    inputs = judge.inputs
    builder = CorpusBuilder(inputs, remote, ReplyMeter(tracker.show_progress))
    if path := ranks.on_main(lambda: stored_corpus(run.path)):
        documents = KeptDocuments(path)
        return builder.from_documents(documents, documents.key)
    if not data.splits.training:  # prompts.json lacks them, and a hub data set may have changed meanwhile.
        data = read_prompts(inputs, run)
        accept_prompts(run, inputs, data)
    if not ranks.on_main(lambda: saved_snapshots(run.path)):
        judge.preview(data.splits.training)
    laps.end("start")
    corpus, data = build_corpus(run, builder, data, judge=judge, budget=budget)
    laps.end("replies", written=builder.meter.written)
    is_same = len(set(ranks.gather(corpus.key))) == 1
    require(is_same, "The ranks read different replies. Check that cache.dir is shared.")
    judge.connect()  # Servers that wrote the replies on the ranks' devices make way.
    if inputs.config.replies.source != "target":
        note_findings(run, "replies", _check_replies(builder, corpus))

    def store() -> None:
        if could_continue(run.path, corpus.key):  # Do not store a corpus other than the one that snapshots trained on.
            keep_corpus(run.path, corpus)
        keep_prompts(run, inputs, data)

    ranks.on_main(store)
    return use_stored_documents(run.path, corpus)


def build_corpus(
    run: RunFolder, builder: CorpusBuilder, data: Data, *, judge: Judge, budget: Budget
) -> tuple[Corpus, Data]:
    """Build the corpus, and return it with the data's summary extended. data.json gets that even if a server fails."""
    summary = data.summary
    try:
        corpus = _build_in_time(builder, data, judge=judge, budget=budget)
        lengths = [len(span) + 1 for document in corpus.documents for span in document.spans]
        summary = summary | {"lengths": summary.get("lengths", {}) | {"corpus_replies": length_summary(lengths)}}
    finally:
        if answered := builder.meter.prompts:
            used = min(answered, len(data.splits.training))
            summary = summary | {"used": summary["used"] | {"training": used}, "variants": answered - used}
        if isinstance(builder.writer, ServerWriter):
            summary = summary | {"server": builder.writer.faults()}
        data = replace(data, summary=summary)
        if ranks.is_main():
            write_summary(run, builder.inputs, data)
    return corpus, data


def _build_in_time(builder: CorpusBuilder, data: Data, *, judge: Judge, budget: Budget) -> Corpus:
    """Build a corpus of all training prompts and their variants, or of as many as `run.minutes` has time for.

    With a budget, it begins with half of the forecast number, and adds more at the speed that it has measured.
    """
    config = builder.inputs.config
    prompts = Variants(data.splits.training, builder.inputs)
    if not config.run.minutes:
        if unused := unused_share(config.train.max_steps, config.train.batch_size, len(prompts)):
            log.warning("Warning: %s", unused_replies(unused))
        return builder.from_prompts(prompts, data.splits.held_out)
    rates = budget.size_evaluation(judge, data, data.splits.training)
    count = budget.first_prompts(rates, len(prompts))
    while True:
        left = budget.left()
        before = builder.meter.written
        corpus = builder.from_prompts(prompts[:count], data.splits.held_out)
        written = ranks.gather(builder.meter.written - before)[0]
        replies = tally(corpus.documents).turns
        if written > replies / 8:  # A few stragglers say little about the speed.
            rates = replace(rates, writing=(left - budget.left()) / written)
        more = budget.next_prompts(rates, replies, len(prompts))
        if more is None:
            return corpus
        count = more


def _check_replies(builder: CorpusBuilder, corpus: Corpus) -> list[Finding]:
    """Say how logged or fetched replies differ from the target's own, and stop if they are nonsense."""
    config = builder.inputs.config
    source = config.replies.source
    checked = ranks.on_first_replica(lambda: check_replies(builder.inputs.ends, corpus, config.sampling, source=source))
    writer = builder.writer
    if not isinstance(writer, ServerWriter):
        if checked.nonsense > config.data.max_bad_share:
            raise UserError(checked.findings[0].text)
        return checked.findings
    if checked.nonsense > TOLERATED_SHARE:
        ReplyCache(config.cache.path, writer).store.set_aside()  # A mended server must be asked again.
        raise UserError(checked.findings[0].text)
    missing = sum(ranks.gather(sum(writer.faults()["left_out"].values())))
    text = f"The server gave no usable reply to {missing} training prompts; data.json says why."
    return [*checked.findings, Finding("missing_replies", text)] if missing else checked.findings
