"""The `calculator` toolkit. Numbers are fractions until a function makes them inexact, and none may grow large."""

import ast
import math
import operator
import statistics
from collections.abc import Callable
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from typing import Annotated, Any

from anyio.to_thread import run_sync
from pydantic import Field

from roma_engine import Strict, Tool, ToolError, Toolkit, ToolkitConfig, ToolResult

MAX_DIGITS = 4_000
_MAX_BITS = int(MAX_DIGITS / math.log10(2))
_TOO_LARGE = f"A number is too large. The limit is {MAX_DIGITS:,} digits, or 1e308 if inexact. Try logarithms."
_INEXACT = "exp log log2 log10 sin cos tan asin acos atan atan2 sinh cosh tanh degrees radians hypot cbrt erf gamma"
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
    from simpleeval import InvalidExpression, SimpleEval

    functions = _functions()
    names = {"pi": math.pi, "e": math.e, "tau": math.tau}
    evaluator = SimpleEval(operators=_OPERATORS, functions=functions, names=names)
    source = expression.encode(errors="replace")

    def literal(node: ast.Constant) -> Fraction:
        if type(node.value) not in (int, float):
            raise ValueError("only real numbers are allowed")
        written = source[node.col_offset : node.end_col_offset].decode()
        number = Decimal(written if isinstance(node.value, float) else int(written, 0))
        if abs(number.adjusted()) > MAX_DIGITS:
            raise OverflowError
        return Fraction(number)

    def checked(handler: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda node: _bounded(handler(node))

    allowed = (ast.Name, ast.UnaryOp, ast.BinOp, ast.Compare, ast.Call)
    evaluator.nodes = {kind: checked(evaluator.nodes[kind]) for kind in allowed} | {
        ast.Constant: checked(literal),
        ast.List: lambda node: [evaluator.eval(expression, item) for item in node.elts],
    }
    try:
        tree = ast.parse(expression, mode="eval").body
        if isinstance(tree, ast.Tuple):
            raise ToolError("Give one expression, with a decimal point and no thousands separators.")
        return _result(evaluator.eval(expression, tree))
    except ZeroDivisionError:
        raise ToolError("The expression divides by zero.") from None
    except ArithmeticError:
        raise ToolError(_TOO_LARGE) from None
    except (RecursionError, MemoryError):
        raise ToolError("The expression is nested too deeply. Split it, or use sum([...]).") from None
    except (SyntaxError, InvalidExpression, TypeError, ValueError) as error:
        raise ToolError(
            f"Cannot calculate that: {str(error)[:300]}. Use numbers, + - * / // % **, and {', '.join(functions)}."
        ) from None


def _bounded(value: Any) -> Any:
    if isinstance(value, complex):
        raise ValueError("the result is not a real number")
    if isinstance(value, float) and not math.isfinite(value):
        raise OverflowError
    if type(value) in (int, Fraction):
        if value.numerator.bit_length() > _MAX_BITS or value.denominator.bit_length() > _MAX_BITS:
            return _inexact(float(value))
        return Fraction(value)
    return value


def _inexact(value: float) -> float:
    if value == 0:
        raise OverflowError
    return value


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction):
        bits = max(base.numerator.bit_length(), base.denominator.bit_length()) - 1
        if bits * abs(exponent) > _MAX_BITS:
            context = Context(prec=50)
            decimals = (context.divide(n.numerator, n.denominator) for n in (base, exponent))
            return _inexact(float(context.power(*decimals)))
    return base**exponent


def _whole(value: Any, most: float = math.inf) -> int:
    if value != int(value):
        raise ValueError("a whole number is needed")
    if abs(value) > most:
        raise OverflowError
    return int(value)


def _round(value: Any, places: Any = 0) -> Fraction:
    """Halves round away from zero, as in a spreadsheet."""
    scale = Fraction(10) ** _whole(places, MAX_DIGITS)
    exact = Fraction(str(value)) if isinstance(value, float) else Fraction(value)
    return math.floor(abs(exact) * scale + Fraction(1, 2)) / scale * (-1 if value < 0 else 1)


def _sqrt(value: Any) -> Any:
    if isinstance(value, Fraction) and value >= 0:
        root = Fraction(math.isqrt(value.numerator), math.isqrt(value.denominator))
        if root * root == value:
            return root
    return math.sqrt(value)


def _choose(function: Callable[[int, int], int], n: int, k: int) -> int:
    if k <= n and k * n.bit_length() > 20 * _MAX_BITS:
        raise OverflowError
    return function(n, k)


def _functions() -> dict[str, Callable[..., Any]]:
    def of_many(function: Callable[[Any], Any]) -> Callable[..., Any]:
        def call(*values: Any) -> Any:
            numbers = values[0] if len(values) == 1 and isinstance(values[0], list) else values
            if sum(n.numerator.bit_length() + n.denominator.bit_length() for n in map(Fraction, numbers)) > 200_000:
                raise OverflowError
            return function(numbers)

        return call

    summaries = ("mean", "median", "stdev", "pstdev", "variance", "pvariance")
    return {
        **{name: getattr(math, name) for name in (*_INEXACT.split(), "floor", "ceil", "trunc")},
        **{name: of_many(getattr(statistics, name)) for name in summaries},
        **{function.__name__: of_many(function) for function in (min, max, sum, math.prod)},
        "gcd": of_many(lambda numbers: math.gcd(*map(_whole, numbers))),
        "lcm": of_many(lambda numbers: math.lcm(*map(_whole, numbers))),
        "factorial": lambda n: math.factorial(_whole(n, MAX_DIGITS)),
        "comb": lambda n, k: _choose(math.comb, _whole(n), _whole(min(k, n - k) if k <= n else k)),
        "perm": lambda n, k: _choose(math.perm, _whole(n), _whole(k)),
        "ln": math.log,
        "abs": lambda value: abs(value),
        "pow": _power,
        "round": _round,
        "sqrt": _sqrt,
    }


def _arithmetic(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        if isinstance(left, list) or isinstance(right, list):
            raise ValueError("a list belongs in a function such as sum")
        return function(left, right)

    return apply


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: _arithmetic(operator.add),
    ast.Sub: operator.sub,
    ast.Mult: _arithmetic(operator.mul),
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
    context = Context(prec=30 + len(str(abs(int(value)))))
    number = context.divide(value.numerator, value.denominator)
    text = f"{number:f}" if number.adjusted() > -30 else f"{number:e}"
    data = float(number) if abs(number.adjusted()) < 300 else None
    return ToolResult(text=f"{text} (rounded)" if context.flags[Inexact] else text, data=data)
