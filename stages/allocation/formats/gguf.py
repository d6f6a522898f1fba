"""GGUF files, through the user's own llama-quantize.

Sizes come from its dry runs. Errors come from running it on a small file of sampled rows, so a static build works too.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stages.allocation import imatrix
from stages.allocation.format import Format, Layout, Sample, Types, run_quantizer
from stages.allocation.imatrix import Entry, entry_of
from stages.allocation.parts import HEAD, Part, gguf_parts
from stages.messages import UserError
from stages.models.engines import llama_quantize
from stages.models.llama.build import Build
from stages.models.model import WEIGHTS_HASH, Model
from stages.tensors.statistics import Importance
from stages.util.external import External, Pins
from stages.util.gguf_file import Gguf, TensorEntry
from stages.util.libraries import available_cores

TYPES_FILE = "types.txt"
_UNQUANTIZED = ("F32", "F16", "BF16", "I32")
_ADDED_TO_A_HEADER = 512  # bytes, for the keys that name the imatrix and its dataset
_NO_SAMPLES = {"dataset": "none", "nsamples": 1, "seqlen": 1}
_DRY_RUN_LINE = re.compile(r"^\[ *\d+/ *\d+\] +(\S+) +- .*-> .*\((\w+)\)", re.MULTILINE)


@dataclass(frozen=True)
class GgufFormat(Format):
    file: Gguf
    program: Path

    TYPES = (
        *("IQ1_S", "IQ1_M", "TQ1_0", "TQ2_0", "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K"),
        *("IQ4_XS", "MXFP4", "IQ4_NL", "Q4_0", "Q4_K", "Q4_1", "Q5_0", "Q5_K", "Q5_1", "Q6_K", "Q8_0", "F16", "BF16"),
    )
    STOCK = (
        *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K_S", "Q2_K", "IQ3_XXS", "IQ3_XS", "IQ3_S"),
        *("IQ3_M", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K_S", "Q4_K_M", "Q4_1", "Q5_0"),
        *("Q5_K_S", "Q5_K_M", "Q5_1", "Q6_K", "Q8_0"),
    )
    DESTINATION = "allocated.gguf"
    has_imatrix = True

    @classmethod
    def of(cls, model: Model, pins: Pins) -> External:
        if not isinstance(file := model.on_disk(), Gguf):
            raise UserError(
                f"{model.label} is no GGUF file. Name the file that convert_hf_to_gguf.py writes with --outtype bf16, "
                "as in `allocate BF16.gguf reference=original`, or write `allocate mlx reference=original`."
            )
        if (program := llama_quantize()) is None:
            raise UserError("allocate needs llama-quantize on the PATH. Install llama.cpp, or add its folder.")
        weights = model.weights(pins)
        key = {"weights": weights.key, "quantizer": Build(program, False).digest(pins)}
        return External(cls(file, program), key, weights.files, WEIGHTS_HASH)

    def layout(self) -> Layout:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        file, entries = self.file, {one.name: one for one in self.file.tensors}
        if packed := [one for one in entries.values() if len(one.shape) > 1 and one.type_name not in _UNQUANTIZED]:
            raise UserError(
                f"{file.paths[0].name} is quantized already: {packed[0].name} is {packed[0].type_name}. Name the "
                "model's BF16, F16 or F32 file."
            )
        stock = self._stock_types()
        shapes = {name: _experts_rows_columns(entries[name]) for name in stock["Q8_0"]}
        alignment, sizes = file.metadata.get("general.alignment") or 32, dict[str, dict[str, int]]()
        for name, (_, _, columns) in shapes.items():
            unused_float = "F16" if entries[name].type_name == "BF16" and columns % 32 == 0 else "BF16"
            for kind in (kind for kind in self.TYPES if kind != unused_float):
                block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
                size = entries[name].elements // block * block_bytes
                if columns % block == 0:
                    sizes.setdefault(name, {})[kind] = size + -size % alignment
        other_bytes = sum(one.size + -one.size % alignment for name, one in entries.items() if name not in shapes)
        headers = [header.data_start for header in file.headers]
        bounds = headers[0] - _ADDED_TO_A_HEADER * (len(headers) > 1), sum(headers) + _ADDED_TO_A_HEADER
        stock = {key: types for key, types in stock.items() if all(types.get(name) in sizes[name] for name in sizes)}
        return Layout(shapes, sizes, stock, file.parameters, other_bytes, *bounds)

    def _stock_types(self) -> dict[str, Types]:
        usage = subprocess.run([self.program, "--help"], capture_output=True, errors="replace", check=False).stdout
        if "--dry-run" not in usage or "--tensor-type-file" not in usage:
            raise UserError(f"{self.program} has no --dry-run, so it is too old to allocate with. Update llama.cpp.")
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(available_cores()) as pool:
            # The stock types differ with an imatrix, whatever it holds.
            imatrix.write_imatrix(path := Path(folder, imatrix.FILE), {"none": Entry.uniform(1, 1)}, _NO_SAMPLES)

            def dry_run(stock: str) -> Types:
                printed = run_quantizer([self.program, "--dry-run", "--imatrix", path, self.file.paths[0], stock])
                return {name: kind.upper() for name, kind in _DRY_RUN_LINE.findall(printed)}

            found = dict(zip(self.STOCK, pool.map(dry_run, self.STOCK), strict=True))
        if not found["Q8_0"]:
            raise UserError(f"`{self.program} --dry-run` lists no tensor of {self.file.paths[0].name} as quantized.")
        return found

    def parts(self, importance: Importance) -> dict[str, Part]:
        return gguf_parts(importance, has_own_head=any(one.name == HEAD for one in self.file.tensors))

    def first_row(self, name: str) -> np.ndarray:
        return np.asarray(self.file.values(name, first_row_only=True))

    def write_imatrix(
        self, layout: Layout, parts: Mapping[str, Part], weighting: bool, samples: Any, out: Path
    ) -> None:
        """Every tensor has an entry, since the smallest types need one."""
        entries = {name: Entry.uniform(experts, columns) for name, (experts, _, columns) in layout.shapes.items()}
        entries |= {name: entry_of(part, weighting) for name, part in parts.items()}
        imatrix.write_imatrix(out / imatrix.FILE, entries, samples)

    def rounded(
        self, samples: Mapping[str, Sample], layout: Layout, out: Path
    ) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        # Under these names the quantizer has no rule of its own for any tensor.
        aliases = {name: f"sample{index}.weight" for index, name in enumerate(samples)}
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(available_cores()) as pool:
            folder = Path(scratch)
            _write_samples(folder, {aliases[name]: (name, one) for name, one in samples.items()}, out / imatrix.FILE)

            def quantize(kind: str) -> Path:
                (own := folder / kind).mkdir()
                self.write_types({aliases[name]: kind for name in samples if kind in layout.sizes[name]}, own)
                flags = ["--imatrix", folder / imatrix.FILE, "--tensor-type-file", own / TYPES_FILE]
                run_quantizer([self.program, *flags, folder / "samples.gguf", own / "rounded.gguf", "Q8_0", 1])
                return own / "rounded.gguf"

            kinds = [kind for kind in self.TYPES if any(kind in layout.sizes[name] for name in samples)]
            for kind, path in zip(kinds, pool.map(quantize, kinds), strict=True):
                file = Gguf((path,))
                made = {one.name for one in file.tensors if one.type_name == kind}
                yield kind, {name: file.values(alias) for name, alias in aliases.items() if alias in made}  # type: ignore[misc]
                path.unlink()

    @staticmethod
    def write_types(types: Types, out: Path) -> None:
        patterns = {name: name.replace(".", r"\.") for name in types}
        (out / TYPES_FILE).write_text("".join(f"^{patterns[name]}$={kind.lower()}\n" for name, kind in types.items()))

    def command(self, stock: str, destination: Path) -> list[str]:
        flags = ["--imatrix", imatrix.FILE, "--tensor-type-file", TYPES_FILE]
        return [str(self.program), *flags, str(self.file.paths[0]), str(destination), stock]

    def read_back(self, destination: Path) -> tuple[Types, int]:
        return {one.name: one.type_name for one in Gguf((destination,)).tensors}, destination.stat().st_size


def _experts_rows_columns(tensor: TensorEntry) -> list[int]:
    columns, rows = tensor.shape[:2]
    return [tensor.elements // (rows * columns), rows, columns]


def _write_samples(folder: Path, samples: Mapping[str, tuple[str, Sample]], importance: Path) -> None:
    """Write a model of nothing but the samples, and its imatrix. Each row is an expert, with its own importance."""
    from gguf import GGUFWriter

    writer, entries, source = GGUFWriter(folder / "samples.gguf", "llama"), {}, Gguf((importance,))
    for key in ("block_count", "attention.head_count"):
        writer.add_uint32(f"llama.{key}", 1)
    for key in ("context_length", "embedding_length", "feed_forward_length"):
        writer.add_uint32(f"llama.{key}", 32)
    writer.add_layer_norm_rms_eps(1e-5)
    for alias, (name, (values, experts)) in samples.items():
        sums, counts = (source.values(f"{name}.{part}") for part in ("in_sum2", "counts"))
        assert sums is not None and counts is not None
        means = sums.reshape(-1, values.shape[1]) / counts.reshape(-1, 1)
        writer.add_tensor(alias, values if len(means) == 1 else values[:, None])
        means = means if len(means) == 1 else means[experts]
        entries[alias] = Entry(means, np.ones(len(means)))
    imatrix.finish(writer)
    imatrix.write_imatrix(folder / imatrix.FILE, entries, _NO_SAMPLES)


FORMAT = GgufFormat
