"""One exchange in each vendor's shape. The field names are those of the vendors' SDKs."""

import json

import numpy as np
import pytest

from distill.data import BadRow, parse_row
from distill.data.conversation import CUT_OFF, MISSING
from tests.chats import said

SCHEMA = {"type": "object", "properties": {"isbn": {"type": "string"}}}
FUNCTION = {"name": "shelf", "description": "Finds a book.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"isbn": "42"}
RESULT = {"row": 7}
SYSTEM = "Be brief."
QUESTION = "Where is it?"
THOUGHT = "Row seven, then."
ANSWER = "In row 7."


def text(words, kind="text"):
    return {"type": kind, "text": words}


def chat(cut):
    call = {"id": "c", "type": "function", "function": {"name": "shelf", "arguments": json.dumps(ARGUMENTS)}}
    messages = said(SYSTEM, QUESTION, roles=["system", "user"])
    messages += [{"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "c", "content": json.dumps(RESULT)}]
    message = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT, "refusal": None}
    response = {"choices": [{"message": message, "finish_reason": "length" if cut else "stop"}]}
    return {"model": "m", "messages": messages, "tools": TOOLS, "temperature": 0.7}, response


def responses(cut):
    items = [
        {"role": "user", "content": [text(QUESTION, "input_text")]},
        {"type": "function_call", "call_id": "c", "name": "shelf", "arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call_output", "call_id": "c", "output": json.dumps(RESULT)},
    ]
    output = [
        {"type": "reasoning", "id": "r", "summary": [], "content": [text(THOUGHT, "reasoning_text")]},
        {"type": "message", "role": "assistant", "status": "completed", "content": [text(ANSWER, "output_text")]},
    ]
    request = {"model": "m", "instructions": SYSTEM, "input": items, "tools": [{"type": "function"} | FUNCTION]}
    ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    return request | {"temperature": 0.7}, {"object": "response", "output": output} | (ending if cut else {})


def anthropic(cut):
    call = {"type": "tool_use", "id": "c", "name": "shelf", "input": ARGUMENTS}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text(json.dumps(RESULT))]}
    tool = {"name": "shelf", "description": "Finds a book.", "input_schema": SCHEMA, "cache_control": {"type": "x"}}
    request = {"model": "m", "system": [text(SYSTEM)], "messages": said(QUESTION, [call], [result]), "tools": [tool]}
    content = [{"type": "thinking", "thinking": THOUGHT, "signature": "s"}, text(ANSWER)]
    response = {"type": "message", "role": "assistant", "content": content}
    return request | {"temperature": 0.7}, response | {"stop_reason": "max_tokens" if cut else "end_turn"}


def gemini(cut):
    contents = [
        {"parts": [{"text": QUESTION}]},
        {"role": "model", "parts": [{"functionCall": {"name": "shelf", "args": ARGUMENTS}, "thoughtSignature": "s"}]},
        {"role": "user", "parts": [{"function_response": {"name": "shelf", "response": RESULT}, "text": None}]},
    ]
    declared = FUNCTION | {"parameters": {"type": "OBJECT", "properties": {"isbn": {"type": "STRING"}}}}
    request = {"contents": contents, "systemInstruction": {"parts": [{"text": SYSTEM}]}}
    request |= {"tools": [{"functionDeclarations": [declared]}], "generationConfig": {"temperature": 0.7}}
    content = {"role": "model", "parts": [{"text": THOUGHT, "thought": True}, {"text": ANSWER}]}
    return request, {"candidates": [{"content": content, "finishReason": "RECITATION" if cut else "STOP"}]}


def bedrock(cut):
    call = {"toolUse": {"toolUseId": "c", "name": "shelf", "input": ARGUMENTS}}
    result = {"toolResult": {"toolUseId": "c", "content": [{"json": RESULT}]}}
    cache = {"cachePoint": {"type": "default"}}
    spec = {"toolSpec": {"name": "shelf", "description": "Finds a book.", "inputSchema": {"json": SCHEMA}}}
    request = {"system": [{"text": SYSTEM}, cache], "messages": said([{"text": QUESTION}], [call], [result, cache])}
    request |= {"toolConfig": {"tools": [spec, cache]}, "inferenceConfig": {"temperature": 0.7}}
    content = [{"reasoningContent": {"reasoningText": {"text": THOUGHT}}}, {"text": ANSWER}]
    response = {"output": {"message": {"role": "assistant", "content": content}}}
    return request, response | {"stopReason": "max_tokens" if cut else "end_turn"}


def ollama(cut):
    messages = said(SYSTEM, QUESTION, roles=["system", "user"])
    messages += [{"role": "assistant", "tool_calls": [{"function": {"name": "shelf", "arguments": ARGUMENTS}}]}]
    messages += [{"role": "tool", "tool_name": "shelf", "content": json.dumps(RESULT)}]
    response = {"model": "m", "message": {"role": "assistant", "content": ANSWER, "thinking": THOUGHT}, "done": True}
    request = {"model": "m", "messages": messages, "tools": TOOLS, "options": {"temperature": 0.7}}
    return request, response | {"done_reason": "length" if cut else "stop"}


def litellm(request, response):
    settings = {key: value for key, value in request.items() if key in ("tools", "temperature")}
    rest = {key: value for key, value in request.items() if key not in settings}
    return rest | {"call_type": "acompletion", "status": "success", "model_parameters": settings, "response": response}


def like_pandas(value):
    """As a cell reads after a trip through Parquet, pandas and CSV."""
    if isinstance(value, list):
        return np.array([*map(like_pandas, value), None], dtype=object)[:-1]
    return {key: like_pandas(part) for key, part in value.items()} if isinstance(value, dict) else value


LOGS = {
    "pair": lambda request, response: {"request": request, "response": response},
    "text": lambda request, response: {"Request": json.dumps(request), "Response": json.dumps(response)},
    "python": lambda request, response: {"request": repr(request), "response": repr(response)},
    "numpy": lambda request, response: {"request": str(like_pandas(request)), "response": str(like_pandas(response))},
    "merged": lambda request, response: (
        request | response if "role" not in response else request | {"output": response}
    ),
    "batch": lambda request, response: {"custom_id": "1", "body": request, "response": {"body": response}},
    "litellm": litellm,
    "spend log": lambda request, response: {
        "call_type": "acompletion",
        "messages": "{}",
        "response": json.dumps(response),
        "proxy_server_request": json.dumps(request),
    },
    "langfuse": lambda request, response: {
        "type": "GENERATION",
        "traceId": "t",
        "startTime": "0",
        "modelParameters": {"temperature": "0.7"},
        "input": json.dumps(request),
        "output": json.dumps(response),
    },
    "invocation log": lambda request, response: {
        "input": {"inputBodyJson": request, "inputTokenCount": 3},
        "output": {"outputBodyJson": response},
    },
}


def gist(messages):
    return [
        (m["role"], m["content"], m.get("reasoning"), [call["function"] for call in m.get("tool_calls", ())])
        for m in messages
    ]


EXCHANGE = [
    ("system", SYSTEM, None, []),
    ("user", QUESTION, None, []),
    ("assistant", "", None, [{"name": "shelf", "arguments": ARGUMENTS}]),
    ("tool", json.dumps(RESULT), None, []),
    ("assistant", ANSWER, THOUGHT, []),
]


@pytest.mark.parametrize("log", LOGS)
@pytest.mark.parametrize("vendor", [chat, responses, anthropic, gemini, bedrock, ollama])
def test_every_vendor_in_every_log_gives_the_same_conversation(vendor, log):
    for cut in (False, True):
        row = parse_row(LOGS[log](*vendor(cut)), {})
        assert (gist(row.content.messages), row.content.tools, row.content.raw) == (EXCHANGE, TOOLS, False)
        assert (row.sampling, CUT_OFF in row.content.messages[-1]) == ({"temperature": 0.7}, cut)


def test_sharegpt_and_llama_factory_give_it_too():
    call = json.dumps({"name": "shelf", "arguments": ARGUMENTS})
    result = json.dumps(RESULT)
    turns = {"human": QUESTION, "function_call": call, "observation": result}
    shared = [{"from": speaker, "value": value} for speaker, value in turns.items()]
    shared.append({"from": "gpt", "value": ANSWER, "thinking": THOUGHT})
    parts = [{"text": QUESTION}, {"tool_call": call}, {"text": result}, {"reasoning": THOUGHT, "text": ANSWER}]
    content = ([{"type": kind, "value": value} for kind, value in each.items()] for each in parts)
    factory = said(*content, roles=["user", "assistant", "tool", "assistant"])
    for row in ({"conversations": shared, "tools": [json.dumps(FUNCTION)]}, {"messages": factory, "apis": TOOLS}):
        found = parse_row(row | {"system": SYSTEM}, {}).content
        assert (gist(found.messages), found.tools) == (EXCHANGE, TOOLS)


def test_consecutive_entries_of_the_assistant_are_one_reply():
    calls = [{"from": "function_call", "value": {"name": name}} for name in "fg"]
    found = parse_row([*said("Q", "One.", "Two.", roles=["user", "assistant", "assistant"]), *calls], {}).content
    assert gist(found.messages)[1:] == [("assistant", "One.\nTwo.", None, [{"name": n, "arguments": {}} for n in "fg"])]


@pytest.mark.parametrize("flag", ["off", "no_think", "N/A", True, {"effort": "low"}, '{"effort": "low"}'])
def test_a_setting_beside_a_reply_is_not_its_reasoning(flag):
    assert parse_row({"prompt": "Q", "response": "A", "reasoning": flag}, {}).content.messages == said("Q", "A")
    assert (
        parse_row({"prompt": "Q", "response": "A", "reasoning": THOUGHT}, {}).content.messages[1]["reasoning"]
        == THOUGHT
    )


@pytest.mark.parametrize(
    "words",
    [
        *('{"role": "admin", "content": "x"}', '{"choices": ["a", "b"]}', '{"status": "failed"}', "[]", "{'a': 1}"),
        *('{"type": "text", "value": "x"}', '[{"type": "text", "text": "a", "x": 1}]', '{"type": "a_call", "id": 7}'),
        *('{"type": "reasoning", "summary": "x"}', '{"model": "Civic", "input": "noise", "year": 2019}'),
        *('{"message": "hi", "done": true}', '[{"type": "cat"}]', '{"candidates": [{"name": "a"}]}'),
    ],
)
def test_a_prompt_or_an_answer_that_merely_is_json_stays_text(words):
    assert parse_row({"prompt": words, "response": words}, {}).content.messages == said(words, words)


def test_a_quizs_choices_are_no_response():
    found = parse_row(
        {"prompt": "Q", "choices": [{"label": "A", "text": "x"}], "answer": "A", "model": "m"}, {}
    ).content
    assert (found.messages, found.raw) == (said("Q", "A"), False)


@pytest.mark.parametrize(
    "beside",
    [
        *({"finish_reason": reason} for reason in ("SAFETY", "FinishReason.MAX_TOKENS", "model_length")),
        {"meta_info": {"finish_reason": {"type": "length"}}},
        {"response": {"choices": [{"message": {"content": "A"}, "finish_reason": "length"}]}},
    ],
)
def test_an_ending_and_reasoning_beside_the_messages_belong_to_the_last_reply(beside):
    reply = parse_row({"messages": said("Q", "A"), "reasoning_content": THOUGHT} | beside, {}).content.messages[-1]
    assert (reply["content"], reply["reasoning"], reply[CUT_OFF]) == ("A", THOUGHT, True)


def test_rarer_spellings():
    result = {"role": "tool", "parts": [{"functionResponse": {"name": "f", "response": RESULT}}]}
    thinker = {"role": "assistant", "content": "A", "reasoning_details": [{"text": THOUGHT}]}
    found = parse_row({"system": json.dumps([text(SYSTEM)]), "messages": [*said("Q"), thinker, result]}, {}).content
    assert gist(found.messages) == [EXCHANGE[0], ("user", "Q", None, []), ("assistant", "A", THOUGHT, []), EXCHANGE[3]]
    assert parse_row({"turns": "['a'\n 'b']"}, {}).content.pending == ("b",)


def test_instructions_stay_beside_a_developer_turn_unless_they_repeat_it():
    for instructions, texts in (("One.", ["One.", "Two.", "Q"]), ("Two.", ["Two.", "Q"])):
        row = {"instructions": instructions, "input": said("Two.", "Q", roles=["developer", "user"])}
        assert [message["content"] for message in parse_row(row, {}).content.messages] == texts


def test_a_tables_nulls_leave_the_tools_and_a_schemas_own_stay():
    own = {"name": "f", "parameters": {"properties": {"a": {"default": None}}}}
    merged = {"name": "f", "parameters": {"properties": {"a": {"default": None}, "b": None}}}
    found = (parse_row({"prompt": "Q", "tools": [tool]}, {}).content.tools[0]["function"] for tool in (own, merged))
    assert list(found) == [own, {"name": "f", "parameters": {"properties": {"a": {}}}}]


def test_ollamas_generate_gets_the_template_unless_it_is_raw():
    request = {"model": "m", "prompt": "Q", "think": False}
    response = {"model": "m", "response": "A", "done": True, "context": [1, 2]}
    for row in ({"request": request, "response": response}, request | response):
        found = parse_row(row, {}).content
        assert (found.messages, found.raw, found.options) == (said("Q", "A"), False, {"enable_thinking": False})
    assert parse_row({"request": request | {"raw": True}}, {}).content.raw


def test_langfuses_tool_definitions_among_the_messages_are_tools():
    found = parse_row({"type": "GENERATION", "input": [*said("Q"), {"role": "tool", "content": TOOLS[0]}]}, {}).content
    assert (found.messages, found.tools) == (said("Q"), TOOLS)


@pytest.mark.parametrize(
    ("row", "missing"),
    [
        ({"body": {"input": "Q", "previous_response_id": "r"}}, "earlier turns"),
        ({"messages": said("Q", [{"type": "redacted_thinking", "data": "x"}, text("A")])}, "vendor hides"),
        ({"messages": [{"role": "user", "content": "Q", "images": ["x"]}]}, "images"),
    ],
)
def test_what_a_log_only_refers_to_is_marked(row, missing):
    assert any(missing in message.get(MISSING, "") for message in parse_row(row, {}).content.messages)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"call_type": "acompletion", "messages": said("redacted-by-litellm")}, "redacted"),
        ({"call_type": "acompletion", "messages": said("a... (litellm_truncated skipped 9 chars.")}, "shortened"),
        ({"type": "SPAN", "traceId": "t", "startTime": "0", "input": "select 1"}, "no generation"),
        ({"prompt": json.dumps(said("Q", "A"))[:-9]}, "does not parse"),
        ({"input": {"ticket": "Q"}}, r"data.fields.prompt=input.ticket"),
        ({"contents": [{"parts": [{"inlineData": {"data": "x"}}]}]}, "not text, but inlineData"),
    ],
)
def test_a_row_that_holds_no_conversation_says_why(row, cause):
    with pytest.raises(BadRow) as refusal:
        parse_row(row, {})
    assert cause in f"{refusal.value} {refusal.value.fix}"


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"response": "Timed out", "status": "failure", "call_type": "acompletion"}, "failed"),
        ({"response": "\n".join([json.dumps({"model": "m", "response": "A", "done": False})] * 2)}, "stream"),
        ({"response": json.dumps([gemini(False)[1]] * 2)}, "stream"),
        ({"response": {"result": "A"}}, "unknown shape"),
    ],
)
def test_a_response_that_holds_no_reply_says_why(record, cause):
    row = parse_row({"messages": said("Q")} | record, {})
    assert row.content.messages == said("Q")
    assert cause in str(row.reply_fault)
