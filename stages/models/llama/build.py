"""Tells one build of llama.cpp from every other, by its version, its backend and the content of its files."""

import re
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Self

from stages.messages import UserError
from stages.models.engines import SERVER, llama_library, llama_server
from stages.models.llama.process import LibraryProcess, output_of
from stages.models.model import hash_weights
from stages.scoring.run_options import ResolvedOptions, RunOptions
from stages.scoring.session import Job
from stages.util.external import Pins
from stages.util.files import digest_of
from stages.util.libraries import library_version

_LIBRARY = re.compile(r"(lib)?(llama|ggml)[\w-]*\.(so|so\.\d|dylib)")
_LISTED_DEVICE = re.compile(r"^\s+(\w+): .*MiB", re.MULTILINE)
_WITH_A_VERSION = ("llama-perplexity", SERVER, "llama-cli")


@dataclass(frozen=True)
class Build:
    path: Path  # of libllama, or of the program that is used in its place
    is_library: bool

    @classmethod
    def find(cls, engine: str | None) -> Self:
        if engine == "llama_server":
            if (program := llama_server()) is None:
                raise UserError(
                    f"engine=llama_server needs {SERVER} on the PATH. Install llama.cpp, or add its folder."
                )
            return cls(program, False)
        if (library := llama_library()) is None:
            raise UserError(
                "engine=llama_cpp needs llama.cpp's library, libllama. Put llama.cpp's programs on the PATH, or name "
                "the library's folder in LMSTAGES_LLAMA_CPP. A static build has no library: set engine=llama_server."
            )
        return cls(library, True)

    @property
    def folders(self) -> list[Path]:
        """Where the build's programs, libraries and backends lie."""
        near = [self.path.parent.with_name(name) for name in ("bin", "lib", "libexec")]
        return list(dict.fromkeys([self.path.parent, *filter(Path.is_dir, near)]))

    def program(self, *names: str) -> Path | None:
        """The first of these programs that the build has."""
        return next(filter(Path.is_file, (folder / name for name in names for folder in self.folders)), None)

    def digest(self, pins: Pins) -> str:
        """Of the build's libraries, and of the file at `path`."""
        pins.watch(self.folders)
        beside = (path for folder in self.folders for path in sorted(folder.iterdir()) if _LIBRARY.fullmatch(path.name))
        files = list(dict.fromkeys(path.resolve() for path in [self.path, *beside]))
        return digest_of(list(hash_weights(files, pins).values()))[:8]

    def start(self) -> LibraryProcess:
        return LibraryProcess(self.path, self.folders)

    def devices(self) -> list[str]:
        return self.start().devices if self.is_library else _LISTED_DEVICE.findall(_ask(self.path, "--list-devices"))

    def name(self, devices: list[str], device: str | None) -> str:
        """The version and the backend. The backend matters: BLAS does not round activations, and others do."""
        gpus = gpus_among(devices)
        if device not in (None, "auto", "cpu") and not (gpus and single_gpu(device) in (None, *gpus)):
            found = f"It has {', '.join(gpus)}" if gpus else "It has no GPU"
            raise UserError(f"The build of llama.cpp at {self.path} cannot use device={device}. {found}.")
        return f"{self._version()}+{'gpu' if gpus and device != 'cpu' else 'blas' if 'BLAS' in devices else 'cpu'}"

    def check_is_the_job_s(self, devices: list[str], job: Job) -> None:
        if not str(job.options.engine_build).startswith(f"{(name := self.name(devices, job.device))}."):
            raise UserError(
                f"This machine has llama.cpp {name}, and the one that made the request has "
                f"{job.options.engine_build}. Install the same build on every machine of the cluster."
            )

    def _version(self) -> str:
        if self.path.parent.parent.name == "llama_cpp":
            return library_version("llama-cpp-python") or "unknown"
        program = self.program(*_WITH_A_VERSION) if self.is_library else self.path
        version = program and re.search(r"version: (\S+) \((?:[^)]* )?(\w+)\)", _ask(program, "--version"))
        return "-".join(version.groups()) if version else "unknown"


def resolve(engine: str, asked: RunOptions, device: str | None, pins: Pins) -> ResolvedOptions:
    """Flash attention changes scores. It is always on, since a quantized KV cache needs it."""
    build = Build.find(engine)
    name = pins.once((build, device), lambda: build.name(build.devices(), device))
    return ResolvedOptions(
        engine=engine,
        engine_build=f"{name}.{build.digest(pins)}",
        logits=asked.logits,
        kv_cache=asked.kv_cache,
        ubatch=asked.ubatch if build.is_library else None,
        flash_attention=True,
    )


def uses_gpu(options: ResolvedOptions) -> bool:
    return "+gpu" in str(options.engine_build)


def gpus_among(devices: list[str]) -> list[str]:
    return [name for name in devices if name not in ("BLAS", "CPU")]


def single_gpu(device: str | None) -> str | None:
    """llama.cpp's name for the one GPU that `device` names, such as CUDA1 for cuda:1."""
    return device.replace(":", "").upper() if device and ":" in device else None


def _ask(program: Path, flag: str) -> str:
    done = output_of(program, flag)
    if done.returncode:
        raise UserError(f"`{program.name} {flag}` failed with status {done.returncode}:\n{done.stderr.strip()[-600:]}")
    return done.stdout + done.stderr
