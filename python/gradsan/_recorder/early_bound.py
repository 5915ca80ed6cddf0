"""Custom Functions that are called through an `apply` bound before the recording, as in `swish = Swish.apply`.

No patch reaches such a variable, but PyTorch looks up `forward` at each call. What `apply` does after `forward` has
returned can only be seen at the next event.
"""

import functools
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from gradsan._recorder.functions import Forward
from gradsan._recorder.nodes import FunctionNode
from gradsan._recorder.patches import Function, Patches
from gradsan._recorder.sites import is_running

if TYPE_CHECKING:
    from gradsan._recorder.recording import Recording


class Returned:
    """A forward that has returned to an `apply` which may still be at work."""

    def __init__(self, forward: Forward, result: Any, caller: FrameType) -> None:
        self.forward, self.result = forward, result
        self.caller, self.instruction = caller, caller.f_lasti

    def is_over(self) -> bool:
        return (
            torch.is_grad_enabled() or self.caller.f_lasti != self.instruction or not is_running(self.caller)
        )

    def outputs(self) -> tuple[Any, ...]:
        """`apply` hands out an input that the forward returned as a view of it."""
        results = self.result if isinstance(self.result, tuple) else (self.result,)
        views = {id(source()): view() for source, view in self.forward.late_views}
        return tuple(result if views.get(id(result)) is None else views[id(result)] for result in results)


class EarlyBound:
    def __init__(self, recording: "Recording") -> None:
        self._rec = recording

    def install(self, patches: Patches) -> None:
        classes = torch.autograd.Function.__subclasses__()
        for cls in classes:
            classes += [other for other in cls.__subclasses__() if other not in classes]
            own = vars(cls).get("forward")
            if (
                own is not None
                and not isinstance(own, classmethod)
                and not cls.__module__.startswith("torch.")
            ):
                patches.wrap(cls, "forward", functools.partial(self._forward, cls), static=True)

    def settle(self, force: bool = False) -> None:
        local = self._rec.local
        returned = local.returned
        if returned is not None and (force or returned.is_over()):
            local.returned = None
            self._rec.functions.end(returned.forward, returned.outputs())
            local.forward = returned.forward.outer

    def _forward(self, owner: type, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        rec, local = self._rec, self._rec.local
        ctx = args[0] if args and isinstance(args[0], FunctionNode) else None
        if not rec.watching() or torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return forward(*args, **kwargs)
        rec.observe(self.settle, True)
        cls = owner if ctx is None else ctx._forward_cls
        # Already seen through `apply`, or called by the forward of a subclass.
        if local.forward is not None and issubclass(local.forward.cls, cls):
            return forward(*args, **kwargs)
        opened = rec.observe(rec.functions.begin, cls, cls.apply, args[ctx is not None :], kwargs)
        if opened is None:
            return forward(*args, **kwargs)
        result = None
        try:
            result = forward(*args, **kwargs)
            return result
        finally:
            rec.observe(self.settle, True)
            opened.returned = True
            local.returned = Returned(opened, result, sys._getframe(2))
