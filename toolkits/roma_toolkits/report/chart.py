"""Charts from a query and a Vega-Lite spec. A chart fetches nothing, and its file refers to nothing outside itself."""

import math
import re
from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from roma_engine import ToolError
from roma_toolkits.report.fonts import missing_glyphs
from roma_toolkits.report.languages import FONTS, display_width, script_of
from roma_toolkits.report.output import ACCENT, MUTED, RULE, Output, printable, require_extra
from roma_toolkits.report.tables import Rows, select

SUFFIXES = (".png", ".svg")
MAX_ROWS = 50_000
MAX_SIDE = 4_000  # In points.

_PIXELS_AN_INCH = 180
_MAX_ERROR_CHARACTERS = 500
_OUTSIDE_PAINT = re.compile(r"url\((?!#)", re.IGNORECASE)
_NO_ADDRESSES = (
    "A chart cannot load or link to anything: remove `url`, `href` and image marks. Its data is the query's."
)
_PALETTE = [
    "#2F5D94",
    "#E08A2E",
    "#3C9A8B",
    "#C4504A",
    "#8668AD",
    "#7C9A3C",
    "#D077A5",
    "#8A6B52",
    "#6FB1DD",
    "#8A929C",
]
_LABELS = {"labelFontSize": 13, "titleFontSize": 13, "labelColor": f"#{MUTED}", "titleColor": f"#{MUTED}"}
_THEME = {
    "view": {"continuousWidth": 520, "continuousHeight": 280, "discreteWidth": 520, "stroke": None},
    "padding": 12,
    "mark": {"color": _PALETTE[0]},
    "range": {"category": _PALETTE},
    "title": {"anchor": "start", "fontSize": 17, "color": f"#{ACCENT}", "offset": 14},
    "axis": _LABELS | {"labelLimit": 260, "gridColor": "#E6E9EE", "domainColor": f"#{RULE}", "tickColor": f"#{RULE}"},
    "axisQuantitative": {"tickCount": 6},
    "legend": _LABELS | {"labelLimit": 260},
    "header": _LABELS,
    "scale": {"bandPaddingInner": 0.25},
}
_MOST_LABELS = 30
_LEVEL_LABEL_CHARACTERS = 64  # How many fit side by side under a chart of the default width.

Spec = dict[str, Any]


def draw_chart(workspace: Path, cache: Path, suffix: str, sql: str, spec: Spec) -> Output:
    require_extra("A chart", "Until then, show the figures in a table.")
    import vl_convert

    notes = []
    if spec.pop("data", None):
        notes.append("The spec's own `data` was replaced by the query's rows")
    _refuse_addresses(spec)
    table = select(workspace, cache, sql, MAX_ROWS)
    if not table.rows:
        raise ToolError("The query gives no rows, so there is nothing to draw.")
    _check_fields(spec, table.columns)

    svg = _render(_with_rows(spec, table, is_ordered=bool(re.search(r"\border\s+by\b", sql, re.IGNORECASE))))
    drawing = ElementTree.fromstring(svg)
    _check_drawing(drawing)
    if suffix == ".svg":
        return Output(svg.encode(), [*table.notes, *notes], table.sources)
    notes += missing_glyphs("".join(drawing.itertext()))
    return Output(vl_convert.svg_to_png(svg, ppi=_PIXELS_AN_INCH), [*table.notes, *notes], table.sources)


def _objects(value: Any) -> Iterator[Spec]:
    """Every JSON object in a value, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _objects(inner)


def _refuse_addresses(spec: Spec) -> None:
    """`allowed_base_urls` stops only data from being fetched. An image mark would still load its file or address."""
    for part in _objects(spec):
        if "url" in part or "href" in part or "image" in (part.get("mark"), part.get("type")):
            raise ToolError(_NO_ADDRESSES)


def _check_fields(spec: Spec, columns: list[str]) -> None:
    """Vega-Lite draws an empty chart for a field that does not exist."""
    known = set(columns)
    for part in _objects(spec):
        if part.keys() & {"data", "pivot", "lookup", "density", "quantile", "impute"}:
            return  # These bring in fields that the spec does not name.
        made = part.get("as", ["key", "value"] if "fold" in part else [])
        known.update(map(str, made) if isinstance(made, list) else [str(made)])
    for part in _objects(spec):
        field = part.get("field")
        if isinstance(field, str) and field != "*" and field.replace("\\", "") not in known:
            raise ToolError(f"The spec uses the field {field!r}, but the query's columns are: {', '.join(columns)}.")


def _with_rows(spec: Spec, table: Rows, *, is_ordered: bool) -> Spec:
    columns = {name: [row[index] for row in table.rows] for index, name in enumerate(table.columns)}
    times = set()
    for part in _objects(spec):
        for side in ("width", "height"):
            if part.get(side) == "container":  # There is none.
                del part[side]
        if isinstance(part.get("encoding"), dict):
            _set_types(part["encoding"], columns)
            _set_defaults(part["encoding"], columns, is_ordered=is_ordered)
    for part in _objects(spec):
        field = part.get("field")
        if isinstance(field, str) and field in columns:
            if part.get("type") == "temporal" or "timeUnit" in part:
                times.add(field)
            part["field"] = re.sub(r"[.\[\]'\"]", r"\\\g<0>", field)  # Otherwise these lead into a nested value.
            if part["field"] != field and "type" in part:
                part.setdefault("title", field)

    records = []
    for row in table.rows:
        cells = zip(table.columns, row, strict=True)
        records.append({name: _json_value(value, is_time=name in times) for name, value in cells})
    return spec | {"data": {"values": records}}


def _set_types(encoding: Spec, columns: dict[str, list[Any]]) -> None:
    """Vega-Lite takes a field with no type for names, which makes nonsense of amounts and dates."""
    has_amount = any(_is_amount(channel) for channel in encoding.values())
    for name in ("theta", "y", "x", "size"):
        channel = encoding.get(name)
        if not isinstance(channel, dict) or channel.keys() & {"type", "aggregate", "bin", "timeUnit"}:
            continue
        kinds = {type(value) for value in columns.get(str(channel.get("field")), ()) if value is not None}
        if kinds and kinds <= {date, datetime}:
            channel["type"] = "temporal"
        elif kinds and kinds <= {int, float, Decimal}:
            # Whole numbers along which amounts are drawn, such as years, are labels if they are few.
            is_label = kinds == {int} and has_amount and len(set(columns[channel["field"]])) <= _MOST_LABELS
            channel["type"] = "ordinal" if is_label else "quantitative"
            has_amount = True


def _is_amount(channel: Any) -> bool:
    return isinstance(channel, dict) and (channel.get("type") == "quantitative" or "aggregate" in channel)


def _set_defaults(encoding: Spec, columns: dict[str, list[Any]], *, is_ordered: bool) -> None:
    """Where the spec does not say, an axis of names keeps the query's order, and its labels are level if they fit."""
    for channel in ("x", "y"):
        axis = encoding.get(channel)
        if not isinstance(axis, dict) or axis.get("type", "nominal") not in ("nominal", "ordinal"):
            continue
        values = columns.get(str(axis.get("field")))
        if not values or axis.keys() & {"aggregate", "bin", "timeUnit"}:
            continue
        if is_ordered and any(isinstance(value, str) for value in values):
            axis.setdefault("sort", None)
        if channel == "x" and isinstance(axis.setdefault("axis", {}), dict):
            labels = set(map(str, values))
            do_fit = len(labels) * max(map(display_width, labels)) <= _LEVEL_LABEL_CHARACTERS
            axis["axis"].setdefault("labelAngle", 0 if do_fit else -40)


def _json_value(value: Any, *, is_time: bool) -> Any:
    if is_time and re.fullmatch(r"\d{4}(-\d\d){0,2}", str(value)):
        # JavaScript takes a bare date for UTC, and shows it in local time: in America, as the day before.
        return f"{value}-01-01"[: len("2026-01-31")] + "T00:00:00"
    if isinstance(value, datetime | date | time):
        return value.isoformat()
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return printable(value) if isinstance(value, str) else value


def _render(spec: Spec) -> str:
    import vl_convert

    # A label is drawn in the first of these fonts that the machine has, so East Asian text needs its own first.
    fonts = [*FONTS.get(script_of(str(spec)), ()), "sans-serif"]
    try:
        return vl_convert.vegalite_to_svg(spec, config=_THEME | {"font": ", ".join(fonts)}, allowed_base_urls=[])
    except ValueError as error:
        reason = str(error).partition("\n    at ")[0][:_MAX_ERROR_CHARACTERS]
        raise ToolError(f"The spec is not valid Vega-Lite. It needs at least `mark` and `encoding`. {reason}") from None


def _check_drawing(drawing: ElementTree.Element) -> None:
    """Colours can come from the rows, so the drawing itself is checked for addresses too."""
    for element in drawing.iter():
        for name, value in element.attrib.items():
            if name.endswith("href") or (not name.startswith("aria-") and _OUTSIDE_PAINT.search(value)):
                raise ToolError(_NO_ADDRESSES)
    if max(float(drawing.attrib["width"]), float(drawing.attrib["height"])) > MAX_SIDE:
        raise ToolError(
            f"The chart would be over {MAX_SIDE:,} points on a side. Draw fewer categories, or set its size."
        )
