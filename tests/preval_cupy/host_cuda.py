"""Compile a CUDA kernel's source for the host, and run its threads sequentially."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

COMPILER = shutil.which("g++")

_HEADER = """
#include <cstring>
#include <math.h>
#define __global__
#define __device__
struct Dimension { unsigned x; };
static thread_local Dimension blockIdx, blockDim, threadIdx;
static long long __double_as_longlong(double x) { long long b; memcpy(&b, &x, 8); return b; }
"""
_LAUNCHER = """
extern "C" void launch_{name}(unsigned grid, unsigned block, {parameters}) {{
    blockDim.x = block;
    for (blockIdx.x = 0; blockIdx.x < grid; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < block; threadIdx.x++) {name}({names});
}}
"""
_DTYPES = {
    "float": "f4",
    "double": "f8",
    "int": "i4",
    "long long": "i8",
    "unsigned long long": "u8",
}


def parse_signatures(code):
    matches = re.findall(r"__global__ void (\w+)\((.*?)\)", code, re.DOTALL)
    return {name: [text.strip() for text in parameters.split(",")] for name, parameters in matches}


@cache
def _compile_library(code):
    launchers = [
        _LAUNCHER.format(
            name=name, parameters=", ".join(p), names=", ".join(x.split()[-1] for x in p)
        )
        for name, p in parse_signatures(code).items()
    ]
    with tempfile.TemporaryDirectory() as build_directory:
        library = Path(build_directory) / f"kernels{abs(hash(code))}.so"
        command = [COMPILER, "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=_HEADER + code + "".join(launchers), text=True, check=True)
        return ctypes.CDLL(str(library))


class HostKernel:
    """Unlike CuPy, it checks each argument against the kernel's signature."""

    def __init__(self, code, name):
        self._launch = getattr(_compile_library(code), f"launch_{name}")
        self._parameters = parse_signatures(code)[name]
        self._aliases = {
            alias: base_type for base_type, alias in re.findall(r"typedef (.+) (\w+);", code)
        }

    def __call__(self, grid, block, arguments):
        assert 0 < grid[0] < 2**31
        assert 0 < block[0] <= 1024
        values = []
        for parameter, argument in zip(self._parameters, arguments, strict=True):
            c_type = parameter.removeprefix("const ").split()[0].rstrip("*")
            dtype = np.dtype(_DTYPES[self._aliases.get(c_type, c_type)])
            has_expected_type = isinstance(argument, np.ndarray if "*" in parameter else np.generic)
            if not has_expected_type or argument.dtype != dtype:
                raise TypeError(f"Invalid argument for {parameter}: {argument!r}")
            pointer = "*" in parameter and ctypes.c_void_p(argument.ctypes.data)
            values.append(pointer or np.ctypeslib.as_ctypes_type(dtype)(argument))
        self._launch(grid[0], block[0], *values)
