"""The arrays of a stage's folder, whichever layout it has."""

from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from stages.messages import UserError
from stages.pipeline.records import MixtureFacts
from stages.util.segments import Segments
from stages.windows.chunkers import RULE, open_plan


def load_array(folder: Path | str, name: str) -> Any:
    """What `np.load(folder / "data" / f"{name}.npy", mmap_mode="r")` gives, also for a corpus that is cached by file.

    Such a corpus's `values` are read as they are indexed. Any other use of them reads them all.
    """
    data = Path(folder).absolute() / "data"
    if (data / f"{name}.npy").is_file():
        return np.load(data / f"{name}.npy", mmap_mode="r")
    if name in ("values", "offsets") and (segments := Segments.open(data)):
        return getattr(segments.documents(), name)
    if name == "plan" and (data / RULE).exists():
        return np.stack(astuple(open_plan(data)))
    if (Path(folder) / MixtureFacts.FILE).exists():
        raise UserError(f"{folder} is a mixture, which has no ids of its own. Open it as a ChunkDataset.")
    raise UserError(
        f"{folder} has no array named {name!r}. Pass a folder from stages.build, and a name such as values."
    )
