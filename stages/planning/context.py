"""The context in which a request's steps are planned."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from stages.config.compose import Conf, combine, compose
from stages.config.overrides import Overrides
from stages.config.schema import Config
from stages.messages import NoSuchRole, printable
from stages.models.model import Model
from stages.planning.datasets import RoleData, dataset_of, find_data, label_of
from stages.planning.given import Made, Objects
from stages.planning.graph import declaration_of, declarations
from stages.planning.models import Models
from stages.planning.settings import defining_values, tokenizer_choice
from stages.planning.stage import Input, Step, stage_named
from stages.planning.versions import stage_version
from stages.store.dvc_cache import Store
from stages.store.home import Home
from stages.store.outputs import StoredOutput
from stages.tokens.frozen import Frozen
from stages.tokens.source import MemoryTokenizer
from stages.tokens.tokenizer import Text8Tokenizer
from stages.util.external import External, Pins


class Outputs(Protocol):
    """The runner, for the few decisions that depend on what a tokenizer does or on the kind of the rows."""

    stores: list[Store]

    def key(self, step: Step) -> str: ...

    def find(self, step: Step, paths: tuple[str, ...]) -> StoredOutput | None: ...

    def result(self, step: Step, paths: tuple[str, ...] = ...) -> StoredOutput: ...

    def folder(self, step: Step, paths: tuple[str, ...] = ...) -> Path: ...

    def open_input(self, source: Input) -> Any: ...

    def call(self, model: Model, function: Any, *arguments: Any) -> None: ...


@dataclass(eq=False)
class Context:
    """Steps are planned on demand, so that evaluating never looks at the train split, nor sampling at weights."""

    home: Home
    conf: Conf
    overrides: Overrides
    config: Config
    objects: Objects
    made: Made
    pins: Pins
    outputs: Outputs
    warnings: list[str] = field(default_factory=list)  # these qualify a result, and are kept with it
    hints: list[str] = field(default_factory=list)  # these are only for the one who asked
    tried: set[str] = field(default_factory=set)  # the keys of references for which some model has started already

    def __post_init__(self) -> None:
        if self.made.has(self.config.model) and not self.config.tokenizer:
            # The samples that the model is made from need a tokenizer before the model exists.
            self.config = replace(self.config, tokenizer=self.config.reference)
        names_a_model = "model" in self.overrides
        self.models = Models(self.config, self.objects, self.made, self.pins, names_a_model, self.warnings)
        self._steps: dict[str, Step] = {}
        self._data: dict[str, RoleData] = {}

    def step(self, name: str) -> Step:
        """`name` is as in dvc.yaml, such as `chunk@train` or `sample`."""
        if name not in self._steps:
            stage = stage_named(name)
            try:
                self._steps[name] = stage.plan(self, name.partition("@")[2] or stage.roles[0])
            except NoSuchRole as reason:
                self._steps[name] = replace(self.new_step(name, None), skip_reason=str(reason))
        return self._steps[name]

    def require(self, name: str) -> Step:
        """Plan a step. If that step is skipped, raise `NoSuchRole`, which skips the caller's step too."""
        step = self.step(name)
        if step.skip_reason:
            raise NoSuchRole(step.skip_reason)
        return step

    def new_step(
        self,
        name: str,
        settings: Any,
        inputs: Sequence[Input] = (),
        *,
        models: Sequence[Model] = (),
        title: str = "",
        **externals: External,
    ) -> Step:
        """Make a step whose inputs are the files that dvc.yaml lists for it, and then `inputs`."""
        stage, declaration, listed = stage_named(name), declaration_of(name), []
        for producer in declarations().values():
            if paths := [path for path in map(producer.path_in_output, declaration.deps) if path is not None]:
                listed += self._listed_inputs(self.step(producer.name), tuple(paths), name)
        code, all_inputs = stage_version(stage.name, models), (*listed, *inputs)
        return Step(stage, declaration, code, settings, all_inputs, externals, tuple(models), title=printable(title))

    def definition(self, name: str, settings: Any) -> dict[str, Any]:
        """The defining values of a step, of all before it, and of the `settings` of the step that follows it."""
        earlier = [step.settings for step in self.require(name).upstream() if not step.skip_reason]
        return defining_values([*earlier, settings])

    def data(self, role: str) -> RoleData:
        if role not in self._data:
            self._data[role] = find_data(self.config, role, self.made, self.pins)
            self.warnings += self._data[role].warnings
        return self._data[role]

    @property
    def eval_label(self) -> str:
        """What results call the text to evaluate on."""
        file = self.models.reference_file
        return file.facts["evaluation"]["definition"]["dataset"] if file else label_of(self.config.eval_dataset)

    def of_source(self, overrides: Overrides) -> "Context":
        """The context of one of a mixture's sources."""
        overrides = combine(self.conf, {}, overrides)
        return replace(self, overrides=overrides, config=compose(self.conf, overrides))

    def tokenizer_step(self, role: str) -> Step:
        """Roles may differ: SpinQuant calibrates with the slow tokenizer and evaluates with the fast."""
        is_shared = tokenizer_choice(self.config, role) == tokenizer_choice(self.config, "train")
        if role == "eval" and self.models.reference_file:
            is_shared &= not (self.config.tokenizer or self.objects.tokenizer)
        return self.step("tokenizer" if is_shared else f"tokenizer@{role}")

    def own_tokenizer(self, model: Model, choice: Any) -> Step | None:
        """The step for the tokenizer that a model comes with, if its files can be found."""
        saved = self.models.with_tokenizer_files(model)
        return self.new_step("tokenizer", choice, source=self.models.tokenizer_of(saved, choice)) if saved else None

    def frozen(self, tokenizer: Step) -> Frozen:
        return Frozen.open(self.outputs.folder(tokenizer))

    def config_for(self, role: str) -> Config:
        return self._eval_config if role == "eval" else self.config

    @cached_property
    def _eval_config(self) -> Config:
        """Under llama.cpp's protocol, a GGUF file decides whether windows start with BOS."""
        config = self.config
        if (config.protocol.windows, config.protocol.bos, config.bos) != ("second_half", "tokenizer", None):
            return config
        bos = self.models.model.llama_cpp_bos(lambda: self.frozen(self.tokenizer_step("eval")).specials)
        return replace(config, bos=bos)

    def _listed_inputs(self, producer: Step, paths: tuple[str, ...], consumer: str) -> list[Input]:
        if producer.name != "tokenizer":
            return [Input(producer.stage.name, producer, paths, listed=True)]
        # The step in dvc.yaml serves both branches, but either may use text8's symbols in its place, and evaluation may
        # have a tokenizer of its own.
        role = consumer.partition("@")[2] or stage_named(consumer).roles[0]
        if dataset_of(self.config, role).encoding == "text8":
            return [Input("tokenizer", producer, paths, MemoryTokenizer(Text8Tokenizer()).open, listed=True)]
        return [
            Input("tokenizer", step, paths, step.externals["source"].value.open, listed=step is producer)
            for step in dict.fromkeys([producer, self.tokenizer_step(role)])
        ]
