"""Every benchmark that needs no GPU, as the table in docs/performance.md. Each also runs alone."""

import subprocess
import sys

from benchmarks.measure import CORPORA

if not CORPORA.is_dir():
    sys.exit("The benchmarks need the real corpora. Set LMSTAGES_DATA to their folder; docs/performance.md lists them.")
print("| Work | Peer | lmstages | The peer | Ratio | Aim | Note |\n|---|---|---|---|---|---|---|", flush=True)
for name in (
    "loaders",
    "tokenizing",
    "scoring",
    "tasks",
    "sensitivity",
    "commands",
    "checkpoints",
    "scale",
    "growing",
    "llama",
    "study",
    "faults",
):
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
subprocess.run([".venv-oldest/bin/python", "-m", "benchmarks.wanda"], check=True)
