"""The record that describes a stage, and the steps that a request makes of it."""

import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from stages.config.schema import Config
from stages.messages import UserError
from stages.models.model import Model
from stages.planning.graph import Declaration
from stages.util.external import External

BOTH_ROLES = ("train", "eval")
Reasons = Iterable[tuple[str, str]]  # a key, and why it is not read


class Need(NamedTuple):
    """A key is read only if `holds` for the configuration and some role."""

    holds: Callable[[Config, str], object]
    what: str  # completes "it needs"


def _nothing(*_: Any) -> Any:
    return ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Stage:
    """All that the rest of the package knows of a stage. The first argument of a hook is the request's `Context`."""

    name: str
    # Makes the step for a role. It raises `NoSuchRole` if the dataset cannot serve that role.
    plan: Callable[[Any, str], "Step"]
    # `run(settings, inputs, out, runtime)` writes the folder `out`, and returns the counts for its manifest. The
    # settings and the inputs are its cache key, and it is given nothing else that could change its output.
    run: Callable[..., dict[str, Any]]
    inputs: type  # the dataclass that `run` takes
    after: tuple[str, ...] = ()  # the stages whose outputs it may read
    roles: tuple[str, ...] = ("eval",)
    per_role: bool = False  # it has a step for each role, such as chunk@train
    applies: Callable[[Config, str], bool] = lambda config, role: True  # whether later stages need it for this role
    loads_model: bool = False  # its cache key then holds a version, and not the digest of its code
    reruns_on_force: bool = True  # forcing a later stage runs its model again
    libraries: tuple[str, ...] = ()  # the packages whose versions its manifest records

    keys: tuple[str, ...] = ()  # the keys that it is the first to read. A key that no stage lists is read by all
    needs: Mapping[str, Need] = field(default_factory=dict)
    also_reads: Callable[[Config, str], Collection[str]] = _nothing  # keys that belong to another role or stage
    ignores: Callable[[Config], Reasons] = _nothing  # keys of earlier stages that a request for this one does not use
    unread: Callable[[Any, list["Step"]], Reasons] = _nothing  # keys that only its steps' inputs show to be unread

    # These can refuse or warn, but change no output.
    check: Callable[[Any, "Step"], object] = _nothing  # before anything costly runs
    review: Callable[[Any, "Step"], object] = _nothing  # once the step's output is there
    summary: Callable[["Step", dict[str, Any]], Iterable[str]] = _nothing  # lines about the step and its counts
    labels: Callable[[Any], dict[str, Any]] | None = None  # set if its output is a result, which gets these labels

    def roles_for(self, config: Config) -> list[str]:
        """The branches that a request for this stage makes."""
        return [config.role] if config.role in self.roles else list(self.roles)

    def chain(self) -> list["Stage"]:
        """This stage and all that may come before it."""
        return list(dict.fromkeys([*(one for name in self.after for one in stage_named(name).chain()), self]))

    def work(self, config: Config) -> list[tuple["Stage", str]]:
        """Each stage and role that a request for this stage needs."""
        pairs = ((stage, role) for stage in self.chain() for role in self.roles_for(config))
        return [(stage, role) for stage, role in pairs if role in stage.roles and stage.applies(config, role)]


@cache
def all_stages() -> dict[str, Stage]:
    package = import_module("stages.pipeline")
    modules = (import_module(f"{package.__name__}.{one.name}") for one in pkgutil.iter_modules(package.__path__))
    return {module.STAGE.name: module.STAGE for module in modules if hasattr(module, "STAGE")}


def stage_named(name: str) -> Stage:
    """The stage of this name, or of a step such as `chunk@train`."""
    if (stage := all_stages().get(name.partition("@")[0])) is None:
        in_order = sorted(all_stages().values(), key=lambda one: len(one.chain()))
        raise UserError(f"There is no stage named {name!r}. Choose from {', '.join(one.name for one in in_order)}.")
    return stage


@dataclass(frozen=True)
class Input:
    """Files of another step's folder. The stage is given `open` of a folder that holds only these."""

    name: str  # the field of the stage's `Inputs`
    step: "Step"
    paths: tuple[str, ...]
    open: Callable[[Path], Any] = Path
    listed: bool = False  # in dvc.yaml. Any other input is keyed through the settings file
    repeated: bool = False  # the field is a list


@dataclass(frozen=True, eq=False)
class Step:
    """A stage with everything that one request gives it."""

    stage: Stage
    declaration: Declaration
    code: str  # the digest of the stage's code, or the version of a stage that loads a model
    settings: Any
    inputs: tuple[Input, ...]
    externals: dict[str, External] = field(default_factory=dict)
    models: tuple[Model, ...] = ()  # that it loads
    skip_reason: str | None = None  # set, in place of the settings, if the dataset cannot serve this branch
    title: str = ""  # for the progress bar of a step that runs a model

    @property
    def name(self) -> str:
        return self.declaration.name

    @property
    def is_awaiting(self) -> bool:
        """Whether the step or an earlier one reads something that a stage of the user's has yet to make."""
        return any(external.awaited for step in self.upstream() for external in step.externals.values())

    def upstream(self) -> list["Step"]:
        """This step and all that it depends on, each after its own inputs."""
        steps = [step for source in self.inputs for step in source.step.upstream()]
        return list(dict.fromkeys([*steps, self]))

    def input(self, name: str) -> Input:
        """Of two inputs with one name, the stage is given the later."""
        return next(source for source in reversed(self.inputs) if source.name == name)


def upstream_of(steps: Iterable[Step], stage: str | None = None) -> list[Step]:
    """These steps and all before them that are not skipped, or only those of one stage."""
    found = dict.fromkeys(earlier for step in steps for earlier in step.upstream() if not earlier.skip_reason)
    return [step for step in found if stage in (None, step.stage.name)]
