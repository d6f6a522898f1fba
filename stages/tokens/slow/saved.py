"""A tokenizer's files, read as transformers 4 read them, without importing transformers."""

from functools import cached_property
from pathlib import Path
from typing import Any

from stages.messages import UserError
from stages.tokens.loading import warn_of_early_llama
from stages.util.files import read_json
from stages.util.hub import HubError, is_offline, optional_file

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
_END_OF_TEXT = "<|endoftext|>"
_LIKE_GPT2 = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT) | {"add_bos_token": False}
_LIKE_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
# What each class assumes where tokenizer_config.json is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "GPT2": _LIKE_GPT2,
    "CodeGen": _LIKE_GPT2,
    "GPTNeoX": _LIKE_GPT2,
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
    "Llama": _LIKE_LLAMA | {"add_prefix_space": True},
    "CodeLlama": _LIKE_LLAMA,
    "Gemma": _LIKE_LLAMA | {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
    "Bloom": _LIKE_LLAMA | {"pad_token": "<pad>", "add_bos_token": False},
    "Cohere": {"add_bos_token": True},
}
_FAMILY_OF_MODEL_TYPE = {
    **dict.fromkeys(("gpt2", "opt", "gptj", "gpt_neo", "gpt_bigcode"), "GPT2"),
    **dict.fromkeys(("llama", "mistral", "mixtral"), "Llama"),
    "gpt_neox": "GPTNeoX",
    "qwen2": "Qwen2",
    "gemma": "Gemma",
    "bloom": "Bloom",
}


class SavedTokenizer:
    def __init__(self, name: str, commit: str | None, arguments: dict[str, Any] | None = None) -> None:
        """`name` is a folder, or a hub id if there is a commit. `arguments` are as for `from_pretrained`."""
        self.name, self._commit, self._arguments = name, commit, arguments or {}

    def path(self, file: str) -> Path | None:
        if self._commit is not None:
            return self._download(file)
        path = Path(self.name, file)
        return path if path.is_file() else None

    def json(self, file: str) -> dict[str, Any]:
        """The content of a JSON file, or an empty dict if there is no such file."""
        path = self.path(file)
        try:
            return read_json(path) if path else {}
        except ValueError as error:
            raise UserError(f"{file} of {self.name} is not valid JSON: {error}") from None

    @cached_property
    def class_name(self) -> str:
        """The name of the tokenizer's class, or "" if it is not known."""
        if name := self._config.get("tokenizer_class"):
            return name.replace("LLaMA", "Llama")
        model = self.json("config.json")
        family = _FAMILY_OF_MODEL_TYPE.get(model.get("model_type", ""))
        return model.get("tokenizer_class") or (f"{family}Tokenizer" if family else "")

    @property
    def family(self) -> str:
        return self.class_name.removesuffix("Fast").removesuffix("Tokenizer")

    @property
    def has_own_code(self) -> bool:
        return "auto_map" in self._config

    @cached_property
    def options(self) -> dict[str, Any]:
        """The arguments that the tokenizer's class was given, over its defaults."""
        options = _DEFAULTS.get(self.family, {}) | self._config | self._arguments
        if "added_tokens_decoder" not in options:  # a newer tokenizer_config.json says everything itself
            options |= self.json("special_tokens_map.json")
        if self.family == "Llama" and {_content(options[name]) for name in NAMED_TOKENS[:2]} <= {"", "<unk>"}:
            warn_of_early_llama(self.name)
            options |= _LIKE_LLAMA
        if template := self.path("chat_template.jinja"):
            options["chat_template"] = template.read_text("utf-8")
        return options

    @property
    def named_tokens(self) -> dict[str, Any]:
        """The special tokens by name, as `special_tokens_map` gives them."""
        named: dict[str, Any] = {name: _content(self.options.get(name)) for name in NAMED_TOKENS}
        named["additional_special_tokens"] = list(map(_content, self.options.get("additional_special_tokens") or []))
        return {name: value for name, value in named.items() if value}

    def added_tokens(self, vocabulary: dict[str, int]) -> list[dict[str, Any]]:
        """Every token that is matched in the text as a whole, in the order of their ids."""
        if "added_tokens_decoder" in self.options:
            listed = {int(index): token for index, token in self.options["added_tokens_decoder"].items()}
        else:
            plain = {"special": False, "normalized": True}
            listed = {index: {"content": text} | plain for text, index in self.json("added_tokens.json").items()}
            listed |= {token["id"]: token for token in self.json("tokenizer.json").get("added_tokens", [])}
        tokens = {token["content"]: _added_token(index, token) for index, token in listed.items()}

        named = [self.options.get(name) for name in NAMED_TOKENS]
        for token in filter(_content, named + (self.options.get("additional_special_tokens") or [])):
            content = _content(token)
            if content not in tokens:
                index = vocabulary.get(content, len(vocabulary.keys() | tokens.keys()))
                tokens[content] = _added_token(index, token if isinstance(token, dict) else {"content": content})
            tokens[content]["special"] = True
        return sorted(tokens.values(), key=lambda token: token["id"])

    @cached_property
    def _config(self) -> dict[str, Any]:
        return self.json("tokenizer_config.json")

    def _download(self, file: str) -> Path | None:
        try:
            return optional_file(self.name, file, str(self._commit))
        except HubError as error:
            if is_offline() and file != "tokenizer_config.json":
                return None  # as in transformers, the files in the cache are taken to be all
            raise UserError(f"Cannot fetch {file} of {self.name}: {error}") from error


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token or ""


def _added_token(index: int, token: dict[str, Any]) -> dict[str, Any]:
    return {"id": index, "content": token["content"]} | {flag: token.get(flag, _FLAGS[flag]) for flag in _FLAGS}
