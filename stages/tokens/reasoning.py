"""A reply's reasoning: how rows hold it, and how a chat template marks it."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

Message = dict[str, Any]

RENDER_ERRORS = (TemplateError, TypeError, ValueError, IndexError)
FIELDS = ("reasoning_content", "reasoning", "thinking")  # a template reads one of them at most
THINKING_ON = {"enable_thinking": True, "thinking": True}  # and one of these arguments
QUESTION = {"role": "user", "content": "And then?"}
PROBE = "\ue001"  # a character for private use
_INLINE = re.compile(r"(\s*<think>)?(.*?)</think>\s*", re.DOTALL)
_CALL = {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": {}}}
_PIECES = re.compile(r"<[^<>]*>|.", re.DOTALL)


@dataclass(frozen=True)
class Markup:
    """What a model writes before and after its reasoning."""

    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"
    is_field: bool = False  # whether the template takes reasoning as a field of a message

    def split(self, reply: Message) -> tuple[str, Message]:
        """The reasoning with its closing, and the reply without it. A prompt may have held the opening tag."""
        answer = {key: value for key, value in reply.items() if key not in FIELDS}
        inline = _INLINE.match(reply["content"])
        if inline and (inline[1] or "</think>" in self.closing):
            answer["content"] = reply["content"][inline.end() :]
            if not self.is_field and not reasoning_field(reply):
                return reply["content"][inline.start(2) : inline.end()].lstrip(), answer
        text = reasoning_field(reply) or (inline[2].strip() if inline and answer["content"] != reply["content"] else "")
        return text + self.closing if text else "", answer

    def text_of(self, reply: Message) -> str:
        return self.split(reply)[0].strip().removesuffix(self.closing.strip()).strip()

    def for_template(self, message: Message) -> Message:
        """The message with its reasoning where the template looks for it."""
        if message["role"] != "assistant" or not self.is_field or not (text := self.text_of(message)):
            return message
        return self.split(message)[1] | dict.fromkeys(FIELDS, reasoning_field(message) or text)


def reasoning_field(message: Message) -> str:
    return next((message[key] for key in FIELDS if isinstance(message.get(key), str) and message[key].strip()), "")


def markup_of(render: Callable[..., str], template: str) -> Markup | None:
    """Find a template's markup by rendering a reply with and without reasoning, and before a tool call if needed."""
    for reply in ({"content": "Yes."}, {"content": "", "tool_calls": [_CALL]}):
        with suppress(*RENDER_ERRORS):
            without, with_reasoning = (
                render([QUESTION, {"role": "assistant"} | reply | fields], **THINKING_ON)
                for fields in ({}, dict.fromkeys(FIELDS, PROBE))
            )
            before, found, after = with_reasoning.partition(PROBE)
            if not found:
                continue
            if (tag := re.match(r"\s*</think>\s*", after)) and "<think>" in before:
                return Markup(before[before.rindex("<think>") :], tag[0], is_field=True)
            opening, closing = (
                before[common_start(before, without) :],
                after[: len(after) - _common_end(after, without)],
            )
            if not closing.strip():  # a reply without reasoning has an empty block
                opening, closing = before[before.rfind("<") :], after[: after.find(">") + 1]
            return Markup(opening, after[: len(after) - len(after[len(closing) :].lstrip())], is_field=True)
    return Markup() if "</think>" in template or "<think>" in template else None


def equal_length(one: str, other: str) -> int:
    """How many characters two texts start with alike. Comparing slices is far quicker than a loop over characters."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def common_start(one: str, other: str) -> int:
    """The length of the common start of two texts, which never ends inside a tag such as <|end|>."""
    length = equal_length(one, other)
    unfinished = re.search(r"<[^<>\s]*\Z", one[:length][-64:])
    return length - len(unfinished[0]) if unfinished else length


def _common_end(one: str, other: str) -> int:
    length = 0
    for ours, theirs in zip(reversed(_PIECES.findall(one)), reversed(_PIECES.findall(other)), strict=False):
        if ours != theirs:
            break
        length += len(ours)
    return length
