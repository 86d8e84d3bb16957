"""The private modules in which pickles of 0.2 look for public functions and classes."""

import sys

from . import lowlevel, operations
from ._api import gather, objects, samples
from ._ops import running

for _home, _old_names in {
    lowlevel: ["_eager", "_ops.dtypes", "_ops.weights", "_values.tree"],
    operations: ["_ops.bulk", "_ops.move", "_ops.rooted", "_protocol.signature"],
    running: ["_ops.eager", "_protocol.together"],
}.items():
    sys.modules.update({f"{__package__}.{name}": _home for name in _old_names})

vars(gather)["all_gather_samples"] = samples.all_gather_samples
vars(objects)["all_gather_samples_object"] = samples.all_gather_samples_object
