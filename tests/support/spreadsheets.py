"""Read and write CSV spreadsheets and Excel workbooks, as an annotator's editor does."""

import csv

import openpyxl


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def write_csv_rows(path, rows, *, encoding="utf-8", delimiter=","):
    with path.open("w", encoding=encoding, errors="replace", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


def save_workbook(path, rows=(), **extra_sheets):
    workbook = openpyxl.Workbook()
    for name, content in {"Sheet": rows, **extra_sheets}.items():
        sheet = workbook[name] if name in workbook else workbook.create_sheet(name)
        for row in content:
            sheet.append(list(row))
    workbook.save(path)
    return path
