"""The id of the conversation that a log row names."""

import json

import pytest

from distill.data import parse_row
from tests.chats import said

ASKED = {"messages": said("Q")}


@pytest.mark.parametrize(
    "row",
    [
        *(ASKED | {key: "c7"} for key in ("conversation_id", "Session ID", "threadId", "chat_id", "session.id")),
        ASKED | {"session_id": "wider", "metadata": {"conversation_id": "c7"}},
        ASKED | {"conversation_id": "none", "session_id": "c7"},
        ASKED | {"litellm_session_id": "c7"},
        ASKED | {"session_params": {"id": "c7"}},
        ASKED | {"requestMetadata": {"sessionId": "c7"}},
        ASKED | {"attributes": {"gen_ai.conversation.id": "c7"}},
        {"request": json.dumps(ASKED | {"metadata": {"thread_id": "c7"}})},
        {"metadata": json.dumps({"chat_id": "c7"}), "body": ASKED | {"metadata": {"team": "a"}}},
        {"request": {"headers": {"X-Session-Id": "c7"}, "body": ASKED}},
        {"input": {"inputBodyJson": ASKED | {"requestMetadata": {"session": "c7"}}}},
        {"input": "Q", "conversation": {"id": "c7"}},
    ],
)
def test_the_id_is_found_under_any_name_and_in_any_place(row):
    assert parse_row(row, {}).conversation == "c7"


def test_a_responses_request_may_name_its_conversation_as_text():
    row = parse_row({"model": "m", "input": "Q", "conversation": "conv_7"}, {})
    assert row.conversation == "conv_7"


@pytest.mark.parametrize("value", [0, 0.0, "0", "0.0", " 0 "])
def test_a_number_is_the_same_id_in_json_and_in_a_table(value):
    assert parse_row(ASKED | {"chat_id": value}, {}).conversation == "0"


@pytest.mark.parametrize(
    "beside",
    [
        *({"session_id": value} for value in ("", "None", "default", "N/A", "-", -1, False, "default_session", [])),
        {"session_id": "00000000-0000-0000-0000-000000000000"},
        {"chat_id": "chatcmpl-7"},
        *({"chat_id": cell} for cell in ("#REF!", "1.23457E+17")),
        {"id": "7", "request_id": "7", "user": "7", "metadata": {"user_id": "7"}, "traceId": "7"},
        {"conversation": said("Q")},
        {"tools": [{"name": "f", "parameters": {"properties": {"session_id": "7"}}}]},
    ],
)
def test_placeholders_and_other_ids_name_no_conversation(beside):
    assert parse_row(ASKED | beside, {}).conversation is None


def test_the_field_map_names_the_id():
    row = ASKED | {"session_id": "other", "ticket": {"number": 7}}
    assert parse_row(row, {"conversation_id": "ticket.number"}).conversation == "7"
