"""A stand-in for NVIDIA's driver library, which runs its calls on an OpenCL device.

It is as strict as the real one where a caller can go wrong unnoticed: a call needs the context, a handle must
be alive, a copy must stay inside an allocation, and a graph keeps the arguments that it was given.
"""

import ctypes
import inspect
import itertools
import threading
from functools import partial

import numpy as np
import pyopencl as cl

from trinn.backends.cuda import CudaDriver, library
from trinn.backends.gpu.sources import read_source
from trinn.backends.opencl.compiler import compile_text

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY = 1, 2, 100, 201, 400, 600
NAMES = {1: b"CUDA_ERROR_INVALID_VALUE", 2: b"CUDA_ERROR_OUT_OF_MEMORY", 700: b"CUDA_ERROR_ILLEGAL_ADDRESS"}
CONTEXT, HOST, DEVICE = 0xC0DE, 1, 2
WITHOUT_CONTEXT = ("cuInit", "cuDevice", "cuGetErrorName", "cuCtxPush")

SPACING = 1 << 36
"""Handles are multiples of this, so that an address tells its allocation."""

FIRST_HANDLE = 0x5A5 << 52
"""No other argument of a kernel starts with these bits."""


class KernelNodeParams(ctypes.Structure):
    _fields_ = (
        ("func", ctypes.c_uint64),
        ("sizes", ctypes.c_uint * 7),
        ("kernelParams", ctypes.c_uint64),
        ("extra", ctypes.c_uint64),
    )


class Side(ctypes.Structure):
    _fields_ = (
        ("origin", ctypes.c_size_t * 4),
        ("kind", ctypes.c_int),
        *[(name, ctypes.c_uint64) for name in ("host", "device", "array", "reserved", "pitch", "height")],
    )

    @property
    def address(self):
        return {HOST: self.host, DEVICE: self.device}[self.kind]


class Memcpy3D(ctypes.Structure):
    _fields_ = (("source", Side), ("target", Side), ("sizes", ctypes.c_size_t * 3))


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def word(address):
    return ctypes.c_uint64.from_address(address).value


def on_host(address, nbytes):
    return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), np.uint8)


class FakeCuda:
    """Each method whose name starts with "cu" is a function of the library. A command takes a queue."""

    def __init__(self, device):
        self.is_plugged_in = False
        self.failures = {}
        """A status for a function to return, by its name."""

        self.alive, self.edges = {}, {}
        self._context, self._programs, self._callbacks = cl.Context([device]), {}, {}
        self._handles, self._thread = itertools.count(FIRST_HANDLE, SPACING), threading.local()
        self._kernel_lock, self._parameter_sizes = threading.RLock(), {}

    def install(self):
        """Replace the library and NVIDIA's compiler, for good, since handles may be freed at any time.

        Without the prelude, a program is one that OpenCL has cached. Unlike PTX, it does not tell the sizes
        of its parameters.
        """
        write_launch = CudaDriver.write_launch

        def noting_sizes(driver, template, kernel, groups, threads, parameters):
            self._parameter_sizes[kernel] = [size for _, size in parameters]
            write_launch(driver, template, kernel, groups, threads, parameters)

        CudaDriver.write_launch = noting_sizes
        CudaDriver._compile = lambda driver, name, text: text.removeprefix(read_source("cuda")).encode()
        library._load = lambda: self
        library.address_of.cache_clear()

    def __getitem__(self, name):
        method = getattr(self, name)
        words = [ctypes.c_uint64] * len(inspect.signature(method).parameters)
        callback = ctypes.CFUNCTYPE(ctypes.c_int, *words)(partial(self._call, name, method))
        return self._callbacks.setdefault(name, callback)

    def _call(self, name, method, *arguments):
        if not (name.startswith(WITHOUT_CONTEXT) or getattr(self._thread, "depth", 0)):
            return INVALID_CONTEXT
        try:
            return self.failures.get(name) or method(*arguments) or 0
        except KeyError:
            return INVALID_HANDLE
        except (AssertionError, cl.Error):
            return INVALID_VALUE

    def _make(self, result, thing):
        self.alive[handle := next(self._handles)] = thing
        put(result, handle)

    def _destroy(self, handle):
        del self.alive[handle]

    cuMemFree_v2 = cuMemFreeHost = cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = _destroy
    cuStreamDestroy_v2 = cuEventDestroy_v2 = cuMemHostUnregister = _destroy

    def cuInit(self, flags):
        return 0 if self.is_plugged_in else NO_DEVICE

    def cuGetErrorName(self, status, result):
        put(result, NAMES.get(status), ctypes.c_char_p)

    def cuDeviceGetCount(self, result):
        put(result, 1, ctypes.c_int)

    def cuDeviceGet(self, result, ordinal):
        put(result, ordinal, ctypes.c_int)

    def cuDeviceGetName(self, result, room, device):
        name = self._context.devices[0].name.encode()[: room - 1] + b"\0"
        ctypes.memmove(result, name, len(name))

    def cuDevicePrimaryCtxRetain(self, result, device):
        put(result, CONTEXT)

    def cuCtxPushCurrent_v2(self, context):
        assert context == CONTEXT
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def cuCtxPopCurrent_v2(self, result):
        self._thread.depth -= 1

    def cuMemAlloc_v2(self, result, nbytes):
        self._make(result, cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes))

    def cuMemHostAlloc(self, result, nbytes, flags):
        memory = np.empty(nbytes, np.uint8)
        self.alive[memory.ctypes.data] = memory
        put(result, memory.ctypes.data)

    def cuMemHostRegister_v2(self, address, nbytes, flags):
        assert address not in self.alive
        self.alive[address] = on_host(address, nbytes)

    def cuMemHostGetDevicePointer_v2(self, result, address, flags):
        pinned = [
            (start, thing) for start, thing in list(self.alive.items()) if isinstance(thing, np.ndarray)
        ]
        assert any(start <= address < start + memory.nbytes for start, memory in pinned)
        put(result, address)

    def cuModuleLoadData(self, result, image):
        """Its "PTX" is the OpenCL C itself: see `install`."""
        if (text := ctypes.string_at(image).decode()) not in self._programs:
            self._programs[text] = compile_text(self._context, "", text)
        self._make(result, self._programs[text])

    def cuModuleGetFunction(self, result, module, name):
        self._make(result, cl.Kernel(self.alive[module], ctypes.string_at(name).decode()))

    def cuFuncGetAttribute(self, result, attribute, function):
        assert attribute == 0
        limit = cl.kernel_work_group_info.WORK_GROUP_SIZE
        put(result, self.alive[function].get_work_group_info(limit, self._context.devices[0]), ctypes.c_int)

    def cuStreamCreate(self, result, flags):
        timing = cl.command_queue_properties.PROFILING_ENABLE
        self._make(result, cl.CommandQueue(self._context, properties=timing))

    def cuStreamSynchronize(self, stream):
        self.alive[stream].finish()

    def cuStreamWaitEvent(self, stream, event, flags):
        cl.enqueue_marker(self.alive[stream], self.alive[event])

    def cuEventCreate(self, result, flags):
        self._make(result, [])

    def cuEventRecord(self, event, stream):
        self._record(event, self.alive[stream])

    def _record(self, event, queue):
        self.alive[event][:] = [cl.enqueue_marker(queue)]
        queue.flush()

    def cuEventQuery(self, event):
        return NOT_READY if self.alive[event][0].command_execution_status else 0

    def cuEventSynchronize(self, event):
        self.alive[event][0].wait()

    def cuEventElapsedTime(self, result, start, end):
        put(
            result, (self.alive[end][0].profile.end - self.alive[start][0].profile.end) * 1e-6, ctypes.c_float
        )

    def cuMemcpyHtoDAsync_v2(self, target, source, nbytes, stream):
        self._copy(DEVICE, target, HOST, source, nbytes, self.alive[stream])

    def cuMemcpyDtoHAsync_v2(self, target, source, nbytes, stream):
        self._copy(HOST, target, DEVICE, source, nbytes, self.alive[stream])

    def cuMemcpyDtoDAsync_v2(self, target, source, nbytes, stream):
        self._copy(DEVICE, target, DEVICE, source, nbytes, self.alive[stream])

    def _copy(self, target_kind, target, source_kind, source, nbytes, queue):
        sides, options = [], {"byte_count": nbytes} if target_kind == source_kind else {"is_blocking": False}
        for side, kind, address in ("dst", target_kind, target), ("src", source_kind, source):
            sides.append(on_host(address, nbytes) if kind == HOST else self.alive[address & -SPACING])
            if kind == DEVICE:
                options[f"{side}_offset"] = address % SPACING
        self._copying = cl.enqueue_copy(queue, *sides, **options)  # pyopencl waits for a copy that is dropped

    def cuLaunchKernel(self, function, x, y, z, threads, height, depth, shared, stream, parameters, extra):
        sizes = [x, y, z, threads, height, depth, shared]
        self._launch_command(function, sizes, parameters, extra)(self.alive[stream])

    def _launch_command(self, function, sizes, parameters, extra):
        kernel, (groups, y, z, threads, *rest) = self.alive[function], sizes
        assert [y, z, *rest, extra] == [1, 1, 1, 1, 0, 0]
        values = [
            self._value(word(parameters + 8 * position), size)
            for position, size in enumerate(self._parameter_sizes[function])
        ]

        def launch(queue):
            with self._kernel_lock:
                for position, value in enumerate(values):
                    kernel.set_arg(position, self.alive[value] if isinstance(value, int) else value)
                cl.enqueue_nd_range_kernel(queue, kernel, (groups * threads,), (threads,))

        return launch

    @staticmethod
    def _value(address, size):
        """Give a buffer's handle, or else bytes. OpenCL takes eight zeros for a null buffer too."""
        is_buffer = size == 8 and word(address) >> 52 == FIRST_HANDLE >> 52
        return word(address) if is_buffer else ctypes.string_at(address, size)

    def _kernel_node(self, address):
        node = KernelNodeParams.from_address(address)
        return self._launch_command(node.func, list(node.sizes), node.kernelParams, node.extra)

    def _copy_node(self, address, context):
        node = Memcpy3D.from_address(address)
        source, target, (nbytes, *rest) = node.source, node.target, node.sizes
        assert [context, *rest] == [CONTEXT, 1, 1]
        return partial(self._copy, target.kind, target.address, source.kind, source.address, nbytes)

    def cuGraphCreate(self, result, flags):
        self._make(result, {})

    def _add_node(self, result, graph, dependencies, count, command):
        nodes = self.alive[graph]
        nodes[handle := next(self._handles)] = command
        self.edges[handle] = [(word(dependencies + 8 * index), "plain") for index in range(count)]
        put(result, handle)

    def cuGraphAddDependencies_v2(self, graph, earlier, later, data, count):
        nodes = self.alive[graph]
        assert count == 1 and ctypes.string_at(data, 8) == bytes([1, 0, 1, 0, 0, 0, 0, 0])
        assert nodes[word(earlier)].__name__ == nodes[word(later)].__name__ == "launch"
        self.edges[word(later)].append((word(earlier), "programmatic"))

    def cuGraphAddKernelNode(self, result, graph, dependencies, count, node):
        self._add_node(result, graph, dependencies, count, self._kernel_node(node))

    def cuGraphAddMemcpyNode(self, result, graph, dependencies, count, node, context):
        self._add_node(result, graph, dependencies, count, self._copy_node(node, context))

    def cuGraphAddEventRecordNode(self, result, graph, dependencies, count, event):
        self._add_node(result, graph, dependencies, count, partial(self._record, event))

    def cuGraphInstantiateWithFlags(self, result, graph, flags):
        chain = list(self.alive[graph])
        for number, node in enumerate(chain):
            assert [earlier for earlier, _ in self.edges[node]] == chain[:number][-1:]
        self._make(result, dict(self.alive[graph]))

    def _set_node(self, executable, handle, command):
        assert handle in self.alive[executable]
        self.alive[executable][handle] = command

    def cuGraphExecKernelNodeSetParams(self, executable, handle, node):
        self._set_node(executable, handle, self._kernel_node(node))

    def cuGraphExecMemcpyNodeSetParams(self, executable, handle, node, context):
        self._set_node(executable, handle, self._copy_node(node, context))

    def cuGraphLaunch(self, executable, stream):
        for command in self.alive[executable].values():
            command(self.alive[stream])
