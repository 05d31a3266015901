"""Write the manual's tables of Recipe fields and of model families from their declarations."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path

from nbtoolkit.pretrained.families import FAMILIES, Family
from nbtoolkit.recipe import FIELDS

DOCS = Path(__file__).parents[1] / "docs"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |\n" for cells in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def recipe_table() -> str:
    def row(field: dataclasses.Field) -> list[str]:
        default = "" if field.default is dataclasses.MISSING else repr(field.default).replace("'", '"')
        return [f"`{field.name}`", default, field.metadata["help"]]

    return _table(["Field", "Default", "Meaning"], list(map(row, FIELDS.values())))


def family_table() -> str:
    def cells(family: Family) -> tuple[str, ...]:
        if family.wraps_text:
            return ("as its language model", "likewise", "likewise", "likewise")
        fp16 = "guarded" if family.guards_fp16 else "no" if family.overflows_fp16 else "yes"
        packing = "yes" if family.packing else "no"
        return packing, "yes" if family.fused_layers else "no", fp16, f"`{family.gguf}`" if family.gguf else "no"

    alike: dict[tuple[str, ...], dict[str, None]] = {}
    for name, family in FAMILIES.items():
        alike.setdefault(cells(family), {})[name.removesuffix("_text")] = None
    alike.pop(cells(Family()), None)
    rows = [[", ".join(f"`{name}`" for name in names), *own] for own, names in alike.items()]
    return _table(["`model_type`", "Packing", "Fused layers", "fp16", "GGUF"], [*rows, ["any other", *cells(Family())]])


TABLES = {DOCS / "reference.md": recipe_table, DOCS / "models.md": family_table}

if __name__ == "__main__":
    for page, table in TABLES.items():
        header = re.escape(table().partition("\n")[0])
        page.write_text(re.sub(rf"{header}\n(\|.*\n)*", table(), page.read_text("utf-8")), "utf-8")
