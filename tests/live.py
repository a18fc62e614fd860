"""A growing folder of logs for the tiny served target, whose traffic drifts by moving to an adapter."""

import random
from pathlib import Path

import draftsmith
from tests import served, tiny
from tests.terms import save_adapter


class Logs:
    def __init__(self, runs, folder, family="eagle3", adapters=True):
        self.folder = Path(folder)
        self.target = runs.target
        self.live = self.folder / "live"
        (self.folder / "logs").mkdir(exist_ok=True)
        own = [each for each in runs.overrides(family) if not each.startswith(("cache.dir", "data.path"))]
        # No draft pays for so tiny a target.
        self.overrides = [
            *own,
            "eval.min_speedup=0.01",
            "replies.per_prompt=1",
            "eval.limit=10",
            "serve.start_minutes=0.1",
        ]
        self.overrides += [f"data.path={self.folder / 'logs'}", f"live={self.live}"]
        if adapters:
            self.add_adapter("other", 0)

    def add_adapter(self, name, seed):
        self.overrides.append(f"target.adapters.{name}={save_adapter(self.folder / name, self.target, seed)}")

    def add(self, count, **fields):
        day = len(list(self.folder.glob("logs/*")))
        rng = random.Random(day)
        rows = [{"prompt": " ".join(rng.choices(served.WORDS, k=5))} | fields for _ in range(count)]
        tiny.write_rows(self.folder / f"logs/day-{day}.jsonl", rows)

    def refresh(self, *overrides):
        return draftsmith.refresh(*self.overrides, *overrides)

    @property
    def actions(self):
        return [line["action"] for line in tiny.read(self.live / "history.jsonl")]

    @property
    def in_service(self):
        """The cycle of the current draft, which has to load and decode."""
        assert draftsmith.load(str(self.live / "current"), device="cpu").generate("the", max_new_tokens=4).output_ids
        return int((self.live / "current").resolve().parent.name)
