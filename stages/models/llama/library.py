"""Drives any build's libllama through ctypes, with no header and no compiler. It runs as a program of its own.

llama.cpp's functions are stable, but its two structs of parameters are not. Each is therefore taken as plain bytes,
in which a field is found by its default value. The parent reads every setting back from the library's log.

The parent sends the name of a method of `Library` with its arguments, and gets the result. Logits and states go
through memory that both share. Only the standard library is imported, so that the program starts quickly.
"""

import ctypes
import mmap
import os
import pickle
import queue
import signal
import struct
import sys
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int8, c_int32, c_void_p
from typing import Any, BinaryIO


class Parameters(ctypes.Structure):
    """More room than either struct needs."""

    _fields_ = [("words", c_int32 * 256)]

    def find(self, defaults: bytes, start: int, alignment: int) -> int:
        """The offset of the first fields from `start` on that have these default values."""
        for offset in range(start + -start % alignment, 256, alignment):
            if bytes(self).startswith(defaults, offset):
                return offset
        raise LookupError("its parameters are not laid out as in any known build")

    def put(self, offset: int, layout: str, *values: Any) -> None:
        struct.pack_into(layout, self, offset, *values)


class Batch(ctypes.Structure):
    _fields_ = [
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", POINTER(c_int32)),
        ("n_seq_id", POINTER(c_int32)),
        ("seq_id", POINTER(POINTER(c_int32))),
        ("logits", POINTER(c_int8)),
    ]


class Pointer(c_void_p):
    """ctypes turns a plain c_void_p into an int, which it would then pass on as 32 bits."""


# The functions that are called, by the type of their result.
_FUNCTIONS: dict[Any, str] = {
    None: "llama_backend_init ggml_backend_load_all ggml_backend_load_all_from_path llama_free llama_batch_free "
    "llama_set_n_threads llama_set_embeddings llama_memory_clear",
    Parameters: "llama_model_default_params llama_context_default_params",
    Batch: "llama_batch_init",
    Pointer: "llama_model_load_from_file llama_init_from_model llama_model_get_vocab llama_get_memory "
    "llama_get_logits_ith llama_get_embeddings_ith ggml_backend_dev_get ggml_backend_dev_buffer_type",
    c_int32: "llama_decode llama_vocab_n_tokens llama_model_n_embd llama_n_ctx llama_n_batch llama_n_ubatch "
    "llama_n_seq_max ggml_backend_dev_count",
    c_bool: "llama_vocab_is_eog",
    c_char_p: "ggml_backend_dev_name ggml_backend_buft_name",
}
_DEFAULT_SIZES = struct.pack("4i", 512, 2048, 512, 1)  # n_ctx, n_batch, n_ubatch, n_seq_max
_UNSPECIFIED = struct.pack("i", -1)
_F16_TWICE = struct.pack("2i", 1, 1)  # type_k, type_v
_SWITCHES = {  # by their default values
    bytes([0, 1, 1, 1, 1, 0]): ("embeddings", "offload_kqv", "no_perf", "op_offload", "swa_full", "kv_unified"),
    bytes([0, 1, 0, 1, 1, 1]): (
        "embeddings",
        "offload_kqv",
        "flash",
        "no_perf",
        "op_offload",
        "swa_full",
        "kv_unified",
    ),
}
_MAX_DEVICES = 128


class Library:
    def __init__(self, shared: int) -> None:
        self._shared = shared  # a file descriptor
        self._context: Pointer | None = None
        self._batch = Batch()

    def open(self, path: str, backend_folders: list[str]) -> list[str]:
        """Load the library, check that it can be driven, and return the names of its devices."""
        self._c = c = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        for result, names in _FUNCTIONS.items():
            for name in names.split():
                getattr(c, name).restype = result
        for folder in backend_folders:
            if not c.ggml_backend_dev_count():
                c.ggml_backend_load_all_from_path(os.fsencode(folder))
        if not c.ggml_backend_dev_count():
            c.ggml_backend_load_all()
        c.llama_backend_init()
        self._model_parameters()
        self._context_parameters([1] * 4, [1, 1])
        devices = [c.ggml_backend_dev_get(ctypes.c_size_t(index)) for index in range(c.ggml_backend_dev_count())]
        self._devices = {c.ggml_backend_dev_name(device).decode(): device for device in devices}
        return list(self._devices)

    def load(
        self, path: str, devices: list[str] | None, layers: int, split: list[float], overrides: list[tuple[str, str]]
    ) -> dict[str, Any] | None:
        """Load a model, and return its sizes. `overrides` holds patterns of tensors' names, each with its buffer."""
        c, (parameters, tensor_split) = self._c, self._model_parameters()
        buffers = [c.ggml_backend_dev_buffer_type(device) for device in self._devices.values()]
        by_name = {c.ggml_backend_buft_name(buffer).decode(): buffer for buffer in buffers}
        patterns = [c_char_p(pattern.encode()) for pattern, _ in overrides]
        pairs = [
            (ctypes.cast(one, c_void_p), by_name[name]) for one, (_, name) in zip(patterns, overrides, strict=True)
        ]
        arrays = {
            0: None if devices is None else _ending_in_null([self._devices[name] for name in devices]),
            8: _ending_in_null([pointer for pair in pairs for pointer in pair]) if pairs else None,
            tensor_split: (c_float * _MAX_DEVICES)(*split) if split else None,
        }
        self._kept = arrays, patterns  # the model goes on pointing to these
        for offset, array in arrays.items():
            parameters.put(offset, "P", 0 if array is None else ctypes.addressof(array))
        parameters.put(16, "i", layers)
        self._model = model = c.llama_model_load_from_file(os.fsencode(path), parameters)
        if not model:
            return None
        self._vocabulary = c.llama_model_get_vocab(model)
        self._width, self._hidden = c.llama_vocab_n_tokens(self._vocabulary), c.llama_model_n_embd(model)
        questions = [getattr(c, f"llama_model_is_{kind}", None) for kind in ("recurrent", "hybrid")]
        is_recurrent = any(ask(model) & 1 for ask in questions if ask)
        return {"width": self._width, "hidden": self._hidden, "is_recurrent": is_recurrent}

    def end_ids(self) -> list[int]:
        return [token for token in range(self._width) if self._c.llama_vocab_is_eog(self._vocabulary, token)]

    def new_context(self, sizes: list[int], cache_types: list[int], threads: int) -> list[int] | None:
        """Replace the KV cache. `sizes` are n_ctx, n_batch, n_ubatch and n_seq_max, and their real values return."""
        c = self._c
        if self._context:
            c.llama_free(self._context)
            c.llama_batch_free(self._batch)
        self._context = context = c.llama_init_from_model(self._model, self._context_parameters(sizes, cache_types))
        if not context:
            return None
        c.llama_set_n_threads(context, threads, threads)
        self._batch = c.llama_batch_init(sizes[1], 0, sizes[3])
        self._outputs = mmap.mmap(self._shared, 0)
        return [getattr(c, f"llama_n_{name}")(context) for name in ("ctx", "batch", "ubatch", "seq_max")]

    def clear(self) -> None:
        self._c.llama_memory_clear(self._c.llama_get_memory(self._context), True)

    def decode(
        self, tokens: list[int], positions: list[int], sequences: list[list[int]], wanted: list[int], with_states: bool
    ) -> int:
        """Run one step, and return its status. The logits of the `wanted` places are shared, and then their states."""
        c, batch, outputs = self._c, self._batch, set(wanted)
        batch.n_tokens = len(tokens)
        for place, owners in enumerate(sequences):
            batch.token[place], batch.pos[place], batch.n_seq_id[place] = tokens[place], positions[place], len(owners)
            batch.logits[place] = place in outputs or (with_states and bool(wanted))  # states come for all or none
            for index, sequence in enumerate(owners):
                batch.seq_id[place][index] = sequence
        c.llama_set_embeddings(self._context, with_states and bool(wanted))
        if status := c.llama_decode(self._context, batch):
            return status
        target = ctypes.addressof(ctypes.c_char.from_buffer(self._outputs))
        parts = [(c.llama_get_logits_ith, self._width), (c.llama_get_embeddings_ith, self._hidden)]
        for row_at, width in parts[: 1 + with_states]:
            for place in wanted:
                if not (row := row_at(self._context, place)):
                    raise LookupError("it gave no output for a token")
                ctypes.memmove(target, row, 4 * width)
                target += 4 * width
        return 0

    def _model_parameters(self) -> tuple[Parameters, int]:
        """The defaults, and the offset of `tensor_split`. That is the first of four pointers before the switches."""
        parameters = self._c.llama_model_default_params()
        if list(parameters.words[:6]) not in ([0, 0, 0, 0, layers, 1] for layers in (-1, 0, 999)):
            raise LookupError("its model parameters are not laid out as in any known build")
        offset = parameters.find(bytes(32), 24, 8)
        while bytes(parameters).startswith(bytes(32), offset + 8):
            offset += 8
        return parameters, offset

    def _context_parameters(self, sizes: Sequence[int], cache_types: Sequence[int]) -> Parameters:
        parameters = self._c.llama_context_default_params()
        if not bytes(parameters).startswith(_DEFAULT_SIZES):
            raise LookupError("its context parameters are not laid out as in any known build")
        enums = parameters.find(_UNSPECIFIED * 3, 16, 4)  # the kinds of RoPE scaling, of pooling and of attention
        has_flash_enum = bytes(parameters).startswith(_UNSPECIFIED * 4, enums)
        types = parameters.find(_F16_TWICE, enums, 4)
        defaults, names = next(one for one in _SWITCHES.items() if ("flash" in one[1]) != has_flash_enum)
        switches = parameters.find(defaults, types + 8, 8)
        parameters.put(0, "4i", *sizes)
        parameters.put(enums + 4, "i", 0)  # no pooling
        parameters.put(types, "2i", *cache_types)
        if has_flash_enum:
            parameters.put(enums + 12, "i", 1)
        for name, value in {"flash": True, "swa_full": False, "kv_unified": sizes[3] > 1}.items():
            if name in names:
                parameters.put(switches + names.index(name), "?", value)
        return parameters


def _ending_in_null(pointers: list[Any]) -> Any:
    return (c_void_p * (len(pointers) + 2))(*(pointer.value for pointer in pointers))


def _read_requests(requests: queue.SimpleQueue, source: BinaryIO) -> None:
    """The process ends as soon as its parent does, also in the middle of a call."""
    try:
        while True:
            requests.put(pickle.load(source))
    finally:
        os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the library prints goes to the log
    library, requests = Library(int(sys.argv[1])), queue.SimpleQueue[Any]()
    threading.Thread(target=_read_requests, args=(requests, os.fdopen(os.dup(0), "rb")), daemon=True).start()
    while True:
        method, arguments = requests.get()
        try:
            reply: tuple[str | None, Any] = None, getattr(library, method)(*arguments)
        except (OSError, AttributeError, LookupError) as error:  # a library or a function that is not there
            reply = str(error), None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
