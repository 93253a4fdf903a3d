"""`evalkit perf`."""

from typing import TYPE_CHECKING

from ...config.build import build_config
from ...config.common import ConfigFileSettings
from ...config.evalscope import EvalscopeFlags
from ...config.output import OutputSettings
from ...config.settings import PerfSettings
from ..base import Call, LoadCommand

if TYPE_CHECKING:
    from ...results.runs import Runs
    from ...results.selection import Selection


class Perf(LoadCommand):
    """Load-test a server, and store every request's timings.

    examples:
      evalkit perf                      measure the bundled demo server
      evalkit perf --url URL            measure yours
      evalkit perf --url URL --parallel 1 8 32 --input-tokens 1024
      evalkit perf --url URL --rate 5 --dataset-path prompts.jsonl
      evalkit perf --url URL --search rate --slo "ttft<=300ms" "tpot<=50ms"
      evalkit perf --url URL --search rate --slo "ttft<=1s" --input-tokens 256 4096
    """

    settings = (PerfSettings, OutputSettings, ConfigFileSettings, EvalscopeFlags)
    common = (
        *("url", "model", "api_key", "parallel", "rate", "number", "duration"),
        *("input_tokens", "output_tokens", "dataset_path", "slo", "search", "name", "json"),
    )
    plugin_kinds = ("api", "dataset", "tracker")

    def run(self, call: Call) -> "Runs":
        config = build_config(call.without(), call.redactor, PerfSettings)
        call.protect([config])

        from ...run.dry_run import preview
        from ...run.invocation import conclude, start_trackers
        from ...run.measurement import Measurement
        from ...run.planners import choose_planner

        settings, note = config.settings, call.terminal.note
        measurement, criteria = Measurement(config, note), {"fail_on_slo": config.settings.fail_on_slo}
        if settings.dry_run:
            return preview(measurement.steps(), settings.repeat, call.redactor, bool(settings.search or settings.sweep))
        with call.measuring(config, criteria, measurement.loads[0]) as runner, measurement.target.running(note):
            sent_before = runner.store.prompt_sources(measurement.target.shown_urls(call.redactor))
            planner = choose_planner(settings, measurement.steps(sent_before), note)
            start_trackers(runner, measurement.target.model)
            search = runner.follow(planner)

            from ...analysis.searches import as_stored
            from .result import LoadResult  # with NumPy, which the first request need not wait for

            result = LoadResult(runner.runs, criteria, config.redacted, search)
            return conclude(runner, result, search=search and as_stored(search))

    def stored(self, selection: "Selection") -> "Runs":
        from .result import LoadResult

        return LoadResult(selection.runs, selection.criteria, selection.options, selection.searched)


COMMAND = Perf
