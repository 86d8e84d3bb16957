"""Read `init_method`, torch's URL for where the ranks meet."""

from dataclasses import replace
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from dist_world import WorldInfo

from .._errors import LaunchError

_FIX = "Pass 'tcp://HOST:PORT', 'file:///PATH' or 'env://', if need be with '?rank=R&world_size=N'."


class InitMethod(NamedTuple):
    """What the URL says. The rest comes from the launcher."""

    master: tuple[str, int] | None = None
    file: str | None = None
    rank: int | None = None
    world_size: int | None = None

    def applied_to(self, world: WorldInfo) -> WorldInfo:
        rank = world.rank if self.rank is None else self.rank
        size = world.world_size if self.world_size is None else self.world_size
        lacks_size = self.rank is not None and self.world_size is None and world.launcher is None
        if lacks_size or (rank, size) != (world.rank, world.world_size):
            if world.world_size > 1:
                raise LaunchError(
                    f"init_method makes this rank {rank} of {size}, but the launcher made it rank "
                    f"{world.rank} of {world.world_size}. Leave rank and world_size out of the URL."
                )
            if self.rank is None or self.world_size is None:
                raise ValueError(f"No launcher gives this process its rank and size. {_FIX}")
            world = WorldInfo(
                rank, size, master_addr=world.master_addr, master_port=world.master_port
            )
        if self.master is None:
            return world
        return replace(world, master_addr=self.master[0], master_port=self.master[1])


def parse(url: object) -> InitMethod:
    if url is None:
        return InitMethod()
    if not isinstance(url, str):
        raise TypeError(f"init_method={url!r} is not text. {_FIX}")
    try:
        parts = urlsplit(url.strip())
        query = {key.strip().lower(): int(value) for key, value in parse_qsl(parts.query, True)}
        method = InitMethod(rank=query.pop("rank", None), world_size=query.pop("world_size", None))
        query.pop("use_libuv", None)  # which server of torch's serves the store changes no result
        has_path = parts.path not in ("", "/")
        if parts.scheme == "env" and not (query or has_path or parts.netloc):
            return method
        if parts.scheme == "tcp" and parts.hostname and parts.port and not (query or has_path):
            return method._replace(master=(parts.hostname, parts.port))
        if parts.scheme == "file" and has_path and not (query or parts.netloc):
            return method._replace(file=unquote(parts.path))
    except ValueError:
        pass
    raise ValueError(f"init_method={url!r} is not a place to meet. {_FIX}")
