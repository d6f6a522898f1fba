"""One request's resolver and runner, and the steps that a stage's name stands for."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from stages.config.compose import Conf, combine, compose, conf_folders
from stages.config.overrides import Overrides
from stages.messages import NoSuchRole, UserError
from stages.models.model import WEIGHTS_HASH, hash_weights
from stages.models.served import ServedModel
from stages.run import checks, unread_keys
from stages.run.checks import file_summary, held_out_warnings
from stages.run.graph import Objects, Step, declarations
from stages.run.memo import RecordingPins
from stages.run.resolve import Resolver
from stages.run.runner import Runner
from stages.run.slow_check import slow_tokenizer_warnings
from stages.run.unread_keys import roles_of
from stages.store import locks
from stages.store.dvc_cache import Store, open_stores
from stages.store.home import Home
from stages.store.outputs import check_out_into
from stages.store.remote import Remote
from stages.util.executor import in_background
from stages.util.files import TemporaryFolder, digest_of
from stages.util.keys import STAGE_ORDER
from stages.util.ray_cluster import keeping_gpus
from stages.util.worker import Process, prepare_worker, process_for, run_in

LARGE_WEIGHTS = 1 << 28  # bytes; fewer are hashed in a moment
STAGES_WITH_MODELS = ("reference", "sensitivity", "score", "evaluate", "report")


class Build:
    def __init__(
        self,
        home: Home,
        params: Overrides,
        given: Overrides,
        objects: Objects,
        *,
        package_defaults: bool = False,
        store: Store | None = None,
        quiet: Collection[str] = (),
        is_strict: bool = False,
        needed_references: set[str] | None = None,
    ) -> None:
        """`store` replaces the home's cache and remote."""
        self._home, self._is_private = home, store is not None
        self._needed_references = set() if needed_references is None else needed_references
        self._checked = given if is_strict else {}  # the keys that are refused if they would be ignored
        self.stores = [store] if store else open_stores(home)
        self.pins = RecordingPins(self.stores)
        conf = self._read_conf(None if package_defaults else home)
        self.pins.watch(home.dvc_configs)
        overrides = combine(conf, params, given, objects.tokenizer_name)
        config = compose(conf, overrides)
        if store is None and (config.pull or os.environ.get("LMSTAGES_PULL") == "1"):
            self.pins.remote = Remote(home, self.stores[-1])
        self._temporary = TemporaryFolder()
        self.runner = Runner(self.stores, Store.private(self._temporary.path), self.pins.remote, config, quiet)
        self.resolver = Resolver(conf, overrides, config, objects, self.pins, self.runner)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep `cache clean` from removing the request's inputs.

        Outputs that cannot be cached are deleted afterwards.
        """
        try:
            with locks.running(self.stores[-1]), keeping_gpus():
                yield
        finally:
            self._temporary.remove()

    def make(
        self, name: str, forced: set[str] | None = None, *, with_models: bool = True, ahead_of: str | None = None
    ) -> list[Step]:
        """Make a stage for each role that was asked for and is possible, and return its steps.

        With `forced`, each is computed again unless its key is in that set, to which the key is then added. `ahead_of`
        is a later stage that will be made too. Whatever would refuse that stage is raised first.
        """
        steps = self._checked_steps(ahead_of or name, with_models)
        steps = [self.resolver.step(name)] if ahead_of else steps
        possible = [step for step in steps if not step.skip_reason]
        for step in possible or steps:
            if forced is not None:
                self._run_again(step, forced, with_models)
            self.runner.result(step, paths=())
        checks.warn_if_one_file_serves_both_roles(self.resolver, self.runner, possible)
        for step in possible:
            self.resolver.warnings += slow_tokenizer_warnings(self.resolver, self.runner, step)
            self.resolver.warnings += held_out_warnings(self.runner, step)
            self.resolver.hints += checks.version_warnings(self.runner, step)
        return possible or steps

    def _checked_steps(self, name: str, with_models: bool) -> list[Step]:
        """The stage's steps, once everything that can refuse them has been asked."""
        names, stage = _step_names(name, self.resolver.config.role), name.partition("@")[0]
        if stage in STAGES_WITH_MODELS:
            self._prepare_to_score(with_model=stage != "reference")
        self.pins.will_score |= self._samples_replies(stage)
        self._refuse_ignored_keys(stage)
        self._start_the_tokenizer_s_worker(stage)
        steps = list(map(self.resolver.step, names))
        possible = [step for step in steps if not step.skip_reason]
        if not possible and with_models:  # DVC needs an empty folder for a step that is skipped
            raise NoSuchRole(steps[-1].skip_reason)
        self._overlap_first_steps((possible or steps)[0])
        unread_keys.refuse(stage, self._checked, unread_keys.by_rows(self.resolver.config, self.runner, possible))
        for step in possible or steps:
            scoring = self.resolver.step("score") if stage == "sensitivity" else step  # it has the same two models
            checks.check_tokenizers(self.resolver, self.runner, scoring)
            checks.try_model_before_its_reference(self.runner, step, self._needed_references)
        return steps

    def check_out(self, step: Step, folder: Path) -> None:
        result = self.runner.result(step)
        shutil.rmtree(folder, ignore_errors=True)
        check_out_into(folder, result, result.listing)

    def is_temporary(self, folder: Path) -> bool:
        """Whether the folder is deleted when the `running` block ends."""
        return folder.is_relative_to(self._temporary.path)

    def output(self, step: Step) -> dict[str, Any]:
        """The fields of an `Output`."""
        folder, result = self.runner.folder(step), self.runner.result(step)
        warnings = [*result.counts.get("notes", []), *self.resolver.warnings, *self.resolver.hints]
        counts = result.counts | {"file_summary": file_summary(step, result.counts)}
        place = {"step": step.name, "path": str(folder), "files": result.listing, "record": str(result.record.path)}
        return place | {"counts": counts, "warnings": warnings, "evaluation": self._evaluation(step)}

    def labels(self) -> dict[str, Any]:
        """The fields of this request's result that are not in the evaluation's folder."""
        model, source = self.resolver.models.model, None
        if isinstance(model, ServedModel):
            source = model.url
        elif not model.in_memory and not model.commit:
            path, home = Path(model.name), self._home.root
            # Outside the home, a result names only the end of a path, since it may be shared.
            outside = f"{'/'.join(path.parts[-2:])}#{digest_of(model.name)[:8]}"
            source = path.relative_to(home).as_posix() if path.is_relative_to(home) else outside
        return self.resolver.labels() | {"source": source, "own_notes": list(dict.fromkeys(self.resolver.warnings))}

    def _refuse_ignored_keys(self, stage: str) -> None:
        unread_keys.refuse(stage, self._checked, unread_keys.by_settings(self._checked, self.resolver.models, stage))
        if stage in STAGES_WITH_MODELS or self._samples_replies(stage):
            unread_keys.refuse(stage, self._checked, unread_keys.by_models(self.resolver.models))

    def _samples_replies(self, stage: str) -> bool:
        return self.resolver.config.replies == "sampled" and STAGE_ORDER.index(stage) >= STAGE_ORDER.index("replies")

    def _run_again(self, step: Step, forced: set[str], with_models: bool) -> None:
        """Compute a step again and replace its cached output.

        With `with_models`, an evaluation's models run again too.
        """
        model_runs = [one for one in step.upstream() if with_models and "model" in one.externals]
        model_runs = [one for one in model_runs if one.stage != "replies"]  # other results rest on the same ids
        for again in dict.fromkeys([*model_runs, step] if step.stage in ("score", "evaluate") else [step]):
            if self.runner.key(again) in forced:
                continue
            self.runner.compute(again, force=True)
            forced.add(self.runner.key(again))
            newest = self.runner.result(again)
            for record in newest.store.records(self.runner.key(again)):
                if record.path != newest.record.path:
                    record.path.unlink(missing_ok=True)

    def _evaluation(self, step: Step) -> dict[str, Any] | None:
        """The evaluation in a step's output, if any. Its result is kept if it is named, cached or a server's."""
        evaluation = next((one for one in step.upstream() if one.stage == "evaluate" and not one.skip_reason), None)
        if evaluation is None:
            return None
        labels, is_cached = self.labels(), self.runner.is_cacheable(evaluation) and not self._is_private
        return {
            "folder": str(self.runner.folder(evaluation)),
            "labels": labels,
            "is_cached": is_cached,
            "is_kept": is_cached or labels["is_named"] or isinstance(self.resolver.models.model, ServedModel),
        }

    def _read_conf(self, home: Home | None) -> Conf:
        project = home.conf if home else None
        for folder in conf_folders(project):
            self.pins.watch([folder, *folder.rglob("*")])
        conf = Conf.read(project)
        if conf.reads_environment:
            self.pins.forbid_memo()
        return conf

    def _prepare_to_score(self, *, with_model: bool) -> None:
        """Hash large new weights in the background while torch, which scoring them will need, is imported."""
        self.pins.will_score = True
        models = [self.resolver.models.reference, self.resolver.models.model if with_model else None]
        paths = [path for model in models if model for path in model.local_files()]
        new = [path for path in paths if not self.stores[-1].digests.is_cached(path, WEIGHTS_HASH)]
        if sum(path.stat().st_size for path in new) >= LARGE_WEIGHTS:
            with in_background() as start:
                start(hash_weights, new, self.pins)
                run_in(Process.WITH_TORCH, _import_torch)

    def _start_the_tokenizer_s_worker(self, stage: str) -> None:
        """Start the worker early, so that it does its imports while the corpus is hashed."""
        if STAGE_ORDER.index(stage) >= STAGE_ORDER.index("tokenize"):
            step = self.resolver.tokenizer_step(roles_of(stage, self.resolver.config.role)[-1])
            source = step.externals["source"].value
            if process_for(source) is Process.WITHOUT_TORCH and not self.runner.find(step, ()):
                prepare_worker(Process.WITHOUT_TORCH, source.do_imports)

    def _overlap_first_steps(self, step: Step) -> None:
        """Read the corpus while a worker process loads the tokenizer."""
        first = {earlier.stage: earlier for earlier in step.upstream() if not earlier.skip_reason}
        if {"tokenizer", "download"} <= first.keys() and not self.runner.find(first["tokenizer"], paths=()):
            with in_background() as start:
                start(self.runner.result, first["tokenizer"], ())
                self.runner.result(first["download"], paths=())


def _import_torch() -> None:
    import_module("stages.models.pytorch.session")
    import_module("transformers.modeling_utils")


def _step_names(stage: str, role: str | None) -> list[str]:
    if stage in (*declarations(), "sensitivity"):
        return [stage]
    if stage not in STAGE_ORDER:
        raise UserError(f"There is no stage named {stage!r}. Choose from {', '.join(STAGE_ORDER)}.")
    return [f"{stage}@{role}"] if role else [f"{stage}@eval", f"{stage}@train"]
