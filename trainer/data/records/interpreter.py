"""Finds what one record holds, by `data.fields` and the loss, or says why it does not fit."""

from functools import partial
from pathlib import Path
from typing import Any

from trainer.config.schema import DataConfig
from trainer.data.answers.advice import ways_out
from trainer.data.answers.answer import Answers
from trainer.data.answers.assembly import unit_of
from trainer.data.answers.pairs import read_pair
from trainer.data.answers.record import Record
from trainer.data.answers.rollouts import read_rollouts
from trainer.data.kinds import KINDS, suffix
from trainer.data.records import columns
from trainer.data.records.columnar import columnar_records
from trainer.data.records.decoding import text_blocks
from trainer.data.records.demand import Demand
from trainer.data.records.fields import (
    BadRecord,
    MissingField,
    brief,
    named_columns,
    plain,
    with_plain_names,
)
from trainer.data.records.files import Form
from trainer.data.records.layouts import OPTIONAL_ROLES, Content, is_read, read_record, with_chats
from trainer.data.records.ledger import Issue, Ledger
from trainer.data.records.messages import filled_fields
from trainer.data.records.numbers import Origin
from trainer.data.records.tables import later_header
from trainer.data.sources.paths import Source


class Interpreter:
    """Reads the records of one source. It adds to `notes` what the user should know of them."""

    def __init__(
        self,
        source: Source,
        data: DataConfig,
        demand: Demand,
        ledger: Ledger,
        notes: list[str],
        has_template: bool,
        header: str,
    ) -> None:
        self._source = source
        self._data = data
        self._demand = demand
        self._ledger = ledger
        self._notes = notes
        self._has_template = has_template
        self._header = header
        self._announced: set[str] = set()  # roles that a column fills unasked
        self.misfit: str | None = None  # empty once a record has fitted `data.fields`

    def missing(self, file: Path, place: str, record: dict[str, Any], what: str) -> str:
        if suffix(file) in (".parquet", ".arrow"):  # The proposal needs the other columns too.
            with file.open("rb") as raw:
                record = next(columnar_records(file, raw, suffix(file) == ".parquet", bool))[1]
        hint = ""
        if KINDS.get(suffix(file)) == "table":
            hint = " The first row must name the columns."
            with file.open("rb") as raw:
                head = next(text_blocks(file, raw, self._data.encoding), "")
            if line := later_header(head, partial(is_read, data=self._data)):
                return f"{file}, line {line}: the columns are named here. Remove the lines above."
        ways = (
            ways_out(record, self._data, self._demand.example) if self._has_answers(record) else []
        )
        return f"{file}, {place}: {columns.missing(record, self._data, what, hint, ways)}"

    def refuse_without_fields(self, what: str) -> None:
        if self._demand.needs_records:
            raise BadRecord(self._demand.refusal(what))

    def _has_answers(self, record: dict[str, Any]) -> bool:
        """Whether the record is to be read as a pair or as rollouts."""
        demand = self._demand
        if demand.example != "any":
            return demand.needs_answers
        is_open = self._data.field is None and self._data.format != "text"
        return is_open and unit_of(filled_fields(record), demand.columns) is not None

    def _renamed(self, number: int, place: str, record: Any) -> Any:
        if not (self._data.fields and isinstance(record, dict)):
            return record
        if columns.absent(record, self._data):
            self._ledger.count(Issue.ABSENT)
        if (fitted := columns.renamed(record, self._data)) is not None:
            self.misfit = ""
            record = fitted
        elif self.misfit is None:
            self.misfit = self.missing(self._source.files[number], place, record, "")
        return columns.without(record, self._data.fields.keys() - named_columns(self._data).keys())

    def content(self, number: int, place: str, record: Any, form: Form) -> Content | Answers | None:
        """Read a record, and name the columns that take part without being asked for."""
        data = self._data
        is_table = form is Form.TABLE
        read = partial(self._read, form, record)
        record = self._renamed(number, place, record)
        record = with_chats(record, data) if is_table else record
        try:
            content = read(record, self._ledger)
        except MissingField:
            raise
        except BadRecord as error:
            raise columns.with_ways_out(error, record, data, read) from None
        if (data.fields or is_table) and not isinstance(content, str):
            quiet = self._announced if data.fields else self._announced | {"input", "output"}
            quiet = quiet | {"reward", "output"} if isinstance(content, Answers) else quiet
            roles = [role for role in OPTIONAL_ROLES if role not in quiet]
            for role, way in columns.unnamed(record, data, read, roles):
                self._announced.add(role)
                self._notes.insert(0, f"{self._source.files[number].name}, {place}: {way}")
        return content

    def _read(
        self, form: Form, original: Any, record: Any, ledger: Ledger
    ) -> Content | Answers | None:
        """`original` is the record before `data.fields`, where `loss.columns` finds its names."""
        demand = self._demand
        padded = form is Form.COLUMNAR
        if demand.example == "documents":
            return read_record(record, self._data, padded, ledger)
        if not isinstance(record, dict):
            self.refuse_without_fields(f"the record {brief(record)} has no fields")
            return read_record(record, self._data, padded, ledger)
        names = set(map(plain, demand.columns))
        if not self._has_answers(record):
            return read_record(columns.hiding(record, names), self._data, padded, ledger)
        own = {name: value for name, value in original.items() if plain(name) in names}
        answers = Record(
            with_plain_names(own | record),
            demand.columns,
            self._data,
            form,
            self.origin(),
            ledger,
            self._has_template,
            self._header,
        )
        unit = (
            unit_of(answers.fields, demand.columns) if demand.example == "any" else demand.example
        )
        if unit == "pair":
            return read_pair(answers)
        return read_rollouts(answers, needs_rewards=demand.needs_answers)

    def origin(self) -> Origin:
        number, place = self._ledger.place
        return Origin(number, place, f"{self._source.files[number]}, {place}: ")
