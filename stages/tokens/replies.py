"""Finds the assistant's turns in a rendered conversation. Templates do not mark them, and are not parsed.

A message is found by rendering the conversation again with a character added to that message: what follows it stays the
same. So a reply's text may recur elsewhere, and a template may render a turn differently once another follows it.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from jinja2 import TemplateError

Messages = list[dict[str, Any]]
Render = Callable[..., bytes]  # of messages, and of `add_generation_prompt`

_ADDED = "\ue000"  # a character for private use
_ANOTHER_QUESTION = {"role": "user", "content": "And then?"}
RENDER_ERRORS = (TemplateError, TypeError, ValueError, IndexError)


class TurnNotFound(Exception):
    """Its message says what the template does."""


def find_replies(render: Render, messages: Messages) -> list[tuple[int, int]]:
    """Each turn's bytes: from the end of its generation prompt, through what ends the turn."""
    text, ranges = render(messages), [(0, 0)]
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start = _start(render, messages, index, text)
            first_changed, said = _extent(render, messages, index, text)
            stop = said + _closing_length(render, messages, index, text[said:])
            if not ranges[-1][1] <= start <= first_changed or stop < start:
                raise TurnNotFound(f"it does not put message {index + 1} after its generation prompt")
            ranges.append((start, stop))
    return [(start, stop) for start, stop in ranges if start < stop]


def is_shown(render: Render, messages: Messages, index: int) -> bool:
    """Whether the message's content has any effect on the text."""
    changed = messages[index] | {"content": messages[index]["content"] + _ADDED}
    return render([*messages[:index], changed, *messages[index + 1 :]]) != render(messages)


def _start(render: Render, messages: Messages, index: int, text: bytes) -> int:
    if index == 0:  # a greeting: few templates render a conversation with no messages
        prompt = render([_ANOTHER_QUESTION], add_generation_prompt=True)
        header = prompt[_common_start(prompt, render([_ANOTHER_QUESTION])) :]
        if not header or header not in text:
            raise TurnNotFound("it has no generation prompt for a reply that opens the conversation")
        return text.index(header) + len(header)
    prompt = render(messages[:index], add_generation_prompt=True)
    if text.startswith(prompt):
        return len(prompt)
    # Earlier turns are rendered otherwise now. The prompt's end must still follow the message before this one.
    _, in_prompt = _extent(lambda some: render(some, add_generation_prompt=True), messages[:index], index - 1, prompt)
    _, in_text = _extent(render, messages, index - 1, text)
    if not text.startswith(prompt[in_prompt:], in_text):
        ending = prompt[in_prompt:].decode(errors="replace")
        raise TurnNotFound(f"its generation prompt ends with {ending!r}, but message {index + 1} does not follow that")
    return in_text + len(prompt) - in_prompt


def _extent(render: Render, messages: Messages, index: int, text: bytes) -> tuple[int, int]:
    """The first byte of `text` that a change to the message's end moves, and the byte after the message's own."""
    for changed in _changed(messages[index]):
        other = render([*messages[:index], changed, *messages[index + 1 :]])
        if other != text:
            first = _common_start(text, other)
            return first, len(text) - _common_start(text[first:][::-1], other[first:][::-1])
    raise TurnNotFound(f"it leaves out message {index + 1}")


def _changed(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The message with an addition to its last tool call and, for a template that shows no calls, to its content."""
    longer = message | {"content": message["content"] + _ADDED}
    if not message.get("tool_calls"):
        return [longer]
    *earlier, last = message["tool_calls"]
    arguments = last["function"].get("arguments")
    arguments = arguments | {_ADDED: _ADDED} if isinstance(arguments, dict) else f"{arguments}{_ADDED}"
    calls = [*earlier, last | {"function": last["function"] | {"arguments": arguments}}]
    return [(longer if message["content"] else message) | {"tool_calls": calls}, longer]


def _closing_length(render: Render, messages: Messages, index: int, following: bytes) -> int:
    """How many of the bytes that follow a reply end its turn. White space after an end token is not among them."""
    closing = after_text = _after(render, messages[: index + 1], index)
    if messages[index].get("tool_calls"):  # there the closing starts with the end of the call
        after_text = _after(render, [*messages[:index], {"role": "assistant", "content": "."}], index)
    call_end = max(len(closing) - len(after_text), 0)
    if after_text.strip():
        closing = closing.rstrip()
    if index == len(messages) - 1:
        with suppress(*RENDER_ERRORS):  # a template may want a tool's answer next
            following = _after(render, [*messages, _ANOTHER_QUESTION], index)
    if following.startswith(closing):
        return len(closing)
    # The last turn ends otherwise than the others: with another token, or with more for the whole conversation.
    shared = closing[: _common_start(closing, following)]
    return shared.find(b">", call_end) + 1 or max(len(shared), call_end + 1)


def _after(render: Render, messages: Messages, index: int) -> bytes:
    text = render(messages)
    return text[_extent(render, messages, index, text)[1] :]


def _common_start(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    differ = np.frombuffer(one, np.uint8, length) != np.frombuffer(other, np.uint8, length)
    return int(differ.argmax()) if differ.any() else length
