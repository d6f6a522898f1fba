"""The commands that reproduce an evaluation, whatever their reader's params.yaml and conf/ hold."""

import glob
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stages.config.compose import Conf, compose
from stages.config.overrides import MAPPINGS, Overrides, flat_entries, to_word
from stages.config.schema import GROUPS, KEYS, Config
from stages.messages import UserError
from stages.models.model import Model
from stages.planning import unread_keys
from stages.planning.context import Context
from stages.planning.datasets import evaluates_a_mixture
from stages.planning.exported import is_decided_by_a_file
from stages.planning.stage import stage_named
from stages.result.paths import PATH_KEYS, Paths, shared_path
from stages.scoring.run_options import OPTION_KEYS, ResolvedOptions
from stages.util.keys import Kind


def model_command(context: Context) -> str:
    models, unread = context.models, _unread(context)
    pinned: Overrides = {"revision": models.model.commit, **({} if models.reference_file else _pinned_text(context))}
    pinned["reference_revision"] = models.reference and models.reference.commit
    pinned |= _pinned_options(models.options, None if models.reference_file else models.reference_options)
    unread += list(filter(is_decided_by_a_file, KEYS)) if models.reference_file else []
    return _command(context.config_for("eval"), pinned, unread)


def reference_command(context: Context) -> str | None:
    """The command that scores the reference alone on the same tokens, if the request has no part in memory."""
    config, models = context.config_for("eval"), context.models
    reference, options, tokenizer = models.reference, models.reference_options, None
    if reference is None or options is None or reference.in_memory or context.objects.has_text:
        return None
    if not _tokenizes_as(context, reference):
        if context.objects.tokenizer:
            return None
        is_reference_s = models.borrows_tokenizer and not reference.has_tokenizer_files
        tokenizer = config.tokenizer or (None if is_reference_s else config.model)
    usual = {key: KEYS[key].default for key in KEYS if key.startswith("reference") or key in OPTION_KEYS}
    usual |= {"trust_remote_code": config.trust_remote_code, "name": None, "tags": None, "size_bytes": None}
    alone = replace(config, **usual, model=str(config.reference), revision=None, tokenizer=tokenizer)
    pinned = {"revision": reference.commit, **_pinned_text(context), **_pinned_options(options, None)}
    return _command(alone, pinned, _unread(context))


def shared_paths(context: Context) -> Paths:
    """The request's local paths that others get in another form. A path starts from the project, if there is one."""
    config, is_in_project = context.config, context.home.conf and Path.cwd().is_relative_to(context.home.root)
    sources = config.eval_dataset.sources if isinstance(config.eval_dataset.sources, list) else []
    typed = [*map(config.value, PATH_KEYS), *(source.get("path") for source in sources)]
    typed += [model.origin for model in (context.models.model, context.models.reference) if model]
    local = [name for name in typed if name and (os.path.isabs(name) or glob.glob(name) or os.path.exists(name))]
    local += [os.path.abspath(name) for name in local]  # as notes have them
    paths = {name: shared_path(name, context.home.root if is_in_project else Path.cwd()) for name in local}
    return {name: path for name, path in paths.items() if path != os.path.normpath(name)}


def _tokenizes_as(context: Context, model: Model) -> bool:
    """Whether the model's own tokenizer is the one in use."""
    in_use = context.tokenizer_step("eval")
    if (own := context.own_tokenizer(model, in_use.settings)) is None:
        return False
    if own.externals["source"].key == in_use.externals["source"].key:
        return True
    with suppress(UserError):  # it cannot be loaded
        return context.frozen(own).key == context.frozen(in_use).key
    return False


def _unread(context: Context) -> list[str]:
    """Keys that params.yaml may set, but that a command would be refused for."""
    reasons = [*unread_keys.by_models(context.models), *unread_keys.by_inputs(context, [context.step("score")])]
    return [key for key, _ in reasons]


def _pinned_text(context: Context) -> Overrides:
    commit = None if evaluates_a_mixture(context.config) else context.data("eval").located.commit
    return {"seqlen": context.models.seqlen("eval"), "eval_dataset.revision": commit}


def _command(config: Config, pinned: Overrides, unread: Collection[str]) -> str:
    """The package's defaults with each key that differs from them. `pinned` holds the commits and seqlen.

    A recipe is spelt out as the keys that it sets. Keys that would be refused are left out, as are `unread`.
    """
    package = Conf.read()
    groups = {
        "eval_dataset": _package_option(package, "dataset", config.eval_dataset.name, config.eval_dataset.source),
        "protocol": _package_option(package, "protocol", config.protocol.name),
    }
    defaults = compose(package, groups)
    values: Overrides = {"model": config.model} | {key: name for key, name in groups.items() if key not in unread}
    for name, key in KEYS.items():
        if key.rules.kind is Kind.RUNNING or name.startswith("dataset") or name in (*GROUPS, *MAPPINGS, "recipe"):
            continue
        is_read = (
            (key.rules.role != "train" or name == "seed")
            and not unread_keys.why_unread(name, config, stage_named("evaluate"))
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


def _pinned_options(model: ResolvedOptions, reference: ResolvedOptions | None) -> Overrides:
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
