"""Resolves a request into steps: each stage with its settings and its inputs. The runner runs them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from stages.config.compose import Conf, combine, compose
from stages.config.overrides import Overrides
from stages.config.schema import KEYS, Config
from stages.corpus.sources import MAY_HOLD_CONVERSATIONS
from stages.messages import NoSuchRole, UserError
from stages.models.gguf import GgufModel
from stages.models.model import WEIGHTS_HASH, Model
from stages.pipeline import evaluate, reference, replies, report, sample, score, sensitivity, tokenizer
from stages.reporting.formatting import printable
from stages.result.definition import Definition, Labels
from stages.run import stage_settings, unread_keys
from stages.run.command import evaluate_command, pinned_options
from stages.run.datasets import (
    RoleData,
    dataset_of,
    domain_names,
    evaluated_sources,
    find_data,
    label_of,
    samples_replies,
    source_overrides,
)
from stages.run.graph import Input, Objects, Step, declaration_of, declarations
from stages.run.models import Models
from stages.run.runner import Runner
from stages.run.stage_settings import defining_values, fill
from stages.run.versions import stage_version
from stages.scoring.run_options import OPTION_KEYS
from stages.tokens.chat import ChatTemplate
from stages.tokens.frozen import Frozen
from stages.tokens.source import GgufTokenizer, MemoryTokenizer, NamedTokenizer
from stages.tokens.tokenizer import Text8Tokenizer
from stages.util.external import External, Pins
from stages.util.libraries import library_version
from stages.util.worker import Process
from stages.windows.samplers import check_size


class Resolver:
    """Steps are resolved on demand, so that evaluating never looks at the train split, nor sampling at weights."""

    def __init__(
        self, conf: Conf, overrides: Overrides, config: Config, objects: Objects, pins: Pins, runner: Runner
    ) -> None:
        """`runner` is for the few decisions that depend on what the tokenizer does, or on the kind of the rows."""
        self.conf, self.overrides, self.objects, self.pins, self._runner = conf, overrides, objects, pins, runner
        self.config = config
        self.warnings: list[str] = []  # these qualify a result, and are kept with it
        self.hints: list[str] = []  # these are only for the one who asked
        self.models = Models(self.config, objects, pins, "model" in overrides, self.warnings)
        self._steps: dict[str, Step] = {}
        self._data: dict[str, RoleData] = {}

    def step(self, name: str) -> Step:
        """`name` is as in dvc.yaml, such as `chunk@train` or `sample`."""
        if name not in self._steps:
            stage, _, role = name.partition("@")
            resolve: Callable[..., Step] = getattr(self, f"_{stage}")
            try:
                self._steps[name] = resolve(role) if role else resolve()
            except NoSuchRole as reason:
                self._steps[name] = replace(self._new_step(name, None), skip_reason=str(reason))
        return self._steps[name]

    def data(self, role: str) -> RoleData:
        if role not in self._data:
            self._data[role] = find_data(self.config, role, self.pins)
            self.warnings += self._data[role].warnings
        return self._data[role]

    def own_tokenizer(self, model: Model) -> Step | None:
        """The tokenizer step for the tokenizer that a model comes with, if it can be found."""
        saved, settings = self.models.with_tokenizer(model), tokenizer.Settings()
        if saved is None:
            return None
        return self._new_step("tokenizer", settings, source=self.models.tokenizer_of(saved, settings))

    def tokenizer_step(self, role: str) -> Step:
        """The role's tokenizer step.

        Roles may differ: SpinQuant calibrates with the slow tokenizer and evaluates with the fast.
        """
        is_shared = stage_settings.for_tokenizer(self.config, role) == stage_settings.for_tokenizer(
            self.config, "train"
        )
        return self.step("tokenizer" if is_shared else f"tokenizer@{role}")

    def unchosen_tokenizer(self, role: str) -> NamedTokenizer | None:
        """The role's tokenizer, if it is given by name and nothing says whether it should be the slow one."""
        source = self.tokenizer_step(role).externals["source"].value
        is_chosen = self.config.recipe or fill(tokenizer.Settings, self.config, role).slow_tokenizer is not None
        return source if isinstance(source, NamedTokenizer) and not is_chosen else None

    def labels(self) -> dict[str, Any]:
        """The fields of the result that no cache key holds: its labels, and the commands that repeat it."""
        config, models, is_named = self.config, self.models, self.config.name is not None
        return {
            "name": models.model_name(),
            "tags": config.tags or {},
            "size_label": config.size_bytes,
            "is_named": is_named,
            "is_fallback": models.names_a_commit and not is_named,
            "command": self.objects.call or self._command(),
            "reference_command": self._reference_command(),
            "reference_commit": models.reference and models.reference.commit,
            "version": library_version("lmstages"),
        }

    def _command(self) -> str:
        models = self.models
        pinned: Overrides = {"revision": models.model.commit, **self._pinned_text()}
        pinned["reference_revision"] = models.reference and models.reference.commit
        pinned |= pinned_options(models.options, models.reference_options)
        return evaluate_command(self._eval_config, pinned, self._unread)

    def _reference_command(self) -> str | None:
        """The command that scores the reference alone on the same tokens, if the request has no part in memory."""
        config, reference, options = self._eval_config, self.models.reference, self.models.reference_options
        if reference is None or options is None or reference.in_memory or self.objects.has_text:
            return None
        tokenizer = None
        if not self._tokenizes_as(reference):
            if self.objects.tokenizer:
                return None
            is_reference_s = isinstance(self.models.model, GgufModel) and isinstance(reference, GgufModel)
            tokenizer = config.tokenizer or (None if is_reference_s else config.model)
        usual = {key: KEYS[key].default for key in KEYS if key.startswith("reference") or key in OPTION_KEYS}
        usual |= {"trust_remote_code": config.trust_remote_code, "name": None, "tags": None, "size_bytes": None}
        alone = replace(config, **usual, model=str(config.reference), revision=None, tokenizer=tokenizer)
        pinned = {"revision": reference.commit, **self._pinned_text(), **pinned_options(options, None)}
        return evaluate_command(alone, pinned, self._unread)

    def _tokenizes_as(self, model: Model) -> bool:
        """Whether the model's own tokenizer is the one in use."""
        saved, in_use = self.models.with_tokenizer(model), self.tokenizer_step("eval")
        if saved is None:
            return False
        own = self._new_step("tokenizer", in_use.settings, source=self.models.tokenizer_of(saved, in_use.settings))
        if own.externals["source"].key == in_use.externals["source"].key:
            return True
        with suppress(UserError):  # it cannot be loaded
            return self._frozen_by(own).key == self._frozen_by(in_use).key
        return False

    def _frozen_by(self, tokenizer: Step) -> Frozen:
        return Frozen.open(self._runner.folder(tokenizer))

    @cached_property
    def _unread(self) -> list[str]:
        """Keys that params.yaml may set, but that a command would be refused for."""
        reasons = [
            *unread_keys.by_models(self.models),
            *unread_keys.by_rows(self.config, self._runner, [self.step("score")]),
        ]
        return [key for key, _ in reasons]

    def _pinned_text(self) -> Overrides:
        commit = None if self._evaluates_a_mixture else self.data("eval").located.commit
        return {"seqlen": self.models.seqlen("eval"), "eval_dataset.revision": commit}

    # One method for each stage of dvc.yaml.

    def _tokenizer(self, role: str = "train") -> Step:
        settings, source = self.models.tokenizer_for(role)
        return self._new_step("tokenizer", settings, source=source)

    def _download(self, role: str) -> Step:
        data = self.data(role)
        rows = External(data.located, data.located.key, data.located.files)
        return self._new_step(f"download@{role}", stage_settings.for_download(self.config, role, data), rows=rows)

    def _detokenize(self, role: str) -> Step:
        dataset = self.data(role).dataset
        step = self._new_step(f"detokenize@{role}", stage_settings.for_detokenize(self._config_of(role), role))
        if dataset.source in MAY_HOLD_CONVERSATIONS and dataset.encoding == "tokenizer":
            frozen = self.tokenizer_step(role)
            open_template = partial(ChatTemplate.open, source=frozen.externals["source"].value)
            template = Input("tokenizer", frozen, ("chat.json",), open_template, listed=False)
            step = replace(step, inputs=(*step.inputs, template))
        if role == "train" and step.settings.as_prompts and samples_replies(self.config, "eval"):
            rows = self.step("download@eval")
            evaluated = [Input("evaluated", rows, ("data",), listed=False)] * (not rows.skip_reason)
            step = replace(step, inputs=(*step.inputs, *evaluated))
        return step

    def _tokenize(self, role: str) -> Step:
        if role == "eval" and self._evaluates_a_mixture:
            return self._joined_sources()
        self._require(f"detokenize@{role}")
        return self._new_step(f"tokenize@{role}", stage_settings.for_tokenize(self._config_of(role), role))

    def _joined_sources(self) -> Step:
        all_overrides = evaluated_sources(self.config, self.overrides, self.models.seqlen("eval"))
        sources = [self._of_source(overrides) for overrides in all_overrides]
        steps = [source._require("tokenize@eval") for source in sources]
        datasets = [source.config.eval_dataset for source in sources]
        self.warnings += [
            f"In a mixture, all the rows of {label_of(dataset)} are evaluated, whatever its eval_draws and "
            "eval_windows say. Set budget to score fewer."
            for dataset in datasets
            if dataset.eval_draws or dataset.eval_windows
        ]
        settings = replace(stage_settings.for_tokenize(self._eval_config, "eval"), sources=domain_names(datasets))
        step = self._new_step("tokenize@eval", settings)
        tokens = (Input("sources", one, ("data", "provenance.json"), listed=False, repeated=True) for one in steps)
        return replace(step, inputs=(*step.inputs, *tokens))

    def _replies(self, role: str) -> Step:
        """The step that samples replies from the reference, or else from the model.

        `seed` applies only in evaluation.
        """
        config, models = self.config, self.models
        if not samples_replies(config, role):
            raise NoSuchRole("There are no replies to sample. Set replies=sampled, on prompts or conversations.")
        self._require(f"tokenize@{role}")
        model, options = models.reference or models.model, models.reference_options or models.options
        if not model.can_sample(options):
            raise UserError(
                f"{model.label} cannot sample replies here: only a model that transformers runs can. Set `reference` "
                "to the original checkpoint, or leave out replies=sampled."
            )
        seed, prompts = (config.seed, config.limit) if role == "eval" else (0, None)
        settings = replies.Settings(config.replies, config.reply_tokens, seed, options, prompts)
        step = self._new_step(f"replies@{role}", settings, model=model.weights(self.pins))
        specials = Input("specials", self.tokenizer_step(role), ("specials.json",), listed=False)
        title = f"Sampling the replies of {Path(model.label).name} to {label_of(dataset_of(config, role))}"
        return replace(step, inputs=(*step.inputs, specials), title=printable(title))

    def _chunk(self, role: str) -> Step:
        self._require(f"tokenize@{role}")
        settings_of = stage_settings.for_train_chunk if role == "train" else stage_settings.for_eval_chunk
        step = self._new_step(f"chunk@{role}", settings_of(self._config_of(role), self.models.seqlen(role)))
        if not samples_replies(self.config, role):
            return step
        sampled = Input("replies", self.step(f"replies@{role}"), ("data",), listed=False)
        return replace(step, inputs=(*step.inputs, sampled))

    def _sample(self) -> Step:
        config, seqlen = self.config, self.models.seqlen("train")
        check_size(config.nsamples, seqlen)
        settings = fill(sample.Settings, config, "train", dataset=label_of(config.dataset), seqlen=seqlen, sources=None)
        if config.dataset.source == "mixture":
            return self._mixture(settings)
        definition = defining_values([*self._upstream_settings("chunk@train"), settings])
        labels = {"split": self.data("train").split, "recipe": config.recipe}
        return self._new_step("sample", replace(settings, definition=definition | labels))

    def _mixture(self, settings: sample.Settings) -> Step:
        all_overrides, warnings = source_overrides(self.config, self.overrides, settings.seqlen)
        self.warnings += warnings
        steps = []
        for overrides in all_overrides:
            steps.append(self._of_source(overrides).step("sample"))
            if steps[-1].skip_reason:
                raise UserError(steps[-1].skip_reason)
        counts = [{"dataset": step.settings.dataset, "nsamples": step.settings.nsamples} for step in steps]
        settings = replace(settings, sampler=None, sources=counts)
        definitions = [step.settings.definition for step in steps]
        definition = defining_values([settings]) | {"sources": definitions}
        step = self._new_step("sample", replace(settings, definition=definition))
        files = ("input_ids.npy", "provenance.json")
        samples = (Input("sources", source, files, listed=False, repeated=True) for source in steps)
        return replace(step, inputs=(*step.inputs, *samples))

    def _reference(self) -> Step:
        self._require("chunk@eval")
        model, settings = self.models.reference, reference.Settings(self.models.reference_options)
        if model is None:
            return self._new_step("reference", settings)
        return self._titled(self._new_step("reference", settings, model=model.weights(self.pins)), model.label)

    def _score(self) -> Step:
        self._require("chunk@eval")
        models = self.models
        # With a reference the first choices are kept anyway, so asking for accuracy must not change the key.
        settings = score.Settings(models.options, bool(self.config.protocol.accuracy) or models.reference is not None)
        weights = models.model.weights(self.pins)
        theirs = models.reference.weights(self.pins).key if models.reference else None
        if weights.key and (weights.key, models.options) == (theirs, models.reference_options):
            self.hints.append(
                f"{models.model.label} is compared with itself, run in the same way, so its KL divergence is 0. For "
                "a dtype's noise floor, give the reference another, as in dtype=bfloat16 reference_dtype=float32."
            )
        return self._titled(self._new_step("score", settings, model=weights), models.model_name())

    def _sensitivity(self) -> Step:
        self._require("chunk@eval")
        model, reference, options = self.models.for_sensitivity()
        pair = sensitivity.ModelPair(model, reference)
        weights = [] if pair.process is Process.CALLER else [one.weights(self.pins) for one in (model, reference)]
        files = {path: digest for one in weights for path, digest in one.files.items()}
        external = External(pair, [one.key for one in weights] or None, files, WEIGHTS_HASH)
        step = self._new_step("sensitivity", sensitivity.Settings(options), models=external)
        title = f"Estimating the tensors of {Path(model.label).name} on {label_of(self.config.eval_dataset)}"
        return replace(step, title=printable(title))

    def _titled(self, step: Step, name: str) -> Step:
        what = "Running the reference" if step.stage == "reference" else "Scoring"
        return replace(step, title=printable(f"{what} {Path(name).name} on {label_of(self.config.eval_dataset)}"))

    def _evaluate(self) -> Step:
        is_sampled = samples_replies(self.config, "eval")
        settings = fill(evaluate.Settings, self.config, "eval", replies=self.config.replies if is_sampled else None)
        derived = Definition.from_flat(defining_values([*self._upstream_settings("score"), settings]))
        has_split = not self._evaluates_a_mixture and self.config.eval_dataset.source != "task"
        split, reference = self.data("eval").split if has_split else None, self.models.reference
        labels = Labels(label_of(self.config.eval_dataset), split, self.config.protocol.name, recipe=self.config.recipe)
        facts = replace(derived.model, weights=self.models.model.digest(self.pins), scorer=self.step("score").code)
        facts = replace(facts, in_memory=self.models.model.in_memory)
        if reference:
            labels = replace(labels, reference=reference.label)
            facts = replace(facts, reference_weights=reference.digest(self.pins))
        definition = Definition(labels, facts, derived.settings)
        return self._new_step("evaluate", replace(settings, definition=definition.flat()))

    def _report(self) -> Step:
        return self._new_step("report", report.Settings({} if self.step("evaluate").skip_reason else self.labels()))

    def _new_step(self, name: str, settings: Any, **externals: External) -> Step:
        """Make a step whose inputs are the files that dvc.yaml lists for it."""
        stage, declaration = name.partition("@")[0], declaration_of(name)
        inputs = []
        for producer in declarations().values():
            paths = [path for path in map(producer.path_in_output, declaration.deps) if path is not None]
            if paths:
                inputs += self._inputs(self.step(producer.name), tuple(paths), name)
        module = import_module(f"stages.pipeline.{stage}")
        return Step(stage, module, declaration, stage_version(stage), settings, tuple(inputs), externals)

    def _inputs(self, producer: Step, paths: tuple[str, ...], consumer: str) -> list[Input]:
        if producer.stage != "tokenizer":
            return [Input(producer.stage, producer, paths)]
        # The step in dvc.yaml serves both branches, but either may use text8's symbols in its place, and evaluation may
        # have a tokenizer of its own. Of two inputs with one name, the stage is given the later.
        role = "train" if consumer == "sample" or consumer.endswith("@train") else "eval"
        if dataset_of(self.config, role).encoding == "text8":
            return [Input("tokenizer", producer, paths, MemoryTokenizer(Text8Tokenizer()).open)]
        return [
            Input("tokenizer", step, paths, step.externals["source"].value.open, listed=step is producer)
            for step in dict.fromkeys([producer, self.tokenizer_step(role)])
        ]

    @property
    def _evaluates_a_mixture(self) -> bool:
        return self.config.eval_dataset.source == "mixture" and self.config.eval_dataset.eval_split is not None

    def _of_source(self, overrides: Overrides) -> "Resolver":
        overrides = combine(self.conf, {}, overrides)
        source = Resolver(self.conf, overrides, compose(self.conf, overrides), self.objects, self.pins, self._runner)
        source.warnings = source.models.warnings = self.warnings
        return source

    def _require(self, name: str) -> Step:
        """Resolve a step. If that step is skipped, raise `NoSuchRole`, which skips the caller's step too."""
        step = self.step(name)
        if step.skip_reason:
            raise NoSuchRole(step.skip_reason)
        return step

    def _upstream_settings(self, name: str) -> list[Any]:
        """The settings of a step and of all before it."""
        return [earlier.settings for earlier in self._require(name).upstream() if not earlier.skip_reason]

    def _config_of(self, role: str) -> Config:
        return self._eval_config if role == "eval" else self.config

    @cached_property
    def _eval_config(self) -> Config:
        """The config for evaluation. Under llama.cpp's protocol, a GGUF file decides whether windows start with BOS."""
        config = self.config
        if (config.protocol.windows, config.protocol.bos, config.bos) != ("second_half", "tokenizer", None):
            return config
        if not isinstance(model := self.models.model, GgufModel):
            return config
        bos, specials = GgufTokenizer(model.file).added_bos, self._frozen_by(self.tokenizer_step("eval")).specials
        if bos not in (None, ours := specials["eos"] if specials["bos"] is None else specials["bos"]):
            raise UserError(
                f"llama.cpp starts each window of {model.label} with the id {bos}, but the tokenizer's BOS is {ours}. "
                f"Set tokenizer={config.model} for the file's own, or choose with bos=none or bos=window."
            )
        if (bos is not None) == specials["adds_bos"]:
            return config
        return replace(config, bos="none" if bos is None else "window")
