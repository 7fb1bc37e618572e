"""The `allhands` backend of `torch.distributed`.

    torch.distributed.init_process_group("allhands")

PyTorch 2.14 and later find it by its entry point. Under 2.11 to 2.13, import this module first.
"""

from typing import Any

import torch
import torch.distributed as dist

from ._group import DEVICES, NAME, Group

__all__ = ["register"]

if torch.__version__ < (2, 11):
    raise ImportError(f"allhands needs PyTorch 2.11 or later, and this is {torch.__version__}")


def _create(group: Any, _options: object) -> Any:
    joined = Group.join(group.store, group.group_rank, group.group_size, group.timeout, group.global_ranks_in_group)
    if torch.__version__ < (2, 14):
        from ._process_group import ProcessGroup

        return ProcessGroup(joined)
    from ._backend import Backend

    return Backend(joined)


def register() -> None:
    """Makes the name `allhands` known to `torch.distributed`. Importing this module does that too."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=list(DEVICES))


register()
