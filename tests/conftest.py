import numpy as np
import pytest

import downslope as ds
from downslope import _core, _runtime


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


@pytest.fixture(params=_runtime.supported_isas())
def isa(request):
    """Runs a test once on each build of the kernels that this CPU supports."""
    before = _core.active_isa()
    _core.activate(_core.Isa[request.param])
    yield request.param
    _core.activate(before)


@pytest.fixture(autouse=True)
def _default_threads():
    yield
    ds.set_num_threads(None)


@pytest.fixture
def torch_in_float64():
    """PyTorch keeps a rule's scalars, such as NAdam's product, in its default dtype."""
    torch = pytest.importorskip("torch")
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
