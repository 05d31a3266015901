"""Writing the same pairs of prompt and answer in every supported form."""

import csv
import gzip
import io
import json
from pathlib import Path

import yaml

from tests.tiny import chat


def chats(pairs):
    return [chat(*pair) for pair in pairs]


def write(name, content, encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return name


def table(records, separator=",", end="\r\n", **options):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(records[0]), delimiter=separator, lineterminator=end, **options)
    writer.writeheader()
    writer.writerows(records)
    return buffer.getvalue()


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def workbook(name, sheets):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.iter_rows() for cell in row if isinstance(cell.value, str)):
            cell.data_type = "s"
    book.save(name)
    return name


def parquet(records):
    import pyarrow
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "d.parquet")
    return "d.parquet"


def frame(records):
    import pandas

    return pandas.DataFrame(records)


def dataset(records):
    import datasets

    return datasets.Dataset.from_list(records)


FLAT_FORMATS = {
    "alpaca": lambda p, a: {"instruction": p, "input": "", "output": a},
    "dolly": lambda p, a: {"instruction": p, "context": "", "response": a, "category": "open_qa"},
    "completion": lambda p, a: {"prompt": p, "completion": a},
    "question": lambda p, a: {"answer": a, "question": p},
    "instructlab": lambda p, a: {"system": "", "user": p, "assistant": a},
    "classes": lambda p, a: {"text": p, "category": a},
}
NESTED_FORMATS = {
    "openai": chat,
    "parts": lambda p, a: chat([{"type": "text", "text": p}], [{"type": "text", "text": a}]),
    "sharegpt": lambda p, a: {"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": a}]},
    "conversational": lambda p, a: {"prompt": chat(p, a)["messages"][:1], "completion": chat(p, a)["messages"][1:]},
}
TABLES = {
    "csv": lambda records: write("d.csv", table(records)),
    "semicolons": lambda records: write("d.csv", table(records, ";", "\n"), "utf-8-sig"),
    "quoted": lambda records: write("d.csv", table(records, quoting=csv.QUOTE_ALL)),
    "tsv": lambda records: write("d.tsv", table(records, "\t")),
    "unicode text": lambda records: write("d.txt", table(records, "\t"), "utf-16"),
    "xlsx": lambda records: workbook("d.xlsx", {"a": [list(records[0]), *(list(r.values()) for r in records)]}),
}
STRUCTURES = {
    "list": list,
    "jsonl": lambda records: write("d.jsonl", json_lines(records)),
    "gzip": lambda records: write("d.jsonl.gz", gzip.compress(json_lines(records).encode())),
    "json": lambda records: write("d.json", json.dumps(records, indent=2)),
    "lines in json": lambda records: write("d.json", json_lines(records), "utf-16"),
    "array in jsonl": lambda records: write("d.jsonl", json.dumps(records)),
    "wrapped": lambda records: write("d.json", json.dumps({"version": 1, "data": records}, indent=1)),
    "yaml": lambda records: write("d.yaml", yaml.safe_dump(records)),
    "parquet": parquet,
    "frame": frame,
    "dataset": dataset,
}
