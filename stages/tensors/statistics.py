"""What the importance stage keeps of each matrix. This needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Self

from stages.tensors.experts import expert_rows
from stages.util.files import json_bytes, read_json

ARRAYS = ("rows", "columns", "plain", "tokens")
FILES = ("importance.npz", "importance.json")
# The keys of a model's config that say how a converter lays out its matrices.
SETTINGS = ("model_type", "linear_num_key_heads", "linear_num_value_heads")


@dataclass(frozen=True)
class Statistics:
    """Sums over the tokens, with x a matrix's input and g the gradient at its output. Each has a row for each expert.

    An error e in the weights causes a KL divergence of about half the sum of rows[i] * columns[j] * e[i, j]^2, with the
    columns scaled to add up to 1, over the number of tokens in the samples.
    """

    path: str  # in the model. If each expert has a parameter of its own, * stands for the expert's number
    rows: np.ndarray  # |x|^2 g^2
    columns: np.ndarray  # |g|^2 x^2
    plain: np.ndarray  # x^2, which is what llama-imatrix keeps. It is zero for a table of embeddings
    tokens: np.ndarray
    is_stack: bool
    is_transposed: bool  # the parameter is stored as [inputs, outputs]
    tied_to: str | None  # for a head that is also the embeddings, their path


@dataclass(frozen=True)
class Importance:
    matrices: dict[str, Statistics]
    settings: dict[str, Any]
    samples: dict[str, Any]  # their `nsamples`, `seqlen` and `tokens`

    @property
    def experts(self) -> list[dict[str, Any]]:
        return expert_rows({path: matrix.tokens for path, matrix in self.matrices.items() if matrix.is_stack})

    @classmethod
    def load(cls, folder: Path) -> Self:
        facts = read_json(folder / FILES[1])
        with np.load(folder / FILES[0]) as arrays:
            matrices = {
                path: Statistics(**one, **{name: arrays[f"{path}/{name}"] for name in ARRAYS})
                for path, one in facts["matrices"].items()
            }
        return cls(matrices, facts["settings"], facts["samples"])

    def save(self, folder: Path) -> None:
        matrices = self.matrices.items()
        arrays = {f"{path}/{name}": getattr(one, name) for path, one in matrices for name in ARRAYS}
        facts = {path: {key: value for key, value in vars(one).items() if key not in ARRAYS} for path, one in matrices}
        np.savez(folder / FILES[0], **arrays)
        (folder / FILES[1]).write_bytes(json_bytes(vars(self) | {"matrices": facts}))
