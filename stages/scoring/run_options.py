"""The options that a model is run with. A request holds one record of them for the model and one for the reference.

Each field of `RunOptions` is a configuration key. The cache keys, a result's definition, a table's marks and the
printed command are all derived from these fields.
"""

from dataclasses import dataclass, fields
from typing import Any

from stages.util.keys import key

DTYPES = ("auto", "float32", "float16", "bfloat16")


@dataclass(kw_only=True)
class RunOptions:
    """What a user can ask for."""

    dtype: str | None = key(
        "auto",
        "The type of the weights; auto is float32 on a CPU, else the checkpoint's",
        choices=DTYPES,
        role="eval",
        stage="reference",
    )
    logits: str = key(
        "float32",
        "Keep a plain head's output in float32, or round it as the model does",
        choices=("float32", "model"),
        role="eval",
        stage="reference",
    )
    engine: str | None = key(
        None,
        "What runs a GGUF file; null is llama_cpp if it is installed",
        choices=("llama_cpp", "transformers"),
        role="eval",
        stage="reference",
    )
    trust_remote_code: bool = key(False, "Let a checkpoint's own code run")


@dataclass(kw_only=True)
class ResolvedOptions(RunOptions):
    """What will really run. No value is `auto`, and an option that does not apply to the model is None or False."""

    dtype: str | None = None
    engine_build: str | None = None  # the build of llama.cpp, or the kernels of a quantized checkpoint
    kv_cache: str | None = None
    flash_attention: bool | None = None


OPTION_KEYS = tuple(field.name for field in fields(RunOptions))
RESOLVED_OPTIONS = tuple(field.name for field in fields(ResolvedOptions))


def of_reference(values: dict[str, Any]) -> dict[str, Any]:
    """Prefix each key with `reference_`."""
    return {f"reference_{name}": value for name, value in values.items()}
