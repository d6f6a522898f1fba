"""Conversations to text, through the tokenizer's chat template."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from stages.libraries import chat_renderer
from stages.messages import UserError, progress
from stages.ragged import Ragged, RaggedWriter
from stages.tokens.frozen import Frozen
from stages.tokens.mistral import MARKER, MistralCommon
from stages.tokens.replies import RENDER_ERRORS, Messages, Render, TurnNotFound, find_replies, is_shown
from stages.worker import Process, process_for

# Some templates write today's date, which would make each day's text another.
TODAY = datetime(2025, 1, 1)
_TEMPLATES = ("template", "tool_use")  # a tokenizer may have a second one for conversations with tools
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # a template reads one of them at most
_PROBE = "Is this shown?"
_NOW = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class ChatTemplate:
    chat: dict[str, Any]  # the content of a frozen tokenizer's chat.json
    source: Any = None  # the tokenizer's source, which is loaded only if its own code renders conversations

    @classmethod
    def open(cls, folder: Path, source: Any) -> "ChatTemplate":
        return cls(Frozen.open(folder).chat, source)

    @property
    def process(self) -> Process:
        """transformers renders the template, so a named tokenizer's is rendered where that tokenizer is loaded."""
        return process_for(self.source) if self.chat else Process.CALLER

    def renderer(self) -> Callable[..., str]:
        """A function of the messages, and of the options of `apply_chat_template`."""
        if not self.chat:
            raise UserError(
                "The rows are chat messages, but the tokenizer has no chat template. Name an instruction-tuned model's "
                "tokenizer with tokenizer=, or a plain field with dataset.text_field=."
            )
        if "mistral_common" in self.chat:
            return MistralCommon(self.source.load()).render
        usual, for_tools = (self._compiled(self.chat.get(name, self.chat["template"])) for name in _TEMPLATES)
        return lambda messages, **options: (for_tools if options.get("tools") else usual)(messages, **options)

    def _compiled(self, template: str) -> Callable[..., str]:
        template = _NOW.sub(lambda call: json.dumps(TODAY.strftime(call[2])), template)
        return _for_its_kind_of_arguments(_for_its_kind_of_content(chat_renderer(template, self.chat["tokens"])))

    @property
    def bos(self) -> bytes:
        if "mistral_common" in self.chat:
            return f"{MARKER}<s>".encode()
        return str(self.chat["tokens"].get("bos_token") or "").encode()


def _for_its_kind_of_arguments(render: Callable[..., str]) -> Callable[..., str]:
    """DeepSeek's templates join a call's arguments to a string, so they take them only as JSON text."""

    def with_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"].get("arguments")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    def either_way(messages: Messages, **options: Any) -> str:
        try:
            return render(messages, **options)
        except TypeError:
            calls = [
                {"tool_calls": list(map(with_text, one["tool_calls"]))} if "tool_calls" in one else {}
                for one in messages
            ]
            return render([one | its for one, its in zip(messages, calls, strict=True)], **options)

    return either_way


def _for_its_kind_of_content(render: Callable[..., str]) -> Callable[..., str]:
    """Some templates of multimodal models show a message only if its content is a list of parts."""

    def with_parts(messages: Messages, **options: Any) -> str:
        return render([one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages], **options)

    for candidate in (render, with_parts):
        with suppress(*RENDER_ERRORS):
            text = candidate([{"role": "user", "content": _PROBE}])
            if _PROBE in text and "'type'" not in text:
                return candidate
    return render


@dataclass
class Rendered:
    """What was found on the way. A range is a row's number, and its first and last byte within that row."""

    replies: list[tuple[int, int, int]] = field(default_factory=list)
    openings: list[tuple[int, int, int]] = field(default_factory=list)  # of the BOS that the template wrote
    notes: dict[str, str] = field(default_factory=dict)  # the first warning of each kind


def write_rendered(rows: Ragged, template: ChatTemplate, out: Path, with_replies: bool = False) -> Rendered:
    """Write each conversation as `apply_chat_template` renders it. The text holds its own special tokens."""
    renderer, bos, found = template.renderer(), template.bos, Rendered()
    with RaggedWriter(out, "uint8") as writer, progress("Applying the chat template", len(rows), "row") as bar:
        for index in range(len(rows)):
            stored = json.loads(rows.read(rows.offsets[index], rows.offsets[index + 1]).tobytes() or "[]")
            messages, tools = (stored["messages"], stored["tools"]) if isinstance(stored, dict) else (stored, None)
            render = partial(_render, renderer, tools=tools)
            try:
                text = render(messages) if messages else b""
                _note_what_is_dropped(render, messages, tools, text, index, found.notes)
                if with_replies and messages:
                    found.replies += [(index, *reply) for reply in find_replies(render, messages)]
            except RENDER_ERRORS as error:
                raise UserError(
                    f"The chat template refuses conversation {index + 1}: {error}. Correct or remove that row."
                ) from None
            except TurnNotFound as cause:
                raise UserError(
                    f"The replies of conversation {index + 1} cannot be found under this chat template: {cause}. "
                    "protocol=documents scores whole conversations."
                ) from None
            if bos and text.startswith(bos):
                found.openings.append((index, 0, len(bos)))
            writer.write(text, [len(text)])
            bar.update()
    return found


def _render(renderer: Callable[..., str], messages: Messages, **options: Any) -> bytes:
    return renderer(messages, **options).encode()


def _note_what_is_dropped(
    render: Render, messages: Messages, tools: Any, text: bytes, row: int, notes: dict[str, str]
) -> None:
    dropped = []
    for index, message in enumerate(messages):
        kind = f"the content of {message['role']} messages"
        if kind not in notes and message["content"].strip().encode() not in text:  # it may only be escaped, or cut
            dropped += [] if is_shown(render, messages, index) else [kind]
        if any(str(call["function"].get("name")).encode() not in text for call in message.get("tool_calls", [])):
            dropped.append("tool calls")
        if any(str(message.get(key, "")).strip().encode() not in text for key in _REASONING_KEYS):
            dropped.append("the reasoning of a reply")
    if tools and "the tools" not in notes and render(messages, tools=None) == text:
        dropped.append("the tools")
    for kind in dropped:
        notes.setdefault(kind, f"The chat template leaves out {kind}, first in conversation {row + 1}.")
