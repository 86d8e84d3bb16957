"""A Hydra application for test_with_hydra.py. It writes what its ranks saw to seen.json."""

import json
import os
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

import dist_launch

OmegaConf.register_new_resolver("double", lambda x: 2 * x)
OmegaConf.register_new_resolver("pid", os.getpid)


def outcome(function):
    try:
        return function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def look(config):
    # As if a module that the ranks import had registered it.
    OmegaConf.register_new_resolver("pid", os.getpid)
    return {key: outcome(lambda key=key: config[key]) for key in config} | {
        "HydraConfig": outcome(lambda: HydraConfig.get().runtime.output_dir),
        "cwd": os.getcwd(),
    }


@hydra.main(version_base="1.3")
def main(_):
    config = OmegaConf.create(
        {
            "lr": 0.1,
            "copy": "${lr}",
            "custom": "${double:${lr}}",
            "output_dir": "${hydra:runtime.output_dir}",
            "year": "${now:%Y}",
            "rank": "${oc.env:RANK,unset}",
            "run_id": "${pid:}",
        }
    )
    seen = {"unresolved": dist_launch.spawn(look, (config,), nprocs=2)}
    OmegaConf.resolve(config)
    seen["resolved"] = dist_launch.spawn(look, (config,), nprocs=2)
    Path("seen.json").write_text(json.dumps(seen))


main()
