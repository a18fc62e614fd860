"""Opens a transformers checkpoint, or a peft adapter on one, from a folder or the hub."""

import copy
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import list_repo_files
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils import cached_file

from distill import UserError, digest, file_digest, first_line, log, read_json, require
from distill.sampling import NO_PENALTIES
from distill.targets.adapter import ADAPTER_WEIGHTS, adapted_vocab_size, merge_adapter
from distill.targets.grammars import Grammars
from distill.targets.quantised import is_unpacked_here, loading_config, require_scales_used, unpack_awq
from distill.targets.tables import resize_tables

_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json"),
)
_PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Pretrained:
    """Names a checkpoint, and reads its config, tokenizer and weights only when they are asked for."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    adapters: dict[str, str] = field(default_factory=dict, hash=False)  # The LoRAs that are served on it, by name.

    def file(self, name: str) -> Path | None:
        """Return the path of one of the checkpoint's files, downloaded if need be, or None if it has no such file."""
        local = Path(self.name).expanduser()
        if local.is_dir():
            return local / name if (local / name).is_file() else None
        is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.name) and not local.exists()
        require(is_hub_id, f"{self.name} is neither a folder nor a hub id. Name the folder that holds config.json.")
        with self.reading():
            path = cached_file(self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return None if path is None else Path(path)

    @cached_property
    def folder(self) -> Path:
        marker = self.file("config.json") or self.file("adapter_config.json")
        if marker is None:
            raise UserError(f"{self.name} holds no config.json, so it is not a model.")
        return marker.parent

    @cached_property
    def base(self) -> "Pretrained | None":
        """Return the base model if this checkpoint is an adapter, and otherwise None."""
        if (self.folder / "config.json").exists():
            return None
        adapter = read_json(self.folder / "adapter_config.json")
        return replace(self, name=str(adapter.get("base_model_name_or_path")), revision=adapter.get("revision"))

    @cached_property
    def whole_config(self) -> Any:
        """Return the checkpoint's config, which in a vision-language model wraps the text model's."""
        with self.reading():
            if not self.base:
                return AutoConfig.from_pretrained(self._location, **self._options)
            config = copy.deepcopy(self.base.whole_config)
            weights = self.file(ADAPTER_WEIGHTS)
            if weights and (size := adapted_vocab_size(weights)):
                config.get_text_config().vocab_size = size
            return config

    @cached_property
    def config(self) -> Any:
        return self.whole_config.get_text_config()

    @cached_property
    def sees_images(self) -> bool:
        """Return whether this is a vision-language model that comes with its processor."""
        return self._is_wrapper and any(map((self.base or self).file, _PROCESSOR_FILES))

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor  # Slow to import.

        model = self.base or self
        with self.reading():
            return AutoProcessor.from_pretrained(model._location, **model._options)

    @cached_property
    def processor_key(self) -> str:
        return digest([file_digest(path) for path in map((self.base or self).file, _PROCESSOR_FILES) if path])

    @property
    def image_token(self) -> int:
        """Return the id that stands in a prompt wherever the model reads a part of an image."""
        return self.whole_config.image_token_id

    @cached_property
    def tokenizer(self) -> Any:
        pretrained = self._tokenizer_owner
        has_one = pretrained.file("tokenizer_config.json") or pretrained.file("tokenizer.json")
        require(has_one, f"{self.name} holds no tokenizer. Save the model's tokenizer there.")
        with self.reading():
            tokenizer = AutoTokenizer.from_pretrained(pretrained._location, **pretrained._options)
        if not tokenizer.chat_template and (path := pretrained.file("chat_template.json")):  # Only processors read it.
            tokenizer.chat_template = read_chat_template(path)
        return tokenizer

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """Return the tokens that end a reply: the generation config's, and the tokenizer's EOS, as in the engines."""
        has_tokenizer = any(map(self._tokenizer_owner.file, ("tokenizer_config.json", "tokenizer.json")))
        own = self.tokenizer.eos_token_id if has_tokenizer else None
        return self.declared_stop_tokens if own is None else self.declared_stop_tokens | {own}

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.config.vocab_size, self.stop_tokens)

    @property
    def declared_stop_tokens(self) -> frozenset[int]:
        """Return the stop tokens that the generation config names. A fine-tune may leave its base model's there."""
        stops = self.generation_defaults.get("eos_token_id", getattr(self.config, "eos_token_id", None))
        stops = {stops} if isinstance(stops, int) else set(stops or ())
        if self.base or not stops:  # A chat adapter on a base model ends its turns with its own tokenizer's token.
            stops.add(self.tokenizer.eos_token_id)
        return frozenset(stops - {None})

    @cached_property
    def generation_defaults(self) -> dict[str, Any]:
        model = self.base or self
        return read_json(model.file("generation_config.json") or model.folder / "config.json")

    @property
    def default_penalties(self) -> dict[str, float]:
        """Return the penalties that an engine applies to a request that sets none. Draftsmith never applies any."""
        defaults = self.generation_defaults
        return {name: defaults[name] for name, off in NO_PENALTIES.items() if defaults.get(name) not in (None, off)}

    @cached_property
    def quantisation(self) -> dict[str, Any]:
        """Return the quantisation settings, which a wrapper's config, its text config or a file of ModelOpt's holds."""
        if self.base:
            return self.base.quantisation
        fields = read_json(self.folder / "config.json")
        found = fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config")
        return found or ({"quant_method": "modelopt"} if self.file("hf_quant_config.json") else {})

    @property
    def is_quantised(self) -> bool:
        return bool(self.quantisation)

    @property
    def context_length(self) -> int:
        """Return the length of the longest sequence that we decode with this model."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # Beyond this its frequencies switch, which invalidates the cache.
            return rope["original_max_position_embeddings"]
        return getattr(self.config, "max_position_embeddings", None) or 1 << 30

    def load(
        self,
        dtype: torch.dtype | str = "auto",
        device: torch.device | str = "cpu",
        attention: str | None = None,
        whole: bool = False,
        *,
        hub_kernels: bool = False,
    ) -> Any:
        """Load a new copy of the causal LM in evaluation mode, with any adapter merged in.

        Of a vision-language model, transformers may load only the text model, unless `whole` is set.
        With `hub_kernels`, weights stay quantised even if that takes kernels from the Hub.
        """
        with self.reading():
            if self.base:
                whole = self._adapts_whole_model or whole
                model = self.base.load(dtype, device, attention, whole=whole, hub_kernels=hub_kernels)
                self._merge_into(model)
                return model.eval()
            options = self._options | {"use_safetensors": True, "output_loading_info": True, "dtype": dtype}
            options |= {"attn_implementation": attention, "device_map": None if str(device) == "cpu" else device}
            options["use_kernels"] = False  # Unless told, transformers fetches some on any GPU, and fails offline.
            if self.quantisation:
                config = loading_config(self.whole_config, self.quantisation, device, hub_kernels=hub_kernels)
                options["config"] = config
            if is_unpacked_here(self.quantisation, device):  # Only a model's own class takes tensors in place of files.
                mapping = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if self._is_wrapper else MODEL_FOR_CAUSAL_LM_MAPPING
                tensors = unpack_awq(self.weight_files(), None if isinstance(dtype, str) else dtype)
                model, report = mapping[type(self.whole_config)].from_pretrained(None, state_dict=tensors, **options)
            else:
                whole = self._is_wrapper and (whole or type(self.whole_config) not in MODEL_FOR_CAUSAL_LM_MAPPING)
                loader = AutoModelForImageTextToText if whole else AutoModelForCausalLM
                model, report = loader.from_pretrained(self._location, **options)
        require_scales_used(self.name, report["unexpected_keys"], model)
        missing = sorted(report["missing_keys"])
        require(not missing, f"{self.name} lacks {len(missing)} of its model's tensors, such as {missing[:2]}.")
        return model.eval()

    @cached_property
    def _adapts_whole_model(self) -> bool:
        """Return whether this adapter was trained on a vision-language model, and not on its text model alone."""
        path = self.file(ADAPTER_WEIGHTS)
        require(path, f"{self.name} holds no {ADAPTER_WEIGHTS}.")
        with safe_open(str(path), "pt") as file:
            return ".language_model." in " ".join(file.keys())

    def _merge_into(self, model: Any) -> None:
        """Merge this adapter into its loaded base model."""
        resize_tables(model, self.config.vocab_size)
        is_wrapper = any(name.endswith("language_model") for name, _ in model.named_modules())
        merge_adapter(model, self.folder, text_decoder(model) if is_wrapper and not self._adapts_whole_model else None)

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of the weights and configs, which does not depend on where they are stored."""
        names = ("adapter_config.json", ADAPTER_WEIGHTS) if self.base else ("config.json",)
        files = [*filter(None, map(self.file, names)), *([] if self.base else self.weight_files())]
        return digest([sorted(map(file_digest, files)), self.base and self.base.fingerprint])

    @cached_property
    def shards(self) -> dict[str, str]:
        """Map each tensor of the checkpoint to its file. With an index, no weights are downloaded."""
        if index := self.file("model.safetensors.index.json"):
            return read_json(index)["weight_map"]
        path = self.file("model.safetensors")
        if path is None:
            return {}
        with self.reading(), safe_open(path, "pt") as file:
            return dict.fromkeys(file.keys(), path.name)

    @cached_property
    def side_shards(self) -> dict[str, str]:
        """Map the tensors of any further safetensors files beside the model's, which transformers ignores, to those."""
        found: dict[str, str] = {}
        for name in sorted(self._file_names() - set(self.shards.values())):
            if name.endswith(".safetensors") and Path(name).name == name and (path := self.file(name)):
                try:
                    with safe_open(path, "pt") as file:
                        found |= dict.fromkeys(file.keys(), name)
                except SafetensorError as error:  # The model itself is whole without it.
                    log.warning("Warning: %s is damaged (%s), and is left out.", path, first_line(error))
        return found

    def _file_names(self) -> set[str]:
        """List the checkpoint's files. For a hub id, that is those downloaded and those that the hub names."""
        names = {path.name for path in self.folder.iterdir()}
        if not Path(self._location).is_dir():
            with suppress(Exception):  # Offline. The client's errors share no base with those of its transport.
                names.update(list_repo_files(self.name, revision=self.revision))
        return names

    def weight_files(self) -> list[Path]:
        """Return the files of the weights, or none. A pytorch_model.bin counts only if there are no safetensors."""
        for name in ("model.safetensors", "pytorch_model.bin"):
            if index := self.file(f"{name}.index.json"):
                shards = sorted(set(read_json(index)["weight_map"].values()))
                paths = [self.file(shard) if Path(shard).name == shard else None for shard in shards]
                require(all(paths), f"{self.name} lacks some of the files that its {index.name} lists.")
                return list(filter(None, paths))
            if path := self.file(name):
                return [path]
        return []

    @property
    def tokenizer_key(self) -> str:
        return digest([file_digest(path) for name in _TOKENIZER_FILES if (path := self._tokenizer_owner.file(name))])

    def copy_tokenizer(self, folder: Path) -> None:
        """Copy the tokenizer's files as they are: one saved by a newer transformers may not load in an engine."""
        for name in _TOKENIZER_FILES:
            if path := self._tokenizer_owner.file(name):
                shutil.copyfile(path, folder / name)

    def copy_processor(self, folder: Path) -> None:
        for path in filter(None, map((self.base or self).file, _PROCESSOR_FILES)):
            shutil.copyfile(path, folder / path.name)

    @property
    def _is_wrapper(self) -> bool:
        return type(self.whole_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    @property
    def _tokenizer_owner(self) -> "Pretrained":
        return self.base if self.base and not self.file("tokenizer_config.json") else self

    @property
    def _location(self) -> str:
        return str(Path(self.name).expanduser()) if self.name.startswith("~") else self.name

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn a failure to read the checkpoint inside the block into a `UserError`."""
        try:
            yield
        except (OSError, ValueError, ImportError, SafetensorError, StrictDataclassError) as error:
            is_remote = isinstance(error, OSError) and not Path(self._location).is_dir()
            fix = "\nCheck the folder or hub id; a gated model needs `hf auth login`." if is_remote else ""
            raise UserError(f"Cannot load {self.name}: {first_line(error)}{fix}") from error


def read_chat_template(path: Path) -> str | dict[str, str]:
    """Read the chat template from a chat_template.json or a tokenizer_config.json. There may be several, by name."""
    found: Any = read_json(path).get("chat_template")
    if isinstance(found, list) and all(isinstance(each, dict) for each in found):
        found = {each.get("name"): each.get("template") for each in found}
    require(found and isinstance(found, str | dict), f"{path} has no chat_template in it.")
    return found


def text_decoder(model: Any) -> Any:
    """Return the text model without its head. For some, such as Llama 4, `get_decoder` gives it with the head."""
    decoder = model.get_decoder()
    inner = (child for child in decoder.children() if hasattr(child, "get_input_embeddings"))
    return decoder if decoder.get_output_embeddings() is None else next(inner)


def layer_configs(config: Any) -> list[Any]:
    """Return a config for each layer. In models such as Gemma 4, the sizes of attention differ between layers."""
    is_mixed = getattr(config, "is_heterogeneous", False)
    return list(config.per_layer_config) if is_mixed else [config] * config.num_hidden_layers


def attention_sizes(config: Any) -> tuple[int, int, int]:
    """Return the query heads, the key-value heads and the head size in one layer's config."""
    heads = getattr(config, "num_attention_heads", None) or max(1, config.hidden_size // 64)  # Mamba has none.
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, dim
