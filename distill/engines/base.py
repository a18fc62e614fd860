"""Defines an engine: the drafts that it serves, the command that starts it, and the requests that measure it."""

import copy
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import multimode
from typing import Any, ClassVar, Protocol

from distill import Sampling, UserError, require, tally
from distill.drafters import Corpus, Recipe, TappedRecipe, Traits, shipped_families
from distill.drafters.tables import own_tables
from distill.engines.client import Client
from distill.engines.launch import (
    EXPORT_FOLDER,
    Deployment,
    Flags,
    Instructions,
    Launch,
    Speculation,
    StatesExport,
    Workload,
    flag_names,
    flag_words,
    read_size,
    split_words,
)
from distill.engines.rules import EngineLimits, Family, Host, LoopSettings, Taps, refuse_unsplit_heads
from distill.engines.waves import (
    Counters,
    EngineRequest,
    Totals,
    Wave,
    spec_counters,
    usual_sampling_fields,
    usual_terms_fields,
)
from distill.formats import FLAT
from distill.formats.merged import MERGED
from distill.marks import Terms
from distill.targets import Pretrained
from distill.targets.support import why_general


class ServeSettings(Protocol):
    """Lists the keys of the `serve` section that decide which drafts fit the server."""

    model: str | None
    args: Any


class Engine:
    """Describes a serving engine. docs/results.md lists the versions that the shipped ones were checked against.

    One with a server sets `name`, `title`, `families`, `program` and `owner`, and implements `draft_flags` and
    `generate`. A library sets no `program`, and implements `instructions`. All else has a default.
    """

    name: ClassVar[str]  # As in serve.engine.
    title: ClassVar[str]  # As on a model card.
    position: ClassVar[int] = 100  # Among the engines on a card.
    formats: ClassVar[tuple[str, ...]] = (FLAT,)  # The export formats that it loads.
    families: ClassVar[Mapping[str, Family]]  # The shipped families that it serves.
    grows_trees: ClassVar[bool] = False

    program: ClassVar[str] = ""  # Its server's name on PATH.
    parts: ClassVar[tuple[str, ...]] = ()  # Globs, from the program's folder, of other files that an upgrade changes.
    model_flag: ClassVar[str] = "--model"
    own_flags: ClassVar[tuple[str, ...]] = ()  # Those that the user may not pass, as the measurement depends on them.
    devices_flags: ClassVar[tuple[str, ...]] = ()  # The names of its flag for tensor parallelism.
    other_devices_flags: ClassVar[tuple[tuple[str, ...], ...]] = ()  # Those of other flags that multiply its devices.
    slots_flag: ClassVar[str] = "limit on requests"
    # With `none`, vLLM shows the model the tools and needs no parser for calls. Other engines would hide the tools.
    tool_choice: ClassVar[str | None] = "none"
    owner: ClassVar[str] = ""  # What its server calls itself in /v1/models.

    dtypes: ClassVar[tuple[str | None, ...]] = (None,)  # For a draft, the most promising first.
    cuts_chains: ClassVar[bool] = False
    adds_lookup: ClassVar[bool] = False  # It can try prompt lookup before a draft.
    names_caches: ClassVar[bool] = False  # Requests with different `cache_name`s never find each other's prefill.

    @property
    def has_server(self) -> bool:
        return bool(self.program)

    def support(self, draft: Traits) -> Family | None:
        """Return how this engine serves the draft's family, or None. A user's family says so in its `methods`."""
        if self.name in draft.methods:
            return Family(draft.methods[self.name])
        return None if draft.methods else self.families.get(draft.family)

    def method(self, draft: Traits) -> str | None:
        """Return this engine's name for the draft's family, or None if it does not serve that family."""
        family = self.support(draft)
        return family.method if family else None

    def tapped_targets(self, draft: Traits) -> Taps | None:
        """Return the targets whose layers the draft is known to get, and known not to; None if it gets all."""
        return None

    def shared_tables(self, draft: Traits, target: Pretrained) -> tuple[str, ...]:
        """Name the tables that this engine takes from the target, whatever the draft holds."""
        family = self.support(draft)
        return family.shared_tables if family else ()

    def misreads(self, draft: Traits, pretrained: Pretrained, target: Pretrained) -> bool:
        """Return whether this engine would misread the draft's own files, but not a flat export of them."""
        family = self.support(draft)
        return bool(family and family.misreads and family.misreads(draft, pretrained, target))

    def serves_adapters(self, draft: Traits) -> bool:
        """Return whether this engine serves the draft beside unmerged adapters. It then has `adapter_flags`."""
        return False

    def verifies_blocks(self, draft: Traits) -> bool:
        """Return whether this engine has block verification for the draft's family."""
        return False

    def samples_drafts(self, draft: Traits) -> bool:
        """Return whether this engine can draw the draft's tokens from its distribution, as our loop does."""
        return False

    def warnings(self, draft: Traits, target: Pretrained) -> Iterator[str]:
        """Yield what a user should know before training a draft for this engine."""
        kind = target.whole_config.model_type
        taps = self.tapped_targets(draft)
        if draft.layout and taps and kind not in taps.open:
            yield f"{self.name} may give a draft no access to the layers of a {kind}. Try it after one step."

    def host(self, target: Pretrained, serve: ServeSettings) -> Host:
        """Describe the server that the `serve` keys start."""
        is_copy = serve.model and FLAT in self.formats
        model = replace(target, name=str(serve.model), revision=None) if is_copy else target
        return Host(model, self.devices(serve.args) if self.has_server else 1)

    def limits(self, draft: Traits, target: Pretrained, depth: int, host: Host | None = None) -> EngineLimits:
        """Work out what stops this engine from serving a draft, and what it would ignore."""
        host = host or Host(target)
        family = self.support(draft)
        if family is None:
            others = " or ".join(each.family for each in self._alternatives())
            return EngineLimits([f"the {draft.family} family; use {others}"], [])
        taps = self.tapped_targets(draft)
        if draft.layout and taps and taps.hides(target):
            fault = f"{draft.family}, which reads the layers of a {target.whole_config.model_type} target"
            return EngineLimits([f"{fault}; {self._fix_for_hidden_layers(target)}"], [])
        model = host.model if draft.native else target  # A native head is built like the very model that is served.
        refused = [phrase for rule in family.refuses for phrase in rule(draft, model)]
        if target.adapters and not self.serves_adapters(draft):
            refused.append(f"{draft.family} beside target.adapters")
        refused += refuse_unsplit_heads(draft, target, host.devices)
        return EngineLimits(refused, self._list_ignored(draft, target, depth))

    def check_plan(
        self, draft: Traits, target: Pretrained, loop: LoopSettings, serve: ServeSettings | None = None
    ) -> list[str]:
        """Refuse a planned draft that this engine cannot serve. Return the warnings about it."""
        if draft.standalone and draft.config:  # Training pads it to the target's vocabulary.
            draft = replace(draft, config=copy.copy(draft.config))
            draft.config.vocab_size = target.config.vocab_size
        found = self.limits(draft, target, loop.depth, host=self.host(target, serve) if serve else None)
        require(not found.refused, f"serve.engine is {self.name}, which cannot serve {'; nor '.join(found.refused)}.")
        ignored = list(found.ignored)
        if loop.tree_nodes:
            has_own_trees = self.grows_trees and not draft.parallel
            ignored.append("eval.tree_nodes, and grows trees by its own rule" if has_own_trees else "eval.tree_nodes")
        if loop.min_confidence:
            ignored.append("eval.min_confidence")
        if loop.block_verification and loop.samples and not self.verifies_blocks(draft):
            ignored.append("eval.block_verification")
        warnings = list(self.warnings(draft, target))
        for phrase in ignored:
            warnings.append(f"{self.name} ignores {phrase}. Its accept length will differ from the report's.")
        if self.has_server and loop.samples and not self.samples_drafts(draft):
            effect = "which changes the accept length. Check with `draftsmith engine`."
            warnings.append(f"{self.name} may draft greedily when it samples, {effect}")
        return warnings

    def adapt(self, recipe: Recipe, target: Pretrained, corpus: Corpus) -> Recipe:
        """Fill in the defaults of a recipe that depend on this engine.

        A saved draft trains with the tables that the engine will give it. A new one gets a window that holds the
        longest document and a proposal, so that training is unchanged, unless the engine would ignore the window.
        """
        if not self.has_server:
            return recipe
        recipe = recipe.for_engine(self.name, target, corpus)
        if not isinstance(recipe, TappedRecipe):
            return recipe
        if recipe.init:
            shared = self.shared_tables(recipe.family_traits, target) if recipe.family_traits else ()
            return replace(recipe, shared_tables=sorted({*(recipe.shared_tables or ()), *shared}))
        if recipe.window is not None:
            return recipe
        windowed = replace(recipe, window=tally(corpus.documents).longest + recipe.depth + 1)
        with_window = self._list_ignored(windowed.traits(target), target, recipe.depth)
        without = self._list_ignored(recipe.traits(target), target, recipe.depth)
        return windowed if set(with_window) <= set(without) else recipe

    def _list_ignored(self, draft: Traits, target: Pretrained, depth: int) -> list[str]:
        family = self.support(draft)
        replaced = [table for table in self.shared_tables(draft, target) if table in own_tables(draft.config)]
        phrases = [phrase for rule in family.ignores for phrase in rule(draft, depth)] if family else []
        return [f"the draft's own {table}" for table in replaced] + phrases

    def _alternatives(self) -> list[Traits]:
        """List the shipped families that this engine serves and that any target can have, standalone ones first."""
        supported = [traits for _, traits in shipped_families().values() if self.support(traits) and not traits.native]
        return sorted(supported, key=lambda traits: not traits.standalone)

    def _fix_for_hidden_layers(self, target: Pretrained) -> str:
        alternatives = self._alternatives()
        for other in alternatives:
            taps = self.tapped_targets(other)
            if not other.standalone and taps and target.whole_config.model_type in taps.open:
                return f"use drafter={other.family}"
        if why_general(target.config):
            return "use the target's native head, if it has one"
        return f"use drafter={alternatives[0].family}"

    # How it is started.

    def command(self, launch: Launch) -> list[str]:
        """Return the command of a server, without its address. Cards print it, and `serve.launch` runs it."""
        start = self.entry_words(list(launch.program), launch.model)
        if launch.workload.target.adapters:
            start += self.adapter_flags(launch)
        if launch.feeds_training:  # The flags for the states come last, so that they win over the user's.
            usual = flag_words(self.feeding_flags(launch.workload), unless_in=launch.flags)
            return [*start, *usual, *launch.flags, *(self.states_flags(launch.states) if launch.states else ())]
        limits = self.limit_flags(launch.workload)
        drafting = self.draft_flags(launch, launch.speculation) if launch.speculation else []
        if not launch.is_timed:
            return [*start, *launch.flags, *drafting, *flag_words(limits)]
        usual = flag_words(self.timing_flags(launch.workload) | limits, unless_in=launch.flags)
        return [*start, *usual, *launch.flags, *drafting]  # A draft's server is the plain one, and then some flags.

    def entry_words(self, program: list[str], model: str) -> list[str]:
        """Return the start of the command that serves `model`."""
        return [*program, self.model_flag, model]

    def draft_flags(self, launch: Launch, speculation: Speculation) -> list[str]:
        """Return the flags that turn speculation on: with the launch's draft, or if it has none, with lookup."""
        raise NotImplementedError

    def adapter_flags(self, launch: Launch) -> list[str]:
        """Return the flags that load the target's adapters, of which each request may choose one."""
        raise UserError(f"{self.name} cannot serve target.adapters.")

    def limit_flags(self, workload: Workload) -> Flags:
        """Return the flags that keep any server within what the workload's drafts can take."""
        return {}

    def timing_flags(self, workload: Workload) -> Flags:
        """Return the flags that a server needs to be measured, such as enough slots."""
        return {}

    def feeding_flags(self, workload: Workload) -> Flags:
        """Return the flags that size a server for a job's replies or features."""
        raise NotImplementedError

    def states_flags(self, states: StatesExport) -> list[str]:
        """Return the flags with which a server hands over hidden states."""
        raise NotImplementedError

    def passed_flags(self, arguments: Any) -> list[str]:
        """Return the words of `serve.args`, and refuse the flags that the job has to choose."""
        words = split_words(arguments, "serve.args")
        taken = ", ".join(sorted(flag_names(words) & {*self.own_flags, "--host", "--port"}))
        fix = "The job chooses the address and the speculation, reads the counters, and serves serve.model."
        require(not taken, f"Remove {taken} from serve.args. {fix}")
        return words

    def with_devices(self, arguments: Any, devices: int) -> list[str]:
        """Return the words of `serve.args`, which split the layers among so many devices unless they say otherwise."""
        words = split_words(arguments, "serve.args")
        flags = {self.devices_flags: [str(devices)]} if self.devices_flags and devices > 1 else {}
        given = [flag for names in (self.devices_flags, *self.other_devices_flags) for flag in names]
        return words if flag_names(words).intersection(given) else [*words, *flag_words(flags)]

    def all_devices(self, arguments: Any) -> int:
        """Return how many devices a server with these `serve.args` takes."""
        return math.prod(read_size(arguments, flags) for flags in (self.devices_flags, *self.other_devices_flags))

    def devices(self, arguments: Any) -> int:
        """Return among how many devices `serve.args` splits each layer's heads."""
        return read_size(arguments, self.devices_flags)

    def sampling_options(self, draft: Traits) -> list[dict[str, Any]]:
        """List the changes to a `Speculation` that may raise the accept length when sampling."""
        return []

    def quantises(self, draft: Traits) -> bool:
        """Return whether this draft can take any of the `dtypes`, and not only the first."""
        family = self.support(draft)
        return family is None or family.quantises

    def schedules(self, draft: Traits) -> bool:
        """Return whether one server can choose this draft's depth by the batch size."""
        return False

    # What a model card says.

    def instructions(self, deployment: Deployment) -> Instructions:
        """Return the command that serves a draft.

        An adapter has to be merged first, and a draft that the engine would misread has to be written anew.
        """
        exported = Path(EXPORT_FOLDER, FLAT)
        folders = [each for each in (deployment.folder, Path(deployment.place)) if (each / "config.json").is_file()]
        is_misread = bool(folders) and self.misreads(deployment.draft, Pretrained(str(folders[0])), deployment.target)
        has_merged = (deployment.folder / MERGED).is_dir() and Path(deployment.place).is_absolute()
        needs_export = is_misread or (deployment.target.base and not has_merged)
        served = replace(deployment, place=str(exported)) if is_misread else deployment
        if deployment.target.base:
            merged = Path(exported if needs_export else deployment.place, MERGED)
            served = replace(served, target=replace(deployment.target, name=str(merged), revision=None))
        launch = Launch(
            program=self.card_program(),
            model=served.target.name,
            workload=deployment.workload,
            flags=self.card_flags(served),
            speculation=served.speculation,
            draft=served.draft,
            place=served.place,
        )
        return Instructions(shlex.join(self.command(launch)), export=FLAT if needs_export else None)

    def card_program(self) -> list[str]:
        return [self.program]

    def card_flags(self, deployment: Deployment) -> list[str]:
        """Return the flags with which a card's command loads the target as it was measured."""
        return []

    def needed_version(self, draft: Traits) -> str:
        """Say which version of the engine serves this draft, if that is known."""
        return ""

    def notes(self, deployment: Deployment) -> Iterator[str]:
        """Yield what a reader of the commands should know."""
        if version := self.needed_version(deployment.draft):
            yield version

    # How it is measured.

    def generate(self, client: Client, request: EngineRequest) -> tuple[list[int], Counters]:
        """Return a reply's tokens, and any counters that come with it."""
        raise NotImplementedError

    def sampling_fields(self, sampling: Sampling) -> dict[str, Any]:
        """Return the fields of a request that ask for this sampling, and turn the server's own defaults off."""
        return usual_sampling_fields(sampling)

    def terms_fields(self, client: Client, terms: Terms) -> dict[str, Any]:
        """Return the fields of a request that ask for its adapter, its grammar and its stop strings."""
        return usual_terms_fields(terms)

    def forget_replies(self, client: Client) -> None:
        """Keep the server from drafting out of earlier replies, since a measurement sends some prompts again."""

    def totals(self, client: Client) -> Totals:
        """Fetch the server's counters before a wave, if `counters` needs them."""
        return {}

    def counters(self, client: Client, before: Totals, replies: Counters, tokens: int) -> Counters:
        """Return a wave's counters, given the totals before it, and the sums of its replies' counters and tokens."""
        return replies

    def lifetime_counters(self, client: Client) -> Counters:
        """Fetch the server's counts of all its rounds since it started. `proposed` is 0 if it does not tell."""
        totals = self.totals(client)
        require(totals, f"{client.root} keeps no counters. Start it with --metrics.")
        return spec_counters(totals)

    def swaps(self, draft: Traits, *, same_vocabulary: bool) -> bool:
        """Return whether `swap` can give a running server other weights for its draft."""
        return False

    def swap(self, client: Client, folder: Path) -> None:
        """Give a running server the weights of the draft in `folder`, which has the shape of the one that it serves."""
        raise NotImplementedError

    def slots(self, client: Client) -> float:
        """Return how many requests the server works on at once, or infinity if it does not tell."""
        return math.inf

    def infer_depth(self, alone: Sequence[Wave], max_new_tokens: int) -> int:
        """Infer the proposal depth, which no two engines tell alike. Replies vote: a last round may go uncounted."""
        depths = [math.ceil(wave.counters.proposed / wave.rounds) for wave in alone if wave.rounds]
        return max(multimode(filter(None, depths)), default=1)
