"""Leaves, their `.grad`, optimizers and their steps."""

import sys
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradsan._recorder.patches import Function, Patches
from gradsan._recorder.sites import is_running
from gradsan._recorder.tensors import Ref, Tensor, physical, storage_of
from gradsan._recorder.writer import quote

if TYPE_CHECKING:
    from gradsan._recorder.recording import Recording


class Optimizer:
    def __init__(self, site: int) -> None:
        self.id = 0
        self.site = site
        self.params: set[int] = set()  # those that the trace has


class Training:
    def __init__(self, recording: "Recording") -> None:
        self._rec = recording
        self._tensors = recording.tensors
        self._optimizers: dict[int, Optimizer] = {}
        self._count = 0
        self._steps: list[
            tuple[Optimizer, FrameType, bool]
        ] = []  # open ones: with their frames, and if written
        self._scaled = False

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.optim.Optimizer, "add_param_group", self._add_group)
        patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._after_step).remove)
        patches.wrap(torch.amp.GradScaler, "scale", self._scale)
        patches.wrap_property(Tensor, "grad", None, self._set_grad)
        patches.wrap_property(Tensor, "requires_grad", None, self._require_grad)
        patches.wrap(Tensor, "requires_grad_", self._require_grad)

    def declare_leaf(self, tensor: Any, site: int, replaces: Any = None) -> None:
        ref, text = self._tensors.describe(tensor)
        if replaces is not None or not ref.declared:
            ref.declared = ref.storage.leaf = True
            old = self._tensors.ref(physical(replaces)).id if replaces is not None else 0
            self._rec.out.put(f'{{"e":"parameter","site":{site},"t":{text},"replaces":{old}}}')

    def leaf_in_use(self, leaf: Any) -> Ref:
        """A graph has reached this leaf."""
        ref = self._tensors.ref(physical(leaf))
        ref.storage.leaf = True
        if leaf._backward_hooks:
            self._rec.hooks.watch_earlier(leaf)
        if not ref.named:
            self._rec.modules.name_variable(leaf, ref)
        return ref

    def gradients_of(self, leaves: Iterable[Ref]) -> str:
        return ",".join([f"[{ref.id},{self._storage_id(ref().grad)}]" for ref in leaves])  # type: ignore[union-attr]

    def zeroed(self, grad: Any) -> None:
        """A sparse gradient has no storage by which its `zero_` could be recognised."""
        for ref in list(self._tensors.refs.values()):
            leaf = ref() if ref.storage.leaf else None
            if leaf is not None and leaf.is_leaf and leaf.grad is grad:
                self._note_grad(leaf, None)

    def forget_failed_steps(self) -> None:
        """PyTorch calls no hook after a step that raises."""
        while self._steps and not is_running(self._steps[-1][1]) and self._rec.runs.current is None:
            self._close_step()

    def _storage_id(self, grad: Any) -> int:
        if grad is None:
            return 0
        raw = storage_of(grad)
        # A gradient with no storage of its own stands for one itself.
        return self._tensors.storage(grad if raw is None else raw).id

    def _add_group(self, add: Function, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = add(optimizer, *args, **kwargs)
        if self._rec.active:
            self._rec.observe(self._declare, optimizer)
        elif not self._rec.over:
            self._entry(optimizer)  # its line is known only now
        return result

    def _entry(self, optimizer: Any) -> Optimizer:
        key = id(optimizer)
        if key not in self._optimizers:
            self._optimizers[key] = Optimizer(self._rec.sites.here())
            weakref.finalize(optimizer, self._optimizers.pop, key).atexit = False
        return self._optimizers[key]

    def _declare(self, optimizer: Any, site: int = 0) -> list[Ref]:
        """Writes the parameters that the trace does not have yet. Returns those that require grad."""
        entry = self._entry(optimizer)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        refs = [self._tensors.ref(param) for param in params]
        new = [param for param, ref in zip(params, refs) if ref.id not in entry.params]
        if new or not entry.id:
            if not entry.id:
                entry.id = self._count = self._count + 1
            entry.params.update(ref.id for ref in refs)
            self._rec.out.put(
                f'{{"e":"optimizer","id":{entry.id},"type":{quote(type(optimizer).__name__)},'
                f'"site":{site or self._rec.sites.here()},"params":[{self._tensors.describe_all(new)}]}}'
            )
        return [ref for param, ref in zip(params, refs) if param.requires_grad and param.is_leaf]

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._rec.observe(self._open_step, optimizer, sys._getframe(1))

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._steps and self._steps[-1][1] is sys._getframe(1):
            self._rec.observe(self._close_step)

    def _open_step(self, optimizer: Any, frame: FrameType) -> None:
        rec = self._rec
        self.forget_failed_steps()
        entry = self._entry(optimizer)
        # A subclass calls the step of its parent, and after a skip the first step belongs to a pass not recorded.
        written = not any(other is entry for other, _, _ in self._steps)
        written = written and (rec.passes.recorded > 0 or not rec.options.skip)
        if written:
            grads = self.gradients_of(self._declare(optimizer, entry.site))
            if rec.probes is not None:
                rec.probes.step()
            rec.out.put(f'{{"e":"step","optimizer":{entry.id},"site":{rec.sites.here()},"grads":[{grads}]}}')
        self._steps.append((entry, frame, written))
        rec.local.quiet += 1

    def _close_step(self) -> None:
        entry, _, written = self._steps.pop()
        self._rec.local.quiet = max(self._rec.local.quiet - 1, 0)
        if written:
            self._rec.out.put(f'{{"e":"step_end","optimizer":{entry.id}}}')
            self._rec.flush()

    def _scale(self, scale: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._scaled and scaler.is_enabled():
            self._rec.observe(self._note_scaler)
        return scale(scaler, *args, **kwargs)

    def _note_scaler(self) -> None:
        self._scaled = True
        self._rec.out.event("scaler", site=self._rec.sites.here())

    def _set_grad(self, put: Function, tensor: Any, grad: Any) -> None:
        put(tensor, grad)
        self._rec.observe(self._note_grad, tensor, grad)

    def _note_grad(self, tensor: Any, grad: Any) -> None:
        leaf, storage = (
            self._tensors.ref(physical(tensor)).id,
            self._storage_id(physical(grad) if grad is not None else None),
        )
        self._rec.out.put(
            f'{{"e":"set_grad","site":{self._rec.sites.here()},"tensors":[{leaf}],"storage":{storage}}}'
        )

    def _require_grad(self, require: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self._rec.observe(lambda: None)  # the last op's result must be read before this changes it
        result = require(tensor, *args, **kwargs)
        self._rec.observe(self._note_leaf, tensor)
        return result

    def _note_leaf(self, tensor: Any) -> None:
        if tensor is physical(tensor) and tensor.requires_grad and tensor.is_leaf:
            self.declare_leaf(tensor, self._rec.sites.here())
