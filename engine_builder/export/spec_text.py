"""A spec as TOML that people can read and edit."""

import json
import textwrap
from typing import Any

from quantrt.spec.file import Table

_WIDTH = 110


def spec_text(spec: Table) -> str:
    return "\n".join(_table(spec, "")).strip() + "\n"


def _table(table: Table, prefix: str) -> list[str]:
    own, nested = [], []
    for key, value in table.items():
        if isinstance(value, dict):
            nested += ["", f"[{prefix}{key}]", *_table(value, f"{prefix}{key}.")]
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            nested += [line for row in value for line in ("", f"[[{prefix}{key}]]", *_table(row, ""))]
        elif len(line := f"{key} = {_value(value)}") > _WIDTH and isinstance(value, list):
            own += [f"{key} = [", textwrap.indent(_rows(value), "    "), "]"]
        else:
            own.append(line)
    return own + nested


def _rows(values: list[Any]) -> str:
    rows = [""]
    for item in map(_value, values):
        if rows[-1] and len(rows[-1]) + len(item) > _WIDTH - 6:
            rows.append("")
        rows[-1] += f"{item}, "
    return "\n".join(row.rstrip() for row in rows)


def _value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    return f"{value:.7g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
