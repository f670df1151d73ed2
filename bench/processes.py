"""Measurements that need a process of their own, such as its peak memory."""

import json
import re
import subprocess
import sys
from pathlib import Path


def memory(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])


def idle_memory():
    """Also forgets the peak so far."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def in_a_new_process(function, *arguments, first="json"):
    """What the function returns there, as JSON reads it. The module `first` is imported first."""
    module = function.__module__
    call = f"{module}.{function.__name__}{arguments!r}"
    code = f"import {first}, json, {module}; print('\\n', json.dumps({call}))"
    output = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])
