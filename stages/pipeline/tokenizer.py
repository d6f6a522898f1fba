"""Freeze the model's tokenizer, without its name, so that every model that tokenizes alike shares later stages."""

from dataclasses import dataclass
from pathlib import Path

from stages.messages import UserError
from stages.pipeline.records import Counts, Runtime
from stages.planning.context import Context
from stages.planning.settings import tokenizer_choice
from stages.planning.stage import BOTH_ROLES, Need, Stage, Step
from stages.tokens.choice import TokenizerChoice
from stages.tokens.frozen import Frozen
from stages.tokens.source import FrozenTokenizer, NamedTokenizer, TokenizerSource


@dataclass(frozen=True)
class Inputs:
    source: TokenizerSource


def run(settings: TokenizerChoice, inputs: Inputs, out: Path, runtime: Runtime) -> Counts:
    """`inputs.source` applies the settings, which are repeated for the definition."""
    frozen = inputs.source.freeze()
    frozen.save(out)
    return {"vocab_size": frozen.options["vocab_size"]}


def plan_step(context: Context, role: str) -> Step:
    settings, source = context.models.tokenizer_for(role)
    return context.new_step("tokenizer", settings, source=source)


def _check_files_stand_for_the_object(context: Context, step: Step) -> None:
    """Refuse a tokenizer in memory that was changed after loading, if its files are used in its place."""
    given, source = context.objects.tokenizer, step.externals["source"].value
    vocabulary = given and isinstance(source, FrozenTokenizer) and context.frozen(step).specials["vocab_digest"]
    if given and vocabulary and vocabulary != given.frozen.specials.get("vocab_digest"):
        raise UserError("The tokenizer that was passed has another vocabulary than the reference file's.")
    if given is None or not isinstance(source, NamedTokenizer):
        return
    specials = Frozen.open(context.outputs.folder(step, ("specials.json",))).specials
    if changed := [key for key in ("vocab_size", "adds_bos", "as_text") if specials[key] != given.frozen.specials[key]]:
        raise UserError(
            f"slow_tokenizer and recipes build the tokenizer from the files of {source.name}, but the one passed "
            f"differs from them in {changed[0]}. Save it and pass the folder, or pass {source.name!r} itself."
        )


STAGE = Stage(
    name="tokenizer",
    plan=plan_step,
    run=run,
    inputs=Inputs,
    roles=BOTH_ROLES,
    libraries=("sentencepiece", "tokenizers", "transformers"),
    needs={
        "tokenizer_json": Need(
            lambda config, role: tokenizer_choice(config, role).tokenizer_json, "slow_tokenizer=false"
        ),
        "rebuilt_tokenizer": Need(
            lambda config, role: tokenizer_choice(config, role).rebuilt_tokenizer,
            "slow_tokenizer=false and tokenizer_json=false",
        ),
        "no_legacy": Need(lambda config, role: tokenizer_choice(config, role).no_legacy, "slow_tokenizer=true"),
    },
    check=_check_files_stand_for_the_object,
)
