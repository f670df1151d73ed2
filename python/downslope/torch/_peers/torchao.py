"""Finding torchao's wrapper, which steps one parameter at a time."""

from downslope.torch._peers.lookup import running_instance


def is_offloading() -> bool:
    return running_instance("torchao.optim", "CPUOffloadOptimizer") is not None
