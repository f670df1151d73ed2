"""Times downslope beside its peers. Run `python -m bench --help`."""

import os

# The peers' best settings, which they read at import. NumPy asks for huge pages by default.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("DS_ACCELERATOR", "cpu")
