"""What tests of lm-evaluation-harness's tasks share."""

from functools import cache

import pytest

OWN_TASK = {"dataset_path": "json", "output_type": "multiple_choice", "test_split": "test", "training_split": "train"}
OWN_TASK |= {"doc_to_text": "Q: {{context}}\nA:", "doc_to_choice": "choices", "doc_to_target": "label"}


@cache
def index_of_tasks(paths):
    from lm_eval.tasks._index import TaskIndex

    return TaskIndex.build(list(paths))


def reuse_index_of_tasks(patch):
    """The harness takes seconds to list its own tasks, so each folder is listed once."""
    manager = pytest.importorskip("lm_eval.tasks.manager", reason="needs the `tasks` extra")

    class Index(manager.TaskIndex):
        def build(self, paths):
            return {name: entry for path in paths for name, entry in index_of_tasks((path.absolute(),)).items()}

    patch.setattr(manager, "TaskIndex", Index)
