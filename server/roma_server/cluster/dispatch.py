"""The owner's side of a leaf: send it to the workers, and wait for what becomes of it."""

from dataclasses import dataclass, field

import anyio

from roma_engine.errors import Failure, Interruption
from roma_engine.runtime.run import Place, Run
from roma_engine.storage.database import Disconnected
from roma_engine.values.tasks import Brief, Result
from roma_server.cluster import tables
from roma_server.cluster.queues import Report

LOOK_SECONDS = 2  # In case a notification is lost.


@dataclass
class _Leaf:
    brief: Brief
    sent: bool = False
    report: Report | None = None
    awaited: list[str] = field(default_factory=list)
    """The steps that it waits for while its worker keeps a call alive."""
    changed: anyio.Event = field(default_factory=anyio.Event)


class Dispatch:
    """A leaf outlives its run's owner. The next owner finds it in flight, or has it replayed from its steps."""

    def __init__(self) -> None:
        self._leaves: dict[str, _Leaf] = {}

    async def perform(self, at: Place, brief: Brief) -> Result:
        run = at.run
        while True:
            if run.journal.halted:
                await run.journal.stop_branch()
            report = await self._send(at, brief)
            if report.result:
                return report.result
            if report.failure:
                raise Failure(*report.failure)
            if report.interruption:
                run.journal.halt(Interruption(*report.interruption))
                run.store.wake(tables.reports_of(run.id))
            elif report.awaited:
                await run.journal.wait_for_any(report.awaited, anyio.Event(), keeps_run=False)

    async def _send(self, at: Place, brief: Brief) -> Report:
        run = at.run
        leaf = _Leaf(brief)
        self._leaves[at.id] = leaf
        run.store.wake(tables.reports_of(run.id))
        try:
            while not (leaf.report or run.journal.halted):
                leaf.changed = anyio.Event()
                if leaf.awaited and await run.journal.wait_for_any(leaf.awaited, leaf.changed, keeps_run=True):
                    continue
                await leaf.changed.wait()
        finally:
            del self._leaves[at.id]
        return leaf.report or Report()

    async def exchange_forever(self, run: Run) -> None:
        """Exchange leaves for reports, many in one commit."""
        while True:
            signal = run.store.signal(tables.reports_of(run.id))
            if run.journal.halted:
                for leaf in self._leaves.values():
                    leaf.changed.set()
            elif self._leaves:
                try:
                    await self._exchange(run)
                except Disconnected:  # Reports may have been lost. Sending a leaf again repeats no call.
                    for leaf in self._leaves.values():
                        leaf.sent = False
                    continue
            await signal.wait(LOOK_SECONDS)

    async def _exchange(self, run: Run) -> None:
        sent = {leaf_id: leaf for leaf_id, leaf in self._leaves.items() if leaf.sent}
        new = {leaf_id: leaf for leaf_id, leaf in self._leaves.items() if not leaf.sent}
        # The longest chains go first, and a run's hundredth leaf goes after another run's first.
        in_order = sorted(new, key=lambda leaf_id: -new[leaf_id].brief.task.rank)
        briefs = {leaf_id: new[leaf_id].brief.model_dump_json(exclude_defaults=True) for leaf_id in in_order}
        all_news = await tables.exchange_leaves(run.store.database, run.record, briefs, first_priority=len(sent) + 1)
        for leaf in new.values():
            leaf.sent = True
        for news in all_news:
            if news.leaf_id in sent:
                _update(sent[news.leaf_id], news)
            elif news.leaf_id in new and not news.report:  # A report from before its sending was for an earlier owner.
                _update(new[news.leaf_id], news)


def _update(leaf: _Leaf, news: tables.LeafNews) -> None:
    report = Report.model_validate_json(news.report) if news.report else None
    if report != leaf.report or news.awaited != leaf.awaited:
        leaf.report = report
        leaf.awaited = news.awaited
        leaf.changed.set()
