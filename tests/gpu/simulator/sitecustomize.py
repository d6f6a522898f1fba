"""With this folder on PYTHONPATH, every Python process gets the simulated GPU as soon as it has imported torch.

That reaches workers, the commands of `dvc repro` and Ray's workers. A torch that was built for a GPU is left alone.
"""

import sys
from importlib.machinery import PathFinder


class AfterTorch:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch" or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        run_module = spec.loader.exec_module

        def run_and_simulate(torch):
            run_module(torch)
            if not (torch.version.cuda or torch.version.hip or torch.backends.mps.is_built()):
                import simulated_gpu

                simulated_gpu.install()

        spec.loader.exec_module = run_and_simulate
        return spec


sys.meta_path.insert(0, AfterTorch)
