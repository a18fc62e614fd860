"""A warm start takes another vocabulary size from the user, never from a preset, and never in mid-run."""

from conf.compose import compose_config
from conf.runs import restore_settings, run_folder
from distill import write_json
from tests import tiny


def test_only_the_users_size_changes_a_saved_vocabulary(command, small_job):
    job = [*small_job, "train.max_steps=1", "select.evaluations=1", "run.test=false"]
    command("distill", *job, "drafter.vocab_size=60", "run.dir=first")
    warm = [*job, "drafter.init=first"]
    asked = [*warm, "drafter.vocab_size=32000"]  # The default, which stands for all 64 tokens.
    for overrides, size in ((warm, 60), (asked, 64)):
        command("distill", *overrides)
        folder = run_folder(compose_config(overrides))
        assert tiny.read(folder / "best/config.json")["draft_vocab_size"] == size

    record = tiny.read(folder / "settings.json")
    for part in (record["config"], record["settings"]):
        for key in ("drafter.new_vocabulary", "drafter.shared_tables"):
            part.pop(key, None)
    write_json(folder / "settings.json", record)
    earlier = restore_settings(compose_config(asked), folder).drafter
    assert earlier.new_vocabulary is False
    assert earlier.shared_tables == ["embed_tokens", "lm_head", "mask_embedding"]
