"""Conversations to text, through the tokenizer's chat template."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from stages.libraries import chat_renderer
from stages.messages import UserError, progress
from stages.ragged import Ragged, RaggedWriter
from stages.tokens.frozen import Frozen
from stages.tokens.mistral import MistralCommon

# Some templates write today's date, which would make each day's text another.
TODAY = datetime(2025, 1, 1)
_NOW = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class ChatTemplate:
    chat: dict[str, Any]  # the content of a frozen tokenizer's chat.json
    source: Any = None  # the tokenizer's source, which is loaded only if its own code renders conversations

    @classmethod
    def open(cls, folder: Path, source: Any) -> "ChatTemplate":
        return cls(Frozen.open(folder).chat, source)

    def renderer(self) -> Callable[..., str]:
        """A function of the messages, and of the options of `apply_chat_template`."""
        if not self.chat:
            raise UserError(
                "The rows are chat messages, but the tokenizer has no chat template. Name an instruction-tuned model's "
                "tokenizer with tokenizer=, or a plain field with dataset.text_field=."
            )
        if "mistral_common" in self.chat:
            return MistralCommon(self.source.load()).render
        template = _NOW.sub(lambda call: json.dumps(TODAY.strftime(call[2])), self.chat["template"])
        return chat_renderer(template, self.chat["tokens"])


def write_rendered(rows: Ragged, template: ChatTemplate, out: Path) -> dict[str, int]:
    """Write each row of JSON messages as `apply_chat_template` renders it. The text holds its own special tokens."""
    from jinja2 import TemplateError

    render = template.renderer()
    with RaggedWriter(out, "uint8") as writer, progress("Applying the chat template", len(rows), "row") as bar:
        for index in range(len(rows)):
            row = rows.read(rows.offsets[index], rows.offsets[index + 1]).tobytes()
            messages = json.loads(row) if row else []
            try:
                text = render(messages).encode() if messages else b""
            except (TemplateError, TypeError, ValueError) as error:
                raise UserError(
                    f"The chat template refuses conversation {index + 1}: {error}. Correct or remove that row."
                ) from None
            writer.write(text, [len(text)])
            bar.update()
    return {"documents": writer.documents, "bytes": writer.size}
