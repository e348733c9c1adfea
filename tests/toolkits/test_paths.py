import pytest

from roma_toolkits.paths import is_readable


@pytest.mark.parametrize(
    ("path", "roots", "expected"),
    [
        ("user/report.txt", ["user"], True),
        ("user-2/report.txt", ["user"], False),
        ("user/report.txt", [], False),
        ("user/roma/roma.toml", ["user"], False),
        ("user/roma/inbox/report.txt", ["user", "user/roma/inbox"], True),
        ("user/roma/roma.toml", ["user", "user/roma/inbox"], False),
    ],
)
def test_a_root_exposes_the_home_only_if_it_lies_inside_it(tmp_path, path, roots, expected):
    roots = [tmp_path / root for root in roots]
    assert is_readable(tmp_path.resolve() / path, roots, tmp_path / "user/roma") is expected
