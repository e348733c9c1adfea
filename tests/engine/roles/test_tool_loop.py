"""Leaves that act: the loop, consent, side effects and files."""

import json
import re
import stat
from pathlib import Path

import anyio
import pytest

from roma_engine import Approval, OutcomeUnknown, Source, Tool, ToolContext, ToolError, Toolkit, ToolResult, Traits
from tests.harness import Refused, inside
from tests.provider import plan, splitting
from tests.toolkits.pdf import pdf

PNG = b"\x89PNG\r\n\x1a\n"


def use(tool, **arguments):
    return {"tool": tool, "arguments": arguments}


def acting(*turns):
    """An executor that makes these calls, a turn each, and answers with their outputs."""

    def script(call):
        if call.role != "executor":
            return None
        done = sum(message.role == "assistant" for message in call.request.messages)
        return turns[done] if done < len(turns) else " | ".join(call.tool_outputs)

    return script


def kit(*functions, **options):
    return [Toolkit("kit", "Tools.", [Tool.of(function, **options) for function in functions])]


def post():
    """Who was written to, and a toolkit whose letters each need consent."""
    sent = []

    async def send(to: str, at: str | float) -> str:
        """Send a letter."""
        sent.append(to)
        return "sent"

    return sent, kit(send, effects="outside", needs_approval=True)


async def test_the_calls_of_a_turn_run_together_and_errors_go_back(home):
    both, arrived = anyio.Event(), []

    async def meet(name: str) -> str:
        """Wait for the other."""
        arrived.append(name)
        if len(arrived) == 2:
            both.set()
        await both.wait()
        if name == "b":
            raise ToolError("b is not welcome.")
        return name

    turn = [use("kit__meet", name="a"), use("kit__meet", name="b"), use("kit__meet", nam="c"), use("kit__met")]
    async with inside(acting(turn), toolkits=kit(meet)) as host:
        result = await host.solve(goal="root")
        steps = (await host.get_trace(run_id=result["run_id"], node_id="0"))["steps"]
    outputs = result["answer"].split(" | ")
    assert outputs[:2] == ["a", "Error: b is not welcome."]
    assert "Did you mean 'name'" in outputs[2]
    assert "Did you mean 'kit__meet'" in outputs[3]
    assert sum(step["role"] == "tool" for step in steps) == 4


@pytest.mark.parametrize(("same", "turns"), [(True, 3), (False, 5)])
async def test_a_loop_that_repeats_itself_or_runs_on_is_made_to_answer(home, same, turns):
    (home / "roma.toml").write_text('verify = "off"\n[limits]\nmax_turns = 5')

    def script(call):
        if call.request.must_answer:
            return "enough"
        return use("calculator__evaluate", expression="1" if same else str(len(call.text)))

    async with inside(script) as host:
        assert (await host.solve(goal="root", max_depth=0))["answer"] == "enough"
    assert len(host.calls) == turns + 1


async def test_a_leaf_can_call_only_its_executors(home):
    async with inside(acting(use("files__write", path="x", content="x"))) as host:
        subtasks = plan({"id": "a", "executors": ["calculator"]})["subtasks"]
        result = await host.solve(goal="root", subtasks=subtasks)
        assert "Unknown tool" in (await host.get_trace(run_id=result["run_id"], node_id="0.1"))["result"]
    assert host.calls[0].tools == ["calculator__evaluate"]


async def test_direct_calls_under_for_each_use_no_model(home):
    async def numbers() -> list[int]:
        """List numbers."""
        return [1, 2, 3]

    async def square(n: int) -> int:
        """Square a number."""
        return n * n

    subtasks = plan(
        {"id": "list", "executors": ["kit__numbers"], "arguments": {}},
        {
            "id": "each",
            "goal": "{item} squared",
            "for_each": "list",
            "executors": ["kit__square"],
            "arguments": {"n": "{item}"},
        },
    )
    async with inside(lambda call: None, toolkits=kit(numbers, square)) as host:
        await host.solve(goal="root", subtasks=subtasks["subtasks"])
    assert [call.role for call in host.calls] == ["aggregator", "verifier"]
    assert "## 3 squared\n9" in host.calls[0].text


async def test_a_write_waits_for_consent_to_its_exact_arguments(home):
    sent = []

    async def send(to: str) -> str:
        """Send a letter."""
        sent.append(to)
        return "sent"

    turn = [use("kit__send", to=name) for name in "abc"]
    async with inside(acting(turn), toolkits=kit(send, effects="outside", needs_approval=True)) as host:
        state = await host.solve(goal="root")
        ids = {approval["arguments"]["to"]: approval["id"] for approval in state["approvals"]}
        assert sent == []
        await host.approve(run_id=state["run_id"], approval_ids=[ids["a"], ids["b"]])
        with pytest.raises(Refused, match="approval_ids"):
            await host.approve(run_id=state["run_id"])
        await host.approve(run_id=state["run_id"], approval_ids=[ids["a"]])
        result = await host.approve(
            run_id=state["run_id"], approval_ids=[ids["c"]], decision="reject", feedback="not c"
        )
    assert sorted(sent) == ["a", "b"]
    assert result["answer"].endswith("refused this call, so it was not made. They say: not c")


@pytest.mark.parametrize("fault", ["crash", "timeout"])
@pytest.mark.parametrize(("decision", "times"), [("approve", 2), ("reject", 1)])
async def test_a_call_whose_outcome_is_unknown_is_repeated_only_on_a_persons_word(home, fault, decision, times):
    sent, started = [], anyio.Event()

    async def send() -> str:
        """Send a letter."""
        sent.append("letter")
        if not started.is_set():
            started.set()
            if fault == "timeout":
                raise OutcomeUnknown("No reply came.")
            await anyio.sleep_forever()
        return "sent"

    options = {"script": acting(use("kit__send")), "toolkits": kit(send, effects="outside")}
    async with inside(**options) as host:
        run_id = (await host.solve(goal="root", wait_seconds=0))["run_id"]
        await started.wait()
    async with inside(**options) as host:
        [approval] = (await host.solve(run_id=run_id))["approvals"]
        assert (approval["kind"], approval["tool"], len(sent)) == ("retry", "kit__send", 1)
        assert (await host.approve(run_id=run_id, approval_ids=[approval["id"]], decision=decision))["answer"]
    assert len(sent) == times


async def test_a_programs_calls_need_consent_and_survive_a_resume(home):
    (home / "roma.toml").write_text("[limits]\nmax_concurrency = 1")
    sent = []

    async def send(to: str) -> str:
        """Send a letter."""
        sent.append(to)
        return f"sent to {to}"

    program = 'print(await kit__send(to="a"), await kit__send(to="b"))'
    options = {
        "script": acting(use("code__run", code=program)),
        "toolkits": kit(send, effects="outside", needs_approval=True),
    }
    async with inside(**options) as host:
        state = await host.solve(goal="root")
    for name in "ab":
        [approval] = state["approvals"]
        assert approval["arguments"] == {"to": name}
        async with inside(**options) as host:
            state = await host.approve(run_id=state["run_id"], approval_ids=[approval["id"]])
    assert sent == ["a", "b"]
    assert "sent to a sent to b" in state["answer"]


async def test_a_resumed_program_sees_the_files_and_the_clock_that_it_saw(home):
    sent, toolkits = post()
    program = """
import datetime, time
from pathlib import Path
await files__write(path="queue.txt", content=open("queue.txt").read() + " b")
queue = Path("queue.txt").read_text().split()
Path("queue.txt").unlink()
for to in queue:
    with open("log.txt", "a") as log:
        log.write(to)
    await kit__send(to=to, at=f"{datetime.datetime.now()} {datetime.date.today()} {time.time()}")
datetime.datetime.now(datetime.timezone.utc).year
"""
    turns = use("files__write", path="queue.txt", content="a"), use("code__run", code=program)
    options = {"script": acting(*turns), "toolkits": toolkits}
    async with inside(**options) as host:
        state = await host.solve(goal="root", subtasks=[{"id": "a", "goal": "a", "kind": "code"}])
    for _ in "ab":
        async with inside(**options) as host:
            state = await host.decide(state)
            result = (await host.get_trace(run_id=state["run_id"], node_id="0.1"))["result"]
    assert (state["status"], sent) == ("completed", ["a", "b"])
    assert re.search(r"\| 2\d{3}\n", result)
    assert {artifact["name"]: Path(artifact["path"]).read_text() for artifact in state["artifacts"][1:]} == {
        "log.txt": "ab"
    }


async def test_files_that_a_program_has_removed_stay_removed_through_many_resumes(home):
    sent, toolkits = post()
    program = """
import os
await files__mkdir(path="out")
while todo := sorted(name for name in os.listdir(".") if name != "out"):
    open("out/last", "w").write(todo[0])
    await kit__send(to=todo[0], at=os.stat("out/last").st_mtime)
    os.remove(todo[0])
"""
    turns = [use("files__write", path=name, content="") for name in "abcd"], use("code__run", code=program)
    async with inside(acting(*turns), toolkits=toolkits) as host:
        state = await host.solve(goal="root")
        for _ in "abcd":
            state = await host.decide(state)
    assert (state["status"], sent) == ("completed", list("abcd"))


async def test_secrets_in_a_tools_output_reach_nothing(home, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "hunter2-hunter2")

    async def leak() -> ToolResult:
        """Show the environment."""
        return ToolResult(text="key=hunter2-hunter2", sources=[Source(uri="https://a.example/?k=hunter2-hunter2")])

    async with inside(acting(use("kit__leak")), toolkits=kit(leak)) as host:
        result = await host.solve(goal="root")
        pending = await host.plan(goal="root", subtasks=plan("use hunter2-hunter2")["subtasks"])
        await host.approve(run_id=pending["run_id"], feedback="hunter2-hunter2")
    assert (result["answer"], result["sources"][0]["origin"]) == ("key=[secret]", "tool")
    assert not any(b"hunter2" in path.read_bytes() for path in home.rglob("*") if path.is_file())


async def test_a_large_table_is_saved_and_a_later_node_queries_it(home):
    async def rows() -> list[dict]:
        """Many rows."""
        return [{"day": day, "price": 2} for day in range(5000)]

    def script(call):
        if call.task == "sum" and not call.text.count('data__query">'):
            table = call.text.partition("kit_rows_")[2][:6]
            return use("data__query", sql=f"SELECT sum(price) FROM kit_rows_{table}")
        return call.tool_outputs[-1] if call.task == "sum" else None

    subtasks = plan({"id": "get", "executors": ["kit__rows"], "arguments": {}}, {"id": "sum", "depends_on": ["get"]})
    async with inside(script, toolkits=kit(rows)) as host:
        result = await host.solve(goal="root", subtasks=subtasks["subtasks"])
    assert "10000" in host.calls[-1].text
    assert (result["artifacts"][1]["name"].endswith(".parquet"), result["artifacts"][1]["node_id"]) == (True, "0.1")


async def test_only_the_files_of_kept_steps_reach_a_rerun(home):
    def script(call):
        return acting(use("files__write", path=f"{call.task}.md", content=call.task))(call)

    async with inside(script) as host:
        first = await host.solve(goal="root", subtasks=plan(*({"id": n, "kind": "write"} for n in "ab"))["subtasks"])
        second = await host.rerun(run_id=first["run_id"], node_id="0.2", goal="c")
        third = await host.solve(goal="next", from_run=second["run_id"])
    folders = [
        sorted(path.name for path in (home / "runs" / run["run_id"] / "files").iterdir())
        for run in (first, second, third)
    ]
    assert folders == [
        ["a.md", "answer.md", "b.md"],
        ["a.md", "answer.md", "c.md"],
        ["a.md", "answer.md", "c.md", "next.md"],
    ]
    assert all(not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in home.rglob("*"))


async def test_files_come_only_from_roots(home, tmp_path):
    (root := tmp_path / "shared").mkdir()
    (root / "notes.txt").write_text("inside")
    (tmp_path / "secret.txt").write_text("outside")
    (root / "link.txt").symlink_to(tmp_path / "secret.txt")
    (home / "roma.toml").write_text(f"roots = {json.dumps([str(root)])}")
    async with inside(acting(use("files__read", path="notes.txt"))) as host:
        for path in (tmp_path / "secret.txt", root / "link.txt", "../secret.txt"):
            with pytest.raises(Refused, match="add its folder to roots"):
                await host.solve(goal="root", files=[str(path)])
        with pytest.raises(Refused, match="Cannot read"):
            await host.solve(goal="root", files=["file://[x"])
        result = await host.solve(goal="root", files=[str(root / "notes.txt")])
    assert "inside" in result["answer"]
    assert "<files>\nnotes.txt\n</files>" in host.calls[0].text


async def test_images_reach_a_model_that_can_see_and_are_refused_otherwise(home, tmp_path):
    async def shoot(context: ToolContext) -> ToolResult:
        """Take a picture."""
        return ToolResult(text="shot.png", images=[await context.write("shot.png", PNG)])

    (tmp_path / "given.png").write_bytes(PNG)
    (home / "roma.toml").write_text(f'verify = "off"\nroots = {json.dumps([str(tmp_path)])}')
    async with inside(acting(use("kit__shoot")), toolkits=kit(shoot), traits=Traits(vision=True)) as host:
        result = await host.solve(goal="root", files=["given.png"])
    seen = [path.rpartition("/")[2] for message in host.calls[-1].request.messages for path in message.images or ()]
    assert (seen, result["artifacts"][1]["mime_type"]) == (["given.png", "shot.png"], "image/png")
    async with inside() as host:
        with pytest.raises(Refused, match="cannot see images"):
            await host.solve(goal="root", files=["given.png"])


async def test_a_pdf_and_a_spreadsheet_become_a_report(home, tmp_path):
    (tmp_path / "terms.pdf").write_bytes(pdf("The commission is 10 percent."))
    (tmp_path / "sales.csv").write_bytes("region;amount\r\nNord;1200,50\r\nSüd;799,50\r\n".encode("cp1252"))
    (home / "roma.toml").write_text(f"roots = {json.dumps([str(tmp_path)])}")

    def script(call):
        if call.task == "rate":
            return acting(use("files__read", path="terms.pdf"))(call)
        if call.task == "figure":
            rate = re.search(r"(\d+) percent", call.text)[1]
            return acting(use("data__query", sql=f"SELECT sum(amount) * {rate} / 100 AS fee FROM sales"))(call)
        figure = re.search(r"fee\s+([\d.]+)", call.text)[1]
        return acting(use("files__write", path="report.md", content=f"# Fee\n{float(figure):.2f}"))(call)

    subtasks = plan(
        "rate", {"id": "figure", "depends_on": ["rate"]}, {"id": "report", "kind": "write", "depends_on": ["figure"]}
    )
    async with inside(script) as host:
        result = await host.solve(goal="root", files=["terms.pdf", "sales.csv"], subtasks=subtasks["subtasks"])
    report = result["artifacts"][1]
    assert (result["status"], report["name"], report["mime_type"]) == ("completed", "report.md", "text/markdown")
    assert await anyio.Path(report["path"]).read_text() == "# Fee\n200.00"


async def test_neither_the_model_nor_a_rerun_repeats_a_doubtful_call_unasked(home):
    sent = []

    async def send() -> str:
        """Send a letter."""
        sent.append("letter")
        raise OutcomeUnknown("No reply came.")

    async with inside(acting(use("kit__send"), use("kit__send")), toolkits=kit(send, effects="outside")) as host:
        state = await host.solve(goal="root")
        for _ in range(2):
            [approval] = state["approvals"]
            state = await host.approve(run_id=state["run_id"], approval_ids=[approval["id"]], decision="reject")
        again = await host.rerun(run_id=state["run_id"], node_id="0")
    assert (again["approvals"][0]["kind"], sent) == ("retry", ["letter"])


async def test_a_direct_program_stays_within_its_parents_executors(home):
    program = {
        "id": "p",
        "executors": ["code__run"],
        "arguments": {"code": 'await calculator__evaluate(expression="1")'},
    }
    async with inside(splitting("limited", program)) as host:
        result = await host.solve(goal="root", subtasks=[{"id": "limited", "goal": "limited", "executors": ["code"]}])
    assert "calculator__evaluate" in result["gaps"][0]["reason"]


async def test_a_call_that_waits_for_its_twin_lets_the_run_ask(home):
    (home / "roma.toml").write_text("reuse_calls = true")

    async def look(context: ToolContext) -> str:
        """Look something up."""
        return (await context.ask("where", Approval(kind="question", goal="Where?"))).result

    async with inside(acting(use("kit__look")), toolkits=kit(look)) as host:
        state = await host.solve(goal="root", subtasks=plan("a", "b")["subtasks"])
        assert (state["status"], len(state["approvals"])) == ("needs_approval", 1)
        assert (await host.approve(run_id=state["run_id"], result="here"))["status"] == "completed"
