"""A byte-level tokenizer, so that any text survives, and chat templates in the styles that break other tools."""

import functools

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from distill.data import Renderer, Template, parse_row

_LIVE = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
PLAIN = "<s>{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>\n{% endfor %}" + _LIVE

# Reasoning stays in the last turn only, and an argument switches it off.
THINKING = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}</s>{% endfor %}"
    + _LIVE
    + "{% if add_generation_prompt and think is false %}<think></think>{% endif %}"
)
# The prompt opens the reasoning, and every finished turn is stripped of it.
OPENS_THINKING = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1].lstrip() }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|><think>\n{% endif %}"
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + PLAIN
_TOOLS = (
    "{% for t in tools or [] %}[{{ t.function | tojson }}]{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}(ARGUMENTS){% endfor %}</s>{% endfor %}" + _LIVE
)
MAPPED_ARGUMENTS = _TOOLS.replace(
    "ARGUMENTS", "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}"
)
TEXT_ARGUMENTS = _TOOLS.replace("ARGUMENTS", "{{ '' + c.function.arguments }}")


def tokenizer(template=PLAIN):
    symbols = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, bos_token="<s>", eos_token="</s>")


def renderer(template=PLAIN, max_tokens=400, **options):
    return Renderer(Template(tokenizer(template), options), max_tokens, frozenset([2]))


_shared_renderer = functools.cache(renderer)


def said(*texts, roles=("user", "assistant")):
    return [{"role": roles[index % len(roles)], "content": text} for index, text in enumerate(texts)]


def turns(row, template=PLAIN, fields=None, logged=True, **options):
    """A row's turns as text: (context, reply)."""
    chosen = _shared_renderer(template, **options)
    (conversation,) = chosen.conversations([parse_row(row, fields or {}).content])
    if isinstance(conversation, Exception):
        raise conversation
    decode = chosen.tokenizer.decode
    return [(decode(turn.prompt), turn.reply and decode(turn.reply)) for turn in chosen.turns(conversation, logged)]
