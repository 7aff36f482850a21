"""Finds the schedulers that drive an optimizer."""

import gc
from collections.abc import Collection
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


def driving(optimizers: Collection[Any]) -> list[Any]:
    """The outermost schedulers of these optimizers, in the optimizers' order.

    A scheduler knows its optimizer, but not the reverse, so only the garbage collector can tell.
    """
    if not optimizers:
        return []
    # Before Python 3.13, an object may hold its attributes through its `__dict__`.
    holders = gc.get_referrers(*optimizers)
    dicts = [each for each in holders if type(each) is dict and "optimizer" in each]
    holders += gc.get_referrers(*dicts) if dicts else []
    found = {id(h): h for h in holders if issubclass(type(h), LRScheduler | ReduceLROnPlateau)}
    inner = {id(member) for each in found.values() for member in getattr(each, "_schedulers", ())}
    outer = [each for key, each in found.items() if key not in inner]
    return [each for optimizer in optimizers for each in outer if each.optimizer is optimizer]
