"""Under `executor=ray`, each GPU has one process, which holds one model."""

import os
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from stages import UserError
from stages.util.ray_cluster import keeping_gpus, on_ray, private_environment
from tests.gpu.devices import SIMULATED_ONLY
from tests.projects import environment, perplexity_in, run_here
from tests.scoring.ggufs import write_llama

ray = pytest.importorskip("ray")
pytestmark = SIMULATED_ONLY


@pytest.fixture
def cluster(monkeypatch):
    """Takes a function that each worker runs first, and starts a Ray with two GPUs on loopback."""

    def start(setup=None):
        with private_environment() as private, monkeypatch.context() as patch:
            for name, value in (private | {"PYTHONPATH": environment()["PYTHONPATH"]}).items():
                patch.setenv(name, value)
            hook = {"worker_process_setup_hook": setup} if setup else None
            ray.init("local", num_cpus=2, num_gpus=2, include_dashboard=False, log_to_driver=False, runtime_env=hook)

    yield start
    ray.shutdown()


def test_a_sweep_loads_each_model_once_on_each_gpu(cluster, tmp_path, monkeypatch, capsys):
    log = tmp_path / "loads"

    def record_loads():
        from stages.models.checkpoint import Checkpoint
        from stages.scoring import logits_session

        def load(self, job, own=Checkpoint.load):
            import torch

            with log.open("a") as file:
                gpu, held = os.environ["CUDA_VISIBLE_DEVICES"], torch.cuda.memory_allocated()
                print(gpu, os.getpid(), Path(self.name).name, held, file=file)
            return own(self, job)

        def score(self, windows, own=logits_session.LogitsSession.score):
            deadline = time.monotonic() + 60  # the first GPU would finish before the second had started
            while len({line[0] for line in log.read_text().splitlines()}) < 2 and time.monotonic() < deadline:
                time.sleep(0.1)
            return own(self, windows)

        Checkpoint.load, logits_session.LogitsSession.score, logits_session.MAX_PART_TOKENS = load, score, 64

    write_llama("other", seed=1)
    words = ["llama", "other", "dataset.path=corpus", "seqlen=16,32"]
    cluster(record_loads)
    run_here("evaluate", *words, "executor=ray")
    on_ray_folders = capsys.readouterr().out.split("\n")[:-1]
    loads = [line.split() for line in log.read_text().splitlines()]
    assert sorted(gpu for gpu, _ in {(gpu, process) for gpu, process, *_ in loads}) == ["0", "1"]
    assert set(Counter((gpu, model) for gpu, _, model, _ in loads).values()) == {1}
    assert {held for *_, held in loads} == {"0"}
    monkeypatch.setenv("LMSTAGES_HOME", str(tmp_path / "local"))
    run_here("evaluate", *words, "device=cpu")
    both = [[perplexity_in(Path(one)) for one in side] for side in (on_ray_folders, capsys.readouterr().out.split())]
    np.testing.assert_allclose(*both, rtol=1e-4)


def test_parts_outlive_a_worker_wait_for_no_busy_gpu_and_give_the_gpus_back(cluster, tmp_path):
    def work(task):
        if task == "refused":
            raise UserError("refused")
        if task == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return task

    cluster()
    colleague = ray.remote(num_gpus=1)(type("Colleague", (), {"start": lambda _: None})).remote()
    ray.get(colleague.start.remote())
    with keeping_gpus():
        with pytest.raises(UserError, match="refused"):
            list(on_ray(work, ["refused", 0], None, gpu=True))
        assert list(on_ray(work, list(range(8)), None, gpu=True)) == list(range(8))
    assert (tmp_path / "died").exists()
    for _ in range(300):
        if ray.available_resources().get("GPU") == 1:
            return
        time.sleep(0.1)
    pytest.fail("The GPU is still held.")
