"""Tiny vision-language models with their own processors, and pictures to show them."""

import base64
import io
import random

import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from tests import architectures, tiny

_TEXT = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": tiny.STOP}
_SIGHT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGHT |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.3}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_TEMPLATE = (
    "<s> {% for m in messages %}{% if m.content is string %}{{ m.content }} {% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }} {% endfor %}{% endif %}</s> {% endfor %}"
    "{% if add_generation_prompt %}w3{% endif %}"
)
KINDS = ("idefics3", "mistral3", "gemma3", "qwen3_vl", "qwen3_5")


def _tokenizer(*special, **named):
    """Its special tokens have the ids from 60 on."""
    words = ["<unk>", "<s>", "</s>", *(f"w{i}" for i in range(3, 60)), *special]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(special))
    usual = {"unk_token": "<unk>", "pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **usual)


def _idefics3():
    tokenizer = _tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
    pictures = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    settings = {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _SIGHT, "pad_token_id": 0}
    return hf.Idefics3Processor(pictures, tokenizer, image_seq_len=4), "<image>", settings | {"image_token_id": 60}


def _mistral3():
    pictures = hf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=8)
    processor = hf.PixtralProcessor(pictures, _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]"), 8, 2)
    return processor, "[IMG]", {"text_config": _TEXT, "vision_config": _SIGHT, "image_token_index": 60}


def _gemma3():
    tokenizer = _tokenizer("<soft>", "<boi>", "<eoi>", image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessor(size={"height": 32, "width": 32}), tokenizer, None, 4)
    ids = {"image_token_index": 60, "boi_token_index": 61, "eoi_token_index": 62, "mm_tokens_per_image": 4}
    return processor, "<boi>", {"text_config": _TEXT | {"sliding_window": 8}, "vision_config": _SIGHT} | ids


def _qwen(text, sight):
    tokens = "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"
    pictures = hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 32 * 32, "longest_edge": 64 * 64})
    processor = hf.Qwen3VLProcessor(pictures, _tokenizer(*tokens), hf.Qwen3VLVideoProcessor())
    sight = sight | {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 8}
    sight |= {"out_hidden_size": 64, "num_position_embeddings": 16, "initializer_range": 0.3}
    ids = {"image_token_id": 60, "vision_start_token_id": 61, "vision_end_token_id": 62, "video_token_id": 63}
    return processor, tokens[1] + tokens[0] + tokens[2], {"text_config": _TEXT | text, "vision_config": sight} | ids


def save(folder, kind):
    if kind not in ("idefics3", "gemma3"):
        pytest.importorskip("torchvision", reason="its processor needs torchvision")
    processor, image, settings = {
        "idefics3": _idefics3,
        "mistral3": _mistral3,
        "gemma3": _gemma3,
        "qwen3_vl": lambda: _qwen({"rope_parameters": _MROPE}, {"deepstack_visual_indexes": [0]}),
        "qwen3_5": lambda: _qwen(
            architectures.DELTA | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}}, {}
        ),
    }[kind]()
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **settings, tie_word_embeddings=False)
    model = tiny.randomised(hf.AutoModelForImageTextToText.from_config(config))
    for name, parameter in model.named_parameters():
        if "projector" in name or "connector" in name:  # Some start at zero, where no image would matter.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.chat_template = processor.tokenizer.chat_template = _TEMPLATE.replace("IMAGE", image)
    processor.save_pretrained(folder)
    return folder


def picture(seed):
    """PNG bytes of noise, in one of several shapes."""
    rng = random.Random(seed)
    size = rng.choice([(32, 32), (64, 32), (48, 64)])
    Image.frombytes("RGB", (4, 4), rng.randbytes(48)).resize(size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def generate(folder, messages, length):
    """The prompt's ids and stock greedy `generate`, through the processor's own handling of a chat."""
    processor = hf.AutoProcessor.from_pretrained(folder)
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    opened = [
        part | {"image": Image.open(part["image"])} if "image" in part else part for part in messages[0]["content"]
    ]
    inputs = processor.apply_chat_template([{"role": "user", "content": opened}], **options)
    output = model.generate(**inputs, max_new_tokens=length, do_sample=False, eos_token_id=tiny.STOP)[0].tolist()
    return output[: inputs["input_ids"].shape[1]], output[inputs["input_ids"].shape[1] :]


def asking(text, *paths):
    parts = [{"type": "image", "image": str(path)} for path in paths]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
