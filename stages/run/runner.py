"""Runs a step, and whatever it lacks upstream, under the cache keys that `dvc repro` uses."""

import shutil
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stages.config.schema import Config, bytes_in
from stages.messages import LoadError, UserError, say, say_if_verbose
from stages.models.model import Model
from stages.pipeline.records import Runtime
from stages.planning.graph import required_files
from stages.planning.stage import Input, Step
from stages.store import locks
from stages.store.dvc_cache import Listing, Store, files_under, hash_of, run_key
from stages.store.outputs import StoredOutput, check_out, open_output, write_manifest
from stages.store.remote import Remote
from stages.store.segment_cache import SegmentCache
from stages.util.executor import Executor
from stages.util.files import json_bytes, md5_of, write_atomically
from stages.util.libraries import library_version
from stages.util.worker import Process, is_clean, process_for, run_in

ALL_FILES = ("",)


@dataclass
class Runner:
    stores: list[Store]  # searched in order; new results go to the last
    temporary: Store  # for the results of steps that cannot be cached
    remote: Remote | None
    config: Config  # only its ways of running are read
    quiet: Collection[str] = ()  # steps that run without a message

    def __post_init__(self) -> None:
        self._results: dict[Step, StoredOutput] = {}
        self.ran_in_caller: set[Step] = set()  # steps whose model or tokenizer only the caller's process could load

    def is_cacheable(self, step: Step) -> bool:
        steps = step.upstream()
        have_keys = all(external.key is not None for one in steps for external in one.externals.values())
        return have_keys and self.ran_in_caller.isdisjoint(steps)

    def settings_file(self, step: Step) -> dict[str, Any]:
        """All of the step's cache key that is not a file listed in dvc.yaml."""
        if step.skip_reason:
            return {"skipped": step.skip_reason}
        content = asdict(step.settings) | {name: external.key for name, external in step.externals.items()}
        unlisted = [self._key_of(source) for source in step.inputs if not source.listed]
        if unlisted:
            content["unlisted_inputs"] = unlisted
        return content | {"code": step.code}

    def key(self, step: Step) -> str:
        return run_key(step.declaration.command, self._dependencies(step), step.declaration.output)

    def result(self, step: Step, paths: tuple[str, ...] = ALL_FILES) -> StoredOutput:
        """The step's result, computed on a cache miss. The files under `paths` are there; others may be in a remote."""
        result = self._results.get(step)
        if result is None or not self._has_files(result, paths):
            result = self.find(step, paths)
        if result is None:
            result = self.compute(step)
        self._results[step] = result
        return result

    def folder(self, step: Step, paths: tuple[str, ...] = ALL_FILES) -> Path:
        """A folder with the result's files under `paths`, and no others."""
        result = self.result(step, paths)
        return check_out(result, self.stores[-1], _select(result.listing, paths))

    def open_input(self, source: Input) -> Any:
        return source.open(self.folder(source.step, source.paths))

    def compute(self, step: Step, *, force: bool = False) -> StoredOutput:
        """Run the step. Without `force`, a result that another process stores meanwhile is taken instead."""
        inputs = None if step.skip_reason else self._open_inputs(step)
        process = self._process_for(step, inputs)
        try:
            return self._compute(step, inputs, process, force)
        except (LoadError, ImportError):
            if process is Process.CALLER or is_clean():
                raise
        # The caller may have registered the model's class. Its process may be patched too, so nothing is cached.
        self.ran_in_caller.add(step)
        return self._compute(step, inputs, Process.CALLER, force)

    def replace(self, step: Step) -> None:
        """Compute the step again, and forget its other cached outputs."""
        newest = self.compute(step, force=True)
        for record in newest.store.records(self.key(step)):
            if record.path != newest.record.path:
                record.path.unlink(missing_ok=True)

    def call(self, model: Model, function: Callable[..., Any], *arguments: Any) -> None:
        """Call `function(*arguments, runtime)` in the process that would run the model."""
        arguments = (
            *arguments,
            self._runtime(None, SegmentCache([], "", "", self.temporary.state, self.temporary.digests), ""),
        )
        process = Process.CALLER if self.config.executor == "ray" else process_for(model)
        try:
            run_in(process, function, *arguments)
        except (LoadError, ImportError):
            if process is Process.CALLER or is_clean():
                raise
            function(*arguments)

    def _process_for(self, step: Step, inputs: Any) -> Process:
        """The process that runs the step. On Ray that is the caller's, since Ray's own workers load the model."""
        if inputs is None or (self.config.executor == "ray" and "model" in step.externals):
            return Process.CALLER
        return process_for(*vars(inputs).values())

    def _compute(self, step: Step, inputs: Any, process: Process, force: bool) -> StoredOutput:
        store = self.stores[-1] if self.is_cacheable(step) else self.temporary
        key = self.key(step)
        with locks.locked(store, key, f"Waiting for another process that is making {step.name}"):
            if not force and (result := self.find(step, ALL_FILES)):
                return result
            is_repeated = force and bool(store.records(key))  # it then takes no segment from the cache
            if store not in (self.stores[0], self.temporary):
                say(f"The cache {self.stores[0].root} is read-only, so {step.name} is kept in {store.state}")
            work = store.state / "work" / key
            shutil.rmtree(work / "out", ignore_errors=True)  # a killed run's; its checkpoints stay beside it
            try:
                earlier = [] if is_repeated or store is self.temporary else self.stores
                listing = self._run(step, inputs, process, work, self._segment_cache(step, earlier, store, work))
                store.add(work / "out", listing)
                with locks.clean_lock(store):
                    store.add(work / "out", listing)  # `clean` may just have removed a file shared with an old result
                    declared = step.declaration
                    record = store.record_run(declared.command, self._dependencies(step), declared.output, listing)
                shutil.rmtree(work)
            finally:
                shutil.rmtree(work / "out", ignore_errors=True)
        for md5 in listing.values():  # removing the work folder changed the stamps of the files linked from it
            store.digests.remember(store.path(md5), md5)
        result = open_output(store, record)
        assert result
        self._results[step] = result
        return result

    def _run(self, step: Step, inputs: Any, process: Process, work: Path, segments: SegmentCache) -> Listing:
        out = work / "out"
        out.mkdir(parents=True)
        if step.skip_reason:
            counts = {"skipped": step.skip_reason}
            for name in required_files(step.declaration):
                write_atomically(out / name, json_bytes({}))
        else:
            if step in self.ran_in_caller:
                say(f"A clean process could not load what {step.name} needs. Trying in this one, without the cache.")
            elif step.name not in self.quiet:
                say_if_verbose(f"Running {step.name}")
            runtime = self._runtime(work / "parts", segments, step.title)
            try:
                counts = run_in(process, step.stage.run, step.settings, inputs, out, runtime)
            finally:
                self._check_files_are_unchanged(step, work)
        manifest = {
            "stage": step.stage.name,
            "settings": self.settings_file(step),
            "counts": counts,
            "inputs": self._dependencies(step),
            "versions": {name: library_version(name) for name in step.stage.libraries},
        }
        return write_manifest(out, segments.digests, manifest)

    def _segment_cache(self, step: Step, earlier: list[Store], store: Store, work: Path) -> SegmentCache:
        pull = self.remote.pull if self.remote else None
        return SegmentCache(earlier, step.declaration.command, step.code, work / "segments", store.digests, pull)

    def _runtime(self, checkpoints: Path | None, segments: SegmentCache, title: str) -> Runtime:
        config, files = self.config, segments.digests
        executor = Executor(config.executor, config.workers, checkpoints)
        how = (config.device, config.batch_size, bytes_in(config.max_memory), config.gpu_layers, config.cpu_moe)
        hashing = (files.link, partial(files.of, finished=True), files.remember)
        return Runtime(executor, *how, *hashing, self.stores[-1].unpacked, segments, title)

    def _check_files_are_unchanged(self, step: Step, work: Path) -> None:
        """Fail if an input file changed during the run, and delete the checkpoints, which may hold either content."""
        for external in step.externals.values():
            for path, digest in external.files.items():
                if not self.stores[-1].digests.matches(path, digest, external.algorithm):
                    shutil.rmtree(work, ignore_errors=True)
                    raise UserError(
                        f"{path} changed while {step.name} was reading it. Nothing was stored; run it again."
                    )

    def _open_inputs(self, step: Step) -> Any:
        values = {name: external.value for name, external in step.externals.items()}
        for source in step.inputs:
            if source.repeated:
                values.setdefault(source.name, []).append(self.open_input(source))
            else:
                values[source.name] = self.open_input(source)
        return step.stage.inputs(**values)

    def _dependencies(self, step: Step) -> dict[str, str]:
        """The hash of each of the step's `deps`, as DVC takes it."""
        hashes = {step.declaration.settings_file: md5_of(json_bytes(self.settings_file(step)))}
        for source in step.inputs:
            if source.listed:
                hashes |= self._hashes_of(source)
        return hashes

    def _key_of(self, source: Input) -> Any:
        """An input that cannot be made yet is keyed by the settings of all the steps that will make it."""
        if source.step.is_awaiting:
            return list(map(self.settings_file, source.step.upstream()))
        return self._hashes_of(source)

    def _hashes_of(self, source: Input) -> dict[str, str]:
        """The hashes of an input's paths. Only the listing is needed, so a pull fetches no data for this."""
        listing, output = self.result(source.step, paths=()).listing, source.step.declaration.output
        return {f"{output}/{path}".rstrip("/"): hash_of(listing, path) for path in source.paths}

    def find(self, step: Step, paths: tuple[str, ...]) -> StoredOutput | None:
        """The step's cached result, if there is one with the files under `paths`."""
        if not self.is_cacheable(step):
            return None
        key = self.key(step)
        for store in self.stores:
            if result := self._find_in(store, key, paths):
                return result
        if self.remote:
            self.remote.pull_result(key)
            if (result := self._find_in(self.remote.store, key, paths)) and step.name not in self.quiet:
                say(f"Pulled {step.name} from the {self.remote.name} remote")
            return result
        return None

    def _find_in(self, store: Store, key: str, paths: tuple[str, ...]) -> StoredOutput | None:
        for record in store.records(key):
            with locks.clean_lock(store):
                record.touch()
            result = open_output(store, record)
            if result and self._has_files(result, paths):
                return result
        return None

    def _has_files(self, result: StoredOutput, paths: tuple[str, ...]) -> bool:
        hashes = list(_select(result.listing, paths).values())
        if self.remote and result.store is self.remote.store:
            self.remote.pull(hashes)
        return result.store.has_all(hashes)


def _select(listing: Listing, paths: tuple[str, ...]) -> Listing:
    return {name: md5 for path in paths for name, md5 in files_under(listing, path).items()}
