"""Runs the native modules' tests on a copy of evalkit in which they are built with a sanitizer: address or thread."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.support.processes import ROOT

TESTS = [ROOT / "tests/load" / name for name in ("test_readers.py", "test_scan.py", "test_transports.py")]


def main(sanitizer):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "evalkit", f"{folder}/evalkit", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        checks = "address,undefined" if sanitizer == "address" else "thread"
        flags = [
            "-g",
            "-O1",
            "-Wall",
            "-Werror",
            "-shared",
            "-fPIC",
            f"-fsanitize={checks}",
            "-fno-sanitize-recover=all",
        ]
        include = f"-I{sysconfig.get_path('include')}"
        for source in Path(folder).rglob("*.c"):
            subprocess.run(["gcc", *flags, include, source, "-o", source.with_suffix(".abi3.so")], check=True)
        runtime = subprocess.check_output(["gcc", f"-print-file-name=lib{sanitizer[0]}san.so"], text=True).strip()
        # Reports go to files, since most come from workers. Python frees little at its exit, so leaks are not sought.
        options = f"log_path={folder}/report detect_leaks=0 ignore_noninstrumented_modules=1"
        environment = {"LD_PRELOAD": runtime, "PYTHONPATH": f"{folder}:{ROOT}", "SANITIZER": sanitizer}
        environment |= dict.fromkeys(["ASAN_OPTIONS", "TSAN_OPTIONS", "UBSAN_OPTIONS"], options)
        command = [sys.executable, "-P", "-m", "pytest", "-q", "-n", "2", "-o", "pythonpath=", "-k", "native", *TESTS]
        status = subprocess.run(command, env=os.environ | environment).returncode
        reports = sorted(Path(folder).glob("report.*"))
        for report in reports:
            print(report.read_text())
        return status or len(reports)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
