"""The command that reproduces an evaluation, whatever its reader's params.yaml and conf/ hold."""

from stages.config.compose import Conf, compose
from stages.config.overrides import Overrides, to_word
from stages.config.schema import GROUPS, KEYS, Config
from stages.config.tags import flat_tags
from stages.keys import Kind
from stages.run_options import OPTION_KEYS, ResolvedOptions


def evaluate_command(config: Config, pinned: Overrides) -> str:
    """It starts from the package's defaults, and gives each key that differs. `pinned` holds commits and seqlen.

    A recipe is spelt out as the keys that it sets.
    """
    package = Conf.read()
    groups = {
        "eval_dataset": _package_option(package, "dataset", config.eval_dataset.name, config.eval_dataset.source),
        "protocol": _package_option(package, "protocol", config.protocol.name),
    }
    defaults = compose(package, groups)
    values: Overrides = {"model": config.model} | groups
    for name, key in KEYS.items():
        is_read = key.rules.role != "train" and key.rules.kind is not Kind.RUNNING and not name.startswith("dataset")
        if is_read and name not in (*GROUPS, "recipe", "tags") and config.value(name) != defaults.value(name):
            values[name] = config.value(name)
    values |= flat_tags(config.tags or {})
    values |= {name: value for name, value in pinned.items() if value is not None}
    return " ".join(["python -m stages.evaluate --defaults", *(to_word(*item) for item in values.items())])


def pinned_options(model: ResolvedOptions, reference: ResolvedOptions | None) -> Overrides:
    """The options as they were resolved, so that another machine runs both models in the same way."""
    pinned = {}
    for name in OPTION_KEYS:
        own, references = getattr(model, name), getattr(reference, name, None)
        if (own or references) not in (None, False, KEYS[name].default):
            pinned[name] = own or references
        if f"reference_{name}" in KEYS and references not in (None, pinned.get(name)):
            pinned[f"reference_{name}"] = references
    return pinned


def _package_option(package: Conf, group: str, *wanted: str) -> str:
    """A project's own dataset or protocol is written as changes to one that every reader has."""
    known = package.options(group)
    return next((name for name in wanted if name in known), getattr(compose(package, {}), group).name)
