"""Prompts that come with evalkit."""

import tomllib
from pathlib import Path

from evalkit.plugin import Context, Dataset


class Varied(Dataset):
    """Forty prompts of prose, code and maths, in several languages. A few are long."""

    def load(self, context: Context) -> list[str]:
        prompts: list[str] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["prompts"]
        return prompts
