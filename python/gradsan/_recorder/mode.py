"""The dispatch mode through which every op passes, and its place on each thread's stack of modes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C = torch._C


class Mode(TorchDispatchMode):  # type: ignore[misc]
    """It is pushed without `with`, so that PyTorch's test for "inside a mode" stays false."""

    supports_higher_order_operators = True

    def __init__(self, dispatch: Callable[..., Any]) -> None:
        super().__init__()
        self.dispatch = dispatch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatch(func, args, kwargs or {})

    def enter(self) -> bool:
        """Goes under the program's own modes, to see the ops that they really run. False if it was there."""
        if not _C._len_torch_dispatch_stack():
            _C._push_on_torch_dispatch_stack(self)
            return True
        modes = _take_all()
        absent = self not in modes
        _put_back([self, *modes] if absent else modes)
        return absent

    def leave(self) -> bool:
        """False if it was not there."""
        modes = _take_all()
        _put_back([mode for mode in modes if mode is not self])
        return self in modes


def _take_all() -> list[Any]:
    modes = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    return modes[::-1]


def _put_back(modes: list[Any]) -> None:
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)
