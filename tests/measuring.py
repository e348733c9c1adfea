"""The commands `eval` and `tune` in this process, with a scripted model."""

import json
from functools import partial

from typer.testing import CliRunner

from roma_engine import Reply, Traits, Usage
from roma_server.app import open_runs
from roma_server.cli.commands import app
from tests.harness import scripted

CENT_A_CALL = Traits(max_tokens=1000, input_price=0.0, output_price=1e-5)


class Commands:
    def __init__(self, monkeypatch):
        self.calls = []
        self._monkeypatch = monkeypatch

    def use(self, script, traits=None):
        model = scripted(script, self.calls, traits)
        self._monkeypatch.setattr("roma_server.app.open_runs", partial(open_runs, model=model))

    def use_priced(self, script):
        def priced(call):
            tokens = call.request.max_tokens
            reply = script(call)
            usage = Usage(model_calls=1, output_tokens=tokens, cost_usd=tokens * CENT_A_CALL.output_price)
            return Reply(text=reply if isinstance(reply, str) else json.dumps(reply), usage=usage)

        self.use(priced, CENT_A_CALL)

    def invoke(self, *words):
        self.calls.clear()
        return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)

    def json(self, *words):
        result = self.invoke(*words, "--json")
        assert result.stdout, result.output
        return json.loads(result.stdout) | {"exit": result.exit_code}
