"""The options that a model is run with. A request holds one record of them for the model and one for the reference.

Each field of `RunOptions` is a configuration key. The cache keys, a result's definition, a table's marks and the
printed command are all derived from these fields.
"""

from dataclasses import dataclass, fields
from typing import Any

from stages.messages import UserError
from stages.util.keys import key

DTYPES = ("auto", "float32", "float16", "bfloat16")
GGUF_ENGINES = ("llama_cpp", "llama_server", "transformers")
ONLY_FOR_THE_MODEL = ("kv_cache", "ubatch")  # a reference has their defaults, so that rows which differ can be compared
CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


@dataclass(kw_only=True)
class RunOptions:
    """What a user can ask for."""

    dtype: str | None = key(
        "auto", "The type of the weights; auto is float32 on a CPU, else the checkpoint's", choices=DTYPES, role="eval"
    )
    logits: str = key(
        "float32",
        "Keep a plain head's output in float32, or round it as the model does",
        choices=("float32", "model"),
        role="eval",
    )
    engine: str | None = key(
        None, "What runs a GGUF file; null is the first that is installed", choices=GGUF_ENGINES, role="eval"
    )
    kv_cache: str | None = key(
        "f16", "llama.cpp's cache type for the model, as q8_0, or as q8_0/q4_0 for keys and values", role="eval"
    )
    ubatch: int | None = key(
        512, "Tokens that llama.cpp takes at once; 1 scores on the kernels that generate", at_least=1, role="eval"
    )
    trust_remote_code: bool = key(False, "Let a checkpoint's own code run")


@dataclass(kw_only=True)
class ResolvedOptions(RunOptions):
    """What will really run. No value is `auto`, and an option that does not apply to the model is None or False."""

    dtype: str | None = None
    engine_build: str | None = None  # the build of the engine, or the kernels of a quantized checkpoint
    kv_cache: str | None = None
    ubatch: int | None = None
    flash_attention: bool | None = None


OPTION_KEYS = tuple(field.name for field in fields(RunOptions))
RESOLVED_OPTIONS = tuple(field.name for field in fields(ResolvedOptions))


def cache_types(kv_cache: str) -> tuple[str, str]:
    """The types of the keys and of the values."""
    types = [name.strip().lower() for name in kv_cache.split("/")]
    if len(types) > 2 or not set(types) <= set(CACHE_TYPES):
        raise UserError(f"kv_cache is {kv_cache!r}; choose from {', '.join(CACHE_TYPES)}, or two of them as q8_0/q4_0.")
    return types[0], types[-1]


def of_reference(values: dict[str, Any]) -> dict[str, Any]:
    """Prefix each key with `reference_`."""
    return {f"reference_{name}": value for name, value in values.items()}
