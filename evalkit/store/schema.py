"""The tables. Times are seconds, and null means not measured. docs/database.md describes each column."""

from typing import Any

from sqlalchemy import JSON, Boolean, Column, Float, ForeignKey, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()
_JSON = JSON(none_as_null=True)


def _columns(kind: Any, names: str, **options: Any) -> list[Column[Any]]:
    return [Column(name, kind, **options) for name in names.split()]


def _run_id(**options: Any) -> Column[int]:
    return Column("run_id", ForeignKey("runs.id", ondelete="CASCADE"), nullable=False, **options)


invocations = Table(
    "invocations",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("started_at", Float, nullable=False),
    *_columns(_JSON, "config search"),
    sqlite_autoincrement=True,
)

runs = Table(
    "runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("invocation_id", ForeignKey("invocations.id"), nullable=False, index=True),
    *_columns(Integer, "step repeat", nullable=False),
    Column("name", Text),
    Column("tags", _JSON),
    *_columns(Text, "kind status", nullable=False),
    Column("stop_reason", Text),
    *_columns(Float, "started_at updated_at", nullable=False),
    *_columns(Text, "api url model dataset tokenizer"),
    Column("concurrency", Integer),
    Column("rate", Float),
    *_columns(Integer, "input_tokens output_tokens template_tokens shape_seed text_seed scheduled peak_gpu_memory"),
    Column("samples", Integer),
    *_columns(Text, "workload_hash source_hash transport clock"),
    *_columns(_JSON, "config versions machine workers"),
    *_columns(Text, "process former_workload_hash"),
    Column("context_length", Integer),
    *_columns(_JSON, "adapted resumes"),
    sqlite_autoincrement=True,
)

requests = Table(
    "requests",
    metadata,
    _run_id(primary_key=True),
    Column("seq", Integer, primary_key=True),
    Column("warmup", Boolean, nullable=False),
    Column("status", Text, nullable=False),
    *_columns(Text, "error_kind error"),
    *_columns(Integer, "http_status worker replica conversation turn attempt sitting"),
    *_columns(Text, "prompt_id model label"),
    *_columns(Float, "due_time start_time end_time send_delay slot_wait connect_time client_lag"),
    *_columns(Float, "ttft time_to_answer latency tpot mean_itl max_itl"),
    *_columns(Integer, "prompt_tokens completion_tokens cached_tokens reasoning_tokens"),
    *_columns(Integer, "image_tokens video_tokens audio_tokens output_events output_words output_characters"),
    *_columns(Integer, "inputs tool_call_count valid_tool_calls"),
    Column("audio_seconds", Float),
    *_columns(Text, "token_source prompt_token_source finish_reason response_id"),
    *_columns(Integer, "asked_prompt_tokens shared_tokens min_tokens max_tokens"),
    *_columns(Boolean, "resent reused mask_ignored"),
    *_columns(Boolean, "buffered cumulative summarized usage_mismatch n_ignored"),
    *_columns(Integer, "text_tokens least_prompt_tokens turns"),
    Column("think_time", Float),
    # The big ones come last, so that reading the others touches no overflow page.
    *_columns(LargeBinary, "inter_token_latencies tokens_per_event"),
    *_columns(_JSON, "prompt_token_ids token_ids tool_calls extra"),
    *_columns(Text, "prompt output reasoning"),
)

scores = Table(
    "scores",
    metadata,
    _run_id(primary_key=True),
    Column("sample_id", Text, primary_key=True),
    Column("seq", Integer, nullable=False),
    *_columns(Float, "score weight", nullable=False),
    *_columns(Boolean, "answered extracted cut_off", nullable=False),
    *_columns(Text, "metric scorer", nullable=False),
    *_columns(Text, "subset reference prediction output_hash"),
    Column("details", _JSON),
    Column("redacted", Boolean),
)

stalls = Table(
    "stalls",
    metadata,
    _run_id(index=True),
    Column("worker", Integer, nullable=False),
    *_columns(Float, "time seconds", nullable=False),
)

server_samples = Table(
    "server_samples",
    metadata,
    _run_id(index=True),
    *_columns(Text, "metric kind", nullable=False),
    *_columns(Float, "time value", nullable=False),
)

run_metrics = Table(
    "run_metrics",
    metadata,
    _run_id(primary_key=True),
    *_columns(Text, "metric stat", primary_key=True),
    Column("value", Float),
)
