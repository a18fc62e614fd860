"""Whatever the template does, each piece of a row is in the tokens once, or is counted, or costs the row."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distill import Sampling
from distill.data import BadRow, Renderer, Source, Template, parse_row, read_prompts
from distill.errors import UserError
from eval.findings import data_findings
from tests import chats, tiny
from tests.chats import said, turns

TOKENIZER = chats.tokenizer()
TOOL = {"name": "look", "description": "TOOLWORDS", "parameters": {"type": "object"}}

# The parts from which templates are put together. Each has ways that work, and ways that lose or repeat something.
PARTS = {
    "tools": ["{% for t in tools or [] %}{{ t | tojson }}{% endfor %}", ""],
    "system": ["[{{ m.role }}]{{ m.content }}", "", "{% if m.role == 'system' %}{{ m.content }}{% endif %}"],
    "user": ["{{ m.content }}", "{{ m.content | trim }}", "{{ m.content }}{{ m.content }}", "{{ m.content[:6] }}"],
    "result": ["{{ m.content }}", "{{ m.content | tojson }}", ""],
    "reasoning": [
        "",
        "OPEN{{ m.reasoning_content }}CLOSE",
        "{% if m.thinking and loop.last %}OPEN\n{{ m.thinking | trim }}\nCLOSE\n\n{% endif %}",
        "{% if m.reasoning and m.tool_calls %}OPEN{{ m.reasoning }}CLOSE{% endif %}",
        "OPENCLOSE",
    ],
    "text": [
        "{{ m.content }}",
        "{{ m.content.split('CLOSE')[-1] }}",
        "{% if not m.tool_calls %}{{ m.content }}{% endif %}",
    ],
    "calls": [
        "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}",
        "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}",
        "{% for c in (m.tool_calls or [])[:1] %}{{ c.function | tojson }}{% endfor %}",
        "",
    ],
    "end": [("", "</s>"), ("</s>", ""), ("", "\n")],  # What opens a turn of others, and what closes the assistant's.
    "live": ["", "OPEN", "OPEN\n", "OPENCLOSE"],
    "tags": [("<think>", "</think>"), ("<x:think>", "</x:think>"), ("<plan>", "</plan>"), ("[[a]", "[b]]")],
}


def template_of(p):
    before, after = p["end"]
    opening, close = p["tags"]
    text = (
        f"{p['tools']}{{% for m in messages %}}{{% if m.role == 'assistant' %}}"
        f"<|bot|>{p['reasoning']}{p['text']}{p['calls']}{after}"
        f"{{% elif m.role == 'user' %}}{before}<|user|>{p['user']}"
        f"{{% elif m.role == 'tool' %}}{before}<|tool|>{p['result']}"
        f"{{% else %}}{p['system']}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|bot|>{p['live']}{{% endif %}}"
    )
    return text.replace("OPEN", opening).replace("CLOSE", close)


@st.composite
def rows(draw):
    """A row whose pieces are words in capitals, with awkward text behind them."""
    tail = st.sampled_from(["", " ", '\n"é" \\n 日本', " {{ x }}"])
    yes = st.booleans()

    def reply(prefix, calls):
        message = {"role": "assistant", "content": f"{prefix}TEXT{draw(tail)}" if not calls or draw(yes) else ""}
        arguments = (json.dumps({"q": f"{prefix}CALL{n}{draw(tail)}"}) for n in range(calls))
        return message | {"tool_calls": [{"name": "look", "arguments": each} for each in arguments]}

    roles = draw(st.sampled_from([[], ["system"], ["developer"], ["system", "developer"]]))
    messages = [{"role": role, "content": f"{role.upper()}WORDS{draw(tail)}"} for role in roles]
    messages += said(f"FIRSTUSER{draw(tail)}")
    if draw(yes):
        messages += [reply("OLD", calls := draw(st.integers(0, 1)))]
        messages += said(f"SECOND{draw(tail)}", roles=["tool" if calls else "user"])
    last = reply("NEW", draw(st.integers(0, 2)))
    where = draw(st.sampled_from(["nowhere", "field", "inline"]))
    last |= {"reasoning_content": "NEWTHOUGHT"} if where == "field" else {}
    if where == "inline":
        last["content"] = "<think>NEWTHOUGHT</think>" + last["content"]
    cut = not last["tool_calls"] and draw(yes)
    return {
        "messages": [*messages, last],
        "tools": draw(st.sampled_from([[], [TOOL]])),
        "finish_reason": "length" if cut else "stop",
    }


KINDS = {"TOOLWORDS": "tools", "SYSTEM": "system", "DEVELOPER": "system", "FIRST": "user", "SECOND": "user|results"}
KINDS |= {"OLDTEXT": "earlier", "OLDCALL": "calls", "NEWTHOUGHT": "reasoning"}


@settings(max_examples=150)
@given(st.fixed_dictionaries({name: st.sampled_from(ways) for name, ways in PARTS.items()}), rows())
def test_each_piece_is_in_the_tokens_once_or_accounted_for(parts, row):
    renderer = Renderer(Template(TOKENIZER, text=template_of(parts)), 4000, frozenset([2]))
    (conversation,) = renderer.conversations([parse_row(row, {}).content])
    last = row["messages"][-1]
    try:
        ids, lost = renderer.require_reply(conversation)
    except BadRow:
        shown = {0: 9, 1: 9, 2: 1, 3: 0}[PARTS["calls"].index(parts["calls"])]
        hides_text = "not m.tool_calls" in parts["text"] and last["tool_calls"] and last["content"]
        assert len(last["tool_calls"]) > shown or hides_text
        return
    prompt, reply = map(TOKENIZER.decode, (conversation.prompt, ids))
    lost = " ".join(lost | renderer.prompt_losses(conversation))
    for word in re.findall(r"[A-Z]{5,}\d?", json.dumps(row)):
        kind = next((kind for start, kind in KINDS.items() if word.startswith(start)), None)
        assert (reply if word.startswith("NEW") else prompt).count(word) == 1 or (kind and re.search(kind, lost))
    is_cut = row["finish_reason"] == "length"
    assert reply.count("</s>") == (not is_cut and "end token" not in lost)
    assert not is_cut or reply.rstrip().endswith(last["content"].rpartition(">")[2].rstrip())
    assert ("end token" in lost) == (not is_cut and "</s>" not in parts["end"])
    if all(parts[name] == PARTS[name][0] for name in ("tools", "system", "user", "result", "text", "calls")):
        assert not re.search("tools|system|user|calls|earlier|results", lost)


def reply_under(template, **message):
    return turns([*said("Q"), {"role": "assistant", "content": "A"} | message], template)[0][1]


def loop(reply, live=""):
    turn = "<|{{ m.role }}|>{% if m.role == 'assistant' %}" + reply + "{% else %}{{ m.content }}{% endif %}</s>"
    opening = "{% if add_generation_prompt %}<|assistant|>" + live + "{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}" + opening


IN_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '(' + p.thinking + ')' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
)
BESIDE_CALLS = "{% if m.reasoning and m.tool_calls %}<|mind>\n{{ m.reasoning }}<mind|>{% endif %}{{ m.content }}"
CHANNELS = "{% if m.thinking %}<|to|>self{{ m.thinking }}<|over|>{% endif %}<|to|>user{{ m.content }}"


@pytest.mark.parametrize(
    ("template", "whole", "cut"),
    [
        (loop("<think>{{ m.reasoning }}</think>{{ m.content }}"), "<think>so so</think>A</s>", "<think>so so"),
        (loop("<think></think>{{ m.content }}", "<think>"), "so so</think>A</s>", "so so"),
        (loop("<say>{{ m.content }}{# </plan> #}", "<plan>"), "so so</plan><say>A</s>", "so so"),
        (loop(IN_PARTS), "(so so)A</s>", "(so so"),
        (loop(BESIDE_CALLS), "<|mind>\nso so<mind|>A</s>", "<|mind>\nso so"),
        (loop(CHANNELS), "<|to|>selfso so<|over|><|to|>userA</s>", "<|to|>selfso so"),
    ],
    ids=["field", "stripped", "own tags", "parts", "beside calls", "channels"],
)
def test_reasoning_is_written_once_in_the_templates_own_way(template, whole, cut):
    assert reply_under(template, reasoning="so so") == whole
    assert reply_under(template, content="", reasoning="so so", finish_reason="length") == cut
    if "(" not in whole:
        assert reply_under(template, content="<think>so so</think>A") == whole
        assert reply_under(template, content="<think>so so") == cut


def test_reasoning_is_told_from_a_call_that_follows_it_and_from_the_end_of_every_prompt():
    call = "{% if m.tool_calls %}{{ '<a>' + m.reasoning + '<b>' if m.reasoning }}<do>{{ m.tool_calls | tojson }}"
    call += "{{ m.reasoning | length }}{% else %}<say>{{ m.content }}{% endif %}"
    assert reply_under(loop(call), reasoning="so so") == "<a>so so<b><say>A</s>"
    own_message = "{% if m.reasoning %}<mind>{{ m.reasoning }}<|assistant|>{% endif %}{{ m.content }}"
    assert reply_under(loop(own_message), reasoning="so so") == "<mind>so so<|assistant|>A</s>"
    opened = loop("<think>{{ m.reasoning }}</think>{{ m.content }}", "<think>")
    assert reply_under(opened, content="so so", finish_reason="length") == "so so"


def test_a_reply_may_be_logged_with_its_end_token():
    assert reply_under(chats.PLAIN, content="A</s>") == "A</s>"


def test_the_stop_token_that_opens_the_next_turn_ends_a_reply_and_a_call_has_its_own():
    template = (
        "{% for m in messages %}{{ {'user': '</s>', 'tool': '<s>'}.get(m.role, '>') }}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{% endfor %}{{ '>' * add_generation_prompt }}"
    )
    renderer = Renderer(Template(TOKENIZER, text=template), 400, frozenset([1, 2]))
    for message, end in (({}, 2), ({"tool_calls": [{"name": "f"}]}, 1)):
        chat = parse_row([*said("Q"), {"role": "assistant", "content": "A"} | message], {}).content
        assert renderer.reply(chat, 1, renderer.prompt(chat, 1))[-1] == end


def test_templates_get_the_system_text_the_parts_and_the_ids_that_they_want():
    first_only = "{% if messages[0].role == 'system' %}{{ messages[0].content }}|{% endif %}{# developer #}"
    row = said("S", "D", "Q", roles=["system", "developer", "user"])
    assert turns(row, first_only + "{{ messages[-1].content }}", logged=False) == [("S\n\nD|Q", None)]
    assert turns("Q", "{% for p in messages[0].content %}{{ p.text }}{% endfor %}", logged=False) == [("Q", None)]
    nine = (
        "{% for m in messages %}{% for id in m.get('tool_calls', []) | map(attribute='id') | list + [m.tool_call_id] %}"
        "{{ raise_exception('nine') if id and id | length != 9 else id or '' }} {% endfor %}{% endfor %}"
    )
    call = {"role": "assistant", "tool_calls": [{"id": "toolu_a-very-long-id", "name": "f"}]}
    row = [*said("Q"), call, {"role": "tool", "tool_call_id": "toolu_a-very-long-id", "content": "1"}]
    asked, answered = turns(row, nine, logged=False)[-1][0].split()
    assert asked == answered


def test_a_whole_templated_chat_is_cut_into_its_turns():
    messages = said("Q", "A", "R", "B")
    text = TOKENIZER.apply_chat_template(messages, tokenize=False)
    assert turns({"prompt": text}) == turns(messages)
    assert turns({"prompt": text.removesuffix("</s>\n")})[-1][1] == "B"


def read(tmp_path, found, template, logged=True):
    path = tiny.write_rows(tmp_path / "log.jsonl", found)
    return read_prompts([Source(str(path))], chats.renderer(template), logged).counts(), path


def test_losses_are_counted_by_kind_with_a_row_and_become_findings(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"q": "x"}}]}
    traces = [[*said(question), call, *said("7", "Seven.", roles=["tool", "assistant"])] for question in "QR"]
    thinker = [*said("S"), {"role": "assistant", "content": "Yes.", "reasoning": "Let me see."}]
    found = [said("P", "Fine."), *({"messages": trace, "tools": [TOOL]} for trace in traces), thinker]
    counts, path = read(tmp_path, [*found, [*said("T"), call], said("U", "a</s>b")], chats.PLAIN)
    assert counts["rejected"] == {"tool calls not rendered in the reply": 1, "text not rendered in the reply": 1}
    twice = ("tools not rendered", "tool calls not rendered", "a turn left out (tool calls not rendered in the reply)")
    expected = dict.fromkeys(twice, {"count": 2, "row": f"{path}:2"})  # noqa: RUF024
    assert counts["lost"] == expected | {"reasoning not rendered": {"count": 1, "row": f"{path}:4"}}
    assert f"tools not rendered, in 2 rows. The first is {path}:2." in str(
        list(data_findings(counts, Sampling(), True))
    )


def test_thinking_that_is_off_and_a_missing_template_are_counted(tmp_path):
    found = [{"system": "S", "messages": said("Q", "<think>so</think>Yes.")}]
    assert "thinking off" in str(read(tmp_path, found, loop("{{ m.content }}", "<think></think>"))[0]["lost"])
    assert "no chat template" in str(read(tmp_path, found, None)[0]["lost"])


def test_a_failed_response_is_rejected_as_such(tmp_path):
    with pytest.raises(UserError, match="the logged request failed"):
        read(tmp_path, [{"messages": said("Q"), "response": "Bad Gateway", "status": 502}], chats.PLAIN)


@pytest.mark.parametrize("logged", [False, True])
def test_lengths_and_sampling_settings_are_summed_up(tmp_path, logged):
    found = [{"messages": said("Q" * n, "A" * 2 * n), "temperature": min(n, 2) / 2} for n in (1, 2, 3)]
    counts, _ = read(tmp_path, found, loop("{{ m.content }}"), logged)
    assert counts["sampling"] == {"temperature": {"1": 2, "0.5": 1}}
    prompts, replies = counts["lengths"].values()
    assert (prompts["count"], prompts["min"], prompts["median"], prompts["max"]) == (3, 23, 24, 25)
    assert (replies["min"], replies["p95"]) == (2 + logged, 6 + logged)
