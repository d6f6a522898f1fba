"""The questions of a task or a group, as lm-evaluation-harness builds them. No prompt is restated here."""

import difflib
import glob
import json
import logging
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from stages.corpus.questions import Question
from stages.messages import UserError, progress

SEED, SHOTS_SEED = 0, 1234  # the harness's defaults
# How many questions each published split has. A local copy with another number is not canonical.
PUBLISHED_QUESTIONS = {"piqa": 1838, "arc_easy": 2376, "arc_challenge": 1172, "hellaswag": 10042}
PUBLISHED_QUESTIONS |= {"winogrande": 1267, "boolq": 3270, "openbookqa": 500, "mmlu": 14042}
_NOT_MULTIPLE_CHOICE = {
    "generate_until": "needs generation, and lmstages only scores given text",
    "loglikelihood": "scores one continuation and has no choices. For LAMBADA, use dataset=lambada_openai",
    "loglikelihood_rolling": "is a perplexity and has no choices. Use its text with protocol=lm_eval",
}


class Task(NamedTuple):
    questions: dict[str, list[Question]]  # for a group, those of each of its tasks
    shots: int  # the most that any of them has
    caveat: str | None  # why the questions may not be the published ones
    notes: list[str]  # on what the harness does that its numbers do not show


def build_task(name: str, shots: int | None, include_path: str | None, copies: list[Path]) -> Task:
    """`copies` are local files named TASK.SPLIT*.jsonl, which stand in for a task's data."""
    answered: list[bool] = []
    # `datasets` tells local files apart by their paths and times, so those get a cache of their own.
    with _as_the_harness_runs(name), tempfile.TemporaryDirectory(prefix="lmstages-") as cache:
        tasks, is_copy = _load(name, shots, include_path, copies, cache)
        questions = {task_name: list(_questions(task_name, task, answered)) for task_name, task in tasks.items()}
    blank = sum(question.blank_choice is not None for some in questions.values() for question in some)
    notes = [
        f"{count:,} of {len(answered):,} questions {what}, as in lm-evaluation-harness."
        for count, what in (
            (sum(answered), "stand among their own shots, with the answer"),
            (blank, "have a blank choice"),
        )
        if count
    ]
    count, published = sum(map(len, questions.values())), PUBLISHED_QUESTIONS.get(name)
    reason = f"it has {count:,} questions, not {published:,}" if published else "there is no way to check it"
    caveat = f"The local copy of {name} is not canonical: {reason}. Results may differ from published ones."
    shots = max(task.config.num_fewshot for task in tasks.values())
    return Task(questions, shots, caveat if is_copy and count != published else None, notes)


@contextmanager
def _as_the_harness_runs(name: str) -> Iterator[None]:
    """Seed the generators as the harness does, since some tasks shuffle their choices, and explain its errors."""
    random.seed(SEED)
    np.random.seed(SHOTS_SEED)
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each task runs code of its own, and so does the `datasets` library
        raise UserError(
            f"lm-evaluation-harness cannot build {name}: {type(error).__name__}: {str(error).strip()[:400]}\n"
            "To use a local copy of its data, put it at $LMSTAGES_DATA/tasks/TASK.SPLIT.jsonl."
        ) from error


def _load(
    name: str, shots: int | None, include_path: str | None, copies: list[Path], cache: str
) -> tuple[dict[str, Any], bool]:
    """The harness's tasks with their data, and whether any of the data is a local copy."""
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks import TaskManager

    manager, fetch, copied = TaskManager(include_path=include_path), ConfigurableTask.download, []
    if name not in manager.all_tasks:
        close = difflib.get_close_matches(name, manager.all_tasks, 1)
        advice = f"Did you mean {close[0]}?" if close else "For a task of your own, set dataset.include_path."
        raise UserError(f"lm-evaluation-harness has no task or group named {name!r}. {advice}")

    def download(task: Any, dataset_kwargs: dict[str, Any] | None = None, **options: Any) -> None:
        _check_and_set_shots(task, shots)
        if splits := _local_splits(task, copies, cache):
            task.dataset = splits
            copied.append(task)
        elif {"data_files", "data_dir"} & set(dataset_kwargs or ()) or Path(task.config.dataset_path or "-").exists():
            fetch(task, {**(dataset_kwargs or {}), "cache_dir": cache}, **options)
        else:
            fetch(task, dataset_kwargs, **options)

    with patch.object(ConfigurableTask, "download", download):
        tasks = manager.load([name])["tasks"]
    for task in tasks.values():  # a task with a class of its own may have its own `download` too
        _check_and_set_shots(task, shots)
        _check_is_a_mean(task)
    return tasks, bool(copied)


def _check_and_set_shots(task: Any, shots: int | None) -> None:
    name, own = task.config.task, task.config.num_fewshot
    if task.OUTPUT_TYPE != "multiple_choice":
        raise UserError(f"The task {name} {_NOT_MULTIPLE_CHOICE[task.OUTPUT_TYPE]}.")
    if task.config.doc_to_image or task.config.doc_to_audio:
        raise UserError(f"The task {name} has images or sound, and lmstages scores only text.")
    if shots and own == 0 and not hasattr(task, "has_our_shots"):
        raise UserError(f"The task {name} is defined with no shots, so dataset.shots={shots} cannot apply.")
    task.set_config("num_fewshot", (own or 0) if shots is None else shots)
    task.has_our_shots = True


def _check_is_a_mean(task: Any) -> None:
    from lm_eval.api.metrics import mean

    for metric, aggregate in task.aggregation().items():
        if metric in ("acc", "acc_norm") and aggregate is not mean:
            raise UserError(f"The task {task.config.task} has an aggregation of its own for {metric}, not the mean.")


class _Splits(dict[str, Any]):
    """A task's local splits. The harness opens the split of its shots even when it takes none."""

    config: Any

    def __missing__(self, split: str) -> Any:
        if self.config.num_fewshot or split == (self.config.test_split or self.config.validation_split):
            name = self.config.task
            raise UserError(f"The local copy of {name} lacks its {split} split. Add tasks/{name}.{split}.jsonl to it.")
        return next(iter(self.values()))


def _local_splits(task: Any, copies: list[Path], cache: str) -> _Splits:
    """The files are read as the harness reads a task's `data_files`."""
    from datasets import Dataset

    files: dict[str, list[str]] = {}
    for path in (path for path in copies if path.name.startswith(f"{task.config.task}.")):
        split = path.name.removeprefix(f"{task.config.task}.").partition(".")[0].partition("-")[0]
        files.setdefault(split, []).append(glob.escape(str(path)))
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            try:
                json.loads(line.strip() or "{}")
            except ValueError:
                raise UserError(f"{path}, line {number}: not valid JSON in UTF-8. Repair or remove it.") from None
    splits = _Splits({split: Dataset.from_json(paths, cache_dir=cache) for split, paths in files.items()})
    splits.config = task.config
    return splits


def _questions(name: str, task: Any, answered: list[bool]) -> Iterator[Question]:
    """`answered` gets an entry for each question: whether the question is one of its own shots."""
    task.set_fewshot_seed(SHOTS_SEED)
    shots, draw = list[Any](), task.sampler.sample if task.config.num_fewshot else None

    def watch_shots(*arguments: Any, **options: Any) -> Any:
        shots[:] = draw(*arguments, **options)  # type: ignore[misc]
        return list(shots)

    if draw:
        task.sampler.sample = watch_shots
    with progress(f"Building {name}", len(task.eval_docs), "question") as bar:
        for number, doc in enumerate(task.eval_docs, 1):
            context = task.fewshot_context(doc, task.config.num_fewshot, gen_prefix=task.doc_to_prefix(doc))
            requests = task.construct_requests(doc=doc, ctx=context, metadata=(name, number, 1))
            answered.append(doc in shots)
            try:
                yield _question(name, task, doc, [request.args for request in requests])
            except ValueError as cause:
                raise UserError(f"Question {number} of {name} cannot be scored: {cause}.") from None
            bar.update()


def _question(name: str, task: Any, doc: Any, requests: list[tuple[str, str]]) -> Question:
    choices = task.doc_to_choice(doc)
    pairs = requests[: len(choices)]  # any others are for a metric that is not derived here
    contexts, continuations = map(list, zip(*pairs, strict=True))
    is_right = [_is_right(name, task, doc, index, len(requests)) for index in range(len(pairs))]
    # Where the context varies, as in WinoGrande, every choice has the same continuation and so the same length.
    lengths = list(map(len, continuations if task.multiple_input else choices))
    return Question(contexts if len(set(contexts)) > 1 else contexts[:1], continuations, is_right, lengths)


def _is_right(name: str, task: Any, doc: Any, choice: int, requests: int) -> bool:
    """Ask the task's own scoring what a model would get that prefers this choice."""
    scores = task.process_results(doc, [(-1e-9 if index == choice else -1.0, False) for index in range(requests)])
    score = scores.get("acc", scores.get("acc_norm"))
    if not np.isscalar(score) or score not in (0, 1):
        raise UserError(f"The task {name} has a scoring of its own, and not the accuracy of the likeliest choice.")
    return bool(score)
