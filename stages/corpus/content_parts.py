"""A message's content that is a list of typed parts, as OpenAI, Anthropic and LlamaFactory write it."""

import json
from dataclasses import dataclass, field
from typing import Any

_REASONING = ("reasoning", "thinking")
_CALLS = ("tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "observation")


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)  # tools' answers, as messages of their own
    left_out: list[str] = field(default_factory=list)  # the type of each part that is none of these


def are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, str) or "type" in part for part in content)


def from_parts(parts: list[Any]) -> Content:
    content = Content()
    for part in parts:
        if isinstance(part, str):
            content.text += part
        elif part["type"] in _REASONING:
            content.reasoning += _text_of(part, content)
        elif part["type"] in _CALLS:
            content.calls.append(_call(part))
        elif part["type"] in _RESULTS:
            call_id = part.get("tool_use_id", part.get("tool_call_id"))
            result = {"role": "tool", "content": _text_of(part, content)}
            content.results.append(result | ({"tool_call_id": call_id} if call_id else {}))
        elif part["type"] in ("text", "refusal") or part.get("text") is not None:
            content.text += _text_of(part, content)
        else:
            content.left_out.append(str(part["type"]))
    return content


def _text_of(part: dict[str, Any], content: Content) -> str:
    """A part may hold parts in turn. Any of those that are no text are added to what `content` left out."""
    keys = [key for key in ("text", "value", "content", part["type"]) if part.get(key) is not None]
    value: Any = part[keys[0]] if keys else None
    if value is None and part["type"] not in _RESULTS:  # a tool may answer nothing
        content.left_out.append(str(part["type"]))
    if are_parts(value):
        inner = from_parts(value)
        content.left_out += inner.left_out
        return inner.text
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _call(part: dict[str, Any]) -> Any:
    if "input" in part:  # Anthropic's
        function = {"name": part["name"], "arguments": part["input"]}
    elif "value" in part:  # LlamaFactory's
        function = json.loads(part["value"]) if isinstance(part["value"], str) else part["value"]
    else:
        function = part.get("function") or {"name": part["name"], "arguments": part["arguments"]}
    call_id = part.get("id", part.get("tool_call_id"))
    return {"type": "function", "function": function} | ({"id": call_id} if call_id else {})
