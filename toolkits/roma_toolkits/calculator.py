"""The `calculator` toolkit. Numbers are fractions until a function makes them inexact, and none may grow large."""

import ast
import math
import operator
import statistics
from collections.abc import Callable, Iterable
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from functools import partial
from typing import Annotated, Any

from anyio.to_thread import run_sync
from pydantic import Field

from roma_engine import Strict, Tool, ToolError, Toolkit, ToolkitConfig, ToolResult

MAX_DIGITS = 4_000

_MAX_BITS = int(MAX_DIGITS / math.log10(2))
_MAX_LIST_BITS = 200_000  # For all the numbers of one sum, mean or the like.
_MAX_COMBINATORIAL_BITS = 20 * _MAX_BITS  # Generous, as the estimate that it limits is far too high.
_POWER_DIGITS = 50  # The precision of a power that is too large to be exact.
_SHOWN_DECIMALS = 30
_MAX_FLOAT_EXPONENT = 300
_TOO_LARGE = f"A number is too large. The limit is {MAX_DIGITS:,} digits, or 1e308 if inexact. Try logarithms."
_FROM_MATH = (
    "exp log log2 log10 sin cos tan asin acos atan atan2 sinh cosh tanh degrees radians hypot cbrt erf gamma "
    "floor ceil trunc"
)
_FROM_STATISTICS = "mean median stdev pstdev variance pvariance"
_CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}
_SIGNS = str.maketrans({"^": "**", "×": "*", "·": "*", "÷": "/", "−": "-", "π": "pi", "\n": " ", "\xa0": " "})


def toolkit(config: ToolkitConfig) -> Toolkit:
    Strict.model_validate(config.options)
    return Toolkit("calculator", "Exact arithmetic.", [Tool.of(evaluate, kinds=("think", "search", "code"))])


async def evaluate(expression: Annotated[str, Field(max_length=10_000)]) -> ToolResult:
    """Calculate an arithmetic expression exactly.

    It has + - * / // % ** and comparisons, pi and e, and functions such as sqrt, log, sin, round, min, sum, mean,
    median, stdev, factorial and comb.
    """
    return await run_sync(_calculate, expression.translate(_SIGNS).strip(" \t="))


def _calculate(expression: str) -> ToolResult:
    from simpleeval import InvalidExpression

    try:
        tree = ast.parse(expression, mode="eval").body
        if isinstance(tree, ast.Tuple):
            raise ToolError("Give one expression, with a decimal point and no thousands separators.")
        return _result(_evaluator(expression).eval(expression, tree))
    except ZeroDivisionError:
        raise ToolError("The expression divides by zero.") from None
    except ArithmeticError:
        raise ToolError(_TOO_LARGE) from None
    except (RecursionError, MemoryError):
        raise ToolError("The expression is nested too deeply. Split it, or use sum([...]).") from None
    except (SyntaxError, InvalidExpression, TypeError, ValueError) as error:
        raise ToolError(
            f"Cannot calculate that: {str(error)[:300]}. Use numbers, + - * / // % **, and {', '.join(_functions())}."
        ) from None


def _evaluator(expression: str) -> Any:
    """An evaluator that knows only arithmetic, reads numbers exactly and checks the size of every step."""
    from simpleeval import SimpleEval

    evaluator = SimpleEval(operators=_OPERATORS, functions=_functions(), names=dict(_CONSTANTS))
    allowed: tuple[type, ...] = (ast.Name, ast.UnaryOp, ast.BinOp, ast.Compare, ast.Call)
    handlers = {kind: evaluator.nodes[kind] for kind in allowed}
    handlers[ast.Constant] = partial(_literal, expression.encode(errors="replace"))
    evaluator.nodes = {kind: _with_bounds(handler) for kind, handler in handlers.items()}
    evaluator.nodes[ast.List] = lambda node: [evaluator.eval(expression, item) for item in node.elts]
    return evaluator


def _literal(source: bytes, node: ast.Constant) -> Fraction:
    """A number as it was written. Python's parser has already rounded 0.1 to a float."""
    if type(node.value) not in (int, float):
        raise ValueError("only real numbers are allowed")
    written = source[node.col_offset : node.end_col_offset].decode()
    number = Decimal(written if isinstance(node.value, float) else int(written, 0))
    if abs(number.adjusted()) > MAX_DIGITS:
        raise OverflowError
    return Fraction(number)


def _with_bounds(handler: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda node: _bounded(handler(node))


def _bounded(value: Any) -> Any:
    """A step's value as a fraction, or as a float once the fraction has too many digits."""
    if isinstance(value, complex):
        raise ValueError("the result is not a real number")
    if isinstance(value, float) and not math.isfinite(value):
        raise OverflowError
    if type(value) not in (int, Fraction):
        return value
    if _bits(value) > _MAX_BITS:
        return _approximate(value)
    return Fraction(value)


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _approximate(value: Fraction | Decimal) -> float:
    """A number that is not zero, as a float. One too small for a float must not pass for zero."""
    approximation = float(value)
    if approximation == 0:
        raise OverflowError
    return approximation


def _power(base: Any, exponent: Any) -> Any:
    is_exact = isinstance(base, Fraction) and isinstance(exponent, Fraction)
    if is_exact and (_bits(base) - 1) * abs(exponent) > _MAX_BITS:
        context = Context(prec=_POWER_DIGITS)
        decimal_base = context.divide(base.numerator, base.denominator)
        decimal_exponent = context.divide(exponent.numerator, exponent.denominator)
        return _approximate(context.power(decimal_base, decimal_exponent))
    return base**exponent


def _whole(value: Any, limit: float = math.inf) -> int:
    if value != int(value):
        raise ValueError("a whole number is needed")
    if abs(value) > limit:
        raise OverflowError
    return int(value)


def _round(value: Any, places: Any = 0) -> Fraction:
    """Halves round away from zero, as in a spreadsheet."""
    scale = Fraction(10) ** _whole(places, MAX_DIGITS)
    exact = Fraction(str(value)) if isinstance(value, float) else Fraction(value)
    magnitude = math.floor(abs(exact) * scale + Fraction(1, 2)) / scale
    return -magnitude if value < 0 else magnitude


def _sqrt(value: Any) -> Any:
    if isinstance(value, Fraction) and value >= 0:
        root = Fraction(math.isqrt(value.numerator), math.isqrt(value.denominator))
        if root * root == value:
            return root
    return math.sqrt(value)


def _combinations(n: Any, k: Any) -> int:
    if k <= n:
        k = min(k, n - k)
    return _count_choices(math.comb, _whole(n), _whole(k))


def _count_choices(function: Callable[[int, int], int], n: int, k: int) -> int:
    if k <= n and k * n.bit_length() > _MAX_COMBINATORIAL_BITS:
        raise OverflowError
    return function(n, k)


def _of_many(function: Callable[[Any], Any]) -> Callable[..., Any]:
    """Let a function of a list be called as f([1, 2]) or as f(1, 2)."""

    def call(*values: Any) -> Any:
        is_one_list = len(values) == 1 and isinstance(values[0], list)
        numbers = values[0] if is_one_list else values
        if _total_bits(numbers) > _MAX_LIST_BITS:
            raise OverflowError
        return function(numbers)

    return call


def _total_bits(numbers: Iterable[Any]) -> int:
    return sum(number.numerator.bit_length() + number.denominator.bit_length() for number in map(Fraction, numbers))


def _functions() -> dict[str, Callable[..., Any]]:
    functions = {name: getattr(math, name) for name in _FROM_MATH.split()}
    for name in _FROM_STATISTICS.split():
        functions[name] = _of_many(getattr(statistics, name))
    return functions | {
        "min": _of_many(min),
        "max": _of_many(max),
        "sum": _of_many(sum),
        "prod": _of_many(math.prod),
        "gcd": _of_many(lambda numbers: math.gcd(*map(_whole, numbers))),
        "lcm": _of_many(lambda numbers: math.lcm(*map(_whole, numbers))),
        "factorial": lambda n: math.factorial(_whole(n, MAX_DIGITS)),
        "comb": _combinations,
        "perm": lambda n, k: _count_choices(math.perm, _whole(n), _whole(k)),
        "ln": math.log,
        "abs": lambda value: abs(value),
        "pow": _power,
        "round": _round,
        "sqrt": _sqrt,
    }


def _refusing_lists(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Python would join or repeat a list with + and *."""

    def apply(left: Any, right: Any) -> Any:
        if isinstance(left, list) or isinstance(right, list):
            raise ValueError("a list belongs in a function such as sum")
        return function(left, right)

    return apply


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: _refusing_lists(operator.add),
    ast.Sub: operator.sub,
    ast.Mult: _refusing_lists(operator.mul),
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def _result(value: Any) -> ToolResult:
    if isinstance(value, bool):
        return ToolResult(text=str(value).lower(), data=value)
    if isinstance(value, float):
        return ToolResult(text=f"{value:.15g}", data=value)
    if not isinstance(value, Fraction):
        raise ValueError("the result is not one number")
    if value.denominator == 1:
        return ToolResult(text=str(value), data=int(value))
    return _decimal_result(value)


def _decimal_result(value: Fraction) -> ToolResult:
    whole_digits = len(str(abs(int(value))))
    context = Context(prec=whole_digits + _SHOWN_DECIMALS)
    number = context.divide(value.numerator, value.denominator)
    text = f"{number:f}" if number.adjusted() > -_SHOWN_DECIMALS else f"{number:e}"
    if context.flags[Inexact]:
        text += " (rounded)"
    fits_a_float = abs(number.adjusted()) < _MAX_FLOAT_EXPONENT
    return ToolResult(text=text, data=float(number) if fits_a_float else None)
