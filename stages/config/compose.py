"""Hydra composes a project's conf/ over the package's, and the overrides are then typed by the schema."""

import copy
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import hydra
from hydra.core.singleton import Singleton
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from typing_extensions import Self
from yaml import YAMLError

from stages.config.overrides import MAPPINGS, Overrides, entries_in, is_entry, merged
from stages.config.recipes import Recipe
from stages.config.schema import GROUPS, KEYS, Config, are_sampled, validate
from stages.corpus.sources import MAY_HOLD_CONVERSATIONS
from stages.messages import UserError
from stages.util.files import TEMPLATE

_HYDRA_NAMES = {"dataset": "dataset", "eval_dataset": "dataset@eval_dataset", "protocol": "protocol"}
_lock = threading.Lock()


@dataclass(frozen=True)
class Conf:
    """The YAML files of the package's conf/ and then of a project's, as pairs of a relative path and its content."""

    folders: tuple[Path, ...]
    files: tuple[tuple[str, bytes], ...]

    @classmethod
    def read(cls, project: Path | None = None) -> Self:
        folders, files = conf_folders(project), []
        for folder in folders:
            paths = sorted(path for path in folder.rglob("[!.]*.yaml") if path.is_file())
            files += [(path.relative_to(folder).as_posix(), path.read_bytes()) for path in paths]
        return cls(folders, tuple(files))

    @property
    def reads_environment(self) -> bool:
        return any(b"${oc.env" in content for _, content in self.files)

    def options(self, group: str) -> list[str]:
        folder = group.removeprefix("eval_")
        return sorted({Path(name).stem for name, _ in self.files if Path(name).parent.name == folder})


def conf_folders(project: Path | None) -> tuple[Path, ...]:
    package = TEMPLATE / "conf"
    return (package,) if project is None or project == package else (package, project)


def combine(conf: Conf, weak: Overrides, strong: Overrides, tokenizer_name: str = "") -> Overrides:
    """params.yaml's overrides under a command line's, and a recipe under both.

    A path with no dataset beside it means `files`. A recipe that the command line names replaces what params.yaml says
    of the keys that it decides. `tokenizer_name` is that of a tokenizer in memory.
    """
    weak = _with_implied_files(conf, {}, weak)
    name = (weak | strong).get("recipe")
    if name is None:
        return merged(weak, _with_implied_files(conf, weak, strong))
    name = _option(conf, "recipe", name)
    recipe = Recipe.parse(dict(conf.files)[f"recipe/{name}.yaml"], f"conf/recipe/{name}.yaml")
    if "recipe" in strong:
        weak = {key: value for key, value in weak.items() if not recipe.decides(key)}
    chosen = merged(weak, _with_implied_files(conf, weak, strong)) | {"recipe": name}
    chosen |= {group: _option(conf, group, chosen[group]) for group in GROUPS if chosen.get(group) is not None}
    return recipe.under(chosen, str(chosen.get("model") or tokenizer_name))


def compose(conf: Conf, overrides: Overrides) -> Config:
    config = _compose(conf, overrides)
    if config.recipe and "recipe" not in overrides:
        raise UserError("conf/config.yaml cannot choose a recipe. Set it in params.yaml or on the command line.")
    chats = {config.dataset.source, config.eval_dataset.source}.intersection(MAY_HOLD_CONVERSATIONS)
    if overrides.get("replies") == "given" and chats == {"prompts"}:
        raise UserError("The built-in prompts come without replies, so those are sampled. Leave out replies=given.")
    validate(config)
    return config


def _with_implied_files(conf: Conf, weak: Overrides, given: Overrides) -> Overrides:
    for group in ("dataset", "eval_dataset"):
        if given.get(f"{group}.path") is not None and given.get(group) is None:
            chosen = getattr(_compose(conf, merged(weak, given)), group)
            if chosen.source != "files":
                given = given | {group: "files"}
    return given


def _compose(conf: Conf, overrides: Overrides) -> Config:
    groups = {group: _option(conf, group, overrides[group]) for group in GROUPS if overrides.get(group) is not None}
    values = {key: value for key, value in overrides.items() if key not in GROUPS and not is_entry(key)}
    if "eval_dataset" not in groups:
        inherited = {f"eval_{key}": value for key, value in values.items() if key.startswith("dataset.")}
        if "eval_dataset.path" in values and inherited.get("eval_dataset.eval_split", "") is None:
            del inherited["eval_dataset.eval_split"]  # it was meant to hold no training rows out
        values = inherited | values
    try:
        config = _with_values(_run_hydra(conf, tuple(groups.items())), values)
        is_sampled = are_sampled(config["replies"], config["eval_dataset"]["source"], config["eval_dataset"]["sources"])
        usual = "chat" if is_sampled else config["eval_dataset"]["protocol"]
        if "protocol" not in groups and usual != config["protocol"]["name"]:
            groups["protocol"] = _option(conf, "protocol", usual)
            config = _with_values(_run_hydra(conf, tuple(groups.items())), values)
    except (HydraException, OmegaConfBaseException, YAMLError, UnicodeDecodeError) as error:
        raise UserError(f"The configuration in {conf.folders[-1]} cannot be composed: {error}") from None
    for key in MAPPINGS:
        config[key] = (config[key] or {}) | entries_in(key, overrides) or None
    return Config(**config | {group: kind(**config[group]) for group, kind in GROUPS.items()})


def _option(conf: Conf, group: str, name: Any) -> str:
    """The file's name, from any case and with - for _, as the old loaders spelt them."""
    known = conf.options(group)
    for option in (name, str(name).lower().replace("-", "_"), str(name).lower().replace("-", "")):
        if option in known:
            return option
    advice = ""
    if group.endswith("dataset") and ({"/", "."} & set(str(name)) or os.path.exists(str(name))):
        advice += f" For your own files set {group}.path, and for the hub's {group}=hub {group}.id."
    raise UserError(f"There is no {group} named {str(name)[:200]!r}. Choose from {', '.join(known)}.{advice}")


@lru_cache(maxsize=32)
def _run_hydra(conf: Conf, groups: tuple[tuple[str, str], ...]) -> DictConfig:
    words = [f"{_HYDRA_NAMES[group]}='{option}'" for group, option in groups]
    with _overlaid(conf) as folder, _own_hydra(), hydra.initialize_config_dir(folder, version_base="1.3"):
        composed = hydra.compose("config", words, return_hydra_config=True)
    OmegaConf.set_struct(composed, False)
    chosen = composed.pop("hydra").runtime.choices
    for group, hydra_name in _HYDRA_NAMES.items():
        composed[group].name = chosen[hydra_name]
    config = OmegaConf.merge(OmegaConf.structured(Config), composed)
    assert isinstance(config, DictConfig)
    return config


@contextmanager
def _overlaid(conf: Conf) -> Iterator[str]:
    """Merge the project's conf/ over the package's in a temporary folder. config.yaml is merged key by key."""
    with tempfile.TemporaryDirectory(prefix="lmstages-conf-") as folder:
        for name, content in conf.files:
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if name == "config.yaml" and path.exists():
                OmegaConf.save(OmegaConf.merge(OmegaConf.load(path), OmegaConf.create(content.decode())), path)
            else:
                path.write_bytes(content)
        yield folder


def _with_values(composed: DictConfig, values: Overrides) -> Any:
    """The config as plain data, with the overrides applied.

    Text values are set after interpolation, since OmegaConf would interpret ${...} and ??? in them.
    """
    config, texts = copy.deepcopy(composed), {}
    for key, value in values.items():
        if KEYS[key].is_text and isinstance(value, str):
            texts[key], value = value, ""
        elif KEYS[key].is_text and value is not None:
            raise UserError(f"{key} must be text, not {value!r}.")
        try:
            OmegaConf.update(config, key, value, merge=False)
        except OmegaConfBaseException as error:
            raise UserError(f"{key} cannot be {value!r}: {str(error).splitlines()[0]}") from None
    plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    for key, text in texts.items():
        group, _, name = key.rpartition(".")
        section = plain[group] if group else plain
        section[name] = text
    return plain


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hide the Hydra singletons of a caller's own app during this block, and restore them afterwards."""

    def take() -> dict[type, Any]:
        names = ("GlobalHydra", "JobRuntime", "VersionBase")
        return {kind: Singleton._instances.pop(kind) for kind in list(Singleton._instances) if kind.__name__ in names}

    with _lock:
        theirs = take()
        try:
            yield
        finally:
            take()
            Singleton._instances.update(theirs)
