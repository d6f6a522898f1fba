"""Write the importance matrix that llama-quantize reads. This loads no model."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from stages.allocation import imatrix
from stages.allocation.parts import gguf_names_of, gguf_parts
from stages.messages import UserError
from stages.pipeline import importance
from stages.pipeline.records import Counts, Runtime
from stages.planning.context import Context
from stages.planning.datasets import label_of
from stages.planning.stage import Input, Stage, Step
from stages.reporting.allocation import write_experts
from stages.reporting.formatting import in_words
from stages.tensors.statistics import FILES, Importance


@dataclass(frozen=True)
class Settings:
    weighting: bool
    dataset: str  # its label


@dataclass(frozen=True)
class Inputs:
    importance: Path


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    found = Importance.load(inputs.importance)
    entries = {name: imatrix.entry_of(part, settings.weighting) for name, part in gguf_parts(found).items()}
    unknown = [path for path in found.matrices if not gguf_names_of(path, False)]
    if 2 * len(unknown) > len(found.matrices):
        raise UserError(f"The `gguf` package has no names for this model's matrices, such as {unknown[0]}. Upgrade it.")
    imatrix.write_imatrix(out / imatrix.FILE, entries, found.samples | {"dataset": settings.dataset})
    notes = write_experts(found.experts, imatrix.FEW_TOKENS, out)
    if unknown:
        notes.append(f"The imatrix leaves out what the `gguf` package has no name for: {in_words(unknown, 3)}.")
    return {"tokens": found.samples["tokens"], "notes": notes}


def plan_step(context: Context, role: str) -> Step:
    settings = Settings(context.config.weighting, label_of(context.config.dataset))
    return context.new_step("imatrix", settings, [Input("importance", context.require("importance"), FILES)])


def _summary(step: Step, counts: Counts) -> Iterator[str]:
    kind = "Its columns are weighted by the gradient" if step.settings.weighting else "It is llama-imatrix's statistic"
    yield f"{kind}. To use it, run: llama-quantize --imatrix {imatrix.FILE} BF16.gguf Q4_K_M.gguf Q4_K_M"


STAGE = Stage(
    name="imatrix",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("importance",),
    roles=("train",),
    keys=("weighting",),
    ignores=importance.STAGE.ignores,
    summary=_summary,
)
