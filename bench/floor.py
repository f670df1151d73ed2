"""Compiles floor.cpp for this machine, and offers it as contenders."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import downslope as ds
from bench.harness import FLOOR, Contender, Missing


@functools.cache
def _floor_pass():
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "floor.so"), Path(__file__).with_suffix(".cpp")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        try:
            subprocess.run(
                [os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            raise Missing(f"floor.cpp did not compile: {error}") from error
        function = ctypes.CDLL(library).floor_pass
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    function.argtypes = [pointer, pointer, ctypes.c_int, size, size, ctypes.c_int]
    return function


def contenders(gradient, count):
    """The loop at three prefetch distances. The fastest of them is the floor."""
    # Apart in their pages, as our own state is.
    streams = [np.ones(gradient.size + 256 * k, np.float32)[256 * k :] for k in range(count)]
    pointers = (ctypes.c_void_p * count)(*(stream.ctypes.data for stream in streams))

    def build(ahead):
        arguments = gradient.ctypes.data, pointers, count, gradient.size, ahead
        run = functools.partial(_floor_pass(), *arguments, ds.get_num_threads())
        return Contender(run, result=lambda: streams)

    return {f"{FLOOR} (prefetch {4 * a} B)": functools.partial(build, a) for a in (0, 256, 512)}
