"""A strict fake of CuPy, implemented with NumPy.

It exposes a subset of CuPy's API, raises if host and device arrays or two devices are mixed, and
reproduces CuPy's silent failures. It records each call, so that a test can bind it to real CuPy.
"""

import contextvars
import operator
import os
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import scipy.linalg

calls = set()
"""(name, positional count, keywords) of each function called."""
downloads = []
"""The size of each array copied to the host."""
uploads = []
costs = SimpleNamespace(
    launches=0,
    synchronizations=0,
    uploaded_bytes=0,
    allocated_bytes=0,
    baseline_bytes=0,
    peak_bytes=0,
)
"""Counts of kernel launches, host-device synchronizations, and bytes."""
settings = SimpleNamespace(max_allocation_bytes=np.inf)
_device = contextvars.ContextVar("device", default=0)
_linalg_raises = contextvars.ContextVar("linalg_raises", default=False)


_allocation_ids = set()


def reset_costs():
    """Reset the counters. The peak is then measured relative to the current allocation."""
    uploads.clear()
    downloads.clear()
    vars(costs).update(
        launches=0,
        synchronizations=0,
        uploaded_bytes=0,
        peak_bytes=0,
        baseline_bytes=costs.allocated_bytes,
    )


def _record_allocation(values):
    while isinstance(values.base, np.ndarray):
        values = values.base
    if id(values) not in _allocation_ids:
        _allocation_ids.add(id(values))
        weakref.finalize(values, _record_deallocation, id(values), values.nbytes)
        costs.allocated_bytes += values.nbytes
        costs.peak_bytes = max(costs.peak_bytes, costs.allocated_bytes - costs.baseline_bytes)


def _record_deallocation(key, size):
    _allocation_ids.remove(key)
    costs.allocated_bytes -= size


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


class Device:
    def __init__(self, device=None):
        self.id = _device.get() if device is None else device

    def __enter__(self):
        self._token = _device.set(self.id)
        return self

    def __exit__(self, *_):
        _device.reset(self._token)


class ndarray:
    """Not a subclass of ``numpy.ndarray``, which prevents implicit conversion."""

    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, values, device=None):
        values = np.asarray(values)
        if values.dtype.kind not in "biuf" or values.itemsize > 8 or not values.dtype.isnative:
            raise ValueError(f"Unsupported dtype {values.dtype}")
        if values.base is None and values.nbytes > settings.max_allocation_bytes:
            raise OutOfMemoryError(f"Out of memory allocating {values.nbytes:,} bytes")
        _record_allocation(values)
        self.values, self.device = values, device or Device()

    def __reduce__(self):
        return asarray, (asnumpy(self),)  # unpickles on the then-current device

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_function__(self, function, _, args, kwargs):
        return globals()[function.__name__](*args, **kwargs)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __len__(self):
        return len(self.values)

    def __float__(self):
        return float(asnumpy(self))

    def __bool__(self):
        return bool(asnumpy(self))

    def __getitem__(self, key):
        part = self.values[
            (*self._convert_index(key), ...) if _is_basic_index(key) else self._convert_index(key)
        ]
        costs.launches += not _is_basic_index(key)
        return ndarray(part, self.device)

    def __setitem__(self, key, value):
        costs.launches += 1
        _unwrap(self)[self._convert_index(key)] = _unwrap(value)

    def _convert_index(self, key):
        """Index arrays may be on the host, and wrap around silently."""
        parts = list(key) if isinstance(key, tuple) else [key]
        for axis, part in enumerate(parts):
            part = _unwrap(part) if isinstance(part, ndarray) else part
            is_integer_array = isinstance(part, np.ndarray) and part.dtype.kind in "iu"
            parts[axis] = part % self.shape[axis] if is_integer_array else part
        return tuple(parts)

    def reshape(self, *shape):
        values = _unwrap(self).reshape(*shape)
        costs.launches += not np.may_share_memory(values, self.values)
        return ndarray(values, self.device)

    def take(self, indices, axis=None):
        costs.launches += 1
        return ndarray(_unwrap(self).take(_unwrap(indices), axis, mode="wrap"))

    def __matmul__(self, other):
        a, b = _unwrap(self), _unwrap(other)
        costs.launches += 1
        if os.environ.get("CUPY_TF32") == "1" and a.dtype == b.dtype == np.float32:
            a, b = ((x.copy().view(np.uint32) >> 13 << 13).view(np.float32) for x in (a, b))
        with np.errstate(all="ignore"):
            return ndarray(a @ b)

    @property
    def T(self):
        return ndarray(self.values.T, self.device)


def _is_basic_index(key):
    parts = key if isinstance(key, tuple) else (key,)
    return all(isinstance(part, int | np.integer | slice | None) for part in parts)


def _unwrap(value):
    if isinstance(value, ndarray):
        if value.device.id != _device.get():
            raise ValueError("The array is on another device than the current one.")
        return value.values
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(value)(map(_unwrap, value)) if isinstance(value, list | tuple) else value


_MAY_BE_VIEWS = {"cupy.ascontiguousarray"} | {
    f"cupy.ndarray.{name}" for name in ("astype", "diagonal", "transpose", "view")
}


def _wrap_function(function, name=None, keywords=""):
    def call(*args, **kwargs):
        if unknown := set(kwargs) - set(keywords.split()):
            raise TypeError(f"{name} got unexpected keyword arguments {unknown}")
        if name:
            calls.add((name, len(args), tuple(sorted(kwargs))))
        with np.errstate(all="ignore"):
            result = function(*map(_unwrap, args), **{k: _unwrap(v) for k, v in kwargs.items()})
        is_view = name in _MAY_BE_VIEWS and np.may_share_memory(result, args[0].values)
        costs.launches += not (is_view or name == "cupy.empty")
        return kwargs["out"] if "out" in kwargs else ndarray(result)  # scalars stay on the device

    return call


def _swap_arguments(function):
    return lambda a, b: function(b, a)


def _make_method_caller(name):
    return lambda array, *args, **kwargs: getattr(array, name)(*args, **kwargs)


for _name in ("shape", "dtype", "size", "strides", "itemsize", "ndim", "nbytes"):
    setattr(ndarray, _name, property(operator.attrgetter(f"values.{_name}")))
for _name, _keywords in {
    **dict.fromkeys(["sum", "mean"], "axis dtype keepdims"),
    **dict.fromkeys(["max", "min", "argmax", "cumsum", "all", "any"], "axis keepdims"),
    **dict.fromkeys(["copy", "diagonal", "repeat", "transpose", "view"], ""),
    "astype": "copy",
}.items():
    setattr(
        ndarray,
        _name,
        _wrap_function(_make_method_caller(_name), f"cupy.ndarray.{_name}", _keywords),
    )
for _name in ("add", "sub", "mul", "truediv", "xor", "rshift", "and", "pow"):
    for _form in (f"__{_name}__", f"__i{_name}__"):
        setattr(ndarray, _form, _wrap_function(getattr(operator, _form)))
    setattr(
        ndarray, f"__r{_name}__", _wrap_function(_swap_arguments(getattr(operator, f"__{_name}__")))
    )
for _name in ("__eq__", "__ne__", "__lt__", "__gt__", "__le__", "__ge__", "__neg__", "__invert__"):
    setattr(ndarray, _name, _wrap_function(getattr(operator, _name)))

for _name, _keywords in {
    **dict.fromkeys(
        ["abs", "exp", "log", "sqrt", "multiply", "subtract", "maximum", "minimum", "isfinite"],
        "out",
    ),
    **dict.fromkeys(["zeros", "ones", "eye", "arange", "ascontiguousarray"], "dtype"),
    **dict.fromkeys(["concatenate", "stack"], "axis"),
    **dict.fromkeys(["triu", "where", "clip", "isnan", "log1p", "sort", "argsort"], ""),
    "einsum": "",
    "ones_like": "shape",
}.items():
    globals()[_name] = _wrap_function(getattr(np, _name), f"cupy.{_name}", _keywords)


def _allocate_poisoned(shape, dtype=float, order="C"):
    return np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 77, dtype, order)


def _cholesky(a):
    costs.synchronizations += _linalg_raises.get()
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        if _linalg_raises.get():
            raise
        return np.tril(a)  # finite but incorrect, as in CuPy


def _solve_triangular(a, b, lower=False):
    return scipy.linalg.solve_triangular(a, b.astype(a.dtype), lower=lower, check_finite=False)


def asarray(array):
    calls.add(("cupy.asarray", 1, ()))
    if isinstance(array, ndarray):
        return array
    uploads.append(np.size(array))
    costs.uploaded_bytes += np.asarray(array).nbytes
    return ndarray(np.array(array, order="K"))


def asnumpy(array, out=None):
    calls.add(("cupy.asnumpy", 1, () if out is None else ("out",)))
    downloads.append(array.size)
    costs.synchronizations += 1
    if out is None:
        return np.array(array.values, order="C")
    np.copyto(out, array.values, casting="no")
    return out


def empty_pinned(shape, dtype):
    calls.add(("cupyx.empty_pinned", 2, ()))
    return _allocate_poisoned(shape, dtype)


def _synchronize():
    costs.synchronizations += 1


def from_dlpack(tensor):
    calls.add(("cupy.from_dlpack", 1, ()))
    return ndarray(tensor.__dlpack__(), Device(tensor.__dlpack_device__()[1]))


@contextmanager
def errstate(*, linalg):
    calls.add(("cupyx.errstate", 0, ("linalg",)))
    token = _linalg_raises.set(linalg == "raise")
    try:
        yield
    finally:
        _linalg_raises.reset(token)


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=int, used_bytes=int, get_limit=int)


def RawKernel(code, name):
    from tests.preval_cupy.host_cuda import HostKernel

    kernel = HostKernel(code, name)

    def launch(grid, block, args):
        costs.launches += 1
        kernel(grid, block, [_unwrap(arg) for arg in args])

    return launch


empty = _wrap_function(_allocate_poisoned, "cupy.empty", "dtype order")
solve_triangular = _wrap_function(_solve_triangular, "cupyx.scipy.linalg.solve_triangular", "lower")
linalg = SimpleNamespace(
    cholesky=_wrap_function(_cholesky, "cupy.linalg.cholesky"),
    solve=_wrap_function(np.linalg.solve, "cupy.linalg.solve"),
)
cuda = SimpleNamespace(
    Device=Device,
    get_current_stream=lambda: SimpleNamespace(synchronize=_synchronize),
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=lambda: 2,
        memGetInfo=lambda: (8 << 30, 8 << 30),
    ),
)
UNRECORDED_NAMES = [
    "cupy.RawKernel",
    "cupy.get_default_memory_pool",
    *(f"cupy.cuda.MemoryPool.{name}" for name in vars(get_default_memory_pool())),
    "cupy.cuda.Device",
    "cupy.cuda.get_current_stream",
    "cupy.cuda.Stream.synchronize",
    "cupy.cuda.memory.OutOfMemoryError",
    *(f"cupy.cuda.runtime.{name}" for name in vars(cuda.runtime)),
    *(f"cupy.ndarray.{name}" for name in vars(ndarray) if name[0] != "_"),
]
"""The exposed names whose use is not recorded in ``calls``."""
