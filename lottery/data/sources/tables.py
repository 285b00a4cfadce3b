"""Reads the cells of CSV files and workbooks, and finds their header rows."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from lottery.errors import InputError

CSV_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_DELIMITERS = ",;\t|"
_MAX_ROWS_ABOVE_HEADER = 20
_FORMULA = re.compile(r"\s*[-+=@]")
_MISSING_VALUE = re.compile(r"NA|<NA>|[Nn]/[Aa]|NaN|nan|NULL|null|#N/A|#[A-Z/0]+[!?]")
"""Matches the missing-value and error markers of R, pandas and spreadsheets."""

HeaderPredicate = Callable[[list[str]], bool]
_NumberedRow = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    """The non-empty rows below a header, each with one cell per column."""

    file: Path
    sheet_name: str | None
    header: list[str]
    row_numbers: list[int]
    rows: list[list[str]]

    def get_column(self, index: int) -> list[str]:
        """Return a column's cells, with an empty string for each missing-value marker."""
        return [_parse_cell(row[index]) for row in self.rows]

    def format_location(self, row_index: int) -> str:
        number = self.row_numbers[row_index]
        if self.sheet_name is None:
            return f"{self.file}, line {number}"
        return f'{self.file}, sheet "{self.sheet_name}", row {number}'


def read_tables(file: Path, header_predicates: Iterable[HeaderPredicate]) -> list[Table]:
    """Return the table of a CSV file, or of each sheet of a workbook that has a header row.

    The first of `header_predicates` that accepts any row defines the header.
    """
    is_workbook = file.suffix.lower() in WORKBOOK_SUFFIXES
    sheets = _read_sheets(file) if is_workbook else {}
    text = "" if is_workbook else _read_text(file)
    for is_header in header_predicates:
        for delimiter in _DELIMITERS:
            first_rows = _parse_csv(text[:50_000], delimiter, file)
            if header := _find_header(first_rows, is_header):
                rows = _parse_csv(text, delimiter, file)
                return [_create_table(file, None, header, rows)]
        if tables := [
            _create_table(file, name, header, sheet)
            for name, sheet in sheets.items()
            if (header := _find_header(sheet, is_header))
        ]:
            return tables
    lines = (",".join(cells) for sheet in sheets.values() for _, cells in sheet if any(cells))
    first_line = next(lines, text.strip().partition("\n")[0])
    raise MissingHeaderError(
        f'{file} has no header row with the columns "path" and "label". It starts with: '
        f"{first_line[:80]!r}"
    )


class MissingHeaderError(InputError):
    """The file is a table, but none of its first rows names a path and a label column."""


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f'{file} is not UTF-8 text. Save it as "CSV UTF-8", or as an .xlsx workbook.'
        ) from error


def _parse_csv(text: str, delimiter: str, file: Path) -> Iterator[_NumberedRow]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [_format_cell(cell) for cell in cells]
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}.") from error


def _read_sheets(file: Path) -> dict[str, list[_NumberedRow]]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    has_merges = file.suffix.lower() != ".ods"
    sheets = {}
    try:
        with CalamineWorkbook.from_path(file) as workbook:
            for metadata in workbook.sheets_metadata:
                if metadata.visible != SheetVisibleEnum.Visible:
                    continue
                sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=has_merges)
                rows = sheets[metadata.name] = sheet.to_python(skip_empty_area=False)
                # A label or a subject that spans rows is stored in the first of them only.
                for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
                    for row in rows[top + 1 : bottom + 1]:
                        row[left : left + 1] = rows[top][left : left + 1]
    except (CalamineError, OSError) as error:
        raise InputError(
            f"{file} cannot be read as a workbook ({error}). Save it again without a password, "
            'or as "CSV UTF-8".'
        ) from error
    return {
        name: [(number, list(map(_format_cell, row))) for number, row in enumerate(rows, 1)]
        for name, rows in sheets.items()
    }


def escape_cell(text: str) -> str:
    """Prefix an apostrophe to text that would be read as a formula or as a missing value."""
    return f"'{text}" if _needs_escape(text) else text


def _needs_escape(text: str) -> bool:
    return bool(_FORMULA.match(text.lstrip("'")) or _MISSING_VALUE.fullmatch(text.lstrip("'")))


def _parse_cell(cell: str) -> str:
    if cell.startswith("'") and _needs_escape(cell):
        return cell[1:]
    return "" if _MISSING_VALUE.fullmatch(cell) else cell


def _format_cell(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # Workbooks store integers as floats.
        value = int(value)
    return str(value).strip().strip("\u200b\ufeff")


def _find_header(rows: Iterable[_NumberedRow], is_header: HeaderPredicate) -> _NumberedRow | None:
    return next((row for row in islice(rows, _MAX_ROWS_ABOVE_HEADER) if is_header(row[1])), None)


def _create_table(
    file: Path, sheet_name: str | None, header_row: _NumberedRow, rows: Iterable[_NumberedRow]
) -> Table:
    header_number, header = header_row
    table = Table(file, sheet_name, header, [], [])
    for number, cells in rows:
        if number > header_number and any(cells) and cells != header:
            table.row_numbers.append(number)
            table.rows.append((cells + [""] * len(header))[: len(header)])
            if any(cells[len(header) :]):
                raise InputError(
                    f"{table.format_location(-1)}: its cells do not match the header. Put a cell "
                    "that contains the delimiter in quotes, and close every quote."
                )
    return table
