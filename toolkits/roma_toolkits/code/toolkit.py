"""The `code` toolkit: Python in pydantic-monty, or in E2B when there is a key."""

import os
import re
from importlib.util import find_spec
from typing import Annotated, Literal

from pydantic import Field

from roma_engine import Strict, Tool, ToolContext, Toolkit, ToolkitConfig, ToolResult
from roma_toolkits.code import e2b, monty
from roma_toolkits.unusable import Unusable

Program = Annotated[str, Field(max_length=1_000_000)]

_RUN = """Run a Python program, which can call your other tools as async functions.

You get what it prints and its last expression. Variables are not kept, but files in the working directory, which is
the workspace, are. Call a tool by its full name, as in `rows = await data__query(sql="...")`: it returns its data, or
else its text, and raises RuntimeError if it fails. asyncio.gather runs calls at once. To read all of a
result that was cut, open the file that its notice names.
"""
_WITH_E2B = "A program that names no tool has full Python with packages, and its charts are saved. One that does has "
_WITHOUT_E2B = "The language is "
_SUBSET = """a subset of Python, with no packages, network, `yield` or `del`. It can import math, json, re, datetime,
collections, itertools, functools, dataclasses, random, statistics, decimal, csv, hashlib, pathlib and asyncio."""


class Options(Strict):
    sandbox: Literal["auto", "monty", "e2b"] = "auto"
    timeout_seconds: float = Field(60, gt=0, le=86_400)
    memory_mb: int = Field(512, ge=16, le=1_000_000)
    api_key: str = Field("", repr=False)
    template: str | None = None


def toolkit(config: ToolkitConfig) -> Toolkit:
    options = Options.model_validate(config.options)
    key = (options.api_key or os.environ.get("E2B_API_KEY", "")).strip()
    installed = find_spec("e2b_code_interpreter") is not None
    if options.sandbox == "e2b" and not key:
        return Unusable("code", "Run Python.", 'The E2B sandbox needs a key. Set E2B_API_KEY, or sandbox = "monty".')
    if options.sandbox == "e2b" and not installed:
        return Unusable("code", "Run Python.", "The E2B sandbox needs its SDK. Install roma-mcp[e2b].", secrets=[key])
    uses_e2b = options.sandbox != "monty" and bool(key) and installed

    def sandbox(context: ToolContext) -> e2b.Sandbox:
        if "code" not in context.state:
            context.state["code"] = e2b.Sandbox(key, options.template, options.timeout_seconds)
            context.on_close(context.state["code"].aclose)
        found: e2b.Sandbox = context.state["code"]
        return found

    async def run(code: Program, context: ToolContext) -> ToolResult:
        code = _unfenced(code)
        if uses_e2b and not monty.calls_tools(code, context):
            return await sandbox(context).run(code, "python", context)
        return await monty.run(code, context, options.timeout_seconds, options.memory_mb)

    async def shell(command: Program, context: ToolContext) -> ToolResult:
        """Run a bash command in the sandbox, for example to install a package."""
        return await sandbox(context).run(command, "bash", context)

    description = _RUN + (_WITH_E2B if uses_e2b else _WITHOUT_E2B) + _SUBSET
    tools = [Tool.of(run, description=description, effects="workspace", kinds=("code",))]
    if uses_e2b:
        tools.append(Tool.of(shell, effects="workspace", kinds=("code",)))
    return Toolkit("code", "Run Python in a sandbox.", tools, secrets=[key] if key else [])


def _unfenced(code: str) -> str:
    """Models often wrap a program in a Markdown fence."""
    fenced = re.fullmatch(r"```\w*\n(.*)```", code.strip(), re.S)
    return fenced[1] if fenced else code
