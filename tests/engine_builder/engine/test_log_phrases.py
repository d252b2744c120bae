"""Lines that TensorRT logs while it starts or loads an engine, which no build without a GPU can produce."""

import pytest

from engine_builder.inspection.explain import explain_log


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("6: The engine plan file is not compatible with this version of TensorRT", "foreign_engine"),
        ("Trying to load an engine created with incompatible serialization version (", "foreign_engine"),
        ("CUDA initialization failure with error: 35. Please check", "no_driver"),
        ("CUDA initialization failure with error: 222. Please check", "no_driver"),
        ("CUDA initialization failure with error 2. Please check", "out_of_memory"),
    ],
)
def test_a_line_gets_its_cause(tmp_path, line, code):
    (tmp_path / "log").write_text(f"[E] {line}\n")

    assert [one.code for one in explain_log(tmp_path / "log").messages] == [code]
