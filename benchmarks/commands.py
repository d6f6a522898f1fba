"""Commands that find everything cached, beside `python -c "import torch"`."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measure import CORPORA, command, interleaved, row
from stages.cli.init import init


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        init(Path(folder))
        Path(folder, "params.yaml").write_text("dataset: ptb_new\neval_dataset: wikitext2\nlimit: 1\n")
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        run = partial(command, cwd=Path(folder), PATH=path, LMSTAGES_HOME=folder, LMSTAGES_DATA=CORPORA)
        commands = (["python", "-m", "stages.sample"], ["dvc", "repro"], ["python", "-c", "import torch"])
        for words in commands:
            run(words)
        stage, repro, torch = interleaved(*(partial(run, words) for words in commands), rounds=5)
    row("A repeated stage command", '`python -c "import torch"`', stage, torch, 2)
    row("`dvc repro` with nothing to do", "the same", repro, torch, 1)


if __name__ == "__main__":
    main()
