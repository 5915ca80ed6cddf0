"""Finite differences of a forward that the engine cannot replay: an opaque Function or an unknown op."""

import contextlib
import math
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradsan._probes import domains
from gradsan._probes.fork import Probe, ProbeFailed, take_snapshot
from gradsan._probes.tensors import dtype_name, number, physical, require_cpu, unobserved

_DIRECTIONS = 3
_SMALL_INPUT = 32
# Relative to the input's size. The large float64 steps serve a forward that rounds to float32 inside.
_STEPS = {
    torch.float64: (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7),
    torch.float32: (1e-1, 1e-2, 1e-3, 1e-4),
}
_HALF_STEPS = (0.5, 0.125, 0.03125)
# After this much CPU time, a probe finishes the inputs that it has not begun along one direction each.
_THOROUGH_SECONDS = 10.0


def _map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(item, change) for item in value)
    if type(value) is dict:
        return {key: _map_tensors(item, change) for key, item in value.items()}
    return value


def _tensors_in(value: Any) -> list[Any]:
    found: list[Any] = []
    _map_tensors(tuple(value) if isinstance(value, tuple) else value, found.append)
    return found


def _copy(tensor: Any) -> Any:
    tensor = physical(tensor)
    return tensor.clone() if tensor.device.type == "cpu" else tensor.new_empty(0)


class Call:
    """One call of a forward, with all that is needed to repeat it."""

    def __init__(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._forward = forward
        with unobserved():
            self._arguments = _map_tensors((tuple(args), dict(kwargs)), _copy)
            self._torch_random = torch.get_rng_state()
        self.inputs = _tensors_in(self._arguments)
        self.outputs: list[Any] = []
        self._python_random = random.getstate()
        self._numpy_random = (
            sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None
        )
        self.is_random_op = False
        self.cpu_time = -time.process_time()

    def finish(self, outputs: Any) -> None:
        self.cpu_time += time.process_time()
        with unobserved():
            is_op = not isinstance(getattr(self._forward, "__self__", None), type)
            self.is_random_op = is_op and not torch.get_rng_state().equal(self._torch_random)
            self.outputs = [_copy(output) for output in _tensors_in(outputs)]

    def repeat(self, inputs: Sequence[Any]) -> list[Any]:
        """Only for probes: it resets the random generators."""
        torch.set_rng_state(self._torch_random)
        random.setstate(self._python_random)
        if self._numpy_random is not None:
            sys.modules["numpy.random"].set_state(self._numpy_random)
        supply = iter(inputs)
        args, kwargs = _map_tensors(self._arguments, lambda _: next(supply).clone())
        for argument in args:
            # torch.library's Functions carry the dispatcher's state, which still names the recorder's mode.
            if isinstance(getattr(argument, "keyset", None), torch._C.DispatchKeySet):
                argument.keyset = argument.keyset.remove(torch._C.DispatchKey.Python)
        return _tensors_in(self._forward(*args, **kwargs))


def probe_function(
    call: Call, incoming: Sequence[Any], outgoing: Sequence[Any], seed: int, suspend: Callable[[], None]
) -> list[dict[str, Any]]:
    """The fields of each `function_probe` event. Raises ProbeFailed."""
    require_cpu(call.inputs + call.outputs)
    fork = take_snapshot()
    if isinstance(fork, Probe):
        try:
            suspend()
            with unobserved():
                fork.answer(_measure(call, incoming, outgoing, seed))
        except ProbeFailed as failure:
            fork.give_up(str(failure))
        except BaseException as error:
            message = str(error).partition("\n")[0][:200]
            fork.give_up(f"in a probe, the forward raised {type(error).__name__}: {message}")
    with contextlib.closing(fork):
        measurements: list[dict[str, Any]] = fork.ask(None, min(60 + 200 * call.cpu_time, 600))
    return measurements


def _measure(call: Call, incoming: Sequence[Any], outgoing: Sequence[Any], seed: int) -> list[dict[str, Any]]:
    objective = _Objective(call, incoming)
    generator = torch.Generator().manual_seed(seed)
    deadline = time.process_time() + _THOROUGH_SECONDS
    results = []
    for index, (tensor, gradient) in enumerate(zip(call.inputs, outgoing)):
        if gradient is None or not tensor.is_floating_point() or tensor.numel() == 0:
            continue
        if physical(gradient).shape != tensor.shape:
            raise ProbeFailed("its gradient is batched by `vmap`")
        claimed = physical(gradient).to_dense().double().flatten()
        if call.is_random_op and not number(claimed.abs().max()):
            raise ProbeFailed("a random draw passes no gradient by design; `rsample()` does")
        for measurement in _Input(objective, index, claimed, generator).measurements():
            results.append(measurement)
            if time.process_time() > deadline:
                break
    # Again at the end, since a forward with state of its own may have drifted meanwhile.
    control = max(objective.control, objective.distance_from_recorded(objective.inputs))
    shared = {"magnitude": objective.magnitude, "control": control, "dtype": objective.precision()}
    return [result | shared for result in results]


class _Objective:
    """Σ incoming · output, in the widest dtype for which the forward gives the recorded outputs."""

    def __init__(self, call: Call, incoming: Sequence[Any]) -> None:
        self._call = call
        self._weights = {
            position: physical(gradient).to_dense().double()
            for position, (gradient, output) in enumerate(zip(incoming, call.outputs))
            if gradient is not None and output.is_floating_point()
        }
        if any(tensor.is_complex() for tensor in call.inputs + call.outputs):
            raise ProbeFailed("probes do not take complex tensors")
        if not self._weights or any(w.shape != call.outputs[p].shape for p, w in self._weights.items()):
            raise ProbeFailed("its incoming gradient is missing, or batched by `vmap`")
        self.inputs, self.control = self._choose_inputs()
        self._dtype = torch.float64
        self._fits_float32 = True
        self.magnitude = math.sqrt(sum(number(term.square().sum()) for term in self._terms(self.inputs)))

    def __call__(self, index: int, changed: Any) -> float:
        inputs = [*self.inputs[:index], changed, *self.inputs[index + 1 :]]
        return sum(number(term.sum()) for term in self._terms(inputs))

    def precision(self) -> str:
        """The dtype that the forward returned, or float32 where it only widened one."""
        return dtype_name(
            torch.float32 if self._dtype == torch.float64 and self._fits_float32 else self._dtype
        )

    def distance_from_recorded(self, inputs: Sequence[Any]) -> float:
        outputs = self._call.repeat(inputs)
        distance = 0.0
        for position in self._weights:
            recorded, again = self._call.outputs[position].double(), outputs[position].double()
            if again.shape != recorded.shape or not again.isfinite().equal(recorded.isfinite()):
                return math.inf
            error, size = (number(t.nan_to_num(0, 0, 0).norm()) for t in (again - recorded, recorded))
            distance = max(distance, error / size if size else error)
        return distance

    def _choose_inputs(self) -> tuple[list[Any], float]:
        recorded = self._call.inputs
        rounding = max(
            torch.finfo(t.dtype).eps for t in recorded + self._call.outputs if t.is_floating_point()
        )
        # A forward that reads a raw pointer takes any dtype and returns nonsense, so compare as well.
        for dtype in (torch.float64, torch.float32):
            inputs = [
                t.to(torch.promote_types(t.dtype, dtype)) if t.is_floating_point() else t for t in recorded
            ]
            with contextlib.suppress(Exception):
                if (distance := self.distance_from_recorded(inputs)) <= 100 * rounding:
                    return inputs, distance
        return recorded, self.distance_from_recorded(recorded)

    def _terms(self, inputs: Sequence[Any]) -> Iterator[Any]:
        outputs = self._call.repeat(inputs)
        for position, weight in self._weights.items():
            output = outputs[position]
            self._dtype = max(self._dtype, output.dtype, key=lambda dtype: torch.finfo(dtype).eps)
            self._fits_float32 = self._fits_float32 and output.float().double().equal(output.double())
            # A masked output may be infinite where nothing flows.
            yield torch.where(weight == 0, 0.0, weight * output.double())


@dataclass
class _Input:
    """Finite differences by one input, beside the gradient that the backward claimed for it."""

    objective: _Objective
    index: int
    claimed: Any
    generator: Any

    def __post_init__(self) -> None:
        self._tensor = self.objective.inputs[self.index]
        finite = self._tensor.double().nan_to_num(0, 0, 0)
        scale = number(finite.square().mean().sqrt()) or 1.0
        self._steps = [scale * step for step in _STEPS.get(self._tensor.dtype, _HALF_STEPS)]
        noise = torch.randn(finite.shape, dtype=torch.float64, generator=self.generator)
        self._projections = domains.projections(self._tensor.double(), noise, self._effect)

    def _effect(self, direction: Any) -> float:
        pair = self._pair(direction, self._steps[1])
        return abs(pair[0] - pair[1]) if pair else math.nan

    def _allowed(self, direction: Any) -> Any:
        for project in self._projections:
            direction = project(direction.reshape(self._tensor.shape)).flatten()
        return direction

    def measurements(self) -> Iterator[dict[str, Any]]:
        size = self._tensor.numel()
        directions = []
        for _ in range(_DIRECTIONS if size > 1 else 0):
            directions.append(torch.randn(size, dtype=torch.float64, generator=self.generator))
            yield self._along(directions[-1], -1)
        for element in range(size) if size <= _SMALL_INPUT else self._telling_elements(directions[0]):
            direction = torch.zeros(size, dtype=torch.float64)
            direction[element] = 1.0
            yield self._along(direction, element)

    def _along(self, direction: Any, element: int) -> dict[str, Any]:
        direction = self._allowed(direction)
        steps: list[float] = []
        values: list[float] = []
        for step in self._steps:
            if pair := self._pair(direction, step):
                steps += [step, -step]
                values += pair
        claimed = number(self.claimed @ direction)
        return {"input": self.index, "element": element, "claimed": claimed, "steps": steps, "values": values}

    def _pair(self, direction: Any, step: float) -> list[float] | None:
        """The objective a step to either side, or None where that leaves the forward's domain."""
        change = step * direction.reshape(self._tensor.shape)
        try:
            pair = [self.objective(self.index, self._moved(sign * change)) for sign in (1, -1)]
        except Exception:
            return None
        return pair if all(map(math.isfinite, pair)) else None

    def _moved(self, change: Any) -> Any:
        return self._tensor.clone().copy_(self._tensor.double() + change)  # keeps the memory format

    def _telling_elements(self, direction: Any) -> list[int]:
        """The largest claimed element, and the one that halving the disagreement leads to."""
        begin, end = 0, len(direction)
        error = self._disagreement(direction, begin, end)
        while end - begin > 1:
            middle = (begin + end) // 2
            left = self._disagreement(direction, begin, middle)
            begin, end, error = (
                (begin, middle, left) if abs(left) >= abs(error - left) else (middle, end, error - left)
            )
        return sorted({begin, int(number(self.claimed.abs().argmax()))})

    def _disagreement(self, direction: Any, begin: int, end: int) -> float:
        part = torch.zeros_like(direction)
        part[begin:end] = direction[begin:end]
        part = self._allowed(part)
        exact = self.objective.precision() == "float64"
        step = self._steps[-2 if exact else 1]
        pair = self._pair(part, step)
        return (pair[0] - pair[1]) / (2 * step) - number(self.claimed @ part) if pair else 0.0
