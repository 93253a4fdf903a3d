"""The process in which math-verify reads LaTeX. Each line asks for a formula's value, or whether two are the same."""

import json
import logging
import re
import resource
import signal
import sys
from contextlib import suppress
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended import latex2sympy2, normalize_latex
from math_verify.grader import should_treat_as_complex, sympy_numeric_eq
from sympy.core.evalf import PrecisionExhausted

CPU_SECONDS, MEMORY = 2.0, 2**30  # for one formula, since a short one such as 9^{9^9} can take any amount
_LARGEST = 10**60  # a value from here on is no answer
_DIGITS = 400  # to which terms must cancel for their sum to count as 0
_FINEST = 10**1000  # the largest denominator
_AS_WRITTEN = math_verify.LatexExtractionConfig(
    normalization_config=math_verify.LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=False, nits=False, boxed="none", equations=False
    )
)
_TIDIED = math_verify.LatexNormalizationConfig(
    basic_latex=True, units=True, malformed_operators=True, nits=False, boxed="none", equations=False
)
# The parser would add these as it does the parts of a mixed number, and so read 2(3) as 5.
_SILENT_PRODUCT = re.compile(r"(?<![_^{\d.])[\d.]++(?=\s*\()|\)(?=\s*(?:[(\d]|\\frac))")


def _approximately(exact: Any) -> Any:
    """Return a value's first digits, however small it is. It is 0 only if its terms cancel in every digit tried."""
    try:
        return exact.evalf(30, strict=True, maxn=_DIGITS)
    except PrecisionExhausted:
        return exact.evalf(_DIGITS, chop=True)


def evaluate(formula: str, numbers: dict[str, list[int]]) -> str | None:
    """Return a formula's value, exact if it is rational and else to 15 digits. Letters stand for the `numbers`."""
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
        return f"{exact.p}/{exact.q}" if abs(exact.p) < _LARGEST and exact.q < _FINEST else None
    near = _approximately(exact)
    if not (near.is_Number and near.is_finite and abs(near) < _LARGEST):
        return None
    return f"{Context(15).normalize(Decimal(str(near))):g}" if not near or abs(near) * _FINEST > 1 else None


def _number(text: str) -> Any:
    """Read a number exactly. The parser would hand it to `sympify` and round it, so that 0.0000001 would equal 0."""
    return sympy.Rational(*Fraction(re.sub(r"[,\s]", "", text)).as_integer_ratio())


def _parsed(formula: str) -> Any:
    tidied = _SILENT_PRODUCT.sub(r"\g<0> \\cdot ", normalize_latex(formula, _TIDIED))
    return latex2sympy2.latex2sympy(tidied, is_real=not should_treat_as_complex(tidied), normalization_config=None)


def _is_numerically_equal(one: Any, other: Any, *precisions: int) -> bool:
    """Return whether two values are equal. The library's test takes any two tiny values for equal."""
    if not sympy_numeric_eq(one, other, *precisions):
        return False
    if one.is_Matrix or one.is_Number or other.is_Number:  # it compares those exactly, or by their elements
        return True
    return bool(_approximately((one - other).doit()) == 0)


def compare(right: str, given: str) -> str:
    """Return "same" if two formulas are equivalent, and else "different"."""
    same = math_verify.verify(_parsed(right), _parsed(given), numeric_precision=_DIGITS, timeout_seconds=None)
    return "same" if same else "different"


def read_numbers_exactly() -> None:
    """Patch the libraries so that they neither round numbers nor take tiny ones for equal."""
    math_verify.grader.sympy_numeric_eq = _is_numerically_equal
    latex2sympy2.convert_number = _number
    latex2sympy2._Latex2Sympy.parse_number = staticmethod(_number)


def main() -> None:
    """Answer each line of the standard input with one line, within the limits on time and memory."""
    logging.disable()
    read_numbers_exactly()
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    print(evaluate("{a}+{a}", {"a": [1, 1]}), flush=True)  # the parser is built on its first use
    for line in sys.stdin:
        # The signal ends the process even inside a long multiplication. It counts CPU time, so a busy machine
        # gives the same scores as an idle one.
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            asked = json.loads(line)
            value = compare(**asked) if isinstance(asked, dict) else evaluate(*asked)
        except Exception:  # whatever a formula makes the library raise, it has no value
            value = None
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        print(value or "", flush=True)


if __name__ == "__main__":
    main()
