"""The Python reference text that ships with the interpreter: a corpus that needs no download."""

from importlib.util import find_spec

from stages.messages import UserError

# Most topics are also sections of longer ones. These two stand alone, so their text is not in the train split.
TEST_TOPICS = ("debugger", "formatstrings")


def path() -> str:
    module = find_spec("pydoc_data.topics") if find_spec("pydoc_data") else None
    if module is None or module.origin is None:
        raise UserError("This Python was installed without pydoc_data, the text of dataset=pydocs. Choose another.")
    return module.origin


def rows(split: str) -> list[str]:
    from pydoc_data.topics import topics

    chosen = (topics[name] for name in sorted(topics) if (name in TEST_TOPICS) == (split == "test"))
    return list(dict.fromkeys(chosen))
