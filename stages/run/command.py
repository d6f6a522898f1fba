"""The command that reproduces an evaluation, whatever its reader's params.yaml and conf/ hold."""

from collections.abc import Collection

from stages.config.compose import Conf, compose
from stages.config.overrides import MAPPINGS, Overrides, flat_entries, to_word
from stages.config.schema import GROUPS, KEYS, Config
from stages.run.unread_keys import why_unread
from stages.scoring.run_options import OPTION_KEYS, ResolvedOptions
from stages.util.keys import Kind


def evaluate_command(config: Config, pinned: Overrides, unread: Collection[str] = ()) -> str:
    """The package's defaults with each key that differs from them. `pinned` holds the commits and seqlen.

    A recipe is spelt out as the keys that it sets. Keys that would be refused are left out, as are `unread`.
    """
    package = Conf.read()
    groups = {
        "eval_dataset": _package_option(package, "dataset", config.eval_dataset.name, config.eval_dataset.source),
        "protocol": _package_option(package, "protocol", config.protocol.name),
    }
    defaults = compose(package, groups)
    values: Overrides = {"model": config.model} | groups
    for name, key in KEYS.items():
        if key.rules.kind is Kind.RUNNING or name.startswith("dataset") or name in (*GROUPS, *MAPPINGS, "recipe"):
            continue
        is_read = (
            (key.rules.role != "train" or name == "seed")
            and not why_unread(name, config, "evaluate")
            and name not in unread
        )
        if is_read and config.value(name) != defaults.value(name):
            values[name] = config.value(name)
    for name in (name for name in MAPPINGS if name not in unread):
        values |= {
            key: value for key, value in flat_entries(name, config.value(name) or {}).items() if key not in unread
        }
    values |= {name: value for name, value in pinned.items() if value is not None}
    return " ".join(["lmstages evaluate --defaults", *(to_word(*item) for item in values.items())])


def pinned_options(model: ResolvedOptions, reference: ResolvedOptions | None) -> Overrides:
    """The options as they were resolved, so that another machine runs both models in the same way."""
    pinned = {}
    for name in OPTION_KEYS:
        own, references = getattr(model, name), getattr(reference, name, None)
        choices = KEYS[name].rules.choices  # no key chooses MLX or vLLM
        value = own if own and (own in choices or not choices) else references
        if value not in (None, False, KEYS[name].default) and (value in choices or not choices):
            pinned[name] = value
        if f"reference_{name}" in KEYS and references not in (None, pinned.get(name)):
            pinned[f"reference_{name}"] = references
    return pinned


def _package_option(package: Conf, group: str, *wanted: str) -> str:
    """The first of these options that the package has. A project's own option is written as overrides of that one."""
    known = package.options(group)
    return next((name for name in wanted if name in known), getattr(compose(package, {}), group).name)
