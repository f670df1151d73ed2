"""Training on many machines, over MPI. Start the program with `mpiexec`.

Every rank must make the same calls in the same order. An error in one of them is raised on all
ranks. An exception that nothing catches, on any rank, prints its traceback and ends them all.
"""

from downslope._engine.extras import needs_extra as _needs_extra
from downslope._engine.pickling import publish as _publish

with _needs_extra("mpi"):
    from downslope.distributed._data_parallel import DataParallel
    from downslope.distributed._fit import fit

__all__ = ["DataParallel", "fit"]

_publish(__name__, (DataParallel, fit))
