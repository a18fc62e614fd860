"""Turns the fields of a request into the terms that its reply keeps: its adapter, its grammar and where it ends."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from distill.data.rows.metadata import MAX_TOKENS, Constraint
from distill.data.values import BadRow, as_json, as_list, field_name, pick, unpack
from distill.marks import NO_TERMS, Grammar, Terms
from distill.targets import Pretrained
from distill.targets.grammars import BadGrammar

_ANY_OBJECT = {"type": "object"}
_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_WRAPPERS = ("json", "json_object", "json_schema")  # The types of a format that holds a schema.
_SCHEMA_PATHS = ("json_schema.schema", "schema", "structure.json_schema.schema", "value")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_DATA_KEYS = ("const", "default", "enum", "examples")  # What they hold is no schema.
_REASON_CHARACTERS = 160
_FIX = "Mend it, or set data.constraints=false."


@dataclass(frozen=True)
class TermsReader:
    """Reads terms for one target. `adapters` has the fingerprint of each adapter, by its name."""

    target: Pretrained
    adapters: Mapping[str, str] = field(default_factory=dict)
    constrains: bool = True  # If not, a request chooses only its adapter.

    def read(self, constraints: Sequence[Constraint], model: str | None, tools: Any) -> tuple[Terms, set[str]]:
        """Return a request's terms, and phrases for what they leave out. Raise `BadRow` if one cannot be kept."""
        terms, lost = self._adapter(model)
        for each in constraints:
            kept = self._with_constraint(terms, each, tools)
            terms = kept or terms
            if kept is None and each.name != MAX_TOKENS:
                lost.add(f"the request's {each.name}")
        if terms.grammar:
            try:
                self.target.grammars.check(terms.grammar)
            except BadGrammar as error:
                raise _uncompilable(terms.grammar.kind, str(error)) from None
        return terms, lost

    def _adapter(self, model: str | None) -> tuple[Terms, set[str]]:
        if not (self.adapters and model):
            return NO_TERMS, set()
        for name in (model, model.rpartition(":")[2]):  # SGLang also takes base:adapter.
            if name in self.adapters:
                return Terms(name, self.adapters[name]), set()
        is_base = model.rstrip("/").rpartition("/")[2] == self.target.name.rstrip("/").rpartition("/")[2]
        return NO_TERMS, set() if is_base else {"a model that is not in target.adapters, for which the base answers"}

    def _with_constraint(self, terms: Terms, constraint: Constraint, tools: Any) -> Terms | None:
        """Return the terms with one more constraint, or None if it is of a kind that we do not apply."""
        name, key, value = constraint
        if name == "lora_path" and str(value) in self.adapters:
            return replace(terms, adapter=value, adapter_weights=self.adapters[value])
        if not self.constrains:
            return None
        if name == MAX_TOKENS:
            with suppress(TypeError, ValueError, OverflowError):
                count = int(float(value))  # A table holds it as text, or as a float.
                return replace(terms, max_tokens=count) if 0 < count < self.target.context_length else None
        if name == "stop" and not field_name(key).endswith(("ids", "regex")):
            stops = _texts(value)
            return replace(terms, stop=(*terms.stop, *stops)) if stops else None
        grammar = _forced_call(value, tools) if name == "tool_choice" else _grammar(name, value)
        if grammar and not self.target.grammars.reads_tokenizer:
            return None
        if grammar == _json(_ANY_OBJECT) and terms.grammar:  # Gemini names the type of the reply beside its schema.
            return terms
        return grammar and replace(terms, grammar=grammar)


def _uncompilable(kind: str, why: str) -> BadRow:
    noun = {"json": "schema", "gbnf": "grammar"}.get(kind, kind)
    return BadRow(f"its {noun} cannot be compiled ({why[:_REASON_CHARACTERS]})", _FIX)


def _texts(value: Any) -> list[str]:
    """Return a text or a list of texts as a list. A table holds a list as text too."""
    items = unpack(value)
    if isinstance(items, list) and all(isinstance(each, str | None) for each in items):
        return list(filter(None, items))
    return [value] if isinstance(value, str) else []


def _grammar(name: str, value: Any) -> Grammar | None:
    """Return the grammar in a field that has our `name`, or that stands under it in vLLM's `structured_outputs`."""
    if name == "structured_outputs":
        kinds = ("json", "regex", "choice", "grammar", "json_object")
        return next((_grammar(kind, inner) for kind in kinds if (inner := pick(value, kind))), None)
    if name == "json_object":
        return _json(_ANY_OBJECT)
    if name in ("choice", "guided_choice"):
        choices = [each if isinstance(each, str) else as_json(each) for each in as_list(value)]
        return Grammar("gbnf", "root ::= " + " | ".join(map(as_json, choices)))
    if name in ("regex", "grammar") and isinstance(value, str):
        return Grammar("regex" if name == "regex" else "gbnf", value)
    return _format(unpack(value)) if name in ("response_format", "json", "grammar") else None


def _format(value: Any) -> Grammar | None:
    """Return the grammar of a response format: a word for JSON, a schema, or an object that wraps one."""
    if isinstance(value, str):
        if value.lstrip().startswith("{"):
            raise _uncompilable("json", "it is not JSON")
        return _json(_ANY_OBJECT) if field_name(value) in ("json", "json_object", "application/json") else None
    if not isinstance(value, dict):
        return None
    kind = pick(value, "type")
    if kind in _WRAPPERS:
        schema = next((found for path in _SCHEMA_PATHS if (found := pick(value, path))), _ANY_OBJECT)
        return _format(unpack(schema))
    is_schema = not isinstance(kind, str) or kind.lower() in _JSON_TYPES
    return _json(value) if is_schema else None


def _forced_call(choice: Any, tools: Any) -> Grammar | None:
    """Return the grammar of a forced call, in the form that vLLM gives a model with no format of its own.

    That is the arguments of the one named function, or else a list of calls.
    """
    functions = {str(pick(each, "function.name")): pick(each, "function.parameters") for each in tools or ()}
    schemas = {name: unpack(each) or _ANY_OBJECT | {"properties": {}} for name, each in functions.items()}
    choice = unpack(choice)
    if name := pick(choice, "function.name") or pick(choice, "tool.name") or pick(choice, "name"):
        if str(name) not in schemas:
            raise BadRow("tool_choice names a function that is not among the tools", _FIX)
        return _json(schemas[str(name)])
    words = [pick(choice, "type"), *choice] if isinstance(choice, dict) else [choice]
    if not schemas or {"required", "any"}.isdisjoint(map(field_name, words)):
        return None
    calls = [
        _ANY_OBJECT | {"properties": {"name": {"enum": [name]}, "parameters": own}, "required": ["name", "parameters"]}
        for name, own in schemas.items()
    ]
    definitions = {key: part for own in schemas.values() for key, part in (pick(own, "$defs") or {}).items()}
    return _json({"type": "array", "minItems": 1, "items": {"anyOf": calls}, "$defs": definitions or None})


def _json(schema: Any) -> Grammar:
    text = as_json(schema)
    return Grammar("json", json.dumps(_as_served(json.loads(text), closes='"allOf"' not in text)))


def _as_served(schema: Any, closes: bool) -> Any:
    """Return a schema without the nulls that a table adds, and with Gemini's types in lower case.

    With `closes`, an object gets no properties but those that it lists, as in llama.cpp and xgrammar.
    """
    if isinstance(schema, list):
        return [_as_served(each, closes) for each in schema]
    if not isinstance(schema, dict):
        return schema
    served = dict[str, Any]()
    for key, part in schema.items():
        if key in _NAMED_SCHEMAS and isinstance(part, dict):
            served[key] = {name: _as_served(each, closes) for name, each in part.items() if each is not None}
        elif part is not None or schema == {"const": None}:
            served[key] = part if key in _DATA_KEYS else _as_served(part, closes)
    if isinstance(served.get("type"), str):
        served["type"] = served["type"].lower()
    if closes and "properties" in served:
        served.setdefault("additionalProperties", False)
    return served
