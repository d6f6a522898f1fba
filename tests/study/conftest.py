from tests.models.conftest import first_files, work  # noqa: F401 (a small Llama, a text and an empty home)
