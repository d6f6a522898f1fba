"""Resolves a request into steps: each stage with its settings and its inputs. Nothing is run here."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from importlib import import_module
from typing import Any

from stages.config import mixture, stage_settings
from stages.config.command import evaluate_command
from stages.config.compose import Conf, combine, compose
from stages.config.graph import Input, Step, declarations
from stages.config.objects import Objects
from stages.config.overrides import Overrides
from stages.config.splits import RoleData, dataset_of, find_data, label_of
from stages.config.stage_settings import defining_values, fill
from stages.config.versions import stage_version, tokenizer_libraries
from stages.corpus.sources import MAY_HOLD_CONVERSATIONS
from stages.definition import Definition, Labels
from stages.external import External, Pins
from stages.libraries import has_slow_tokenizers
from stages.messages import NoSuchRole, UserError
from stages.models.lookup import look_up
from stages.models.source import FolderModel, HubModel, MemoryModel, MemoryReference, ModelSource
from stages.pipeline import evaluate, reference, report, sample, score, tokenizer
from stages.tokens.source import MemoryTokenizer, NamedTokenizer
from stages.tokens.tokenizer import Text8Tokenizer
from stages.windows.samplers import check_size


class Resolver:
    """Steps are resolved on demand, so that evaluating never looks at the train split, nor sampling at weights."""

    def __init__(self, conf: Conf, overrides: Overrides, objects: Objects, pins: Pins) -> None:
        self.conf, self.overrides, self.objects, self.pins = conf, overrides, objects, pins
        self.config = compose(conf, overrides)
        self.warnings: list[str] = []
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
            self.warnings += filter(None, [self._data[role].warning])
        return self._data[role]

    @cached_property
    def model(self) -> ModelSource:
        if self.objects.model is not None:
            return MemoryModel(self.objects.model)
        return look_up(self.config.model, self.config.revision, self.pins)

    @cached_property
    def reference(self) -> ModelSource | None:
        if self.objects.reference is not None:
            return MemoryReference(self.objects.reference, self._seqlen("eval"))
        if self.config.reference:
            return look_up(self.config.reference, self.config.reference_revision, self.pins)
        return None

    def own_tokenizer(self, model: ModelSource) -> Step | None:
        """The tokenizer step for the tokenizer that a model comes with, if it can be found."""
        if not isinstance(model, FolderModel | HubModel):
            if not model.name:
                return None
            try:
                model = look_up(model.name, None, self.pins)
            except UserError:
                return None
        settings = tokenizer.Settings()
        source = self._named_tokenizer(model, settings)
        if list(source.key.get("files", [])) == ["config.json"]:  # a folder with no tokenizer
            return None
        return self._new_step("tokenizer", settings, source=source)

    def tokenizer_step(self, role: str) -> Step:
        """SpinQuant calibrates with the slow tokenizer and evaluates with the fast one."""
        is_shared = stage_settings.for_tokenizer(self.config, role) == stage_settings.for_tokenizer(
            self.config, "train"
        )
        return self.step("tokenizer" if is_shared else f"tokenizer@{role}")

    def unchosen_tokenizer(self, role: str) -> NamedTokenizer | None:
        """The role's tokenizer, if it is given by name and nothing says whether it should be the slow one."""
        source = self.tokenizer_step(role).externals["source"].value
        is_chosen = self.config.recipe or fill(tokenizer.Settings, self.config, role).slow_tokenizer is not None
        return source if isinstance(source, NamedTokenizer) and not is_chosen else None

    def model_name(self) -> str:
        """What a report calls the model: its folder as typed, or its hub id with any revision."""
        if not self.model.commit:
            return os.path.normpath(self.config.model)
        if self.config.revision in (None, "main"):
            return self.config.model
        return f"{self.config.model}@{self.model.commit[:8] if self.names_a_commit else self.config.revision}"

    @property
    def names_a_commit(self) -> bool:
        return self.model.commit is not None and self.config.revision == self.model.commit

    def command(self) -> str:
        if self.objects.call:
            return self.objects.call
        pinned: Overrides = {"revision": self.model.commit, "seqlen": self._seqlen("eval")}
        if self.reference:
            pinned["reference_revision"] = self.reference.commit
        pinned["eval_dataset.revision"] = self.data("eval").located.commit
        return evaluate_command(self.config, pinned)

    # One method for each stage of dvc.yaml.

    def _tokenizer(self, role: str = "train") -> Step:
        config, given = self.config, self.objects.tokenizer
        settings = stage_settings.for_tokenizer(config, role)
        if config.dataset.encoding == config.eval_dataset.encoding == "text8":
            source = External(MemoryTokenizer(Text8Tokenizer()), "text8")
        elif given and self._tokenizer_in_memory_serves(settings):
            settings = replace(settings, slow_tokenizer=self.objects.tokenizer_is_slow)
            source = External(MemoryTokenizer(given), {"in_memory": given.frozen.key})
        elif given and not self.objects.tokenizer_name:
            raise UserError("slow_tokenizer and recipes need the tokenizer's files. Pass its hub id or its folder.")
        elif given:
            source = self._named_tokenizer(look_up(self.objects.tokenizer_name, None, self.pins), settings)
        elif config.tokenizer not in (None, config.model):
            source = self._named_tokenizer(look_up(str(config.tokenizer), None, self.pins), settings)
        else:
            source = self._named_tokenizer(look_up(config.model, config.revision, self.pins), settings)
        return self._new_step("tokenizer", settings, source=source)

    def _download(self, role: str) -> Step:
        data = self.data(role)
        rows = External(data.located, data.located.key, data.located.files)
        return self._new_step(f"download@{role}", stage_settings.for_download(self.config, role, data), rows=rows)

    def _detokenize(self, role: str) -> Step:
        dataset = self.data(role).dataset
        step = self._new_step(f"detokenize@{role}", stage_settings.for_detokenize(self.config, role))
        if dataset.source in MAY_HOLD_CONVERSATIONS and dataset.encoding == "tokenizer":
            template = Input("tokenizer", self.tokenizer_step(role), ("chat.json",), listed=False)
            return replace(step, inputs=(*step.inputs, template))
        return step

    def _tokenize(self, role: str) -> Step:
        self._require(f"detokenize@{role}")
        return self._new_step(f"tokenize@{role}", stage_settings.for_tokenize(self.config, role))

    def _chunk(self, role: str) -> Step:
        self._require(f"tokenize@{role}")
        config = self.config
        if role == "train":
            return self._new_step("chunk@train", stage_settings.for_train_chunk(config, self._seqlen(role)))
        if config.stride and config.protocol.stride is None:
            self.warnings.append(
                f"protocol={config.protocol.name} has no overlap, so evaluation ignores stride. "
                "protocol=sliding uses it."
            )
        return self._new_step("chunk@eval", stage_settings.for_eval_chunk(config, self._seqlen(role)))

    def _sample(self) -> Step:
        config, seqlen = self.config, self._seqlen("train")
        check_size(config.nsamples, seqlen)
        settings = fill(sample.Settings, config, "train", dataset=label_of(config.dataset), seqlen=seqlen, sources=None)
        if config.dataset.source == "mixture":
            return self._mixture(settings)
        definition = defining_values([*self._upstream_settings("chunk@train"), settings])
        labels = {"split": self.data("train").split, "recipe": config.recipe}
        return self._new_step("sample", replace(settings, definition=definition | labels))

    def _mixture(self, settings: sample.Settings) -> Step:
        all_overrides, warnings = mixture.source_overrides(self.config, self.overrides, settings.seqlen)
        self.warnings += warnings
        steps = []
        for overrides in all_overrides:
            source = Resolver(self.conf, combine(self.conf, {}, overrides), self.objects, self.pins)
            source.warnings = self.warnings
            steps.append(source.step("sample"))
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
        if self.reference is None:
            return self._new_step("reference", reference.Settings())
        settings = fill(reference.Settings, self.config, "eval")
        return self._new_step("reference", settings, model=self.reference.weights())

    def _score(self) -> Step:
        self._require("chunk@eval")
        # With a reference the first choices are kept anyway, so asking for accuracy must not change the key.
        keep_correct = bool(self.config.protocol.accuracy) or self.reference is not None
        settings = fill(score.Settings, self.config, "eval", keep_correct=keep_correct)
        return self._new_step("score", settings, model=self.model.weights())

    def _evaluate(self) -> Step:
        settings = fill(evaluate.Settings, self.config, "eval")
        derived = Definition.from_flat(defining_values([*self._upstream_settings("score"), settings]))
        data, reference = self.data("eval"), self.reference
        labels = Labels(label_of(data.dataset), data.split, self.config.protocol.name, recipe=self.config.recipe)
        facts = replace(derived.model, weights=self.model.digest(), scorer=self.step("score").code)
        if reference:
            labels = replace(labels, reference=reference.label)
            facts = replace(facts, reference_weights=reference.digest())
        definition = Definition(labels, facts, derived.settings)
        return self._new_step("evaluate", replace(settings, definition=definition.flat()))

    def _report(self) -> Step:
        if self.step("evaluate").skip_reason:
            return self._new_step("report", report.Settings(model="", command=""))
        return self._new_step("report", report.Settings(self.model_name(), self.command()))

    def _new_step(self, name: str, settings: Any, **externals: External) -> Step:
        """The step's inputs are the files that dvc.yaml lists for it."""
        stage, declaration = name.partition("@")[0], declarations()[name]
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

    def _tokenizer_in_memory_serves(self, settings: tokenizer.Settings) -> bool:
        """If it does not, the tokenizer that the settings ask for is built from the files that it was loaded from."""
        if self.objects.tokenizer_is_slow:
            return not settings.tokenizer_json and not settings.no_legacy
        return not settings.slow_tokenizer and (not settings.tokenizer_json or has_slow_tokenizers())

    def _require(self, name: str) -> Step:
        """If the step of this name is skipped, so is the one that is being resolved."""
        step = self.step(name)
        if step.skip_reason:
            raise NoSuchRole(step.skip_reason)
        return step

    def _upstream_settings(self, name: str) -> list[Any]:
        """The settings of a step and of all before it."""
        return [earlier.settings for earlier in self._require(name).upstream()]

    def _named_tokenizer(self, named: FolderModel | HubModel, settings: tokenizer.Settings) -> External:
        files, trust = named.tokenizer_files(), self.config.trust_remote_code
        key = files.key | {"trust_remote_code": trust, "libraries": tokenizer_libraries()}
        source = NamedTokenizer(named.name, named.commit, trust, key, **asdict(settings))
        return External(source, key, files.files)

    def _seqlen(self, role: str) -> int:
        if self.config.seqlen:
            return self.config.seqlen
        names_no_model = self.objects.tokenizer and self.objects.model is None and "model" not in self.overrides
        context = self.objects.tokenizer_context if names_no_model else self.model.context
        return stage_settings.default_seqlen(self.config, role, context)
