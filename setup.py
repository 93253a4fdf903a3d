"""Builds the native reader. It is optional: without a compiler the install succeeds, and the Python reader serves."""

import sys

from setuptools import Extension, setup

reader = Extension(
    "evalkit.load.transports._reader",
    ["evalkit/load/transports/_reader.c"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    optional=True,
)
if sys.platform == "linux":
    setup(ext_modules=[reader], options={"bdist_wheel": {"py_limited_api": "cp311"}})
else:
    setup()
