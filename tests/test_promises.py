"""What the package promises to those who install it."""

import ast
import configparser
import re
import sys
from importlib.metadata import packages_distributions

from tests.support.processes import ROOT

SOURCE = [path for folder in ("evalkit", "plugins", "local_server") for path in (ROOT / folder).rglob("*.py")]


def test_each_dependency_is_used_and_bounded_and_each_import_declared():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    extras = [lines for name, lines in config["options.extras_require"].items() if name != "dev"]
    needed = "\n".join([config["options"]["install_requires"], *extras]).split()
    assert all(">=" in line for line in needed)
    imported = set()
    for path in SOURCE:
        for node in ast.walk(ast.parse(text := path.read_text())):
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                imported |= {getattr(node, "module", alias.name).partition(".")[0] for alias in node.names}
        imported |= set(re.findall(r'(?:need|import_module|_library|distribution)\("(\w+)', text))
    others = imported - set(sys.stdlib_module_names) - {"evalkit", "evalkit_server", "triton"}  # torch picks its Triton
    owners = packages_distributions()  # transformers imports accelerate and compressed-tensors, for FP8
    used = {re.sub("[-_]", "", owners[name][0]).lower() for name in others}
    assert used | {"ipykernel", "accelerate", "compressedtensors"} == {
        re.sub("[-_]", "", re.match(r"[\w.-]+", line)[0]).lower() for line in needed
    }


def test_no_pattern_repeats_a_group_possessively():
    """Before 3.11.5, as on Debian 12, Python matches `(?:…)*+` wrongly. `(?>(?:…)*)` means the same, and is safe."""
    possessive = re.compile(r"(?<!\\)(?<!\()[)}](?:[*+?]|\{+[\d,]+\}+)\+")  # a brace ends a group that is formatted in
    assert all(map(possessive.search, ["(?:ab)*+", "(?:ab)++", "{GROUP}?+", "(?:ab){{0,30}}+"]))
    assert [line for path in SOURCE for line in path.read_text().splitlines() if possessive.search(line)] == []
