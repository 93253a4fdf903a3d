"""Other people's plugins, and evalkit installed away from its checkout."""

import json
import os
import re
import shutil
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.processes import ROOT, query, run, stored
from tests.support.scripted import Reply

OUTSIDE = ROOT / "tests/support/outside"
LINES = Reply([b'{"response": "a", "done": false}\n{"response": "b", "done": true, "eval_count": 2, "load": 5}\n'])


def use_both(serve, *flags, **options):
    server = serve(LINES)
    own = ("--api", "lines", "--mood", "bright", "--passcode", "open-sesame", "--dataset", "counting", "--up-to", 3)
    done = run("perf", "--url", server.url, "--model", "m", "-n", 3, "--json", "-", *own, *flags, **options)
    assert json.loads(done.stdout)["runs"][0]["requests"]["ok"] == 3
    assert [(seen.prompt, seen.body["mood"]) for seen in server.seen[2:]] == [
        (f"Count to {n}", "bright") for n in (1, 2, 3)
    ]
    row = stored()[-1]
    assert row["output"] == "ab"
    assert row["completion_tokens"] == 2
    assert row["extra"] == '{"load": 5}'
    assert "open-sesame" not in str(query("select * from runs, invocations"))


def test_a_plugin_file(serve):
    use_both(serve, "--plugin", OUTSIDE / "outside_plugins.py")
    assert "Asks to count. (outside_plugins.py)" in run("plugins", "--plugin", OUTSIDE / "outside_plugins.py").stdout


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise SystemExit('no')", "cannot be loaded"),
        ("url: str = ''", "declares --url, which is taken"),
        (
            "def load(self, context): return [1 / 0]",
            "The dataset mine failed: ZeroDivisionError: division by zero (mine.py, line 4)",
        ),
        ("def load(self, context): return [5]", "not a str, a Turn or a Conversation"),
        ("def load(self, context): return []", "gave no prompts"),
    ],
)
def test_a_faulty_plugin_is_named(server, body, message):
    Path("mine.py").write_text(f"from evalkit.plugin import *\n@register('mine')\nclass Mine(Dataset):\n    {body}")
    assert message in run("perf", "--url", server.url, "--plugin", "mine.py", "--dataset", "mine", status=2).stderr


def link_dependencies(package, site):
    """Give another environment our copies of what a package requires, and of nothing else.

    pip then checks them against the wheel, without fetching and unpacking each one again.
    """
    wanted, done = [(package, "")], set()
    while wanted:
        package, extra = wanted.pop()
        for required in map(Requirement, package.requires or ()):
            if required.marker and not required.marker.evaluate({"extra": extra}):
                continue
            installed = metadata.distribution(required.name)
            names = {file.parts[0] for file in installed.files} - {"..", "__pycache__"}
            # Before pip 23.1 a package without a wheel lists its sources, and not the folder of its metadata.
            names |= {folder.name for folder in installed.locate_file("").glob(f"{installed.name}-*.egg-info")}
            for name in names:
                if installed.locate_file(name).exists() and not (site / name).exists():
                    (site / name).symlink_to(installed.locate_file(name))
            parts = {(installed.name, extra) for extra in ("", *required.extras)} - done
            wanted += [(installed, extra) for _, extra in parts]
            done |= parts


@pytest.mark.slow
def test_installed_from_a_wheel_and_from_git_with_a_strangers_package(serve, server, smol, tmp_path):
    source = tmp_path / "source"
    listed = run("ls-files", "--cached", "--others", "--exclude-standard", program="git", cwd=ROOT).stdout
    for name in filter(lambda name: (ROOT / name).exists(), listed.splitlines()):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    for words in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "t"]):
        run(*words, program="git", cwd=source)
    unoptimised = os.environ | {"CFLAGS": "-O0 -g0"}
    run("-m", "build", "--no-isolation", "--outdir", "dist", source, program=sys.executable, env=unoptimised)
    tracked = {name for name in listed.splitlines() if (ROOT / name).exists()}
    code = {name for name in tracked if name.startswith(("evalkit/", "plugins/", "local_server/"))}
    with tarfile.open(next(Path("dist").glob("*.tar.gz"))) as sdist:
        packed = {file.name.partition("/")[2] for file in sdist if file.isfile() and ".egg-info/" not in file.name}
    assert packed == code | {
        "LICENSE",
        "MANIFEST.in",
        "PKG-INFO",
        "README.md",
        "pyproject.toml",
        "setup.cfg",
        "setup.py",
    }
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    code |= {"evalkit/load/transports/_reader.abi3.so", "evalkit/plugin/_scan.abi3.so"}
    assert packed == {re.sub("^local_server", "evalkit_server", re.sub("^plugins", "evalkit_plugins", n)) for n in code}
    run("-m", "venv", "--without-pip", "fresh", program=sys.executable)
    fresh = {"program": tmp_path / "fresh/bin/evalkit"}

    def pip(*words, **variables):
        environment = os.environ | variables | {"PIP_COMPILE": "false"}  # unlike the flag, it reaches a build's own pip
        run("-m", "pip", "--python", "fresh/bin/python", *words, program=sys.executable, env=environment)

    wheel, url = next(Path("dist").glob("*-abi3-*.whl")), f"git+file://{source}"
    (described,) = metadata.distributions(path=[str(shutil.copy(wheel, "wheel.zip"))])
    link_dependencies(described, site := next(tmp_path.glob("fresh/lib/*/site-packages")))
    for origin, variables, reader in ((wheel, {}, "native"), (url, {"CC": "false"}, "python")):
        again = ("--no-index",) if origin == wheel else ("--force-reinstall", "--no-deps")
        pip("install", *again, origin, **variables)
        unprobed = ("--model", "m", "--no-test-connection")  # a probe would show that this server has no template
        assert "2 ok" in run("perf", "--url", server.url, "-n", 2, "--tokenizer-path", smol, *unprobed, **fresh).stdout
        assert len(server.prompts[-1].split()) == 128 - 30
        assert query("select reader from runs")[-1] == {"reader": reader}
    assert not list(Path("fresh").glob("lib/*/site-packages/torch*"))
    for words in (["perf", "--api", "local"], ["serve", "--model", "m"]):
        (line,) = run(*words, status=2, **fresh).stderr.splitlines()
        assert line.endswith('pip install ".[server]"')
    assert "1 ok" in run("perf", "--url", server.url, "-n", 1, "--dataset", "random_vl", **fresh).stdout

    outside = shutil.copytree(OUTSIDE, tmp_path / "outside")
    run("-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", site, outside, program=sys.executable)
    use_both(serve, **fresh)
    assert "plugin broken is broken" in run("plugins", **fresh).stdout
    assert (
        "uninstall outside-plugins" in run("perf", "--url", server.url, "--dataset", "broken", status=2, **fresh).stderr
    )
    assert "--parallel" in run("perf", "--help", **fresh).stdout
