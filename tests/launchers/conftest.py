"""Real launchers for the tests in this folder. See tests/support/clusters.py."""

import pytest

import clusters


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    """A private network namespace, with ``run``, ``mpirun`` and ``hydra``."""
    with clusters.private_network(tmp_path_factory.mktemp("network")) as network:
        yield network


@pytest.fixture(scope="session")
def slurm(network, tmp_path_factory):
    """A SLURM cluster of two nodes inside that namespace, with ``srun`` and ``sbatch``."""
    with clusters.slurm_cluster(network, tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster
