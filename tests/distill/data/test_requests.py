"""What a row holds beside its messages: fields that shape the reply, material for the prompt, and a prefill."""

import json

import pytest

from distill.data import append_reply, parse_row, request_flags, request_form
from tests import chats
from tests.chats import said, turns

ASKED = "<s><|user|>Q</s>\n<|assistant|>"
REQUEST = {"model": "m", "messages": said("Q")}
TOOLS = {"tools": [{"name": "f", "description": "Finds.", "parameters": {}}]}
SCHEMA = {"type": "object", "required": ["team"]}


@pytest.mark.parametrize(
    ("beside", "name"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, "response_format"),
        ({"Response Format": '{"type": "json_object"}'}, "response_format"),
        ({"text": {"format": {"type": "json_object"}}}, "response_format"),
        ({"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, "response_format"),
        ({"generationConfig": {"responseMimeType": "application/json"}}, "response_format"),
        ({"format": "json"}, "response_format"),
        ({"extra_body": {"guided_json": SCHEMA}}, "response_format"),
        ({"structured_outputs": {"choice": ["a", "b"], "regex": None}}, "structured_outputs"),
        ({"guided_choice": ["a", "b"]}, "guided_choice"),
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"sampling_params": {"regex": "a+"}}, "regex"),
        (TOOLS | {"tool_choice": "required"}, "tool_choice"),
        (TOOLS | {"tool_choice": "none"}, "tool_choice"),
        (TOOLS | {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        (TOOLS | {"toolConfig": {"toolChoice": {"any": {}}}}, "tool_choice"),
        (TOOLS | {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}, "tool_choice"),
        (TOOLS | {"parallel_tool_calls": False}, "parallel_tool_calls"),
        ({"tools": [{"function": {"name": "f", "strict": True}}]}, "strict tools"),
        ({"stop": "\n"}, "stop"),
        ({"stop_sequences": ["END"]}, "stop"),
        ({"inferenceConfig": {"stopSequences": ["END"]}}, "stop"),
        ({"options": {"stop": ["END"]}}, "stop"),
        ({"model_parameters": {"extra_body": {"stop_token_ids": [0]}}}, "stop"),
        ({"logit_bias": {"5": -100}}, "logit_bias"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking_budget"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"context": "A passage."}, "context"),
    ],
    ids=str,
)
def test_a_field_that_shapes_the_reply_is_counted_under_our_name(beside, name):
    for row in (REQUEST | beside, {"request": json.dumps(REQUEST | beside)}):
        assert parse_row(row, {}).lost == {f"the request's {name}"}


@pytest.mark.parametrize(
    "row",
    [
        REQUEST | {"response_format": {"type": "text"}, "stop": [], "logit_bias": {}, "min_tokens": 0, "grammar": ""},
        REQUEST | {"response_format": '{"type": "text"}', "stop": "[]", "ignore_eos": "FALSE", "logit_bias": "{}"},
        REQUEST | {"tool_choice": "none", "parallel_tool_calls": False, "typical_p": 1.0, "stop": True},
        REQUEST | TOOLS | {"tool_choice": {"type": "auto", "disable_parallel_tool_use": False}},
        REQUEST | TOOLS | {"toolConfig": {"toolChoice": {"auto": {}}}, "parallel_tool_calls": True},
        REQUEST | {"generationConfig": {"responseMimeType": "text/plain"}, "context": {"user": "7"}},
        {"prompt": "Q", "regex": "a+", "format": "json", "text": "A", "thinking": "Well, then."},
    ],
)
def test_a_value_that_does_nothing_is_not_counted(row):
    assert parse_row(row, {}).lost == frozenset()


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"instruction": "Do", "input": "this", "context": "here"}, "Do\n\nthis\n\nhere"),
        ({"input": "Who?", "context": ["One.", "Two."]}, "Who?\n\nOne.\n\nTwo."),
        ({"input": "Given this: who?", "context": "this"}, "Given this: who?"),
        ({"question": "x or y?", "choices": ["x", "y"]}, "x or y?\n\nA. x\nB. y"),
        ({"question": "Q", "choices": "['x' 'y']"}, "Q\n\nA. x\nB. y"),
        ({"question": "Q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}}, "Q\n\n1. x\n2. y"),
        ({"question": "Q", "choices": [{"label": n, "text": n * 2} for n in "ab"]}, "Q\n\na. aa\nb. bb"),
        ({"question": "Q", "options": {"A": 1, "B": 2}}, "Q\n\nA. 1\nB. 2"),
        ({"question": "Q", "options": ["A)x", "B)y"]}, "Q\n\nA. x\nB. y"),
        ({"question": "Q (a) x (b) y", "choices": ["x", "y"]}, "Q (a) x (b) y"),
        ({"prompt": "Q", "choices": [{"text": "x"}, {"text": "y"}]}, "Q"),
        ({"prompt": "Q", "model": "m", "options": {"seed": 1, "top_k": 2}, "context": [1, 2]}, "Q"),
    ],
    ids=str,
)
def test_a_context_and_choices_follow_the_prompt_once(row, text):
    found = parse_row(row, {})
    assert found.content.messages == said(text)
    assert not found.lost


def test_a_prompt_of_the_users_own_making_gets_no_choices():
    found = parse_row({"text": "Q", "choices": ["x", "y"]}, {"prompt": "text"})
    assert found.content.messages == said("Q")
    assert found.lost == {"the request's choices"}


@pytest.mark.parametrize("documents", [[{"title": "T", "text": "A page."}], ["A page."], '["A page."]', "A page."])
def test_documents_reach_a_template_that_takes_them_and_are_otherwise_lost(documents):
    chat = parse_row(REQUEST | {"documents": documents}, {}).content
    reading = "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}" + chats.PLAIN
    needing_tools = "{% if documents %}{{ tools | length }}{% endif %}" + reading
    refusing = "{% if documents %}{{ raise_exception('No') }}{% endif %}" + chats.PLAIN
    for template, text in {reading: "[A page.]", needing_tools: "0[A page.]", chats.PLAIN: "", refusing: ""}.items():
        renderer = chats.renderer(template)
        (conversation,) = renderer.conversations([chat])
        assert renderer.tokenizer.decode(conversation.prompt) == text + ASKED
        assert renderer.prompt_losses(conversation) == (set() if text else {"documents not rendered"})


def begun(text="Well,", **fields):
    return {"messages": [*said("Q"), {"role": "assistant", "content": text} | fields]}


def answer(text, ending="stop", **fields):
    return {"response": {"choices": [{"message": {"content": text} | fields, "finish_reason": ending}]}}


CONTINUES = {"continue_final_message": True, "add_generation_prompt": False}
PREFILLED = [
    begun() | CONTINUES,
    begun() | {"continue_final_message": "TRUE"},
    begun() | {"extra_body": CONTINUES},
    begun() | {"chat_template_kwargs": CONTINUES},
    begun(prefix=True),
    begun(partial=True),
    begun() | {"model": "m", "max_tokens": 9},
    {"custom_id": "1", "params": begun([{"type": "text", "text": "Well,"}])},
    {"input": begun(type="message", status="in_progress")["messages"]},
    {"request": {"model": "m", "contents": [{"parts": [{"text": "Q"}]}, {"role": "model", "parts": ["Well,"]}]}},
]


@pytest.mark.parametrize("row", PREFILLED, ids=str)
def test_a_prefill_ends_the_prompt_and_the_reply_continues_it(row):
    assert turns(row, logged=False) == [(f"{ASKED}Well,", None)]
    assert turns(row) == []
    for text in (" yes.", "Well, yes."):  # Some servers repeat the prefill.
        assert turns(row | answer(text)) == [(f"{ASKED}Well,", " yes.</s>")]
    assert turns(row | answer(" ye", "length")) == [(f"{ASKED}Well,", " ye")]


@pytest.mark.parametrize(
    "row",
    [
        begun("A"),
        begun("A", prefix=False) | {"model": "m", "answer": "gold"},
        begun("A") | {"model": "m", "max_tokens": 9, "id": 7},
        begun("A") | {"model": "m", "max_tokens": 9, "continue_final_message": False},
        {"body": begun("A")},
        {"request": begun("A") | {"model": "m"}} | answer("A"),
        {"request": begun("") | {"model": "m"}} | answer("A"),
    ],
    ids=str,
)
def test_a_finished_reply_is_no_prefill(row):
    assert turns(row) == [(ASKED, "A</s>")]


def test_a_prefill_may_be_followed_by_its_response_or_by_its_own_bracket():
    row = [*begun(prefix=True)["messages"], {"role": "assistant", "content": " yes."}]
    assert turns(row) == [(f"{ASKED}Well,", " yes.</s>")]
    assert turns(begun("[") | CONTINUES | answer("[1]]")) == [(f"{ASKED}[", "[1]]</s>")]


def test_only_the_last_turn_has_the_prefill():
    row = {"messages": said("Q", "A", "R", "Well,")} | CONTINUES | answer(" no.")
    assert turns(row) == [(ASKED, "A</s>"), (f"{ASKED}A</s>\n<|user|>R</s>\n<|assistant|>Well,", " no.</s>")]


@pytest.mark.parametrize(
    ("template", "row", "prompt", "reply"),
    [
        (chats.THINKING, begun("{") | answer("}"), "<think></think>{", "}</s>"),
        (chats.THINKING, begun("<think>So") | answer(" far</think>A"), "<think>So", " far</think>A</s>"),
        (chats.OPENS_THINKING, begun("{") | answer("}"), "{", "}</s>"),
        (chats.OPENS_THINKING, begun("<think>\nSo") | answer("A", reasoning=" far"), "<think>\nSo", None),
        (chats.OPENS_THINKING, begun("", reasoning="So") | answer("A", reasoning="So far"), "<think>\nSo", None),
        (
            chats.MAPPED_ARGUMENTS,
            begun() | answer(" see.", tool_calls=[{"name": "f", "arguments": {"x": 1}}]),
            "Well,",
            " see.f(x=1)</s>",
        ),
    ],
)
def test_a_prefill_with_reasoning_or_calls(template, row, prompt, reply):
    expected = f"<|user|>Q</s><|assistant|>{prompt}", reply or " far\n</think>\n\nA</s>"
    assert turns(row | CONTINUES, template) == [expected]


def test_a_chat_server_is_asked_to_continue_the_prefill():
    renderer = chats.renderer()
    (conversation,) = renderer.conversations([parse_row(begun() | CONTINUES | answer(" logged."), {}).content])
    (turn,) = renderer.turns(conversation)
    assert request_form(turn.chat).messages == said("Q", "Well,")
    assert request_flags(turn.chat) == CONTINUES
    answered = append_reply(turn.chat, {"role": "assistant", "content": " yes."})
    assert renderer.tokenizer.decode(renderer.reply(answered, 1, turn.prompt)) == " yes.</s>"


@pytest.mark.parametrize("beside", [{}, {"reasoning": "so"}])
def test_a_reply_with_only_the_closing_tag_has_one_block(beside):
    assert turns(begun("so</think>A", **beside), chats.THINKING)[0][1] == "<think>so</think>A</s>"


@pytest.mark.parametrize("text", ["End it with `</think>`.", "Use <think> and </think>."])
def test_an_answer_about_the_tags_is_no_reasoning(text):
    assert turns(begun(text), chats.THINKING)[0][1] == f"<think></think>{text}</s>"


@pytest.mark.parametrize("text", ["0.7", "0,7", "\uff10\uff0e\uff17"])
def test_a_setting_is_read_as_a_spreadsheet_writes_it(text):
    row = {"prompt": "Q", "temperature": text, "repeat_penalty": text, "top_k": "1,000"}
    assert parse_row(row, {}).sampling == {"temperature": 0.7, "repetition_penalty": 0.7}


@pytest.mark.parametrize("text", ["no", "0.0", "FALSCH"])
def test_a_spreadsheets_word_for_false_makes_no_prefill(text):
    assert turns(begun("A") | {"continue_final_message": text}) == [(ASKED, "A</s>")]
