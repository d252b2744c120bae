import json

import pytest

from quantrt.console import say_json_line


@pytest.mark.parametrize("text", ["cat", "a\nb\x1b[2J", "\x7f", "\x9b", "Straße 猫", "\udcff.jpg"])
def test_a_line_of_json_is_printable_ascii_and_keeps_its_text(text, capsys):
    say_json_line(value := {"file": text, "box": [0.1, 1e-5], "drawing": None})
    line = capsys.readouterr().out.removesuffix("\n")
    assert line.isascii() and line.isprintable()
    assert json.loads(line) == value
