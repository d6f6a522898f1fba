import filecmp
import subprocess
import sys
import time

import numpy as np
import pytest

from stages import build
from stages.util.ray_cluster import private_environment
from tests.projects import command, contents, environment, finish, folder_of, prose, shell, start, write_shards

psutil = pytest.importorskip("psutil")
pytest.importorskip("ray")
pytestmark = pytest.mark.usefixtures("project")


TWO_NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
nodes = [cluster.add_node(num_cpus=1, object_store_memory=2 * 10**8, include_dashboard=False) for _ in range(2)]
print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def cluster():
    """Two real nodes on loopback, with one CPU each: the address, and the process id of each node's raylet."""
    with private_environment() as private:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment(**private), "text": True}
        with subprocess.Popen([sys.executable, "-c", TWO_NODES], **options) as process:
            address, *nodes = next(line for line in process.stdout if line.startswith("127.0.0.1:")).split()
            yield address, list(map(int, nodes))
            process.communicate()


def busy_workers(node):
    """Ray names a worker's process after the task that it is running."""
    found = []
    for process in psutil.Process(node).children(recursive=True):
        try:
            found += [process] if " ".join(process.cmdline()).startswith("ray::run") else []
        except psutil.Error:
            continue
    return found


def locally(tmp_path, stage, settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMSTAGES_HOME", str(tmp_path / "local"))
        return build(stage, **settings, role="eval")


def test_two_nodes_give_a_local_run_s_results_though_workers_die(project, settings, cluster, tmp_path):
    address, nodes = cluster
    for stage, repeats in (("tokenize", 60), ("evaluate", 1)):
        (project / "corpus/test.txt").write_text(" ".join([prose(100_000)] * repeats))
        build("detokenize" if stage == "tokenize" else "chunk", **settings, role="eval")
        process = start(sys.executable, "-m", f"stages.{stage}", "role=eval", "executor=ray", RAY_ADDRESS=address)
        spared = list(nodes)
        while spared and process.poll() is None:
            for node in spared:
                if workers := busy_workers(node):
                    workers[0].kill()
                    spared.remove(node)
            time.sleep(0.02)
        assert len(spared) < 2
        done = finish(process)
        folder, local = folder_of(done), locally(tmp_path, stage, settings)
        assert done.stdout == f"{folder}\n"
        if stage == "tokenize":
            assert filecmp.cmp(folder / "data/values.npy", local / "data/values.npy", shallow=False)
        else:
            np.testing.assert_allclose(np.load(folder / "nll.npy"), np.load(local / "nll.npy"), atol=1e-5)


def test_two_nodes_read_and_tokenize_a_corpus_of_many_files(cluster, tmp_path):
    write_shards("shards", range(17), padding=1_000_000)
    words = ["dataset.path=shards", "model=model", "role=train"]
    done = shell(sys.executable, "-m", "stages.chunk", *words, "executor=ray", RAY_ADDRESS=cluster[0])
    assert "Reading: 17 of 17 segments" in done.stderr
    assert contents(folder_of(done)) == contents(folder_of(command("chunk", *words, LMSTAGES_HOME=tmp_path / "local")))


def test_with_no_address_a_local_ray_starts(settings, tmp_path):
    done = command("tokenize", "role=eval", "executor=ray")
    assert contents(folder_of(done)) == contents(locally(tmp_path, "tokenize", settings))


def test_a_new_ray_s_plain_http_stays_on_loopback(monkeypatch):
    from requests.utils import get_environ_proxies

    with private_environment() as private:
        for name, value in private.items():
            monkeypatch.setenv(name, value)
        assert get_environ_proxies("http://metadata.example/")["http"].startswith("http://127.0.0.1:")
