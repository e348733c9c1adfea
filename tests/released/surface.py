"""Every name that a user's program can rely on, one a line. `python -m tests.released.surface` pins the new ones.

A line is a name such as `tool solve.goal`, or a fact about a name: `: string` for a type that it takes, `= "plan"` for
a value, `(optional)` or `(required)`. In a name, `[]` stands for a list's items and `*` for any key.
"""

import gc
import importlib
import inspect
import json
import os
import pkgutil
import sys
import tempfile
from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import patch

import anyio
import httpx
import typer
from pydantic import BaseModel

import roma_engine
import roma_toolkits
from roma_server.config.settings import Settings
from tests.harness import connect, http_server

PINNED = Path(__file__).with_name("surface.txt")
REQUIRED = " (required)"
UNDOCUMENTED_ROUTES = ("/", "/metrics", "/openapi.json")  # OpenAPI does not list these.
FREE_FORM = ("inputs", "output", "arguments", "data", "output_schema")  # Their keys are not the product's.


def argument(name, *, required):
    return [name, name + (REQUIRED if required else " (optional)")]


def schema_names(name, schema, document=None, *, is_input=True):
    """The names in a JSON Schema. `document` is what its references point into."""
    document = document or schema
    if "$ref" in schema:
        target = document
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        schema = target
    yield name
    types = schema.get("type", [])
    for kind in [types] if isinstance(types, str) else types:
        yield f"{name}: {kind}"
    for value in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield f"{name} = {json.dumps(value)}"
    for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from schema_names(name, choice, document, is_input=is_input)
    for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(schema.get(keyword), dict):
            yield from schema_names(name + suffix, schema[keyword], document, is_input=is_input)
    for key, inner in schema.get("properties", {}).items():
        if is_input:
            yield from argument(f"{name}.{key}", required=key in schema.get("required", ()))
        yield from schema_names(f"{name}.{key}", inner, document, is_input=is_input)


def field_names(name, value):
    """The fields that a real result has."""
    if isinstance(value, list):
        for item in value:
            yield from field_names(f"{name}[]", item)
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{name}.{key}"
            if key not in FREE_FORM:
                yield from field_names(f"{name}.{key}", inner)


async def mcp_names(client):
    names = []
    for tool in (await client.list_tools()).tools:
        names += schema_names(f"tool {tool.name}", tool.input_schema)
    for prompt in (await client.list_prompts()).prompts:
        names.append(f"prompt {prompt.name}")
        for each in prompt.arguments or ():
            names += argument(f"prompt {prompt.name}.{each.name}", required=each.required)
    for template in (await client.list_resource_templates()).resource_templates:
        names.append(f"resource {template.uri_template}")
    for resource in (await client.list_resources()).resources:
        names.append(f"resource {resource.uri}")
    return names


async def result_names(host):
    """Call every verb, on runs that between them fill every list of a result."""
    names = []

    async def call(verb, **arguments):
        result = await getattr(host, verb)(**arguments)
        names.extend(field_names(f"result {verb}", result))
        return result

    await call("describe")
    subtasks = [
        {"id": "model", "goal": "Write.", "atomic": True},
        {"id": "person", "goal": "Go on?", "executors": ["human"]},
        {"id": "tool", "goal": "Add.", "executors": ["calculator"], "atomic": True, "depends_on": ["person"]},
    ]
    run_id = (await call("plan", goal="Goal.", subtasks=subtasks))["run_id"]
    await call("approve", run_id=run_id)
    state = await call("solve", run_id=run_id)
    await call("approve", run_id=run_id, approval_ids=[state["approvals"][0]["id"]], decision="reject")
    answer = {"id": state["requests"][0]["id"], "text": "Done.", "sources": ["https://example.com/"]}
    await call("work", run_id=(await call("solve", goal="Goal.", delegate=True))["run_id"])
    await host.play(await call("respond", run_id=run_id, answers=[answer]))
    await call("solve", run_id=run_id)
    await call("get_trace")
    await call("get_trace", run_id=run_id)
    await call("get_trace", run_id=run_id, node_id="0.1")
    await call("get_trace", run_id=run_id, format="text")
    again = await call("rerun", run_id=run_id, node_id="0.1")
    await call("cancel", run_id=again["run_id"])
    return names


def rest_names(http):
    document = http.get("/openapi.json").json()
    for path in UNDOCUMENTED_ROUTES:
        if http.get(path).is_success:
            yield f"route GET {path}"
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield from route_names(f"route {method.upper()} {path}", operation, document)


def route_names(route, operation, document):
    yield route
    for parameter in operation.get("parameters", ()):
        name = f"{route}.{parameter['name']}"
        yield from argument(name, required=parameter.get("required"))
        yield from schema_names(name, parameter["schema"], document)
    for content in operation.get("requestBody", {}).get("content", {}).values():
        yield from schema_names(f"{route} body", content["schema"], document)
    for status, response in operation["responses"].items():
        for media_type, content in response.get("content", {}).items():
            # Many routes return the same model, so its fields are listed once, under its own name.
            model = content.get("schema", {}).get("$ref", "").rpartition("/")[2]
            yield f"{route} returns {status} {model or media_type}"
            if model:
                yield from schema_names(f"response {model}", content["schema"], document, is_input=False)


def command_line():
    """The command that the installed entry point would run."""
    [entry_point] = entry_points(group="console_scripts", name="roma-mcp")
    with (
        patch.object(typer.Typer, "__call__", autospec=True) as run,
        patch.object(sys, "argv", ["roma-mcp", "--help"]),
        patch.object(gc, "set_threshold"),
    ):
        entry_point.load()()
    return typer.main.get_command(run.call_args.args[0])


def command_names(name, command):
    yield name
    positional = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in positional:
            spellings = [f"argument{positional.index(parameter) + 1}"]
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
        for spelling in spellings:
            yield from argument(f"{name}.{spelling}", required=parameter.required)
            for choice in parameter.type_descriptor.choices or ():
                yield f"{name}.{spelling} = {json.dumps(choice)}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from command_names(f"{name} {word}", inner)


async def toolkit_names(home):
    """A built-in toolkit is a module with a function `toolkit` and, if it takes options, a model `Options`."""
    names = []
    for found in pkgutil.walk_packages(roma_toolkits.__path__, "roma_toolkits."):
        module = importlib.import_module(found.name)
        factory = getattr(module, "toolkit", None)
        if not inspect.isfunction(factory) or factory.__module__ != found.name:
            continue
        options = getattr(module, "Options", roma_engine.Strict)
        key = (
            {"api_key": "unused-key"} if "api_key" in options.model_fields else {}
        )  # Some tools need one to be listed.
        toolkit = factory(roma_engine.ToolkitConfig(home, options=key))
        names += schema_names(f"setting roma.tools.{toolkit.name}", options.model_json_schema())
        for tool in await toolkit.tools():
            names += schema_names(f"toolkit {toolkit.name}__{tool.name}", tool.parameters)
        await toolkit.aclose()
    return names


def signature_names(name, function):
    yield f"{name}()"
    if inspect.iscoroutinefunction(function):
        yield f"{name}(): async"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, parameter in enumerate(parameters, 1):
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        full_name = f"{name}().{parameter.name}"
        yield from argument(full_name, required=parameter.default is parameter.empty and not is_variadic)
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{full_name}: position {position}"


def class_names(name, cls):
    own_classes = [base for base in cls.__mro__ if base.__module__.startswith("roma_engine")]
    for base in cls.__mro__[1:]:
        if base.__name__ in roma_engine.__all__ or base in (Exception, BaseModel):
            yield f"{name}: subclass of {base.__name__}"
    if issubclass(cls, BaseModel):
        for key, field in cls.model_fields.items():
            yield from argument(f"{name}.{key}", required=field.is_required())
    elif inspect.isfunction(cls.__init__) and cls.__init__.__module__.startswith("roma_engine"):
        yield from signature_names(name, cls.__init__)
    for key in {key for base in own_classes for key in (*vars(base), *inspect.get_annotations(base))}:
        if key.startswith(("_", "model_config")):
            continue
        yield f"{name}.{key}"
        member = getattr(cls, key, None)
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield from signature_names(f"{name}.{key}", member)


def library_names():
    for key in roma_engine.__all__:
        name = f"python roma_engine.{key}"
        value = getattr(roma_engine, key)
        yield name
        if inspect.isclass(value):
            yield from class_names(name, value)
        elif inspect.isfunction(value):
            yield from signature_names(name, value)


async def offered(home):
    """The names that the product has now."""
    names = {
        *library_names(),
        *command_names("command roma-mcp", command_line()),
        *schema_names("setting roma", Settings.model_json_schema()),
        *await toolkit_names(home),
    }
    with http_server(home) as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        names.update(rest_names(http))
        async with connect(f"{server.url}/mcp") as host:
            names.update(await mcp_names(host.client))
            names.update(await result_names(host))
    return names


def pinned():
    return set(PINNED.read_text("utf-8").splitlines())


def breaks(before, now):
    """The changes that would stop a program which was written against `before`."""
    faults = [f"no longer offered: {name}" for name in before - now if not name.endswith(REQUIRED)]
    for name in now - before:
        owner = name.rpartition(".")[0]
        if name.endswith(REQUIRED) and owner in before:
            faults.append(f"newly required: {name.removesuffix(REQUIRED)}")
    return sorted(faults)


def main():
    with tempfile.TemporaryDirectory() as home:
        os.environ["ROMA_HOME"] = home
        now = anyio.run(offered, Path(home))
    before = pinned()
    if faults := breaks(before, now):
        sys.exit("\n".join(["Nothing was pinned, because these changes would break users' programs:", *faults]))
    PINNED.write_text("".join(f"{name}\n" for name in sorted(before | now)), "utf-8", newline="\n")
    print(f"Added {len(now - before)} lines to {PINNED.name}.")


if __name__ == "__main__":
    main()
