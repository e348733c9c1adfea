import pytest

from roma_toolkits.formats.text import extract

PROSE = "<p>" + "The harbour has been dredged each spring for as long as anyone recalls. " * 5 + "</p>"


@pytest.mark.parametrize("media_type", ["", "text/html"])
def test_headings_linked_cells_and_spans_are_kept(media_type):
    page = f"""<html><body><nav>Home</nav><h1>Harbour</h1>{PROSE}<h2>Ships</h2><table>
    <tr><th rowspan="2">Year<th colspan="2">Calls<tr><th>In<th>Out
    <tr><td rowspan="2"><div><a href="/y">1990</a></div><td>4<td><ul><li><a href="/a">Tern</a><li>Gull</ul>
    <tr><td>10<sup>3</sup><td>a|b</table>{PROSE}</body></html>"""
    text = extract(page.encode(), "a.html", media_type).text
    assert text.startswith("# Harbour") and "## Ships" in text
    assert [line for line in text.splitlines() if line.startswith("|")] == [
        "| Year | Calls | Calls |",
        "| --- | --- | --- |",
        "| Year | In | Out |",
        "| 1990 | 4 | Tern; Gull |",
        "| 1990 | 10^3 | a\\|b |",
    ]


def test_what_is_nested_too_deeply_is_not_lost_silently():
    document = extract(b"<html><p>Start</p>" + b"<div>" * 5_000 + b"End")
    assert "End" in document.text or "nested too deeply" in document.unread[0].reason
