"""Finds the packages, and builds the native modules.

They are optional: without a compiler the install succeeds, and Python does their work.
"""

import sys

from setuptools import Extension, find_packages, setup

FOLDERS = {"evalkit": "evalkit", "evalkit_plugins": "plugins", "evalkit_server": "local_server"}
packages = [*FOLDERS, *(f"{name}.{inner}" for name, folder in FOLDERS.items() for inner in find_packages(folder))]

modules = [
    Extension(
        name,
        [name.replace(".", "/") + ".c"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        optional=True,
    )
    for name in ("evalkit.load.transports._reader", "evalkit.plugin._scan")
]
native = {"ext_modules": modules, "options": {"bdist_wheel": {"py_limited_api": "cp311"}}}
setup(packages=packages, package_dir=FOLDERS, **(native if sys.platform == "linux" else {}))
