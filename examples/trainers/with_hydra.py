"""Hydra with `spawn`: python examples/trainers/with_hydra.py lr=0.5"""

import logging
from pathlib import Path

import hydra
from omegaconf import OmegaConf

import dist_launch
import dist_world

log = logging.getLogger("train")


def train(config):
    log.info("rank %d trains with lr=%s", dist_world.get_rank(), config.lr)
    if dist_world.is_rank_zero():
        Path(config.output_dir, "result.txt").write_text(f"lr={config.lr}")


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    OmegaConf.resolve(config)  # here, where Hydra's state and the resolvers are
    dist_launch.spawn(train, (config,), nprocs=config.nprocs)


if __name__ == "__main__":
    main()
