"""A request for a stage, and its outputs. A repeated request is answered from a memo, without the slow imports."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stages.config.overrides import Overrides
from stages.messages import warn
from stages.result import kept
from stages.result.result import Result
from stages.run.graph import Objects
from stages.run.memo import Memo, forget_all
from stages.store.digests import Digests
from stages.store.dvc_cache import Store
from stages.store.home import Home
from stages.util.files import TemporaryFolder, folder_until_exit
from stages.util.worker import Process, prepare_worker

if TYPE_CHECKING:
    from stages.run.build import Build


@dataclass(frozen=True)
class Output:
    """A finished step. Apart from `result`, the fields are plain data that a memo can hold."""

    step: str
    path: str
    files: dict[str, str]  # the MD5 of each
    record: str  # the path of its entry in the run-cache
    counts: dict[str, Any]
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
    package_defaults: bool = False  # ignore the project's conf/
    private_cache: Path | None = None  # a folder that is used in place of the home's cache
    quiet: tuple[str, ...] = ()  # steps that run without a message
    is_strict: bool = False  # refuse a given key that would be ignored
    warns: bool = True  # if not, the caller shows the outputs' warnings itself
    wants_files: bool = True  # if not, the stage is only made sure of, and nothing is pulled or returned
    into: Path | None = None  # a folder that is made to hold the output's files too
    # Compute the stage again even if it is cached. Unless this is "step", an evaluation's models run again too.
    force: bool | Literal["step"] = False
    ahead_of: str | None = None  # a later stage that will be made too, and whose refusals come first
    holds_result: bool = False  # the caller takes only the result of an evaluation, and not its folder
    forced: set[str] = field(default_factory=set)  # the keys that were computed again already, as in a sweep
    needed_references: set[str] | None = None  # shared by a sweep, which tries only one model for each

    def make(self, stage: str) -> list[Output]:
        """Make a stage such as `chunk`, or a step such as `chunk@train`, and whatever it lacks upstream.

        The train branch's output comes last. An output that is not cached, such as the scores of a model in memory,
        lasts until Python exits or, with `holds_result`, for as long as its result.
        """
        temporary = TemporaryFolder() if self.holds_result else None

        def make_outputs(build: "Build") -> list[dict[str, Any]]:
            def lasting(folder: str) -> str:
                if not build.is_temporary(Path(folder)):
                    return folder
                copy = temporary.path if temporary else tempfile.mkdtemp(dir=folder_until_exit().path)
                return str(shutil.copytree(folder, copy, dirs_exist_ok=True))

            forced = self.forced if self.force else None
            steps = build.make(stage, forced, with_models=self.force != "step", ahead_of=self.ahead_of)
            if self.into:
                build.check_out(steps[-1], self.into)
            outputs = [build.output(step) for step in steps if self.wants_files]
            for output in outputs:
                output["path"] = lasting(output["path"])
                if output["evaluation"]:
                    output["evaluation"]["folder"] = lasting(output["evaluation"]["folder"])
            return outputs

        if self.force is True:
            forget_all(self._state)
        self._start_the_first_worker(stage)
        name = ["make", stage, self.wants_files, self.ahead_of]
        outputs = [Output(**fields) for fields in self.ask(name, make_outputs, self._are_intact)]
        outputs = [self.finish(output, temporary) for output in outputs]
        for message in dict.fromkeys(message for output in outputs for message in output.warnings if self.warns):
            warn(message)
        return outputs

    def ask(self, name: Any, question: Callable[["Build"], Any], holds: Callable[[Any], bool] | None = None) -> Any:
        """The JSON answer to `question`, from the memo of that `name` if there is one and `holds` accepts it."""
        memo = self._memo(name)
        answer = memo.read() if memo and not self.force else None
        if answer is not None and (holds is None or holds(answer)):
            return answer
        build = self.build()
        with build.running():
            answer = question(build)
        if memo and not self.into and not build.runner.ran_in_caller:
            memo.write(answer, build.pins.validity)
        return answer

    def build(self) -> "Build":
        from stages.run.build import Build  # this imports Hydra and every stage

        return Build(
            self.home,
            self.params,
            self.given,
            self.objects,
            package_defaults=self.package_defaults,
            store=Store.private(self.private_cache) if self.private_cache else None,
            quiet=self.quiet,
            is_strict=self.is_strict,
            needed_references=self.needed_references,
        )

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
            if output.step == "evaluate" and not output.evaluation["is_cached"]:  # its own folder is temporary
                output = replace(output, path=str(result.folder))
        leaks = result.notes[len(result.own_notes) :]
        return replace(output, result=result, warnings=output.warnings + leaks)

    @property
    def _state(self) -> Path:
        return self.private_cache if self.private_cache else self.home.state

    def _start_the_first_worker(self, stage: str) -> None:
        """A new home has no tokenizer yet. Start the worker that loads one now, while this process imports Hydra."""
        needs_tokenizer = self.objects.tokenizer is None and not stage.startswith(("download", "detokenize"))
        if needs_tokenizer and not (self._state / "results").exists():
            prepare_worker(Process.WITHOUT_TORCH, _import_for_any_tokenizer)

    def _memo(self, name: Any) -> Memo | None:
        objects = self.objects
        if objects.model is not None or objects.reference is not None:  # these can change without any file changing
            return None
        tokenizer = [objects.tokenizer_context, objects.tokenizer_name, objects.tokenizer_is_slow]
        if objects.tokenizer:
            tokenizer.append(objects.tokenizer.frozen.key)
        overrides = [repr(sorted(layer.items())) for layer in (self.params, self.given)]
        project = None if self.package_defaults else str(self.home.conf)
        return Memo(self._state, [name, overrides, tokenizer, objects.call, project, self.is_strict])

    def _are_intact(self, outputs: list[dict[str, Any]]) -> bool:
        digests = Digests(self._state / "digests")
        files = [(Path(output["path"], name), md5) for output in outputs for name, md5 in output["files"].items()]
        are_cached = all(os.path.exists(output["record"]) for output in outputs)
        are_cached &= all(os.path.exists(one["evaluation"]["folder"]) for one in outputs if one["evaluation"])
        return are_cached and all(digests.matches(path, md5) for path, md5 in files)


def _import_for_any_tokenizer() -> None:
    import_module("stages.pipeline.tokenizer")
    import_module("huggingface_hub.file_download")
