"""With this folder on PYTHONPATH, each Python process runs evalkit as on a POSIX system that is not Linux.

psutil and libuv still use Linux's own calls inside, as they would use that system's.
"""

import importlib.util
import os
import select
import socket
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
OURS = tuple(str(ROOT / folder) for folder in ("evalkit", "plugins"))


class PosixForLinux:
    def find_spec(self, name, *_):
        is_linux = name == "evalkit.system.linux"
        return importlib.util.spec_from_file_location(name, ROOT / "evalkit/system/posix.py") if is_linux else None


def refuse_linux(event, arguments):
    is_file = event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc/", "/sys/"))
    if is_file or event == "ctypes.dlsym":
        frame = sys._getframe(1)
        while frame.f_back and "pathlib" in frame.f_code.co_filename:
            frame = frame.f_back
        if frame.f_code.co_filename.startswith(OURS) or arguments[-1] == "prctl":
            os.write(2, f"evalkit used Linux's {arguments}\n".encode())
            os.abort()  # an exception might be caught


if hasattr(select, "epoll"):  # not on another system, nor again in a forked process
    sys.meta_path.insert(0, PosixForLinux())
    sys.modules.update(dict.fromkeys(["evalkit.load.transports._reader", "evalkit.plugin._scan"]))
    del os.sched_getaffinity, os.pidfd_open, os.eventfd, select.epoll, socket.TCP_QUICKACK
    importlib.reload(sys.modules["selectors"])
    sys.addaudithook(refuse_linux)
