"""Conversations in the layouts that people have, made into the one form that chat templates take."""

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypedDict

from stages.corpus.content_parts import are_parts, from_parts

# ShareGPT's speakers. Its `function_call` is the assistant's turn.
_SPEAKERS = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "assistant", "bot", "model", "chatgpt", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response", "function-response"), "tool"),
    **dict.fromkeys(("function_call", "function-call"), "function_call"),
    **{role: role for role in ("system", "developer", "ipython", "function")},
}
_CONTENTS = {"content", "tool_calls", "function_call"}


class Message(TypedDict, total=False):
    """Other keys, such as `name` or `reasoning_content`, are kept as they are."""

    role: str
    content: str
    tool_calls: list[dict[str, Any]]  # each like {"type": "function", "function": {"name": ..., "arguments": {...}}}


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    parts_left_out: list[str] = field(default_factory=list)  # the types of images and other content that is no text
    ends_with_chosen: bool = False  # whether its last reply is the better of a preference pair

    @property
    def unknown_roles(self) -> list[str]:
        """A template may have roles of its own, so these are kept."""
        return [message["role"] for message in self.messages if message["role"] not in _SPEAKERS]

    def to_json(self) -> str:
        """The stored row: the messages alone, unless there are tools."""
        stored = {"messages": self.messages, "tools": self.tools} if self.tools else self.messages
        return json.dumps(stored, ensure_ascii=False) if self.messages else ""


Fields = Callable[[str], Any]  # a record's value for a field, or None


def from_turns(turns: Any, get: Fields) -> Conversation:
    """OpenAI's or ShareGPT's list of turns, with the record's system prompt and tools. Raises ValueError otherwise."""
    turns = [_parsed(turn) for turn in _as_list(turns)]
    conversation = Conversation([], _as_list(get("tools") or get("functions") or []))
    if not get("tools") or any("from" in turn for turn in turns if isinstance(turn, dict)):  # these are bare functions
        conversation.tools = [_as_function(_parsed(tool)) for tool in conversation.tools]
    for turn in turns:
        _add_turn(turn, conversation)
    if not turns:
        return conversation
    if conversation.messages[-1]["role"] != "assistant" and get("chosen"):
        conversation.ends_with_chosen = True
        for turn in _chosen_turns(get("chosen"), turns):
            _add_turn(turn, conversation)
    system = get("system") or get("system_prompt")
    if system and conversation.messages[0]["role"] != "system":
        _add_turn({"role": "system", "content": system}, conversation)
        conversation.messages.insert(0, conversation.messages.pop())
    return conversation


def from_alpaca(get: Fields) -> Conversation:
    asked = "\n".join(_text(part) for part in (get("instruction"), get("input") or get("context")) if part)
    exchanges = [*_as_list(get("history") or []), (asked, _answer(get, "output"))]
    turns = []
    for question, answer in exchanges:
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return from_turns(turns, get)


def from_completion(get: Fields) -> Conversation:
    """Each of the two is text, or a list of messages. Text that spells messages counts as those only in both."""
    prompt, answer = get("prompt"), _answer(get, "completion")
    if (asked := _turns_in(prompt)) and (answered := _turns_in(answer)):
        return from_turns(asked + answered, get)
    turns: list[Any] = []
    for role, value in (("user", prompt), ("assistant", answer)):
        turns += value if isinstance(value, list) else [{"role": role, "content": value}]
    return from_turns(turns, get)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None or _is_said(key, value)}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _is_said(key: str, turn: dict[str, Any]) -> bool:
    speaker = {"content": "role", "value": "from"}.get(key)
    return speaker is not None and turn.get(speaker) is not None


def _chosen_turns(chosen: Any, earlier: list[Any]) -> list[Any]:
    """The better reply of a preference pair: its text, its messages, or the whole conversation with it."""
    turns = _turns_in(chosen) or [{"role": "assistant", "content": chosen}]
    return turns[len(earlier) :] if turns[: len(earlier)] == earlier else turns


def _turns_in(value: Any) -> list[Any]:
    """The messages, if the value is one or several, or a table's cell that spells them."""
    with suppress(ValueError, RecursionError):
        value = _from_cell(value)
    turns = value if isinstance(value, list) else [value]
    return turns if turns and is_turn(turns[0]) else []


def _add_turn(turn: Any, conversation: Conversation) -> None:
    message = _with_role_and_content(turn)
    if message["role"] == "function_call":
        message |= {"role": "assistant", "content": "", "tool_calls": message["content"]}
    calls = _parsed(message.get("tool_calls") or message.pop("function_call", None) or [])
    calls, content = calls if isinstance(calls, list) else [calls], message["content"]
    if are_parts(content):
        parts = from_parts(content)
        conversation.parts_left_out += parts.left_out
        conversation.messages += parts.results  # type: ignore[arg-type]
        if parts.results and not parts.text:
            return
        calls, content = calls + parts.calls, parts.text
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
    elif message["role"] == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False)
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    else:  # some templates take the key alone for a call
        message.pop("tool_calls", None)
    conversation.messages.append(message | {"content": _text(content)})


def _with_role_and_content(turn: Any) -> Any:
    if not isinstance(turn, dict):
        raise ValueError("a turn is not an object")
    message = {key: value for key, value in turn.items() if value is not None}
    is_sharegpt = "from" in message and "role" not in message
    if is_sharegpt:
        speaker = str(message.pop("from"))
        if speaker.strip().lower() not in _SPEAKERS:
            raise ValueError(f"the speaker {speaker!r} is none of {', '.join(_SPEAKERS)}")
        message = {"role": speaker, "content": message.pop("value", "")} | message
    has_content = _CONTENTS & turn.keys() or (is_sharegpt and "value" in turn)
    if not isinstance(message.get("role"), str) or not has_content:
        raise ValueError("a turn lacks its role or its content")
    role = _SPEAKERS.get(message["role"].strip().lower(), message["role"])
    return message | {"role": role, "content": message.get("content", "")}


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI writes the arguments as a string of JSON, which a template would quote a second time."""
    call = _as_function(_parsed(call))
    function = dict(call["function"])
    try:
        function["arguments"] = _parsed(function.get("arguments") or {})
    except ValueError:
        return call  # the model wrote broken JSON, and that is what it wrote
    return call | {"function": function}


def _as_function(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError("a tool or a call is not an object")
    return entry if "function" in entry else {"type": "function", "function": entry}


def _answer(get: Fields, name: str) -> Any:
    return get(name) if get(name) is not None else get("response")


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _from_cell(value: Any) -> Any:
    """A table holds a list as JSON or, if pandas wrote it, as Python prints it."""
    try:
        return _parsed(value)
    except ValueError:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if value.startswith(("[", "{")):
                return json.loads(json.dumps(ast.literal_eval(value)))
        raise


def _as_list(value: Any) -> list[Any]:
    value = _from_cell(value)
    if not isinstance(value, list):
        raise ValueError("it is not a list")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{repr(value)[:40]} is not text")
    return value
