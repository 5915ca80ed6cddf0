"""Writes the `op` events. This is the hot path: it runs for every op of the forward code."""

import weakref
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch

from gradsan._recorder import numerics, snapshots
from gradsan._recorder.plans import DETACH, HIGHER_ORDER, IGNORED, LIFT, SCALAR, Plan, make_plan, tensors_in
from gradsan._recorder.steps import AFTER, BEFORE, CHOICE, CHOICE_AFTER, Opaque, Step
from gradsan._recorder.tensors import COMPUTED, REQUIRES_GRAD, Ref, Tensor
from gradsan._recorder.writer import real

if TYPE_CHECKING:
    from gradsan._recorder.recording import Recording

_no_torch_function = torch._C.DisableTorchFunction
_aten = torch.ops.aten
_grad_enabled = torch.is_grad_enabled

LINES_PER_WRITE = 512
_NOT_OPS = (DETACH, SCALAR)


class Call:
    """One op, from just before it runs until its node is written."""

    __slots__ = (
        "arguments",
        "edges",
        "grad",
        "hooks",
        "id",
        "operands",
        "outputs",
        "plan",
        "site",
        "step",
        "texts",
        "tracked",
        "virtual_edges",
        "written",
    )
    id: int
    plan: Plan
    site: int
    grad: bool
    arguments: str
    operands: list[Ref]
    texts: list[str]  # of the operands
    written: list[Ref]
    outputs: list[Ref]
    tracked: bool  # autograd may record it
    step: Step | None  # if a check may need it
    hooks: Any  # the saved-tensor hooks that it ran under
    virtual_edges: list[Any]  # in the graph of a torch.func transform
    edges: list[Any]  # of an opaque op's operands


class Ops:
    def __init__(self, recording: "Recording") -> None:
        self._rec = recording
        self._tensors = recording.tensors
        self._put = recording.out.put
        self._plans: dict[Any, Any] = {}
        self._defs = 0
        self._last_viewed: list[str] = []
        # By thread, the last op: autograd makes its node only after the dispatcher has returned.
        self.waiting: dict[int, Call] = {}

    def settle(self) -> None:
        if self.waiting:
            call = self.waiting.pop(get_ident(), None)
            if call is not None:
                self._rec.nodes.settle(call)
                self._last_viewed = call.texts[:1] if call.plan.view else []
        if self._rec.cuts.waiting is not None:
            self._rec.cuts.settle()

    def is_saving(self, tensor: Any, site: int) -> bool:
        """Whether a detach of `tensor` here is autograd's, which is saving a result of the last op."""
        call = self.waiting.get(get_ident())
        if call is None or call.site != site:
            return False
        return any([ref() is tensor for ref in call.outputs + call.written])

    def last_view(self) -> list[str]:
        """What the last op took a view of: the target of a refused `x[0].add_(1)`."""
        return self._last_viewed

    def maybe_leaf(self, tensor: Any, site: int) -> None:
        """For a result that is written as no op, and that may yet be made to require grad."""
        call = Call()
        call.plan, call.site, call.step, call.tracked = self._plan(_aten.clone.default), site, None, False
        call.outputs, call.written, call.virtual_edges = [self._tensors.ref(tensor)], [], []
        self.waiting[get_ident()] = call

    def write_alias(self, text: str, result: Any) -> None:
        """A detach of a constant cuts nothing, and is written as the view op that it is."""
        plan = self._plan(_aten.detach.default)
        self._declare(plan)
        mode = "" if _grad_enabled() else ',"no_grad":true'
        self._put(
            f'{{"e":"op","id":{self._rec.next_moment()},"def":{plan.id},"site":{self._rec.sites.here()},'
            f'"in":[{text}],"args":[{{"t":0}}],"out":[{self._tensors.describe(result)[1]}]{mode}}}'
        )

    def _plan(self, func: Any) -> Any:
        if func not in self._plans:
            self._plans[func] = make_plan(func, self._rec.options.ops)
        return self._plans[func]

    def _declare(self, plan: Plan) -> None:
        if not plan.id:
            plan.declare(self._rec.out, self._defs + 1)
            self._defs += 1

    def dispatch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rec = self._rec
        plan = self._plans.get(func) or self._plan(func)
        if plan.kind == IGNORED:
            return plan.run(*args, **kwargs)
        if plan.kind == HIGHER_ORDER:
            rec.observe(self._skip_higher_order, func)
            return rec.silently(func, *args, **kwargs)
        local = rec.local
        with _no_torch_function():
            if local.silent or not rec.active or (local.quiet and self._is_idle(plan, args, kwargs)):
                result = plan.run(*args, **kwargs)
            elif local.turn.acquire(False) or (self._may_matter(plan, args) and rec.wait_for_turn()):
                local.silent = True
                try:
                    result = self._record(plan, args, kwargs)
                finally:
                    local.silent = False
                    local.turn.release()
            else:
                result = plan.run(*args, **kwargs)
            if plan.written_lists:
                for tensor in plan.written(plan.written_lists, args, kwargs):
                    torch.autograd.graph.increment_version(tensor)
        return result

    def _skip_higher_order(self, func: Any) -> None:
        self._rec.out.gap(
            str(func), "the functions of a higher-order op run out of sight", self._rec.sites.here()
        )

    def _is_idle(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """In a step or a pass, an op under no_grad matters only if it writes to something that the trace knows."""
        if _grad_enabled() or self._rec.local.forward is not None or self._tensors.transform:
            return False
        if not plan.writes:
            return plan.training is None
        known = self._tensors.known_storage
        return not any(
            [known(tensor) or tensor.is_sparse for tensor in plan.written(plan.writes, args, kwargs)]
        )

    @staticmethod
    def _may_matter(plan: Plan, args: tuple[Any, ...]) -> bool:
        """A thread that only prepares data need not wait for the turn."""
        return bool(plan.writes) or any(tensor.requires_grad for tensor in tensors_in(args))

    def _record(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rec = self._rec
        if plan.kind in _NOT_OPS or (
            rec.cuts.waiting and plan.name == "_to_copy" and rec.cuts.is_copy(args[0])
        ):
            result = plan.run(*args, **kwargs)
            try:
                return self._as_other_event(plan, args[0], result)
            except BaseException as error:
                rec.fail(error)
                return result
        call = None
        try:
            call = self._before(plan, args, kwargs)
        except BaseException as error:
            rec.fail(error)
        try:
            result = plan.run(*args, **kwargs)
        except Exception as error:
            if call is not None:
                try:
                    rec.errors.of_op(error, call)
                except BaseException as fault:
                    rec.fail(fault)
            raise
        if call is not None:
            try:
                self._after(call, result)
            except BaseException as error:
                rec.fail(error)
        return result

    def _as_other_event(self, plan: Plan, operand: Any, result: Any) -> Any:
        if plan.kind == SCALAR:
            self.settle()
            return self._rec.escapes.note("item", operand, result)
        if plan.kind == DETACH:
            self._rec.cuts.detached_by_library(operand, result)
        else:
            self._rec.cuts.copied(result)
        return result

    def _before(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        rec, tensors = self._rec, self._tensors
        self.settle()
        if plan.training is not None and plan.argument(plan.params.index("training"), args, kwargs):
            plan = plan.training
        if not plan.id:
            self._declare(plan)
        call = Call()
        call.plan, call.site = plan, rec.sites.here()
        grad = call.grad = rec.transforms.grad_enabled() if tensors.transform else _grad_enabled()
        operands: list[Any] = []
        call.arguments = plan.encode(args, kwargs, operands)
        refs, texts = call.operands, call.texts = [], []
        flags = 0
        from_cut = False
        for tensor in operands:
            ref = tensors.refs.get(id(tensor)) or tensors.ref(tensor)
            refs.append(ref)
            texts.append(tensors.text(tensor, ref))
            flags |= ref.flags
            if ref.trail is not None or ref.storage.trail is not None:
                from_cut = True
            if ref.step is None and ref.flags == COMPUTED and grad and ref.storage.id:
                rec.functions.adopt(tensor, ref)
            if ref.storage.alias is not None:
                rec.aliases.compare_one(ref.storage, rec.sites.here)
        call.id = rec.next_moment()
        call.written = (
            [tensors.ref(t) for t in plan.written(plan.writes, args, kwargs)] if plan.writes else []
        )
        call.tracked = grad and bool(flags & REQUIRES_GRAD) and not plan.like
        from_cut = from_cut and not plan.like
        call.step = None
        if call.tracked or rec.local.forward is not None or call.written or (from_cut and grad):
            call.step = self._keep_operands(call, from_cut and grad, plan.is_opaque(args, kwargs))
            if call.step is not None and call.step.opaque is not None and call.tracked:
                call.edges = [rec.nodes.edge_of(tensor, ref) for tensor, ref in zip(operands, refs)]
                if rec.probes is not None and rec.checks.keeping:
                    call.step.opaque.call = rec.probes.capture(plan.run, args, kwargs)
        for ref in call.written:
            snapshots.before_write(ref.storage)
        return call

    def _keep_operands(self, call: Call, from_cut: bool, opaque: bool) -> Step | None:
        """The op's step, if it is relevant to a check."""
        rec, plan = self._rec, call.plan
        forward = rec.local.forward
        hit = [] if call.tracked else [step for ref in call.written if (step := unfinished_step(ref))]
        # An update of a parameter through `.data` is no part of any loss, and keeping it would copy the model.
        if from_cut and any(ref.storage.leaf for ref in call.written):
            from_cut = False
        if not (call.tracked or forward is not None or hit or from_cut):
            return None
        step = Step(call.site << 16 | plan.id, call.site)
        if opaque:
            step.opaque = Opaque(call.id, None)
        if from_cut:
            step.deps += [trail for ref in call.operands for trail in (ref.trail, ref.storage.trail) if trail]
        if rec.checks.keeping:
            for ref in call.operands:
                computed = ref.flags == COMPUTED if forward is None else ref.storage.id in forward.computed
                choice = plan.kink and ref.layout.floating
                if not computed or choice or opaque:
                    whole = not computed and any(ref is other for other in call.written)
                    step.keep(call.id, ref, CHOICE if choice else BEFORE, whole)
        for other in hit:
            other.deps.append(step)
        if forward is not None:
            forward.step.deps.append(step)
        elif not call.tracked:
            step.deps += [ref.step for ref in call.operands if ref.step is not None]
            rec.checks.expire_later(step)
        return step

    def _after(self, call: Call, result: Any) -> None:
        rec, tensors, plan = self._rec, self._tensors, call.plan
        local = rec.local
        for ref in call.written:
            tensors.place(ref(), ref)
            if ref.storage.alias is not None:
                ref.storage.alias.refresh()
            elif not ref.storage.id and plan.stem.endswith("zero"):
                rec.training.zeroed(ref())
        results = [result] if type(result) is Tensor else tensors_in(result)
        outputs = call.outputs = [tensors.ref(tensor) for tensor in results]
        described = ",".join([tensors.text(tensor, ref) for tensor, ref in zip(results, outputs)])
        extras = self._new_storages(call)
        if not call.grad:
            extras += ',"no_grad":true'
            if local.no_grad_site:
                self._put(f'{{"e":"no_grad","site":{local.no_grad_site}}}')
                local.no_grad_site = 0
        if local.module:
            extras += f',"module":{local.module}'
        if call.written:
            extras += self._about_write(call)
        if call.step is not None:
            extras += self._keep_results(call, call.step, results)
        self._put(
            f'{{"e":"op","id":{call.id},"def":{plan.id},"site":{call.site},"in":[{",".join(call.texts)}],'
            f'"args":[{call.arguments}],"out":[{described}]{extras}}}'
        )
        if local.forward is not None:
            local.forward.follow(call)
        elif call.grad:
            rec.cuts.follow(call)
        if plan.view and call.tracked and call.operands[0].leaf:
            for ref in outputs:
                ref.leaf = call.operands[0].leaf
        if plan.kind == LIFT:
            rec.aliases.lifted(outputs[0])
        if local.hooks is not None and local.hooks.region is not None:
            local.hooks.region.follow(call)
        # A write can be a finding by itself, which a kill or a crash must not take away.
        if len(rec.out.lines) > LINES_PER_WRITE or (call.written and not local.quiet and _is_suspect(call)):
            rec.lifetimes.report_deaths()
            rec.flush()
        if call.grad:
            call.hooks = local.hooks
            self.waiting[get_ident()] = call
            if tensors.transform:
                rec.transforms.note_op(call)

    def _new_storages(self, call: Call) -> str:
        shown = []
        for ref in call.operands:
            if ref.storage.size < 0:
                shown.append(ref.storage)
                ref.storage.size = ref.storage().nbytes()  # type: ignore[union-attr]
        for ref in call.outputs:
            storage = ref.storage
            if storage.size < 0:
                storage.made = call.id
            elif not call.written or not storage.id or storage.size == storage().nbytes():  # type: ignore[union-attr]
                continue
            shown.append(storage)
            storage.size = storage().nbytes()  # type: ignore[union-attr]
            self._tensors.bytes_made += storage.size
        return f',"new":[{",".join([f"[{s.id},{s.size}]" for s in shown])}]' if shown else ""

    def _about_write(self, call: Call) -> str:
        lib = self._rec.sites.in_library()
        return (f',"lib":{lib}' if lib else "") + (',"version_kept":true' if call.plan.version_kept else "")

    def _keep_results(self, call: Call, step: Step, results: list[Any]) -> str:
        """Returns the `norms` key, if they are taken."""
        checks, plan = self._rec.checks, call.plan
        if not checks.keeping:
            return ""
        inside = self._rec.local.forward is not None
        if step.opaque is not None:
            for ref in call.outputs or call.written:
                step.keep(call.id, ref, AFTER)
            if step.opaque.call is not None:
                step.opaque.call.finish(results)
        elif call.tracked or inside:
            for ref in call.outputs:
                if plan.stem == "relu" or (not ref.layout.floating and len(results) > 1):
                    step.keep(call.id, ref, CHOICE_AFTER)
        if call.written and not call.tracked and step.opaque is None:
            for ref in call.written:
                if unfinished_step(ref):
                    step.keep(call.id, ref, AFTER)
        if not (checks.expected and call.tracked) or plan.view:
            return ""
        norms = [numerics.norm(tensor) for tensor in results]
        return f',"norms":[{",".join(["null" if norm is None else real(norm) for norm in norms])}]'


def unfinished_step(ref: Ref) -> Step | None:
    """The step that computed this tensor's storage, if it lies in a graph that a pass may still run."""
    link: weakref.ref[Step] | None = ref.storage.step
    step = link and link()
    return step if step is not None and not step.done else None


def _is_suspect(call: Call) -> bool:
    """Whether it changes a layout, or writes to a storage that another tensor shows too."""
    return call.plan.stem in ("resize", "resize_as", "set") or len(call.written[0].storage.refs) > 1
