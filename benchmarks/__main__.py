"""Run the benchmarks: `python -m benchmarks [NAME ...]`, from the checkout, with the `benchmarks` extra installed."""

import sys

import anyio

from benchmarks import (
    citations,
    delegation,
    host_mode,
    items,
    open_project,
    reading,
    reliability,
    repository,
    search,
    waiting,
    weight,
)

ALL = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(waiting.wide, waiting.thousand, waiting.graphs, waiting.four_slots, waiting.rate_limit),
        waiting.outage,
        *(weight.engine, weight.ten_thousand, weight.start_up, weight.history, weight.soak),
        *(reliability.chaos, reliability.verification),
        *(delegation.host_context, delegation.work_call),
        *(items.contracts, items.long_document, items.refresh, items.rows),
        citations.hostile_text,
        repository.editing_leaves,
        *(reading.long_pdf, reading.many_files),
        host_mode.respond,
        open_project.project_files,
        *(search.search, search.search_postgres),
    )
}


async def main(names):
    for name in names:
        print(f"{name}: {ALL[name].__doc__}", flush=True)
        for figure, value in (await ALL[name]()).items():
            print(f"  {figure:<45} {value:>12,.3f}".removesuffix(".000"), flush=True)


if set(sys.argv[1:]) - set(ALL):
    sys.exit(f"{__doc__}\nNames: {', '.join(ALL)}")
anyio.run(main, sys.argv[1:] or ALL)
