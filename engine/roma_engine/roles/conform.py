"""Giving a result the data that its task's schema asks for."""

import json

from roma_engine.runtime.run import Place
from roma_engine.text.json_replies import Unusable, read_data
from roma_engine.values.tasks import Brief, Finding, Result


async def conform(at: Place, result: Result) -> Result:
    """The result with that data. If it does not hold the data already, the aggregator converts it."""
    schema = at.task.output_schema
    if schema is None or result.failed or result.items is not None:
        return result

    candidates = []
    if result.data is not None:
        candidates.append(json.dumps(result.data))
    if not result.joined:  # A value found in one of several joined results would not be the whole.
        candidates.append(result.text)
    for text in candidates:
        try:
            return result.model_copy(update={"data": read_data(text, schema)})
        except Unusable:
            continue

    only = Finding(key="result", goal=at.task.goal, result=result)
    converted = await at.run.roles.aggregate(at / "convert", Brief(task=at.task, findings={only.key: only}))
    return converted.model_copy(update={"gaps": result.gaps, "sources": result.sources})
