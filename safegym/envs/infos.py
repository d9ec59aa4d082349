"""The infos that the envs report, in types that other libraries can read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from safegym.arrays import Flags


def outcome_info(least: Any, cost: Any, outside: Any, arrived: Any = None) -> dict[str, Any]:
    """The info of a step or a reset, from numbers or from columns of them.

    TorchRL asks each value for its dtype. A flag is an array with no axes, since a SyncVectorEnv would gather NumPy's
    own bools into an array of objects.
    """
    info = {"constraint": np.float64(least), "cost": np.float64(cost), "out_of_domain": np.asarray(outside > 0)}
    if arrived is not None:
        info["is_success"] = np.asarray(arrived > 0)
    return info


def masked_info(values: Mapping[str, Any], mask: Flags) -> dict[str, Any]:
    """Gymnasium's vector info: each key's values, zero in the rows that have none, and the mask under ``_key``."""
    info, missing = {}, (~mask).nonzero()[0]
    for key, column in values.items():
        info[key], info[f"_{key}"] = column.copy(), mask.copy()
        if len(missing):
            info[key][missing] = 0
    return info
