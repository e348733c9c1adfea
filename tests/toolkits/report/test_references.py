import pytest

from roma_engine import Source
from roma_toolkits.report.documents import Draft
from roma_toolkits.report.documents.markdown import read_markdown


@pytest.mark.parametrize(
    ("ending", "entries"),
    [
        ("## Next steps\n1. Hire\n2. Sell", 1),
        ("## Sources\n1. The annual report", 0),
        ("## Read on\n1. https://a.example", 0),
    ],
)
def test_only_a_list_of_sources_takes_the_place_of_the_references(tmp_path, ending, entries):
    draft = Draft(f"Sales rose [1].\n\n{ending}", tmp_path, "a.html", citable=[Source(uri="https://a.example")])
    assert len(read_markdown(draft).references) == entries
