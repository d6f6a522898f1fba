"""A GGUF model: a local file, or the file of one quantization type in a repository of the hub."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from stages.messages import LoadError, UserError, say
from stages.models.context import context_of
from stages.models.engines import default_engine, llama_server
from stages.models.gguf_config import ADVICE, check_rope, config_of
from stages.models.llama import build
from stages.models.llama.process import UnknownBuild
from stages.models.loading import Loaded, explained, load_pretrained, refuse_unused
from stages.models.model import (
    LOADING,
    WEIGHTS_HASH,
    Hardware,
    Model,
    OwnChat,
    Vocabulary,
    as_ids,
    hash_weights,
    in_its_own_types,
    load_once,
    without,
)
from stages.scoring.last_model import unload_last_model
from stages.scoring.run_options import ResolvedOptions, RunOptions, cache_types
from stages.scoring.session import Job, Session
from stages.tokens.choice import TokenizerChoice
from stages.util.external import External, Pins
from stages.util.files import digest_of
from stages.util.gguf_file import Gguf, gguf_names, part_names
from stages.util.hub import download
from stages.util.libraries import check_reads_gguf, tokenizer_libraries

# llama.cpp never picks these by their type: projectors, importance matrices and drafts for speculative decoding.
_NOT_THE_MODEL = re.compile(r"(mmproj|imatrix|mtp-|eagle3-|dflash-|dspark-)[^/]*$|(^|/)MTP/")
_CACHE_BLOCK = 32  # values, in every quantized type of KV cache
_ROPE_FACTORS = "rope_freqs.weight"  # how Llama 3.1 and its successors store their RoPE scaling


@dataclass(frozen=True)
class GgufModel(Model):
    name: str  # org/repo:TYPE if there is a commit, and otherwise a file's absolute path
    commit: str | None = None
    hub_files: tuple[str, ...] = ()

    has_readable_weights = True
    states_vocabulary = True

    @cached_property
    def file(self) -> Gguf:
        """The parsed GGUF file. A file on the hub is downloaded on first use."""
        if self.commit is None:
            return Gguf.at(Path(self.name))
        return Gguf(tuple(download(self._repository, name, self.commit) for name in self.hub_files))

    @property
    def context(self) -> int | None:
        return context_of(self.file.config()).tokens

    def tokenizer(self, choice: TokenizerChoice, trust_remote_code: bool, pins: Pins) -> External:
        """All the quantization types of a model share the key."""
        from stages.tokens.source import NAME_THE_ORIGINAL, GgufTokenizer

        if choice != TokenizerChoice():
            raise UserError(
                f"slow_tokenizer and recipes need a tokenizer's files, which {self.label} lacks. {NAME_THE_ORIGINAL}"
            )
        entries = {key: value for key, value in self.file.metadata.items() if key.startswith("tokenizer.")}
        key = {"gguf": digest_of([self.file.architecture, entries]), "libraries": tokenizer_libraries()}
        return External(GgufTokenizer(self.file), key)

    def compared_vocabularies(self, in_use: Vocabulary) -> tuple[Vocabulary, Vocabulary]:
        """SentencePiece's mark for a space counts as a space."""
        own, other = (
            {index: token.replace("▁", " ") for index, token in vocabulary.items()}
            for vocabulary in (self.file.vocabulary(), in_use)
        )
        return own, other

    def llama_cpp_bos(self, specials: Callable[[], dict[str, Any]]) -> str | None:
        from stages.tokens.source import GgufTokenizer

        bos, ids = GgufTokenizer(self.file).added_bos, specials()
        if bos not in (None, in_use := ids["eos"] if ids["bos"] is None else ids["bos"]):
            raise UserError(
                f"llama.cpp starts each window of {self.label} with the id {bos}, but the tokenizer's BOS is {in_use}. "
                f"Set tokenizer={self.name} for the file's own, or choose with bos=none or bos=window."
            )
        if (bos is not None) == ids["adds_bos"]:
            return None
        return "none" if bos is None else "window"

    def unread_keys(self, options: ResolvedOptions) -> dict[str, str]:
        reasons = without(super().unread_keys(options), "engine")
        if options.engine == "transformers":
            return reasons
        reasons = without(reasons, "kv_cache") | in_its_own_types("llama.cpp")
        reasons["dtype"] += "; engine=transformers takes a dtype"
        if build.uses_gpu(options):
            reasons = without(reasons, "gpu_layers", "cpu_moe")
            if not self.file.setting("expert_count"):
                reasons["cpu_moe"] = f"{self.label} has no experts"
        if options.engine == "llama_cpp":
            return without(reasons, "ubatch", "batch_size")
        return reasons | {"logits": "under engine=llama_server the head is always taken in float32"}

    def weights(self, pins: Pins) -> External:
        if self.commit:
            return External(self, {"id": self._repository, "commit": self.commit, "gguf": list(self.hub_files)})
        hashes = pins.once(("weights", self.name), lambda: hash_weights(self.local_files(), pins))
        return External(self, {"gguf": list(hashes.values())}, hashes, WEIGHTS_HASH)

    def local_files(self) -> list[Path]:
        if self.commit:
            return []
        self.file.check_is_causal_model()  # before a large file is hashed
        return list(self.file.paths)

    def resolve(self, asked: RunOptions, hardware: Hardware, pins: Pins) -> ResolvedOptions:
        engine = asked.engine or default_engine()
        if engine != "transformers":
            try:
                return build.resolve(engine, asked, hardware.device, pins)
            except UnknownBuild as error:
                if asked.engine or not llama_server():
                    raise
                message = f"{str(error).splitlines()[0]}\nllama-server runs {self.label} in its place."
                pins.once(message, lambda: say(message))
                return build.resolve("llama_server", asked, hardware.device, pins)
        dtype = "float32" if asked.dtype == "auto" else asked.dtype
        return ResolvedOptions(engine="transformers", dtype=dtype, logits=asked.logits)

    def start(self, job: Job) -> Session:
        self.file.check_is_causal_model()
        context_of(self.file.config()).check(job.seqlen)
        if job.options.kv_cache:
            _check_cache_fits_heads(self.file, job.options.kv_cache)
        if job.options.engine == "transformers":
            with LOADING:
                return load_once(self, job, lambda: load_unpacked(self.name, self.file, job)).start(job)
        from stages.models.llama.server import LlamaServerSession
        from stages.models.llama.session import LlamaSession

        unload_last_model()
        return (LlamaSession if job.options.engine == "llama_cpp" else LlamaServerSession)(self.file, job)

    def can_sample(self, options: ResolvedOptions) -> bool:
        return options.engine != "llama_server"

    def stop_ids(self, pins: Pins) -> list[int]:
        return self.own_chat().stop_ids

    def own_chat(self) -> OwnChat:
        ends = [self.file.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
        return OwnChat(self.file.metadata.get("tokenizer.chat_template"), ends[0], as_ids(ends))

    def file_facts(self, pins: Pins) -> dict[str, Any]:
        paths, types = self.file.paths, Counter[str]()
        for tensor in self.file.tensors:
            types[tensor.type_name] += tensor.elements
        size = sum(path.stat().st_size for path in paths)
        return {"bytes": size, "sha256": list(map(pins.digest, paths)), "types": dict(types)}

    def on_disk(self) -> Gguf:
        return self.file

    def original_module(self, job: Job) -> Any:
        return load_unpacked(self.name, self.file, job).module

    def read_weights(self, job: Job) -> Gguf:
        return self.file

    def fetch(self) -> None:
        self.file.check_is_causal_model()

    @property
    def _repository(self) -> str:
        return self.name.partition(":")[0]


def files_of_type(repository: str, tag: str, names: list[str]) -> list[str]:
    """The parts of the one file that `tag` names: by its own name, or by its quantization type in any case."""
    files = [name for name in names if name.endswith(".gguf")]
    named = [tag] if tag in files else [name for name in files if PurePosixPath(name).name == tag]
    # The type stands between dots or dashes, so that F16 is not found in BF16, nor Q4_K in Q4_K_M.
    pattern = re.compile(rf"(^|[^a-z0-9]){re.escape(tag)}(?=[.-]|$)", re.IGNORECASE)
    typed = [name for name in files if pattern.search(PurePosixPath(name).name) and not _NOT_THE_MODEL.search(name)]
    found = sorted({part_names(name)[0] for name in named or typed})
    if len(found) != 1:
        problem = f"has {len(found)} GGUF files of the type {tag}" if found else f"has no GGUF file of the type {tag}"
        choices = ", ".join(found or sorted({part_names(name)[0] for name in files}))
        advice = f" After the colon, give the type or the whole name of one of: {choices}." if choices else ""
        raise UserError(f"{repository} {problem}.{advice}")
    return part_names(found[0])


def _check_cache_fits_heads(file: Gguf, kv_cache: str) -> None:
    """Refuse a quantized KV cache whose block size does not divide a head. llama-server would crash with no message."""
    heads, width = file.setting("attention.head_count"), file.setting("embedding_length")
    usual = width // heads if isinstance(heads, int) and heads and width else 0
    for kind, part in zip(cache_types(kv_cache), ("key", "value"), strict=True):
        if "q" in kind and (size := file.setting(f"attention.{part}_length") or usual) % _CACHE_BLOCK:
            raise UserError(
                f"kv_cache={kv_cache} packs blocks of {_CACHE_BLOCK} values, which does not divide the {size} of an "
                f"attention head in {file.paths[0].name}. Use f16 or bf16."
            )


def load_unpacked(name: str, file: Gguf, job: Job) -> Loaded:
    from unittest.mock import patch

    from transformers import AutoModelForCausalLM

    check_reads_gguf(ADVICE)
    # The folder is empty, since transformers would also read a config or an adapter that lies beside the file.
    with tempfile.TemporaryDirectory(prefix="lmstages-") as folder:
        path = file.paths[0]
        if len(file.paths) > 1:  # transformers reads no split files
            path = Path(folder, "joined.gguf")
            file.join(path)
        try:
            # transformers' switch for its progress bars does not hide this one.
            with patch("transformers.modeling_gguf_pytorch_utils.tqdm", lambda tensors, **_: tensors):
                with explained(name):
                    arguments = {"gguf_file": str(path), "config": config_of(file, name, str(path), folder)}
                loaded = load_pretrained(name, AutoModelForCausalLM, folder, arguments, job)
        except LoadError as error:
            cause = str(error).partition("\n")[0]
            raise LoadError(f"{cause}\nIts architecture is {file.architecture!r}. {ADVICE}") from error
    _check_all_is_used(name, file, loaded.module, applied=_apply_rope_factors(file, loaded.module))
    return replace(loaded, size_bytes=file.weight_bytes)


def _apply_rope_factors(file: Gguf, model: Any) -> list[str]:
    """Apply the tensor of RoPE factors, which transformers ignores. Returns the tensor's name if it was applied."""
    import torch

    rotaries = [layer for layer in model.modules() if "inv_freq" in layer._buffers]
    if file.architecture != "llama" or not rotaries or (factors := file.values(_ROPE_FACTORS)) is None:
        return []
    for layer in rotaries:
        layer.inv_freq = layer.inv_freq / torch.from_numpy(factors).to(layer.inv_freq.device)
    return [_ROPE_FACTORS]


def _check_all_is_used(name: str, file: Gguf, model: Any, applied: list[str]) -> None:
    """Refuse a file with tensors or settings that transformers would silently ignore."""
    check_rope(file, name, model)
    tensors = [tensor for tensor in file.tensors if tensor.name not in applied]
    loaded = {id(weight): weight.numel() for weight in model.state_dict(keep_vars=True).values()}
    if sum(tensor.elements for tensor in tensors) > sum(loaded.values()):
        names = {tensor.name for tensor in tensors}
        refuse_unused(name, names - set(map(gguf_names(file), model.state_dict())) or ["output.weight"], ADVICE)
