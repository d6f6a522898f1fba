"""A GGUF file that llama.cpp's library has loaded, with a KV cache whose every setting was read back."""

import re
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from stages.messages import UserError
from stages.models.llama.build import Build, uses_gpu
from stages.models.llama.placement import Placement, choose_placement, placement_in
from stages.models.llama.process import UnknownBuild
from stages.scoring.run_options import cache_types
from stages.scoring.session import Job
from stages.util.gguf_file import Gguf

_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfDeviceMemory|(failed|unable) to allocate")


class Sizes(NamedTuple):
    """llama.cpp's n_ctx, n_batch, n_ubatch and n_seq_max."""

    tokens: int  # in the KV cache
    step: int  # tokens decoded in one call. Only their logits exist at a time
    ubatch: int
    sequences: int


class _NoRoom(UserError):
    pass


class Context:
    def __init__(self, file: Gguf, job: Job, largest: Sizes) -> None:
        """Load the file, with room for the `largest` KV cache that the job needs."""
        self._file, self._job, self._build = file, job, Build.find("llama_cpp")
        self._process = self._build.start()
        try:
            self._build.check_is_the_job_s(self._process.devices, job)
            placement = choose_placement(self._build, file, job, list(largest))
            while not self._fits(placement, largest):
                self.close()
                self._process, placement = self._build.start(), placement.with_fewer_layers()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._process.stop()

    def end_ids(self) -> list[int]:
        """The ids at which llama.cpp ends a reply."""
        return self._process.call("end_ids")

    def start_over(self, sizes: Sizes) -> None:
        """Empty the KV cache, or replace it with one of other sizes."""
        if sizes == self._sizes:
            self._process.call("clear")
            return
        process, options = self._process, self._job.options
        types = cache_types(str(options.kv_cache))
        self._outputs = torch.from_numpy(process.share(sizes.step * (self.width + self._hidden)))
        process.log.forget()
        numbers = [int(GGMLQuantizationType[name.upper()]) for name in types]
        if (real := process.call("new_context", list(sizes), numbers, torch.get_num_threads())) is None:
            advice = "Lower seqlen." if options.kv_cache == "f16" else "Try another kv_cache, or lower seqlen."
            raise self._failure(f"cannot run {self._file.paths[0]} on {sizes.tokens} tokens", advice)
        self._read_back(sizes, Sizes(*real), types)
        self._sizes: Sizes | None = sizes

    def decode(
        self, tokens: list[int], positions: list[int], sequences: list[list[int]], wanted: list[int], with_states: bool
    ) -> tuple[Tensor, Tensor]:
        """The logits at the `wanted` places of one step and, if asked, the states. The next step overwrites both."""
        self._process.log.forget()
        if status := self._process.call("decode", tokens, positions, sequences, wanted, with_states):
            raise self._failure(f"failed on {self._file.paths[0]} with status {status}", "")
        logits, states = self._outputs[: len(wanted) * self.width], self._outputs[len(wanted) * self.width :]
        return logits.view(-1, self.width), states[: len(wanted) * self._hidden].view(-1, self._hidden)

    def _fits(self, placement: Placement, largest: Sizes) -> bool:
        try:
            self._load(placement)
            self.start_over(largest._replace(sequences=1) if self.is_recurrent else largest)
        except _NoRoom:
            if placement.is_guess:
                return False
            raise
        return True

    def _load(self, placement: Placement) -> None:
        file, path, self._sizes = self._file, self._file.paths[0], None
        arguments = (placement.devices, placement.layers, placement.split, placement.overrides)
        if (loaded := self._process.call("load", str(path.absolute()), *arguments)) is None:
            problem = f"cannot load {path}, of the architecture {file.architecture!r}"
            raise self._failure(problem, "A newer build may know it.")
        self.width: int = loaded["width"]
        self._hidden: int = loaded["hidden"]
        has_state = any(re.search(r"\.(ssm|shortconv)\.", key) for key in file.metadata)  # old builds do not say
        self.is_recurrent: bool = loaded["is_recurrent"] or has_state
        self.placement = placement_in(self._process.log.text) if uses_gpu(self._job.options) else None
        if self.placement:
            layers, most = map(int, re.findall(r"\d+", self.placement)[:2])
            self._require(layers == min(placement.layers, most), "gpu_layers")

    def _read_back(self, asked: Sizes, real: Sizes, types: tuple[str, str]) -> None:
        log = self._process.log.text
        has_room = real.tokens >= asked.tokens and real.step >= asked.step
        self._require(has_room and real[2:] == asked[2:], "the sizes of its batches")
        # A recurrent model has no KV cache, and some models keep no values.
        found = re.findall(r"K \((\w+)\):.* V \((\w+)\):", log)
        self._require(types in found or (self.is_recurrent and not found and types == ("f16", "f16")), "kv_cache")
        self.flash_attention = bool(re.search(r"flash_attn += (1|enabled)", log))
        self._require(self.flash_attention or "forcing off" in log, "flash attention")
        self._require(asked.sequences == 1 or not re.search("kv_unified += false", log), "a shared KV cache")

    def _require(self, is_applied: bool, setting: str) -> None:
        if not is_applied:
            raise UnknownBuild(self._build.path, f"it did not take {setting} for {self._file.paths[0].name}.")

    def _failure(self, problem: str, advice: str) -> UserError:
        log = self._process.log
        if not (uses_gpu(self._job.options) and _OUT_OF_MEMORY.search(log.text)):
            return UserError(f"llama.cpp {problem}:\n{log.cause}\n{advice}".strip())
        return _NoRoom(f"llama.cpp {problem}:\n{log.cause}\nLower gpu_layers or seqlen, or raise cpu_moe.")
