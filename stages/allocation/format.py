"""What allocation needs to know of a file format and its quantizer. Each format is one file in `formats/`."""

import shlex
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from stages.allocation.parts import Part
from stages.messages import UserError
from stages.models.model import Model
from stages.tensors.statistics import Importance
from stages.util.external import External, Pins
from stages.util.files import read_json

ALLOCATION = "allocation.json"
Types = dict[str, str]  # the type of each tensor


@dataclass(frozen=True)
class Layout:
    """The sizes that a file can have. It needs no statistics."""

    shapes: dict[str, list[int]]  # the experts, rows and columns of each tensor that can be quantized
    sizes: dict[str, dict[str, int]]  # its bytes under each type that suits it
    stock: dict[str, Types]  # what the quantizer would choose by itself, for each of its stock types
    parameters: int
    other_bytes: int  # of the tensors that are never quantized
    min_header: int  # a header's size depends a little on how the quantizer was called
    max_header: int

    def weight_bytes(self, types: Types) -> int:
        return self.other_bytes + sum(self.sizes[name][kind] for name, kind in types.items())


class Sample(NamedTuple):
    """Some rows of a tensor."""

    values: np.ndarray
    experts: np.ndarray  # that each row is from


class Format(ABC):
    """A model to be quantized in some format. An instance can be pickled."""

    TYPES: ClassVar[tuple[str, ...]]  # of a tensor
    STOCK: ClassVar[tuple[str, ...]]  # of a file
    DESTINATION: ClassVar[str]  # in the command that is printed
    has_imatrix: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def of(cls, model: Model, pins: Pins) -> External:
        """The format for this model as a stage's input, keyed by the weights and by the quantizer's build."""

    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def parts(self, importance: Importance) -> dict[str, Part]:
        """Where in the original each tensor should come from, going by its name."""

    @abstractmethod
    def first_row(self, name: str) -> np.ndarray: ...

    def write_imatrix(
        self, layout: Layout, parts: Mapping[str, Part], weighting: bool, samples: Any, out: Path
    ) -> None:
        """Write the file that guides the quantizer, if the format `has_imatrix`."""
        raise NotImplementedError

    @abstractmethod
    def rounded(
        self, samples: Mapping[str, Sample], layout: Layout, out: Path
    ) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        """Each type, and what the quantizer makes of the samples of the tensors that the type suits."""

    @staticmethod
    @abstractmethod
    def write_types(types: Types, out: Path) -> None:
        """Write the file from which `command` takes the types."""

    @abstractmethod
    def command(self, stock: str, destination: Path) -> list[str]:
        """The words that quantize the model. They are run in the folder of an allocation."""

    @abstractmethod
    def read_back(self, destination: Path) -> tuple[Types, int]:
        """The types in a file that `command` wrote, and its size."""

    def shell_command(self, folder: Path) -> str:
        """A subshell, so that the quantizer is given no path of this machine that it might copy into its output."""
        words = self.command(read_json(folder / ALLOCATION)["stock"]["name"], Path(self.DESTINATION).absolute())
        return f"(cd {shlex.quote(str(folder))} && {shlex.join(words)})"

    def quantize(self, folder: Path, destination: Path) -> int:
        """Run the quantizer, check that its output is the allocation in `folder`, and return the output's size."""
        allocation = read_json(folder / ALLOCATION)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".lmstages-", dir=destination.parent) as scratch:
            written = Path(scratch, destination.name).absolute()
            run_quantizer(self.command(allocation["stock"]["name"], written), folder)
            types, size = self.read_back(written)
            for row in (row for row in allocation["tensors"] if types.get(row["tensor"]) != row["type"]):
                raise UserError(
                    f"The quantizer made {row['tensor']} {types.get(row['tensor'])}, and not {row['type']}. Nothing "
                    "was written. Try another version of the quantizer."
                )
            if not allocation["min_bytes"] <= size <= allocation["max_bytes"]:
                raise UserError(
                    f"The quantizer wrote {size:,} bytes, and the allocation has {allocation['min_bytes']:,} to "
                    f"{allocation['max_bytes']:,}. Nothing was written. Try another version of the quantizer."
                )
            check_is_new(destination)
            written.rename(destination)
        return size


def format_named(name: str) -> type[Format]:
    return import_module(f"stages.allocation.formats.{name}").FORMAT


def check_is_new(destination: Path) -> None:
    if destination.exists() or destination.is_symlink():
        raise UserError(f"{destination} exists already. Remove it, or give another name.")


def run_quantizer(words: list[Any], folder: Path | None = None) -> str:
    """Returns what it printed."""
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(list(map(str, words)), cwd=folder, errors="replace", check=False, **options)
    if done.returncode:
        ending = "\n".join(done.stdout.strip().splitlines()[-4:])
        raise UserError(f"{Path(words[0]).name} failed with status {done.returncode}:\n{ending}")
    return done.stdout
