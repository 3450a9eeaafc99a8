"""A GPU that is not there: CPU tensors that say they are on `cuda:0`, and are held to its rules.

The numbers are real. A graph notes the kernels of its capture, which then have no effect, and a replay launches just
those. Faults are errors, as they are on a card. A failed capture leaves the mess that it does in torch 2.11.
"""

import contextlib
import gc
import threading
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from gpu_buffers.jit.recorder import written_arguments
from gpu_buffers.jit.trace import leaves, replace

aten = torch.ops.aten
CPU, CUDA, REAL = torch.device("cpu"), torch.device("cuda", 0), torch._C.TensorBase
WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount", "_linalg_check_errors"}
FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution"}


def on_gpu(x):
    while isinstance(x, Tensor) and torch._C._functorch.is_batchedtensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    with torch._C.DisableTorchFunction():
        return type(x) in (Tensor, torch.nn.Parameter) and not x.is_sparse and hasattr(x.untyped_storage(), "on_gpu")


def put_on_gpu(value):
    with torch._C.DisableTorchFunction():
        for x in leaves(Tensor, value):
            x.untyped_storage().on_gpu = True
    return value


def is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def accumulator(weights):
    with torch.enable_grad():
        return weights.view_as(weights).grad_fn.next_functions[0][0]


class Card(threading.local):
    """What is particular to a thread."""

    graph, stream, makes_on_gpu, lifts_to_gpu = None, "default", False, False


class PretendGpu:
    """`replays` counts launches of graphs, and `loose` the kernels outside them. `unfit` names what no graph takes."""

    def __init__(self):
        self.thread, self.generator, self.weights = Card(), torch.Generator(), WeakIdKeyDictionary()
        self.captures = self.failures = self.replays = self.loose = 0
        self.unfit, self.generator_is_stuck = set(), False

    def forbid_in_capture(self, what):
        if self.thread.graph:
            self.thread.graph.ruined = True
            raise RuntimeError(f"CUDA error: {what} is not permitted when the stream is capturing")

    def launch(self, func, args, kwargs):
        """With the card's own random numbers."""
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if self.generator_is_stuck and not self.thread.graph:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        if any(each.name == "generator" for each in func._schema.arguments):
            return func(*args, **{**kwargs, "generator": self.generator})
        outer = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        try:
            return func(*args, **kwargs)
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(outer)

    @contextlib.contextmanager
    def using(self, stream):
        before, self.thread.stream = self.thread.stream, getattr(stream, "name", stream)
        try:
            yield
        finally:
            self.thread.stream = before

    @contextlib.contextmanager
    def capturing(self, graph, pool=None, stream=None, capture_error_mode="global"):
        assert not gc.isenabled(), "a dead graph could be freed now"
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for weights in self.weights:  # the mark lasts only on a node that something keeps alive
                if weights.requires_grad:
                    accumulator(weights).metadata["is_old"] = True
        before, state = self.thread.stream, self.generator.get_state()
        self.thread.graph, self.thread.stream, self.generator_is_stuck = graph, stream.name, True
        try:
            yield
        finally:
            self.thread.graph = None
            self.generator.set_state(state)
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                for tensor, values in reversed(graph.overwritten):
                    tensor.data.copy_(values)
            if graph.ruined:
                self.failures += 1
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
            self.thread.stream, self.generator_is_stuck, self.captures = before, False, self.captures + 1


class Graph:
    def __init__(self, gpu):
        self.gpu, self.kernels, self.overwritten, self.ruined = gpu, [], [], False

    def replay(self):
        self.gpu.replays += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, places in self.kernels:
                for place, result in zip(places, leaves(Tensor, self.gpu.launch(func, args, kwargs)), strict=True):
                    if place.data_ptr() != result.data_ptr():
                        place.copy_(result)


class Kernels(TorchDispatchMode):
    """Below every other mode, where a backend would be."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), func._opname.rstrip("_")
        if name == "lift_fresh":
            return put_on_gpu(args[0]) if gpu.thread.lifts_to_gpu else args[0]
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        tensors = list(leaves(Tensor, (args, kwargs)))
        here, on_host = [x for x in tensors if on_gpu(x)], [x for x in tensors if not on_gpu(x)]
        result_here = bool(here)
        if (device := kwargs.get("device")) is not None and device.type != "meta":
            # torch's own code asks for the device that a tensor really has.
            result_here, kwargs["device"] = device.type == "cuda" or gpu.thread.makes_on_gpu, CPU
        kwargs.pop("pin_memory", None)
        if not (here or result_here):
            return func(*args, **kwargs)
        self.check(func, name, args, kwargs, on_host, result_here)
        if graph := gpu.thread.graph:
            args = replace(Tensor, lambda x: x if on_gpu(x) else x.clone(), args)  # a number goes into the kernel
            written = leaves(Tensor, written_arguments(func, args, kwargs))
            graph.overwritten += [(x, x.clone()) for x in written]
        result = gpu.launch(func, args, kwargs)
        if graph:
            graph.kernels.append((func, args, kwargs, list(leaves(Tensor, result))))
        gpu.loose += not graph and "empty" not in name
        return put_on_gpu(result) if result_here and name != "copy" else result

    def check(self, func, name, args, kwargs, on_host, result_here):
        forbid = self.gpu.forbid_in_capture
        indices = [x for x in args[1] if x is not None] if name in ("index", "index_put") else []
        masks = [x for x in indices if x.dtype == torch.bool]
        if name in ("copy", "_to_copy"):
            if on_host or not result_here:
                forbid("a copy between the host and the device")
        elif name.startswith("new_") or name.endswith("_like"):
            pass
        elif any(x.dim() and not (on_gpu(args[0]) and any(x is each for each in indices)) for x in on_host) or any(
            not on_gpu(x) for x in leaves(Tensor, written_arguments(func, args, kwargs))
        ):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found cuda:0 and cpu")
        elif name == "index_put" and len(indices) == len(masks) == 1 and not on_gpu(args[2]) and not any(args[3:]):
            if not on_gpu(masks[0]):  # otherwise torch makes it a masked_fill
                forbid("a copy of a mask from the host")
        elif on_host and name in ("index", "index_put", "where", "cat", "stack"):
            forbid(f"a copy from the host for {name}")
        elif masks or name in WAITS or name in self.gpu.unfit:
            forbid(f"waiting for the device in {name}")
        elif name in ("masked_fill", "index_fill") and on_gpu(args[-1]):
            forbid(f"reading the value in {name}")
        elif func in (aten.normal.Tensor_Tensor, aten.normal.float_Tensor):
            forbid("checking the deviation in normal")
        if name in PRODUCTS and not args[1].is_floating_point():
            raise RuntimeError(f"{name} is not implemented for integers on CUDA")


class Functions(TorchFunctionMode):
    """What torch settles before it dispatches."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            return func(*args, **kwargs)
        tensors = list(leaves(Tensor, (args, kwargs)))
        any_here = wanted = any(map(on_gpu, tensors))
        if name in ("to", "cpu", "cuda", "type_as") and tensors:
            return self.move(name, args[0], args[1:], kwargs)
        if kwargs.get("device") is not None:
            wanted = is_cuda(kwargs["device"])
        if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
            return self.move("to", args[0], (), {key: x for key, x in kwargs.items() if x is not None})
        if any_here and name == "numpy" and kwargs.get("force"):
            return self.move("cpu", args[0].detach(), (), {}).numpy()
        if any_here and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if any_here and name == "tolist":
            gpu.forbid_in_capture("tolist")
        if wanted and name in FROM_DATA:
            gpu.forbid_in_capture(f"the copy from the host in {name}")
            kwargs["device"] = CPU
            args = (*args[:-1], args[-1].copy() if hasattr(args[-1], "__array_interface__") else args[-1])
        if name in ("grad", "backward") and any_here:
            self.differentiate(list(leaves(Tensor, args[1])) if name == "grad" else list(gpu.weights))
        gpu.weights.update((x, None) for x in tensors if type(x) is torch.nn.Parameter and x not in gpu.weights)
        with self.making(wanted, lifts=wanted and name in FROM_DATA):
            result = func(*args, **kwargs)
        return put_on_gpu(result) if name == "__deepcopy__" and any_here else result

    @contextlib.contextmanager
    def making(self, here, lifts=False):
        thread = self.gpu.thread
        before, thread.makes_on_gpu, thread.lifts_to_gpu = (thread.makes_on_gpu, thread.lifts_to_gpu), here, lifts
        try:
            yield
        finally:
            thread.makes_on_gpu, thread.lifts_to_gpu = before

    def differentiate(self, weights):
        if self.gpu.thread.graph:
            with _disable_current_modes():
                nodes = [accumulator(each) for each in weights if each.is_leaf and each.requires_grad]
            if any("is_old" in node.metadata for node in nodes):
                self.gpu.forbid_in_capture("a gradient for an AccumulateGrad node of the default stream")

    def move(self, name, x, rest, kwargs):
        copy, device, dtype, form = kwargs.pop("copy", False), {"cpu": CPU, "cuda": CUDA}.get(name), None, None
        if rest and isinstance(rest[0], Tensor):
            device, dtype = rest[0].device, rest[0].dtype
        elif name == "to":
            device, dtype, _, form = torch._C._nn._parse_to(*rest, **kwargs)
        here = on_gpu(x) if device is None else is_cuda(device)
        with self.making(here):
            if here == on_gpu(x):
                return x.to(dtype or x.dtype, copy=copy, memory_format=form or torch.preserve_format)
            return aten._to_copy.default(x, dtype=dtype or x.dtype, device=CUDA if here else CPU)


@contextlib.contextmanager
def pretend_gpu():
    """Inside, torch finds one card."""
    gpu, run_thread, export = PretendGpu(), threading.Thread.run, torch.export.export

    def running(thread):
        with Functions(gpu), Kernels(gpu):
            run_thread(thread)

    def exporting(policy, example, **options):
        assert not any(map(on_gpu, (*policy.state_dict().values(), *example))), "an exported policy is a CPU's"
        with _disable_current_modes(), torch.overrides._pop_mode_temporarily(), mock.patch.multiple(torch.cuda, **real):
            return export(policy, example, **options)

    @contextlib.contextmanager
    def without_other_modes():
        with _disable_current_modes(), Kernels(gpu):
            yield

    def stream(name):
        return SimpleNamespace(name=name, wait_stream=lambda other: None)

    answers = {"is_available": True, "is_initialized": True, "current_device": 0, "device_count": 1}
    answers |= {"get_device_name": "Pretend GPU", "get_device_capability": (9, 0), "is_bf16_supported": True}
    answers |= {"mem_get_info": (2**36, 2**36), "memory_reserved": 0, "memory_allocated": 0, "max_memory_reserved": 0}
    answers |= {"set_device": None, "_lazy_init": None, "graph_pool_handle": (0, 1)}
    cuda = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()} | {
        "synchronize": lambda *_: gpu.forbid_in_capture("synchronize"),
        "is_current_stream_capturing": lambda: gpu.thread.graph is not None,
        "default_generators": (gpu.generator,),
        "get_rng_state": lambda *_: gpu.generator.get_state(),
        "set_rng_state": lambda state, *_: gpu.generator.set_state(state),
        "get_rng_state_all": lambda: [gpu.generator.get_state()],
        "set_rng_state_all": lambda states: gpu.generator.set_state(*states),
        "Stream": lambda: stream("side"),
        "current_stream": lambda *_: stream(gpu.thread.stream),
        "stream": gpu.using,
        "CUDAGraph": lambda: Graph(gpu),
        "graph": gpu.capturing,
    }
    real = {name: getattr(torch.cuda, name) for name in cuda}
    tensor = {
        "device": property(lambda x: CUDA if on_gpu(x) else REAL.device.__get__(x)),
        "is_cuda": property(on_gpu),
        "is_cpu": property(lambda x: REAL.is_cpu.__get__(x) and not on_gpu(x)),
    }
    torch._C._ensureCUDADeviceGuardSet()  # as for fake tensors: naming the device then needs no driver
    with contextlib.ExitStack() as stack:
        for patch in (
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.multiple(Tensor, **tensor),
            mock.patch.object(torch._C, "_cuda_endAllocateToPool", create=True),
            mock.patch.object(torch, "manual_seed", lambda seed: seed_both(gpu.generator, int(seed))),
            mock.patch.object(torch, "from_dlpack", Tensor.clone),
            mock.patch.object(torch.export, "export", exporting),
            mock.patch("gpu_buffers.jit.check._disable_current_modes", without_other_modes),
            mock.patch.object(threading.Thread, "run", running),
            Functions(gpu),
            Kernels(gpu),
        ):
            stack.enter_context(patch)
        yield gpu
    assert gpu.thread.stream == "default", "a failed capture's stream is still the current one"


def seed_both(generator, seed):
    generator.manual_seed(seed + 1)
    return torch.default_generator.manual_seed(seed)
