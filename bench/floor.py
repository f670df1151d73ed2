"""Compiles floor.cpp for this machine, and offers its loops as contenders."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import downslope as ds
from bench.harness import BARE, FLOOR, Contender, Missing
from bench.step_peers import DECAY, LR

STREAMS_WRITTEN = {"sgd": 1, "momentum": 2, "adagrad": 2, "rmsprop": 2, "adam": 3, "adamw": 3}
PAGE = 4096


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "floor.so"), Path(__file__).with_suffix(".cpp")
        flags = ["-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
        if ds._core.active_isa().name == "avx512":
            flags.append("-mprefer-vector-width=512")
        try:
            subprocess.run(
                [os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            raise Missing(f"floor.cpp did not compile: {error}") from error
        return ctypes.CDLL(library)


def _placed(array, quarter):
    """A copy that starts a cache line, so many quarters into its page, as our own state does."""
    block = np.zeros(array.nbytes + 2 * PAGE, np.uint8)
    start = -block.ctypes.data % PAGE + quarter * PAGE // 4
    copy = np.ndarray(array.shape, array.dtype, block, start)
    copy[...] = array
    return copy


def _arrays(problem):
    """The weights, the state and last the gradient; then the two pointers that the loops take."""
    (weights,), (gradient,), count = (
        problem.weights,
        problem.gradients,
        STREAMS_WRITTEN[problem.rule],
    )
    starts = weights, *[np.zeros_like(weights)] * (count - 1), gradient
    arrays = [_placed(start, quarter) for quarter, start in enumerate(starts)]
    streams = (ctypes.c_void_p * count)(*(array.ctypes.data for array in arrays[:-1]))
    streams.owners = arrays
    return arrays, (ctypes.c_void_p(arrays[-1].ctypes.data), streams)


def memory_floor(problem):
    """The loop at three prefetch distances. The fastest of them is the floor."""
    arrays, pointers = _arrays(problem)

    def build(ahead):
        sizes = len(arrays) - 1, ctypes.c_size_t(arrays[0].size), ctypes.c_size_t(ahead)
        run = functools.partial(_library().floor_pass, *pointers, *sizes, ds.get_num_threads())
        return Contender(run, result=lambda: arrays)

    return {f"{FLOOR} (prefetch {4 * a} B)": functools.partial(build, a) for a in (0, 256, 512)}


def bare_loop(problem):
    """For Adam and AdamW, which it takes without their bias corrections; momentum; and RMSProp."""

    def build():
        arrays, pointers = _arrays(problem)
        loop = getattr(_library(), f"bare_{'adamw' if problem.rule == 'adam' else problem.rule}")
        sizes = ctypes.c_size_t(arrays[0].size), ds.get_num_threads()
        rates = map(ctypes.c_float, (LR, 1 - LR * DECAY * (problem.rule == "adamw")))
        return Contender(functools.partial(loop, *pointers, *sizes, *rates), lambda: arrays)

    return {BARE: build}


def bare_arithmetic():
    _library().bare_arithmetic(ctypes.c_size_t(10**8), ds.get_num_threads())


def bare_read(array):
    for _ in range(10):
        pointer, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.size)
        _library().bare_read(pointer, size, ds.get_num_threads())
