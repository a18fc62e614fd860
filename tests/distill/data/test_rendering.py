import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distill.data import FIELDS, BadRow, parse_row
from tests import chats
from tests.chats import said, turns

ASKED = "<s><|user|>Q</s>\n<|assistant|>"
RESPONSE = {"choices": [{"message": {"role": "assistant", "content": "A"}, "finish_reason": "stop"}]}
IDS = chats.tokenizer().encode(ASKED + "A</s>", add_special_tokens=False)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": said("Q", "A")},
        said("Q", "A"),
        {"Messages": json.dumps(said("Q", "A")), "prompt": None},
        {"messages": [{"role": "User", "content": [{"type": "text", "text": "Q"}]}, *said("A", roles=["assistant"])]},
        *(
            {"conversations": [{"from": "human", "value": "Q"}, {"from": name, "value": "A"}]}
            for name in ("gpt", "bing")
        ),
        {"conversations": said("Q", "A")},
        {"instruction": "Q", "input": None, "output": "A"},
        {"input": "Q", "output": "A", "system": float("nan")},
        {"prompt": json.dumps(said("Q")), "answer": "gold", "response": "A"},
        {"messages": said("Q", "A"), "input_ids": IDS},
        {"prompt": "Q", "completion": "A"},
        {"prompt": said("Q"), "completion": said("A", roles=["assistant"])},
        {" Question": "Q", "ANSWER": "A"},
        {"custom_id": "1", "body": {"model": "m", "messages": said("Q")}, "response": {"body": RESPONSE}},
        {"request": json.dumps({"body": {"messages": said("Q")}}), "response": json.dumps(RESPONSE)},
        {"prompt": ASKED, "completion": "A"},
        {"prompt_ids": IDS[:-2], "output_ids": IDS[-2:]},
        {"input_ids": IDS, "loss_mask": [0] * (len(IDS) - 2) + [1, 1]},
        {"input_ids": IDS, "labels": [-100] * (len(IDS) - 2) + IDS[-2:]},
    ],
    ids=lambda row: json.dumps(row)[:40],
)
def test_every_shape_gives_the_same_turn(row):
    assert turns(row) == [(ASKED, "A</s>")]


def test_a_field_map_reaches_the_rest():
    row = {"prompt": "other", "Log": {"texts": ["Q", "A"]}, "Kind": 7}
    fields = {"prompt": "log.texts.0", "reply": "log.texts.1", "category": "kind"}
    assert turns(row, fields=fields) == [(ASKED, "A</s>")]
    assert parse_row(row, fields).category == "7"


def test_alpacas_input_system_and_history():
    row = {"instruction": "Do", "input": "this", "output": "B", "system": "S", "history": [["Q", "A"]]}
    first = "<s><|system|>S</s>\n<|user|>Q</s>\n<|assistant|>"
    assert turns(row) == [(first, "A</s>"), (f"{first}A</s>\n<|user|>Do\n\nthis</s>\n<|assistant|>", "B</s>")]


def test_a_completion_request_and_a_base_model_get_no_template_and_one_bos():
    assert turns({"body": {"prompt": "Once"}, "response": {"choices": [{"text": " upon"}]}}) == [
        ("<s>Once", " upon</s>")
    ]
    for prompt in ("Once", "<s>Once"):
        assert turns({"prompt": prompt, "completion": " upon"}, None) == [("<s>Once", " upon</s>")]


def test_each_context_is_the_servers_when_history_loses_its_reasoning():
    messages = said("Q", "A", "R", "B")
    messages[1]["reasoning"] = "one"
    messages[3]["thinking"] = "two"
    assert turns(messages, chats.THINKING) == [
        ("<|user|>Q</s><|assistant|>", "<think>one</think>A</s>"),
        ("<|user|>Q</s><|assistant|>A</s><|user|>R</s><|assistant|>", "<think>two</think>B</s>"),
    ]


def test_template_arguments_pass_through_and_what_they_add_is_not_supervised():
    off = [("<|user|>Q</s><|assistant|><think></think>", "A</s>")]
    assert turns(said("Q", "A"), chats.THINKING, think=False) == off
    assert (
        turns({"messages": said("Q", "A"), "chat_template_kwargs": {"think": False}}, chats.THINKING, think=True) == off
    )


@pytest.mark.parametrize(
    "reply",
    [{"content": "A", "reasoning_content": "so"}, {"content": "<think>so</think>A"}, {"content": "so</think>\nA"}],
)
def test_reasoning_that_the_template_strips_is_put_back(reply):
    row = [*said("Q"), {"role": "assistant"} | reply]
    assert turns(row, chats.OPENS_THINKING) == [("<|user|>Q</s><|assistant|><think>\n", "so\n</think>\n\nA</s>")]


def test_system_and_developer_turns_go_where_the_template_has_room():
    row = said("S", "Q", "A", roles=["developer", "user", "assistant"])
    assert turns(row)[0][0].startswith("<s><|system|>S")
    assert turns(row, chats.PLAIN + "{# developer #}")[0][0].startswith("<s><|developer|>S")
    assert turns(row, chats.NO_SYSTEM) == [(ASKED.replace("Q", "S\n\nQ"), "A</s>")]


def exchange(arguments):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {"messages": [*said("Q"), call, *said("4", "A", roles=["tool", "assistant"])], "tools": '[{"name": "f"}]'}


@pytest.mark.parametrize(
    ("template", "call"), [(chats.MAPPED_ARGUMENTS, "f(x=1)"), (chats.TEXT_ARGUMENTS, 'f({"x": 1})')]
)
def test_tool_calls_render_whichever_form_their_arguments_have(template, call):
    first = '[{"name": "f"}]<|user|>Q</s><|assistant|>'
    speakers = {"human": "Q", "function_call": '{"name": "f", "arguments": {"x": 1}}', "observation": 4, "gpt": "A"}
    shared = {"conversations": [{"from": k, "value": v} for k, v in speakers.items()], "functions": [{"name": "f"}]}
    for row in (shared, *map(exchange, ({"x": 1}, '{"x":1}', json.dumps('{"x":1}')))):
        assert turns(row, template) == [
            (first, f"{call}</s>"),
            (f"{first}{call}</s><|tool|>4</s><|assistant|>", "A</s>"),
        ]


def test_broken_arguments_stay_text_or_cost_their_row():
    assert turns(exchange('{"x":'), chats.TEXT_ARGUMENTS)[0][1] == 'f({"x":)</s>'
    with pytest.raises(BadRow, match="template refused"):
        turns(exchange('{"x":'), chats.MAPPED_ARGUMENTS)


def test_a_cut_off_reply_gets_no_end_token_and_a_flagged_one_no_loss():
    cut = {"choices": [RESPONSE["choices"][0] | {"finish_reason": "length"}]}
    assert turns({"request": {"messages": said("Q")}, "response": cut}) == [(ASKED, "A")]
    messages = said("Q", "A", "R", "B")
    messages[1]["weight"] = 0
    assert [reply for _, reply in turns(messages)] == ["B</s>"]


@pytest.mark.parametrize(
    ("template", "message", "reply"),
    [
        (chats.THINKING, {"reasoning": "so far"}, "<think>so far"),
        (chats.THINKING, {"content": "<think>so far"}, "<think>so far"),
        (chats.OPENS_THINKING, {"content": "so far"}, "so far"),
        (chats.OPENS_THINKING, {"reasoning": "so", "content": "A"}, "so\n</think>\n\nA"),
    ],
)
def test_reasoning_that_was_cut_off_is_not_closed(template, message, reply):
    assert turns([*said("Q"), {"role": "assistant", "finish_reason": "length"} | message], template)[0][1] == reply


@pytest.mark.parametrize("response", ['{"error": {"message": "busy"}}', {"error": 1}, 'data: {"choices": []}'])
def test_a_failed_or_streamed_response_is_no_reply(response):
    assert turns({"body": {"messages": said("Q")}, "response": response}) == []


def test_a_template_that_reads_the_clock_sees_a_fixed_date():
    template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + chats.PLAIN
    assert turns(said("Q", "A"), template) == [(f"01 Jan 2025{ASKED}", "A</s>")]


def test_passages_follow_the_question():
    assert turns({"question": "Q", "context": ["a", "b"]}, logged=False) == [(ASKED.replace("Q", "Q\n\na\n\nb"), None)]


def test_a_conversation_that_is_too_long_keeps_the_turns_that_fit_whole():
    assert turns(said("Q", "A" * 50, "R", "B"), max_tokens=40) == [(ASKED, "A" * 50 + "</s>")]


def test_a_later_turn_follows_the_models_own_reply():
    renderer = chats.renderer()
    (first,) = renderer.conversations([parse_row({"turns": ["Q", "R"]}, {}).content])
    second = renderer.follow(first, IDS[-2:])
    assert renderer.tokenizer.decode(second.prompt) == f"{ASKED}A</s>\n<|user|>R</s>\n<|assistant|>"
    assert [turn.prompt for turn in renderer.turns(second)] == [second.prompt]
    assert renderer.follow(second, IDS[-2:]) is None


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": []}, "empty prompt"),
        ({"prompt": ASKED + "A</s>\n<|user|>R"}, "does not end where a reply begins"),
        ({"messages": said("A", roles=["assistant"])}, "empty prompt"),
        ({"messages": said("Q", roles=["narrator"])}, "unknown role"),
        ({"messages": said([{"type": "image_url", "image_url": {}}])}, "not text, but image_url"),
        ({"prompt": "Q", "chat_template_kwargs": {"chat_template": "x"}}, "not an object of template arguments"),
        ({"custom_id": "1", "response": {"body": RESPONSE}}, "without its request"),
        ({"input_ids": [5, 9999]}, "outside the target's vocabulary"),
        ({"input_ids": [5, 6], "loss_mask": [0, 0]}, "no supervised token"),
        ({"input_ids": [5, 6], "loss_mask": [0]}, "differ in length"),
    ],
)
def test_an_unusable_row_says_why(row, reason):
    with pytest.raises(BadRow, match=reason):
        turns(row)


NAMES = [aliases[0] if aliases else name for name, aliases in FIELDS.items()]
NAMES += ["body", "choices", "history", "role", "content", "tool_calls"]
LEAVES = st.sampled_from([None, 0, 5, -100, 1.5, True, "", "x", "user", "assistant", "[1]", "{", *said("Q", "A")])
VALUES = st.recursive(
    LEAVES, lambda v: st.lists(v, max_size=3) | st.dictionaries(st.sampled_from(NAMES), v, max_size=3)
)
RENDERER = chats.renderer(chats.MAPPED_ARGUMENTS)


@settings(max_examples=250)
@given(VALUES | st.builds(dict, prompt=st.just("Q"), **dict.fromkeys(["reply", "system", "category"], VALUES)))
def test_any_json_is_a_conversation_or_a_bad_row(row):
    try:
        (result,) = RENDERER.conversations([parse_row(row, {}).content])
    except BadRow as reason:
        result = reason
    assert str(result) if isinstance(result, BadRow) else all(turn.prompt for turn in RENDERER.turns(result, True))


@pytest.mark.parametrize(
    "record",
    [
        {"response": json.dumps({"error": {"message": "Overloaded"}})},
        {"response": 'data: {"choices": []}\n\ndata: [DONE]'},
        {"response": "Bad Gateway", "status": 502},
    ],
)
def test_a_failure_or_a_stream_is_no_reply_in_an_envelope_or_out_of_one(record):
    for request in ({"messages": said("Q")}, {"request": {"messages": said("Q")}}):
        assert turns(request | record) == []


def test_a_reply_in_json_is_a_reply():
    assert turns({"request": {"messages": said("Q")}, "response": '{"a": 1}'}) == [(ASKED, '{"a": 1}</s>')]


@pytest.mark.parametrize("reason", ["LENGTH", "abort", "max_tokens"])
@pytest.mark.parametrize("fields", [{}, {"reply": "response.choices.0.message.content"}])
def test_no_way_of_saying_that_a_reply_was_cut_gets_it_an_end_token(reason, fields):
    response = {"choices": [RESPONSE["choices"][0] | {"finish_reason": reason}]}
    assert turns({"messages": said("Q"), "response": response}, fields=fields) == [(ASKED, "A")]


@pytest.mark.parametrize("result", [{"temp": "20°"}, [{"text": "a", "score": 1}]])
def test_a_tools_structured_result_is_its_json(result):
    chat = parse_row([*said("Q", "A"), {"role": "tool", "content": result}], {}).content
    assert chat.messages[-1]["content"] == json.dumps(result, ensure_ascii=False)


OFF = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ({"req": {"messages": said("Q")} | OFF}, {"messages": "req.messages"}),
        ({"request": {"messages": said("Q"), "extra_body": OFF}}, {}),
        ({"prompt": "Q", "enable_thinking": "FALSE"}, {}),
    ],
)
def test_template_arguments_are_found_where_logs_put_them(row, fields):
    assert parse_row(row, fields).content.options == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("row", "fields", "text"),
    [
        ({"instruction": "Do", "input": "this"}, {"prompt": "instruction"}, "Do\n\nthis"),
        ({"question": "Who?", "context": [{"text": "中文"}]}, {}, 'Who?\n\n{"text": "中文"}'),
        ({"prompt": "Hi", "context": [1, 2, 3]}, {}, "Hi"),
    ],
)
def test_what_follows_a_prompt(row, fields, text):
    assert parse_row(row, fields).content.messages == said(text)


def test_a_flat_log_of_completions_gets_no_template_and_a_batch_is_no_conversation():
    assert turns({"prompt": "Once", "response": {"choices": [{"text": " upon"}]}}) == [("<s>Once", " upon</s>")]
    with pytest.raises(BadRow, match="several prompts"):
        parse_row({"request": {"prompt": ["a", "b"]}}, {})
