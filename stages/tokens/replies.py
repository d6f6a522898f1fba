"""Renders each of the assistant's replies as the model would have produced it, and finds where the reply stands.

Templates do not mark replies, and are not parsed. A message is found by rendering the conversation again with a
character added to that message, since what follows the message stays the same.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stages.tokens.reasoning import QUESTION, RENDER_ERRORS, Markup, Message, common_start, equal_length

Messages = list[Message]
Render = Callable[..., str]  # takes messages, and `add_generation_prompt`

ADDED = "\ue000"  # a character for private use
_TAG = r"<[^<>]+>"


class TurnNotFound(Exception):
    """A reply cannot be found in the rendered text. The message says what the template does."""


@dataclass
class Document:
    """A rendered conversation, or the start of one, and the first and last character of each reply to score in it."""

    text: str
    replies: list[tuple[int, int]] = field(default_factory=list)


def documents_of(render: Render, messages: Messages, wanted: list[int], markup: Markup | None) -> list[Document]:
    """The documents that hold the replies at the indices `wanted`.

    That is the whole conversation, unless the template rewrites a reply once another turn follows it. Such a reply
    gets a document of its own.
    """
    whole = Document(render(messages))
    documents = [whole]
    for index in reversed(wanted):
        prompt, produced = _as_produced(render, messages[: index + 1], markup)
        if not documents[0].text.startswith(prompt + produced):
            documents.insert(0, Document(prompt + produced))
        if produced:
            documents[0].replies.insert(0, (len(prompt), len(prompt + produced)))
    return [document for document in documents if document.replies] or [whole]


def _as_produced(render: Render, messages: Messages, markup: Markup | None) -> tuple[str, str]:
    """The generation prompt for the last message, and what the model writes after that prompt."""
    reasoning, answer = markup.split(messages[-1]) if markup else ("", messages[-1])
    if markup and markup.is_field and reasoning:
        shared, prompt_end, reply = _diverging(render, messages)
        if markup.text_of(messages[-1]) in reply:
            # A prompt that closes an empty block of reasoning is not the one that this reply followed.
            return shared + prompt_end * (not _closes_reasoning(prompt_end, markup)), reply
    shared, prompt_end, reply = _diverging(render, [*messages[:-1], answer])
    if markup is None:
        return shared + prompt_end, reply
    prompt, opening, closing = shared + prompt_end, markup.opening.strip(), markup.closing.strip()
    if reasoning and prompt.rstrip().endswith(closing):
        prompt = prompt.rstrip().removesuffix(closing)
    is_open = prompt.rstrip().endswith(opening) if opening else bool(prompt_end.strip())
    without_empty_block = re.sub(rf"^\s*({re.escape(opening)})?\s*{re.escape(closing)}\s*", "", reply)
    if reasoning:
        return prompt, markup.opening * (not is_open) + reasoning + without_empty_block
    if is_open and closing not in reply:
        return prompt, markup.closing.lstrip() + reply
    return prompt, without_empty_block if prompt_end and not is_open else reply


def _closes_reasoning(prompt_end: str, markup: Markup) -> bool:
    return prompt_end.lstrip().startswith("</") or markup.closing.strip() in prompt_end


def _diverging(render: Render, messages: Messages) -> tuple[str, str, str]:
    """What the generation prompt and the rendered reply share, the rest of the prompt, and the rest of the reply."""
    index = len(messages) - 1
    text = render(messages)
    first_changed, said = _extent(render, messages, index, text)
    prompt = render(messages[:-1], add_generation_prompt=True) if index else _greeting_prompt(render, text)
    in_prompt = in_text = len(prompt)
    if not text.startswith(prompt):  # earlier turns may be rendered otherwise too, so compare from the previous one on
        prompted = _extent(lambda some: render(some, add_generation_prompt=True), messages[:-1], index - 1, prompt)
        in_prompt, in_text = prompted[1], _extent(render, messages, index - 1, text)[1]
        shared = common_start(prompt[in_prompt:], text[in_text:first_changed])
        in_prompt, in_text = in_prompt + shared, in_text + shared
        content = messages[-1]["content"].strip()
        has_another_header = text[in_text:][:1].isalpha() and in_text + len(content) < first_changed - 1
        if prompt[in_prompt:][:1].isalpha() and has_another_header and prompt[in_prompt - 1] != "\n":
            ending = prompt[prompted[1] :]
            raise TurnNotFound(f"its generation prompt ends with {ending!r}, but message {index + 1} does not follow")
    if in_text > first_changed:
        raise TurnNotFound(f"it does not put message {index + 1} after its generation prompt")
    return prompt[:in_prompt], prompt[in_prompt:], text[in_text:said] + _end_of_turn(render, messages, text[said:])


def _greeting_prompt(render: Render, text: str) -> str:
    """The generation prompt of a reply that opens a conversation. Few templates render an empty conversation."""
    prompt = render([QUESTION], add_generation_prompt=True)
    header = prompt[equal_length(prompt, render([QUESTION])) :]
    while header and header not in text:  # the prompt may go on to open a block of reasoning
        header = header[: max(header.rfind("<"), 0)]
    if not header:
        raise TurnNotFound("it has no generation prompt for a reply that opens the conversation")
    return text[: text.index(header) + len(header)]


def _end_of_turn(render: Render, messages: Messages, closing: str) -> str:
    """What the model writes after its reply's last character. `closing` is what the template writes there."""
    index, calls = len(messages) - 1, messages[-1].get("tool_calls")
    after_text = _after(render, [*messages[:-1], {"role": "assistant", "content": "."}], index) if calls else closing
    call_end = max(len(closing) - len(after_text), 0)  # the closing of a call starts with the end of that call
    following = closing
    for message in [QUESTION, _answer_to(calls[-1])] if calls else [QUESTION]:
        with suppress(*RENDER_ERRORS):
            following = _after(render, [*messages, message], index)
    if not after_text.strip():  # as under GLM, where the token that opens the next turn ends this one
        if re.search(r"eos[^<>]*>\s*$", closing):
            return closing.rstrip()
        token = re.compile(rf"\s*{_TAG}").match(following, len(closing.rstrip()))
        return following[: token.end()] if token else closing
    closing = closing.rstrip()
    if calls and after_text.strip() in closing:  # DeepSeek-R1's template goes on to write an empty reply
        closing = "".join(closing.partition(after_text.strip())[:2])
    if following.startswith(closing):
        return closing
    # The last turn ends otherwise than the others: with another token, or with more for the whole conversation.
    tags, shared = list(re.compile(_TAG).finditer(closing, call_end)), common_start(closing, following)
    ends = [tag for tag in tags if tag.end() <= shared and re.search("end|eo[st]", tag[0], re.IGNORECASE)]
    return closing[: (ends[-1:] or tags)[0].end()] if tags else closing[: max(shared, call_end + 1)]


def _answer_to(call: dict[str, Any]) -> Message:
    answer = {"role": "tool", "name": call["function"].get("name"), "content": "Done."}
    return answer | ({"tool_call_id": call["id"]} if "id" in call else {})


def _after(render: Render, messages: Messages, index: int) -> str:
    text = render(messages)
    return text[_extent(render, messages, index, text)[1] :]


def _extent(render: Render, messages: Messages, index: int, text: str) -> tuple[int, int]:
    """The first character of `text` that a change to the message's end moves, and the one after the message."""
    for changed in _changed(messages[index]):
        other = render([*messages[:index], changed, *messages[index + 1 :]])
        if other != text:
            first = equal_length(text, other)
            return first, len(text) - equal_length(text[first:][::-1], other[first:][::-1])
    raise TurnNotFound(f"it leaves out message {index + 1}")


def _changed(message: Message) -> Messages:
    """The message with an addition to its last tool call and, for a template that shows no calls, to its content."""
    longer = message | {"content": message["content"] + ADDED}
    if not message.get("tool_calls"):
        return [longer]
    *earlier, last = message["tool_calls"]
    arguments = last["function"].get("arguments")
    arguments = arguments | {ADDED: ADDED} if isinstance(arguments, dict) else f"{arguments}{ADDED}"
    calls = [*earlier, last | {"function": last["function"] | {"arguments": arguments}}]
    return [(longer if message["content"] else message) | {"tool_calls": calls}, longer]
