"""The process in which math-verify evaluates LaTeX. It reads a formula from each line, and writes its value."""

import json
import logging
import resource
import signal
import sys
from contextlib import suppress

import math_verify
import sympy

CPU_SECONDS, MEMORY = 2.0, 2**30
_LARGEST = 10**60
_AS_WRITTEN = math_verify.LatexExtractionConfig(
    normalization_config=math_verify.LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=False, nits=False, boxed="none", equations=False
    )
)


def evaluate(formula: str, numbers: dict[str, list[int]]) -> str | None:
    """A fraction, exact if the value is rational and else to 15 digits. Letters stand for the `numbers`."""
    parsed = math_verify.parse(
        f"${formula}$", [_AS_WRITTEN], fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=None
    )
    if len(parsed) != 1 or not isinstance(parsed[0], sympy.Expr):
        return None
    if {symbol.name for symbol in parsed[0].free_symbols} != numbers.keys():  # a variable, or a part left unread
        return None
    values = {symbol: sympy.Rational(*numbers[symbol.name]) for symbol in parsed[0].free_symbols}
    exact = parsed[0].xreplace(values).doit()
    if exact.is_Rational:
        return f"{exact.p}/{exact.q}" if max(abs(exact.p), exact.q) < _LARGEST else None
    near = exact.evalf(30, chop=True)
    return f"{float(near):.15g}" if near.is_Number and near.is_finite and abs(near) < _LARGEST else None


def main() -> None:
    logging.disable()
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    print(evaluate("{a}+{a}", {"a": [1, 1]}), flush=True)  # the parser is built on its first use
    for line in sys.stdin:
        # The signal ends the process even inside a long multiplication. It counts CPU time, so a busy machine
        # gives the same scores as an idle one.
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            value = evaluate(*json.loads(line))
        except Exception:  # whatever a formula makes the library raise, it has no value
            value = None
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        print(value or "", flush=True)


if __name__ == "__main__":
    main()
