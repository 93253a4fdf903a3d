"""Processes that are forked from a warm one, since importing evalkit costs more than most tests do.

Each is a real process, with its own streams, signals, environment and exit status. Only its imports are done already.
"""

import atexit
import gc
import json
import os
import pkgutil
import resource
import runpy
import select
import signal
import site
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

_ENVIRONMENT = dict(os.environ, OMP_NUM_THREADS="1", PYTHONDONTWRITEBYTECODE="")  # from before any test changes it


class Nursery:
    """A process that starts on first use, calls the function `warm_up`, and then forks on request."""

    def __init__(self, warm_up):
        self._warm_up, self._door = f"{warm_up.__module__}:{warm_up.__name__}", None

    def fork(self, order, descriptors):
        """Return a socket on which the new process's id comes, and later its exit status."""
        if self._door is None:
            self._door, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
            command = [sys.executable, "-P", __file__, str(theirs.fileno()), self._warm_up]
            with theirs:
                # It leaves when its stdin closes.
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=_ENVIRONMENT, cwd="/"
                )
            atexit.register(self._process.communicate)
        ours, theirs = socket.socketpair()
        with theirs:
            ours.sendall(json.dumps(order).encode() + b"\n")
            socket.send_fds(self._door, [b"fork"], [theirs.fileno(), *descriptors])
        return ours


class Forked:
    """`python -m module arguments`, with as much of `subprocess.Popen` as the tests use. Its pipes carry text.

    `limits` maps resources to their soft and hard limits.
    """

    def __init__(
        self, nursery, module, arguments=(), *, stdin=0, stdout=1, stderr=2, env=None, process_group=None, limits=None
    ):
        self.returncode = None
        order = {"module": module, "arguments": list(arguments), "cwd": os.getcwd(), "env": dict(env or os.environ)}
        order |= {"group": process_group, "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, []))}
        order["limits"] = list((limits or {}).items())
        with ExitStack() as opened:
            self.stdin, reads = _stream(0, stdin, opened)
            self.stdout, writes = _stream(1, stdout, opened)
            self.stderr, complains = _stream(2, stderr, opened)
            self._news = nursery.fork(order, [reads, writes, complains])
        self.pid = self._number()

    def _number(self):
        return int.from_bytes(self._news.recv(4, socket.MSG_WAITALL) or _lost(), signed=True)

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._news], [], [], timeout)[0]:
            with self._news:
                self.returncode = self._number()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.returncode

    def communicate(self):
        if self.stdin:
            self.stdin.close()
        threads = ThreadPoolExecutor()
        out, err = (pipe and threads.submit(pipe.read) for pipe in (self.stdout, self.stderr))
        threads.shutdown(wait=False)
        self.wait()
        return out and out.result(), err and err.result()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in filter(None, (self.stdin, self.stdout, self.stderr)):
            pipe.close()
        self.wait()


def _lost():
    raise RuntimeError("The warm process has ended. Its stderr says why.")


def _stream(number, wanted, opened):
    """Return our end of a standard stream, if it is a pipe, and the new process's descriptor."""
    if wanted == subprocess.DEVNULL:
        return None, opened.enter_context(open(os.devnull, "r+b")).fileno()
    if wanted != subprocess.PIPE:
        return None, number if wanted is None else wanted
    theirs, ours = os.pipe() if number == 0 else reversed(os.pipe())
    opened.callback(os.close, theirs)
    return open(ours, "w" if number == 0 else "r"), theirs


def _fork_on_request(door):
    """Return only in a new process, with its socket and its standard streams."""
    news_of = {}
    wake, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while 0 not in (ready := select.select([0, door, wake], [], [])[0]):
        if door in ready:
            news, *streams = socket.recv_fds(door, 4, 4)[1]
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even where the tests run under nohup
                for inherited in (door, wake, waker, *news_of.values()):
                    inherited.close()
                return socket.socket(fileno=news), streams
            news_of[pid] = socket.socket(fileno=news)
            for descriptor in streams:
                os.close(descriptor)
        if wake in ready:
            wake.recv(4096)
        while news_of and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with news_of.pop(ended[0]) as news, suppress(OSError):
                news.sendall(os.waitstatus_to_exitcode(ended[1]).to_bytes(4, signed=True))
    os._exit(0)


def _become(news, streams):
    """Do what Python does as it starts, and run the module."""
    with news, news.makefile() as lines:
        order = json.loads(lines.readline())
        signal.pthread_sigmask(signal.SIG_SETMASK, order["blocked"])
        if order["group"] is not None:
            os.setpgid(0, order["group"])
        news.sendall(os.getpid().to_bytes(4))
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # The old objects remember what kind of file they had.
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    for limited, limits in order["limits"]:
        resource.setrlimit(limited, limits)
    os.chdir(order["cwd"])
    os.environ.clear()
    os.environ.update(order["env"])
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv[1:] = order["arguments"]
    for name in ("sitecustomize", order["module"]):
        sys.modules.pop(name, None)
    site.execsitecustomize()
    runpy.run_module(order["module"], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))
    pkgutil.resolve_name(sys.argv[2])()
    gc.freeze()  # or each new process would copy every page that the collector looks at
    _become(*_fork_on_request(socket.socket(fileno=int(sys.argv[1]))))
