"""Writes stored conversations as text, with nothing that they say dropped without a word."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from stages.messages import UserError, progress
from stages.tokens.chat import ChatTemplate
from stages.tokens.reasoning import RENDER_ERRORS, THINKING_ON, markup_of, reasoning_field
from stages.tokens.replies import ADDED, Document, Messages, Render, TurnNotFound, documents_of
from stages.util.ragged import RaggedWriter

# Roles that mean the same. A template that drops a message is given it under the others.
_ALIKE = (("tool", "ipython", "function", "observation"), ("system", "developer"))
_NO_ARGUMENTS = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize"}


@dataclass
class Rendered:
    """What was found on the way. A range is a document's number, and its first and last byte within that document."""

    rows: list[int] = field(default_factory=list)  # the conversation that each document comes from
    replies: list[tuple[int, int, int]] = field(default_factory=list)
    openings: list[tuple[int, int, int]] = field(default_factory=list)  # of the BOS that the template wrote
    left_out: dict[str, int] = field(default_factory=dict)  # what the template drops, and the first row that has it
    notes: list[str] = field(default_factory=list)

    def warnings(self) -> list[str]:
        dropped = self.left_out.items()
        return self.notes + [
            f"The chat template leaves out {what}, first in conversation {row + 1}." for what, row in dropped
        ]


class Renderer:
    def __init__(
        self,
        template: ChatTemplate,
        arguments: dict[str, Any],
        *,
        find_replies: bool,
        as_originals: bool = False,
        as_prompts: bool = False,
    ) -> None:
        """With `as_originals`, the text is `apply_chat_template`'s, whatever that drops.

        With `as_prompts`, each text ends with the generation prompt.
        """
        self._as_prompts = as_prompts
        self._render, self._bos, self._template = template.renderer(), template.bos, template.text
        self._arguments, self._find_replies, self._as_originals = arguments, find_replies, as_originals
        self._markup = None if as_originals and not find_replies else markup_of(self._render, template.text)
        self.found = Rendered()

    def write(self, conversations: Iterable[tuple[int, dict[str, Any]]], count: int, out: Path) -> Rendered:
        """Write the documents of `count` conversations, each with its row. The text holds its own special tokens."""
        with RaggedWriter(out, "uint8") as writer, progress("Applying the chat template", count, "row") as bar:
            for row, conversation in conversations:
                for document in self.documents(conversation, row):
                    self._record(document, writer.documents, row)
                    writer.write(text := document.text.encode(), [len(text)])
                bar.update()
        return self.found

    def shows_tools(self, conversation: dict[str, Any]) -> bool:
        """Whether the conversation's tools, and any answers of theirs, reach the text."""
        render, messages = (
            partial(self._render, tools=conversation["tools"], **self._arguments),
            conversation["messages"],
        )
        if _try(render, messages) in (None, _try(render, messages, tools=None)):
            return False
        return _is_shown(render, messages, "tool") or bool(
            _under_another_role(render, messages, "tool", self._template)
        )

    def documents(self, conversation: dict[str, Any], row: int) -> list[Document]:
        try:
            return self._documents(conversation, row) if conversation["messages"] else [Document("")]
        except UserError:
            raise
        except RENDER_ERRORS as error:
            raise UserError(
                f"The chat template refuses conversation {row + 1}: {error}. Correct or remove that row."
            ) from None
        except TurnNotFound as cause:
            advice = " protocol=documents scores whole conversations." * self._find_replies
            raise UserError(
                f"The replies of conversation {row + 1} cannot be found under this chat template: {cause}.{advice}"
            ) from None

    def _documents(self, conversation: dict[str, Any], row: int) -> list[Document]:
        arguments, markup = self._arguments | conversation.get("arguments", {}), self._markup
        if reserved := sorted(_NO_ARGUMENTS & arguments.keys()):
            raise UserError(f"chat_template_kwargs cannot set {reserved[0]}, as it does for conversation {row + 1}.")
        messages = conversation["messages"]
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        reasoning = {index: text for index in replies if markup and (text := markup.text_of(messages[index]))}
        if markup and reasoning and any(arguments.get(name) is False for name in THINKING_ON):
            self._note("the reasoning of a reply, since chat_template_kwargs turns thinking off", row)
            messages = [markup.split(one)[1] if index in reasoning else one for index, one in enumerate(messages)]
            reasoning = {}
        elif markup and reasoning:
            messages, arguments = list(map(markup.for_template, messages)), THINKING_ON | arguments
        render = partial(self._render, tools=conversation.get("tools"), **arguments)
        messages = self._with_roles_that_are_shown(render, messages, row)

        whole = render(messages)
        if self._as_prompts:
            documents = [Document(render(messages, add_generation_prompt=True))]
        elif self._find_replies:
            scored = [index for index in replies if messages[index].get("weight") != 0]
            documents = documents_of(render, messages, scored, markup)
        elif all(whole.count(text) >= list(reasoning.values()).count(text) for text in reasoning.values()):
            documents = [Document(whole)]
        else:
            documents = documents_of(render, messages, sorted({*reasoning, replies[-1]}), markup)
            documents += [Document(whole)] * (replies[-1] < len(messages) - 1 and documents[-1].text != whole)
        self._note_what_is_dropped(render, conversation | {"messages": messages}, whole, row)
        return documents

    def _with_roles_that_are_shown(self, render: Render, messages: Messages, row: int) -> Messages:
        """The messages, with any that the template would drop under a role that it shows."""
        for role in dict.fromkeys(message["role"] for message in messages if message["content"].strip()):
            if role in ("user", "assistant") or _is_shown(render, messages, role):
                continue
            if not self._as_originals and (renamed := _under_another_role(render, messages, role, self._template)):
                messages = renamed
                continue
            render(messages)  # the template's own error says more
            if not self._as_originals:
                raise UserError(
                    f"The chat template leaves out {role} messages, such as the one in conversation {row + 1}. Remove "
                    "those rows, move that text into a user message, or name another tokenizer with tokenizer=."
                )
            self._note(f"the content of {role} messages", row)
        return messages

    def _note_what_is_dropped(self, render: Render, conversation: dict[str, Any], whole: str, row: int) -> None:
        messages = conversation["messages"]
        for index, message in enumerate(messages):
            content = message["content"].strip()
            if self._markup and message["role"] == "assistant":
                content = self._markup.split(message)[1]["content"].strip()
            elif reasoning_field(message).strip() not in whole or ("</think>" in content and content not in whole):
                self._note("the reasoning of a reply", row)
            if content not in whole and render(_marked(messages, index)) == whole:  # it may only be escaped
                self._note(f"the content of {message['role']} messages", row)
            calls = message.get("tool_calls")
            if calls and render([*messages[:index], _renamed_calls(message), *messages[index + 1 :]]) == whole:
                self._note("tool calls", row)
        if conversation.get("tools") and _try(render, messages, tools=None) == whole:
            self._note("the tools", row)
        if conversation.get("arguments", {}).get("documents") and _try(render, messages, documents=None) == whole:
            self._note("the documents", row)

    def _note(self, what: str, row: int) -> None:
        self.found.left_out.setdefault(what, row)

    def _record(self, document: Document, number: int, row: int) -> None:
        self.found.rows.append(row)
        for reply in document.replies if self._find_replies else []:
            start, stop = (len(document.text[:position].encode()) for position in reply)
            self.found.replies.append((number, start, stop))
        if self._bos and document.text.startswith(self._bos):
            self.found.openings.append((number, 0, len(self._bos.encode())))


def _under_another_role(render: Render, messages: Messages, role: str, template: str) -> Messages | None:
    for other in (other for alike in _ALIKE if role in alike for other in alike if other != role and other in template):
        renamed = [message | {"role": other} if message["role"] == role else message for message in messages]
        if _is_shown(render, renamed, other):
            return renamed
    return None


def _is_shown(render: Render, messages: Messages, role: str) -> bool:
    """Whether each message of this role reaches the text. Looking for its content would find a reply that quotes it."""
    text, indices = _try(render, messages), [index for index, one in enumerate(messages) if one["role"] == role]
    return text is not None and all(_try(render, _marked(messages, index)) != text for index in indices)


def _marked(messages: Messages, index: int) -> Messages:
    return [
        *messages[:index],
        messages[index] | {"content": messages[index]["content"] + ADDED},
        *messages[index + 1 :],
    ]


def _renamed_calls(message: dict[str, Any]) -> dict[str, Any]:
    calls = [call | {"function": call["function"] | {"name": "other"}} for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _try(render: Render, messages: Messages, **options: Any) -> str | None:
    try:
        return render(messages, **options)
    except RENDER_ERRORS:
        return None
