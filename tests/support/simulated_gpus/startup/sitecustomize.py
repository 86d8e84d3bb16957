"""With this folder on PYTHONPATH, every process that imports torch gets the simulated GPUs."""

import importlib.machinery
import sys
from pathlib import Path


class _TorchWithGpus(importlib.machinery.SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        sys.path.append(str(Path(__file__).parents[2]))
        import simulated_gpus

        simulated_gpus.native()  # before torch asks, once and for all, whether it has CUDA
        super().exec_module(module)
        from simulated_gpus import cuda, nccl

        cuda.install()
        nccl.install()


sys.meta_path.insert(0, _TorchWithGpus)
