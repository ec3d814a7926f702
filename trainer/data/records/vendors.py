"""Reads the system prompts and tool definitions of Gemini's, Bedrock's and Anthropic's records."""

import json
import re
from contextlib import suppress
from typing import Any

from trainer.data.records.fields import parsed
from trainer.data.records.parts import keyed, text_of

SYSTEM_FIELDS = ("system", "systeminstruction", "system_instruction")
TOOL_FIELDS = ("tools", "functions", "toolconfig")
_PARTS_AS_JSON = re.compile(r'\s*(\[\s*\{\s*"(text|type)"|\{\s*"(role|parts)")')
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "INTEGER", "NUMBER", "BOOLEAN", "NULL")


def system_prompt(value: Any) -> str:
    """Return a system prompt that is a string, a list of parts, or a message."""
    if isinstance(value, str) and _PARTS_AS_JSON.match(value):
        with suppress(ValueError):  # Then it is a text that only starts like JSON.
            value = json.loads(value)
    fields = keyed(value)
    return text_of(fields.get("parts", fields.get("content", value)), "\n\n")


def tool_definitions(fields: dict[str, Any]) -> Any:
    """Return a record's tools, with those of other vendors in the form that templates read."""
    name = next((name for name in TOOL_FIELDS if fields.get(name)), None)
    tools = parsed(fields[name], name) if name else None
    if name == "toolconfig":
        tools = keyed(tools).get("tools")
    if not isinstance(tools, list):
        return tools
    return [definition for tool in tools for definition in _definitions(tool)]


def _definitions(tool: Any) -> list[Any]:
    fields = keyed(tool)
    if isinstance(fields.get("functiondeclarations"), list):
        return [_function(keyed(function)) for function in fields["functiondeclarations"]]
    if "toolspec" in fields:
        return [_function(keyed(fields["toolspec"]))]
    if "inputschema" in fields:
        return [_function(fields)]
    return [] if "cachepoint" in fields else [tool]


def _function(fields: dict[str, Any]) -> dict[str, Any]:
    function: dict[str, Any] = {
        name: fields[name] for name in ("name", "description") if name in fields
    }
    for name in ("parameters", "parametersjsonschema", "inputschema"):
        if name in fields:
            function["parameters"] = _json_schema(keyed(fields[name]).get("json", fields[name]))
    return {"type": "function", "function": function}


def _json_schema(schema: Any) -> Any:
    """Gemini writes the names of types in capitals."""
    if isinstance(schema, list):
        return [_json_schema(inner) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        name: inner.lower() if name == "type" and inner in _GEMINI_TYPES else _json_schema(inner)
        for name, inner in schema.items()
    }
