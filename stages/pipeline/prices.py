"""Estimate the KL divergence of each tensor under each type, with the format's own quantizer. No model runs."""

from dataclasses import asdict, dataclass
from pathlib import Path

from stages.allocation import imatrix
from stages.allocation.format import Format, format_named
from stages.config.schema import Config
from stages.models.model import Model
from stages.pipeline import importance
from stages.pipeline.records import Counts, Runtime
from stages.planning.context import Context
from stages.planning.datasets import label_of
from stages.planning.stage import Input, Need, Stage, Step
from stages.planning.versions import current_digest
from stages.reporting.allocation import write_experts
from stages.scoring.run_options import ResolvedOptions
from stages.scoring.session import Job
from stages.tensors.statistics import FILES, Importance
from stages.util.external import External
from stages.util.files import json_bytes
from stages.util.ragged import Ragged
from stages.windows.plan import Plan

FILE = "prices.json"


@dataclass(frozen=True)
class Settings:
    weighting: bool
    dataset: str  # its label
    options: ResolvedOptions  # with which the original's weights are read
    format_code: str


@dataclass(frozen=True)
class Inputs:
    importance: Path
    original: Model
    format: Format


def run(settings: Settings, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    from stages.allocation.prices import price

    found, layout = Importance.load(inputs.importance), inputs.format.layout()
    found.samples["dataset"] = settings.dataset
    module = inputs.original.original_module(Job(Ragged.of([[0, 0]]), Plan.of([0], 2), 1, 1, settings.options, "cpu"))
    prices = price(inputs.format, layout, module, found, settings.weighting, out)
    notes = write_experts(found.experts, imatrix.FEW_TOKENS, out)
    (out / FILE).write_bytes(json_bytes({"layout": asdict(layout), "prices": prices, "notes": notes}))
    return {"tensors": len(prices)}


def format_of(context: Context) -> External:
    return format_named(context.config.target_format).of(context.models.model, context.pins)


def format_code(config: Config) -> str:
    """A format is imported by its name, so the digest of a stage's code does not reach it."""
    return current_digest(f"allocation.formats.{config.target_format}")


def plan_step(context: Context, role: str) -> Step:
    config, measured = context.config, context.require("importance")
    return context.new_step(
        "prices",
        Settings(config.weighting, label_of(config.dataset), measured.settings.options, format_code(config)),
        [Input("importance", measured, FILES)],
        original=importance.original_of(context).weights(context.pins),
        format=format_of(context),
    )


STAGE = Stage(
    name="prices",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    after=("importance",),
    roles=("train",),
    keys=("weighting", "target_format"),
    needs={
        "weighting": Need(lambda config, _: format_named(config.target_format).has_imatrix, "an imatrix, as GGUF has")
    },
    ignores=importance.STAGE.ignores,
)
