"""A request for a stage, and its outputs. A repeated request is answered from a memo, without the slow imports."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stages.config.overrides import Overrides
from stages.messages import NoSuchRole, UserError, warn
from stages.planning.given import Made, Objects
from stages.result import kept
from stages.result.result import Result
from stages.run.memo import Memo, RecordingPins, forget_all
from stages.store import locks
from stages.store.digests import Digests
from stages.store.dvc_cache import Store, open_stores
from stages.store.home import Home
from stages.store.remote import Remote
from stages.util.files import TemporaryFolder, folder_until_exit
from stages.util.ray_cluster import keeping_gpus

if TYPE_CHECKING:
    from stages.planning.context import Context
    from stages.run.runner import Runner

Question = Callable[["Context", "Runner"], Any]


@dataclass(frozen=True)
class Output:
    """A finished step. Apart from `result`, the fields are plain data that a memo can hold."""

    step: str
    path: str
    files: dict[str, str]  # the MD5 of each
    record: str  # the path of its entry in the run-cache
    counts: dict[str, Any]
    summary: list[str]  # what the stage says about them
    warnings: list[str]
    evaluation: dict[str, Any] | None = None  # its evaluation's `folder`, `labels`, `is_cached` and `is_kept`
    result: Result | None = None  # that evaluation, once the request has kept it

    @property
    def folder(self) -> Path:
        return Path(self.path)


@dataclass(frozen=True)
class Request:
    home: Home
    given: Overrides
    params: Overrides = field(default_factory=dict)  # from params.yaml, which `given` overrides
    objects: Objects = Objects()
    made: Made = Made()
    package_defaults: bool = False  # ignore the project's conf/
    private_cache: Path | None = None  # a folder that is used in place of the home's cache
    is_strict: bool = False  # refuse a given key that would be ignored
    quiet: tuple[str, ...] = ()  # steps that run without a message

    @property
    def checked(self) -> Overrides:
        """The keys that are refused if they would be ignored."""
        return self.given if self.is_strict else {}

    def make(
        self, stage: str, *, forced: set[str] | None = None, warns: bool = True, holds_result: bool = False
    ) -> list[Output]:
        """Make a stage such as `chunk`, or a step such as `chunk@train`, and whatever it lacks upstream.

        The train branch's output comes last. With `forced`, the stage and its models run again, unless that set has
        their keys already. An output that is not cached, such as the scores of a model in memory, lasts until Python
        exits or, with `holds_result`, for as long as its result.
        """
        temporary = TemporaryFolder() if holds_result else None

        def make_outputs(context: "Context", runner: "Runner") -> list[dict[str, Any]]:
            from stages.run.steps import checked_steps, make_steps, output_of

            def lasting(folder: str) -> str:
                if not Path(folder).is_relative_to(runner.temporary.state):
                    return folder
                copy = temporary.path if temporary else tempfile.mkdtemp(dir=folder_until_exit().path)
                return str(shutil.copytree(folder, copy, dirs_exist_ok=True))

            steps = checked_steps(context, stage, self.checked)
            if steps[-1].skip_reason:
                raise NoSuchRole(steps[-1].skip_reason)
            make_steps(context, runner, steps, forced)
            outputs = [output_of(context, runner, step, is_private=bool(self.private_cache)) for step in steps]
            if all("unusable" in output["counts"] for output in outputs):  # only a later stage can do without it
                raise UserError(outputs[0]["counts"]["unusable"])
            for output in outputs:
                output["path"] = lasting(output["path"])
                if output["evaluation"]:
                    output["evaluation"]["folder"] = lasting(output["evaluation"]["folder"])
            return outputs

        if forced is not None:
            self.forget_memos()
        answer = self.ask(["make", stage], make_outputs, self._are_intact)
        outputs = [self.finish(Output(**fields), temporary) for fields in answer]
        for message in dict.fromkeys(message for output in outputs for message in output.warnings if warns):
            warn(message)
        return outputs

    def ask(self, name: Any, question: Question, holds: Callable[[Any], bool] | None = None) -> Any:
        """The JSON answer to `question`, from the memo of that `name` if there is one and `holds` accepts it."""
        memo = self._memo(name)
        answer = memo.read() if memo else None
        if answer is not None and (holds is None or holds(answer)):
            return answer
        with self.running() as (context, runner):
            answer = question(context, runner)
        if memo and not runner.ran_in_caller:
            assert isinstance(context.pins, RecordingPins)
            memo.write(answer, context.pins.validity)
        return answer

    @contextmanager
    def running(self) -> Iterator[tuple["Context", "Runner"]]:
        """A context to plan the request's steps in, and their runner.

        Meanwhile `cache clean` removes none of their inputs. Outputs that cannot be cached are deleted afterwards.
        """
        from stages.config.compose import Conf, combine, compose, conf_folders  # these import Hydra and every stage
        from stages.planning.context import Context
        from stages.run.runner import Runner

        stores = self.stores()
        pins, project = RecordingPins(stores), None if self.package_defaults else self.home.conf
        pins.watch(path for folder in conf_folders(project) for path in (folder, *folder.rglob("*")))
        pins.watch(self.home.dvc_configs)
        if (conf := Conf.read(project)).reads_environment:
            pins.forbid_memo()
        overrides = combine(conf, self.params, self.given, self.objects.tokenizer_name)
        config, temporary = compose(conf, overrides), TemporaryFolder()
        if not self.private_cache and (config.pull or os.environ.get("LMSTAGES_PULL") == "1"):
            pins.remote = Remote(self.home, stores[-1])
        runner = Runner(stores, Store.private(temporary.path), pins.remote, config, self.quiet)
        try:
            with locks.running(stores[-1]), keeping_gpus():
                yield Context(self.home, conf, overrides, config, self.objects, self.made, pins, runner), runner
        finally:
            temporary.remove()

    def stores(self) -> list[Store]:
        return [Store.private(self.private_cache)] if self.private_cache else open_stores(self.home)

    def forget_memos(self) -> None:
        """This is needed before a cached output is replaced, which no memo watches."""
        forget_all(self._state)

    def finish(self, output: Output, temporary: TemporaryFolder | None = None) -> Output:
        """Mark the output as used, so that `clean` spares it, and keep the result in it."""
        with suppress(OSError):
            os.utime(output.record)
        if output.evaluation is None:
            return output
        folder = Path(output.evaluation["folder"])
        location = temporary if temporary and folder == temporary.path else folder
        result = Result.of_folder(location, output.evaluation["labels"])
        if output.evaluation["is_kept"]:
            result = kept.keep(kept.open_store(self.home), result)
            if output.files == result.files and not output.evaluation["is_cached"]:  # its own folder is temporary
                output = replace(output, path=str(result.folder))
        return replace(output, result=result, warnings=output.warnings + result.leak_notes)

    @property
    def _state(self) -> Path:
        return self.private_cache if self.private_cache else self.home.state

    def _memo(self, name: Any) -> Memo | None:
        objects = self.objects
        if objects.model is not None or objects.reference is not None:  # these can change without any file changing
            return None
        tokenizer = [objects.tokenizer_context, objects.tokenizer_name, objects.tokenizer_is_slow]
        if objects.tokenizer:
            tokenizer.append(objects.tokenizer.frozen.key)
        overrides = [repr(sorted(layer.items())) for layer in (self.params, self.given)]
        project = None if self.package_defaults else str(self.home.conf)
        modes = [project, astuple(self.made), self.is_strict]
        return Memo(self._state, [name, overrides, tokenizer, objects.call, modes])

    def _are_intact(self, outputs: list[dict[str, Any]]) -> bool:
        digests = Digests(self._state / "digests")
        files = [(Path(output["path"], name), md5) for output in outputs for name, md5 in output["files"].items()]
        are_cached = all(os.path.exists(output["record"]) for output in outputs)
        are_cached &= all(os.path.exists(one["evaluation"]["folder"]) for one in outputs if one["evaluation"])
        return are_cached and all(digests.matches(path, md5) for path, md5 in files)
