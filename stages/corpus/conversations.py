"""Conversations in the layouts that people have, made into the one form that chat templates take."""

import ast
import io
import json
import tokenize
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypedDict

# ShareGPT's speakers. Its `function_call` is the assistant's turn.
_SPEAKERS = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "assistant", "bot", "model", "chatgpt", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response", "function-response"), "tool"),
    **dict.fromkeys(("function_call", "function-call"), "function_call"),
    **{role: role for role in ("system", "developer", "ipython", "function")},
}
_CONTENTS = {"content", "tool_calls", "function_call"}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TRAINED_ON = ("weight", "loss", "train", "training")  # as OpenAI, ms-swift and Axolotl mark a turn
_FALSE = (False, "false", "False", "FALSE")
OPTIONAL_FIELDS = (
    *("tools", "functions", "system", "system_prompt", "input", "context", "history", "chosen", "rejected"),
    *("completion", "response", "label", "kto_tag", "chat_template_kwargs", "documents", *_REASONING),
)
_CALLS = ("tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "observation")


class Message(TypedDict, total=False):
    """A chat message. Other keys, such as `name` or `reasoning_content`, are kept unchanged."""

    role: str
    content: str
    weight: int  # 0 for a reply that is only context
    tool_calls: list[dict[str, Any]]  # each like {"type": "function", "function": {"name": ..., "arguments": {...}}}


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)  # for the chat template
    parts_left_out: list[str] = field(default_factory=list)  # the types of images and other content that is no text
    ends_with_chosen: bool = False  # whether its last reply is the better of a preference pair
    has_later_questions: bool = False  # which were left out, since the row has no replies

    @property
    def unknown_roles(self) -> list[str]:
        """Roles that are not recognized. They are kept, since a template may have roles of its own."""
        return [message["role"] for message in self.messages if message["role"] not in _SPEAKERS]

    def to_json(self) -> str:
        """The stored row: the messages alone, unless there are tools or arguments."""
        more = {name: value for name, value in (("tools", self.tools), ("arguments", self.arguments)) if value}
        stored = {"messages": self.messages} | more if more else self.messages
        return json.dumps(stored, ensure_ascii=False) if self.messages else ""


Fields = Callable[[str], Any]  # a record's value for a field, or None


def from_turns(get: Fields, name: str) -> Conversation:
    """OpenAI's or ShareGPT's list of turns. If they end with a question, its reply may be in a field of its own."""
    turns = [_parsed(turn) for turn in as_list(get(name))]
    answer = next((field for field in ("chosen", "completion", "response") if field != name and get(field)), None)
    if turns and answer and _with_role_and_content(turns[-1])["role"] not in ("assistant", "function_call"):
        return _conversation(turns + _reply_turns(get(answer), turns), get, is_pair=answer == "chosen")
    return _conversation(turns, get, is_pair=name == "chosen")


def from_exchange(get: Fields, question: str, answer: str | None = None) -> Conversation:
    """Make a conversation of a prompt and a reply, each of which is text or messages.

    Text is parsed as a list of messages only if both the prompt and the reply hold one.
    """
    asked, said = get(question), get(answer) if answer else []
    if answer in ("chosen", None) or (_turns_in(asked) and _turns_in(said)):
        asked, said = _turns_in(asked) or asked, _turns_in(said) or said
    contexts = [get(name) for name in ("input", "context") if name != question and get(name)]
    earlier = [turn for context in contexts for turn in _turns_in(context)]
    if isinstance(asked, list) and asked and all(isinstance(one, str) for one in asked) and answer is None:
        return from_questions(get, question)
    if not isinstance(asked, list):
        passages = [_text(get("input"))] if question != "input" and get("input") and not _turns_in(get("input")) else []
        passages += _passages(get("context")) if get("context") and not _turns_in(get("context")) else []
        asked = [{"role": "user", "content": "\n".join(filter(None, [_text(asked), *dict.fromkeys(passages)]))}]
    turns = said if isinstance(said, list) else [said if is_turn(said) else {"role": "assistant", "content": said}]
    is_whole = answer == "chosen" and any(_with_role_and_content(turn)["role"] == "user" for turn in turns)
    return _conversation(turns if is_whole else earlier + asked + turns, get, is_pair=answer == "chosen")


def from_questions(get: Fields, name: str) -> Conversation:
    """MT-Bench's questions. The later ones need a reply to the first, so only that one is a prompt."""
    turns = as_list(get(name))
    if _turns_in(turns):
        return from_turns(get, name)
    conversation = _conversation([{"role": "user", "content": text} for text in turns[:1]], get, is_pair=False)
    conversation.has_later_questions = len(turns) > 1
    return conversation


def from_openai_pair(get: Fields, question: str, answer: str) -> Conversation:
    """OpenAI's format for preferences, in which `input` holds the messages and the tools."""
    asked = _from_cell(get(question))
    turns = as_list(asked["messages"]) + as_list(get(answer))
    return _conversation(turns, lambda name: asked.get(name, get(name)), is_pair=True)


def _conversation(turns: list[Any], get: Fields, *, is_pair: bool) -> Conversation:
    """The turns, with what the record's other fields say about them. Raises ValueError if they are malformed."""
    conversation = Conversation([], as_list(get("tools") or get("functions") or []), ends_with_chosen=is_pair)
    if not get("tools") or any("from" in turn for turn in turns if isinstance(turn, dict)):  # these are bare functions
        conversation.tools = [_as_function(_parsed(tool)) for tool in conversation.tools]
    if not turns:
        return conversation
    opening = turns[:1] if _with_role_and_content(turns[0])["role"] == "system" else []
    history = _history(get("history"))
    if history and turns[: len(history)] != history:
        turns = opening + history + turns[len(opening) :]
    system = get("system") or get("system_prompt")
    if system and _with_role_and_content(turns[0])["role"] != "system":
        turns = [{"role": "system", "content": system}, *turns]
    for turn in turns:
        _add_turn(turn, conversation)
    last: Any = conversation.messages[-1]
    reasoning = next((get(name) for name in _REASONING if isinstance(get(name), str) and get(name)), None)
    if reasoning and last["role"] == "assistant" and reasoning not in last["content"]:
        last.setdefault("reasoning_content", reasoning)
    if _is_false(get("kto_tag")) or (get("completion") is not None and _is_false(get("label"))):
        last["weight"] = 0  # KTO's mark of a reply that is not wanted
    arguments = dict(_from_cell(get("chat_template_kwargs") or {}))
    with suppress(ValueError):
        arguments |= {"documents": as_list(get("documents"))} if get("documents") else {}
    conversation.arguments = {name: value for name, value in arguments.items() if value is not None}
    return conversation


def _history(value: Any) -> list[Any]:
    """Earlier turns: messages, pairs of a question and its answer, or texts that alternate. Text is the user's."""
    with suppress(ValueError):
        value = _from_cell(value)
    turns = []
    for entry in [value] if value and isinstance(value, str) else as_list(value or []):
        if is_turn(entry):
            turns.append(entry)
        elif isinstance(entry, dict):
            roles = {"question": "user", "prompt": "user", "query": "user", "answer": "assistant"}
            roles |= {"response": "assistant", **_SPEAKERS}
            pair = [{"role": roles[name.lower()], "content": text} for name, text in entry.items()]
            turns += sorted(pair, key=lambda turn: turn["role"] == "assistant")  # a file may have sorted the keys
        else:
            for text in [entry] if isinstance(entry, str) else entry:
                turns.append({"role": ("user", "assistant")[len(turns) % 2], "content": text})
    return turns


def _passages(context: Any) -> list[str]:
    """The passages of a context. A table's cell may hold a list of them, and any other text is one passage."""
    with suppress(ValueError, RecursionError):
        if isinstance(listed := _from_cell(context), list) and all(isinstance(one, str) for one in listed):
            return listed or [str(context)]
    return [context] if isinstance(context, str) else list(_strings_in(context))


def texts_in(value: Any) -> Iterator[str]:
    """The text in a field's value, without the roles of any messages in it."""
    with suppress(ValueError, RecursionError):
        value = _from_cell(value) if isinstance(value, str) and value.startswith(("[", "{")) else value
    return _strings_in(value)


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings_in([item for key, item in value.items() if key not in ("role", "from", "type")])
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)


def _is_false(value: Any) -> bool:
    return isinstance(value, bool | str) and value in _FALSE


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def without_nulls(value: Any) -> Any:
    """Drop the null fields that Arrow adds when it gives every object in a column the same keys."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None or _is_said(key, value)}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _is_said(key: str, turn: dict[str, Any]) -> bool:
    speaker = {"content": "role", "value": "from"}.get(key)
    return speaker is not None and turn.get(speaker) is not None


def _reply_turns(reply: Any, earlier: list[Any]) -> list[Any]:
    """The messages of a reply, whose field may hold its text, its messages, or the whole conversation."""
    turns = _turns_in(reply) or [{"role": "assistant", "content": reply}]
    return turns[len(earlier) :] if turns[: len(earlier)] == earlier else turns


def _turns_in(value: Any) -> list[Any]:
    """The messages, if the value is one or several, or a table's cell that spells them."""
    with suppress(ValueError, RecursionError):
        value = _from_cell(value)
    turns = value if isinstance(value, list) else [value]
    return turns if turns and is_turn(turns[0]) else []


def _add_turn(turn: Any, conversation: Conversation) -> None:
    message = _with_role_and_content(turn)
    if any(message.get(name) in (0, "0", *_FALSE) for name in _TRAINED_ON):
        message["weight"] = 0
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
    """Parse a tool call's arguments. OpenAI stores them as a JSON string, which a template would quote again."""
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


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _from_cell(value: Any) -> Any:
    """Parse a list from a table's cell, which holds JSON or, if pandas wrote the table, a Python literal."""
    try:
        return _parsed(value)
    except ValueError:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError):
            if value.startswith(("[", "{")):
                return json.loads(json.dumps(ast.literal_eval(_with_commas(value))))
        raise


def _with_commas(literal: str) -> str:
    """`Dataset.to_csv` writes a list as NumPy prints it, with no commas. Python would join its strings."""
    words, previous = [], ""
    for token in tokenize.generate_tokens(io.StringIO(literal).readline):
        if word := token.string.strip():
            is_next_item = previous[-1:] in ("'", '"', "}", "]") and word[0] in "'\"{["
            words += ["," * is_next_item, previous := word]
    return "".join(words)


def as_list(value: Any) -> list[Any]:
    value = _from_cell(value)
    if not isinstance(value, list):
        raise ValueError("it is not a list")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{repr(value)[:40]} is not text")
    return value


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
    """The text of a part, which may hold further parts. Parts without text are added to `content.left_out`."""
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
