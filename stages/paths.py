"""Where the package's own files are."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# The default project: conf/, dvc.yaml and params.yaml. A wheel has it inside the package, and a checkout beside it.
TEMPLATE = PACKAGE / "project" if (PACKAGE / "project").is_dir() else PACKAGE.parent
