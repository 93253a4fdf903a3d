"""The database's format version, and the steps from each version to the next."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, text

from .schema import metadata


class Correction(NamedTuple):
    """A new value for a column of older rows, in SQL that both kinds of database take."""

    table: str
    column: str
    value: str
    where: str


class Migration(NamedTuple):
    """The step from one format to the next: the columns that each table gains, and the corrections of older rows."""

    columns: Mapping[str, str]  # they are null in the older rows
    corrections: Sequence[Correction] = ()
    tables: Sequence[str] = ()  # the new ones


_TO_FORMAT_2 = Migration(
    {
        "invocations": "findings JSON",
        "runs": """reader TEXT, former_workload_hash TEXT, context_length INTEGER, adapted JSON, resumes JSON,
            classes JSON, summary_version TEXT, summary TEXT""",
        "requests": """buffered BOOLEAN, cumulative BOOLEAN, summarized BOOLEAN, usage_mismatch BOOLEAN,
            n_ignored BOOLEAN, text_tokens INTEGER, least_prompt_tokens INTEGER, turns INTEGER, think_time FLOAT,
            linger FLOAT, traffic_class TEXT, sub_agent TEXT, abandon_after FLOAT, ends_conversation BOOLEAN,
            own_marker BOOLEAN, foreign_marker BOOLEAN, logprobs BLOB, reasoning TEXT""",
        "scores": "redacted BOOLEAN, explanation TEXT, other_scores JSON, judge TEXT, unscored TEXT",
    }
)
_TO_FORMAT_3 = Migration(
    {
        "invocations": "command TEXT, criteria JSON, verdict JSON",
        "runs": "prompt_sources JSON, role TEXT, revisions JSON, model_aliases JSON, outline BLOB",
        "requests": """drafted_tokens INTEGER, accepted_tokens INTEGER, reply_model TEXT, repetition FLOAT,
            replayed BOOLEAN, filtered BOOLEAN, queue_time FLOAT, prefill_time FLOAT""",
        "scores": "timed_out BOOLEAN",
    },
    [
        # Format 1 did not record which scores rest on masked text. Any with a mask may, if its run had a secret.
        Correction(
            "scores",
            "redacted",
            "TRUE",
            """redacted IS NULL AND EXISTS (
                SELECT 1 FROM runs JOIN requests ON requests.run_id = runs.id
                WHERE runs.id = scores.run_id AND requests.seq = scores.seq AND CAST(runs.config AS TEXT) LIKE '%***%'
                AND (requests.output LIKE '%***%' OR CAST(requests.tool_calls AS TEXT) LIKE '%***%'
                    OR scores.reference LIKE '%***%' OR CAST(scores.details AS TEXT) LIKE '%***%'))""",
        ),
        # Format 1 forced the length of synthetic replies on a server that it started, and left that out of the hash.
        # Such a run must not pass for one whose replies ended freely.
        Correction(
            "runs",
            "workload_hash",
            "workload_hash || '-forced'",
            """former_workload_hash IS NULL AND api IN ('local', 'local_vllm')
                AND (dataset LIKE 'random%' OR dataset LIKE 'speed_benchmark%' OR dataset = 'mooncake')
                AND kind = 'perf' AND CAST(config AS TEXT) NOT LIKE '%"ignore_eos"%'""",
        ),
        # The command was not stored, but its findings or its runs show it.
        Correction(
            "invocations",
            "command",
            """CASE WHEN CAST(findings AS TEXT) LIKE '_"tune"%' THEN 'tune' ELSE (
                SELECT MIN(CASE WHEN {interleaved} IS NOT NULL THEN 'ab' WHEN kind = 'imported' THEN 'import'
                    WHEN kind = 'scoring' THEN 'fidelity' ELSE kind END)
                FROM runs WHERE invocation_id = invocations.id) END""",
            "TRUE",
        ),
        # Nor was its verdict. Its runs alone must show whether it ended.
        Correction("invocations", "verdict", "{to_json}('{{}}')", "TRUE"),
        # An attainment above 1 was a percentage.
        Correction("invocations", "config", "{with_attainment_divided}", "{attainment} > 1"),
        # A search's message named its best run, whose id changes when it is copied to another database.
        Correction(
            "invocations",
            "search",
            "{to_json}(REPLACE(CAST(search AS TEXT), ' (run ' || {best_run} || ')', ''))",
            "{best_run} IS NOT NULL",
        ),
    ],
    ["images"],
)
# MIGRATIONS[n] takes format n + 1 to n + 2. Once released, one never changes: it is what some user's file needs.
MIGRATIONS = [_TO_FORMAT_2, _TO_FORMAT_3]

_POSTGRES_TYPES = {"INTEGER": "BIGINT", "BLOB": "BYTEA"}
_PHRASES = {
    "sqlite": {
        "to_json": "",
        "best_run": "json_extract(search, '$.best_run')",
        "interleaved": "json_extract(runs.config, '$.interleaved')",
        "attainment": "json_extract(config, '$.slo_attainment')",
        "with_attainment_divided": """json_set(
            config, '$.slo_attainment', json_extract(config, '$.slo_attainment') / 100.0)""",
    },
    "postgresql": {
        "to_json": "json",
        "best_run": "(search ->> 'best_run')",
        "interleaved": "(runs.config ->> 'interleaved')",
        "attainment": "CAST(config ->> 'slo_attainment' AS FLOAT)",
        "with_attainment_divided": """json(jsonb(config) || jsonb_build_object(
            'slo_attainment', CAST(config ->> 'slo_attainment' AS FLOAT) / 100))""",
    },
}


def current_version() -> int:
    """Return the number of the format that this evalkit writes."""
    return len(MIGRATIONS) + 1


def upgrade(connection: Connection, version: int) -> None:
    """Bring the tables of format `version`, 0 if there are none, up to date within the caller's transaction."""
    if version == 0:
        metadata.create_all(connection, checkfirst=False)
        return
    for step in MIGRATIONS[version - 1 :]:
        for table in step.tables:
            metadata.tables[table].create(connection)
        for table in step.columns:
            for name, kind in _new_columns(connection, step, table):
                _execute(connection, f"ALTER TABLE {table} ADD COLUMN {name} {kind}")
        for table, column, value, where in step.corrections:
            _execute(connection, f"UPDATE {table} SET {column} = {value} WHERE {where}")


def present_as_current(connection: Connection, version: int) -> None:
    """Let one connection read an older format without changing the database, which may be read-only or shared.

    A temporary view hides the table of the same name, and shows what `upgrade` would make of it.
    """
    if version in (0, current_version()):
        return
    schema = connection.dialect.identifier_preparer.quote(connection.dialect.default_schema_name or "main")
    steps = MIGRATIONS[version - 1 :]
    for table in metadata.sorted_tables:  # a correction of `scores` reads the views of the tables before it
        if any(table.name in step.tables for step in steps):
            nulls = (f"CAST(NULL AS {c.type.compile(connection.dialect)}) AS {c.name}" for c in table.columns)
            _execute(connection, f"CREATE TEMP VIEW {table.name} AS SELECT {', '.join(nulls)} WHERE FALSE")
            continue
        added = [column for step in steps for column in _new_columns(connection, step, table.name)]
        padded = ", ".join(["*", *(f"CAST(NULL AS {kind}) AS {name}" for name, kind in added)])
        shown = {column.name: column.name for column in table.columns}
        for fix in (fix for step in steps for fix in step.corrections if fix.table == table.name):
            shown[fix.column] = f"CASE WHEN {fix.where} THEN {fix.value} ELSE {shown[fix.column]} END"
        columns = ", ".join(f"{value} AS {name}" for name, value in shown.items())
        stored = f"(SELECT {padded} FROM {schema}.{table.name}) AS {table.name}"
        _execute(connection, f"CREATE TEMP VIEW {table.name} AS SELECT {columns} FROM {stored}")


def _new_columns(connection: Connection, step: Migration, table: str) -> list[tuple[str, str]]:
    types = _POSTGRES_TYPES if connection.dialect.name == "postgresql" else {}
    declared = [column.split() for column in step.columns.get(table, "").split(",") if column]
    return [(name, types.get(kind, kind)) for name, kind in declared]


def _execute(connection: Connection, statement: str) -> None:
    connection.execute(text(statement.format_map(_PHRASES[connection.dialect.name])))
