"""Say which tensors of a model lose the quality, against its reference and on the protocol's windows."""

from dataclasses import dataclass
from pathlib import Path

from stages.models.model import Model
from stages.pipeline import score
from stages.pipeline.records import Counts, Runtime
from stages.reporting.sensitivity import write_sensitivity
from stages.scoring.run_options import ResolvedOptions
from stages.util.worker import Process

LIBRARIES = score.LIBRARIES


@dataclass(frozen=True)
class Settings:
    options: ResolvedOptions  # the reference's, since only the reference runs


@dataclass(frozen=True)
class ModelPair:
    model: Model
    reference: Model

    @property
    def process(self) -> Process:
        """Both are loaded in one process, which is the caller's if either is in memory."""
        return min(self.model.process, self.reference.process)


@dataclass(frozen=True)
class Inputs:
    models: ModelPair
    chunk: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    from stages.tensors.measure import measure

    job = score.job_for(settings.options, inputs.chunk, runtime)
    return write_sensitivity(measure(inputs.models.model, inputs.models.reference, job), out)
