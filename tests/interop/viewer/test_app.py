"""The MCP App in a sandboxed frame, behind the host bridge of the official ext-apps package."""

from base64 import b64decode

import anyio
from mcp.types import ElicitResult
from playwright.async_api import expect

from tests.harness import inside
from tests.items import each, listing, reading, write_contracts
from tests.provider import splitting

FULL = {"serverTools": {}, "serverResources": {}, "openLinks": {}, "updateModelContext": {}, "downloadFile": {}}
HOST = """async ([html, capabilities, tool]) => {
  const frame = Object.assign(document.createElement("iframe"), { sandbox: "allow-scripts", width: 760 });
  document.body.append(frame);
  const hostContext = { theme: "dark", toolInfo: { tool }, availableDisplayModes: ["inline", "fullscreen"] };
  window.bridge = new McpApps.AppBridge(null, { name: "test", version: "1" }, capabilities, { hostContext });
  window.heard = {};
  bridge.oncalltool = ({ name, arguments: given }) => callTool(name, given);
  if (capabilities.serverResources) bridge.onreadresource = ({ uri }) => readResource(uri);
  bridge.onsizechange = ({ height }) => (frame.height = height);
  for (const name of ["openlink", "updatemodelcontext", "downloadfile", "requestdisplaymode"]) {
    bridge[`on${name}`] = async (params) => (heard[name] = params);
  }
  const initialized = new Promise((resolve) => (bridge.oninitialized = resolve));
  await bridge.connect(new McpApps.PostMessageTransport(frame.contentWindow, frame.contentWindow));
  const policy = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:";
  frame.srcdoc = html.replace("<head>", `<head><meta http-equiv="Content-Security-Policy" content="${policy}">`);
  await initialized;
}"""


def wire(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


async def open_app(page, installed, client, name, capabilities=FULL):
    async def call_tool(name, arguments):
        return wire(await client.call_tool(name, arguments))

    async def read_resource(uri):
        return wire(await client.read_resource(uri))

    await page.expose_function("callTool", call_tool)
    await page.expose_function("readResource", read_resource)
    await page.add_script_tag(content=installed("bridge.js"))
    tool = next(tool for tool in (await client.list_tools()).tools if tool.name == name)
    uri = await page.evaluate("(tool) => McpApps.getToolUiResourceUri(tool)", wire(tool))
    await page.evaluate(HOST, [(await client.read_resource(uri)).contents[0].text, capabilities, wire(tool)])
    return page.frame_locator("iframe")


async def call(page, client, name, **arguments):
    await page.evaluate("(given) => bridge.sendToolInput({ arguments: given })", arguments)
    await page.evaluate("(result) => bridge.sendToolResult(result)", wire(await client.call_tool(name, arguments)))


async def heard(page, name):
    return await (await page.wait_for_function(f"heard.{name}")).json_value()


async def test_a_plan_is_edited_and_approved_inside_the_host(page, installed):
    answer = "See [the page](https://example.org/a). <img src=x>"
    async with inside(splitting("job", "a", "b", then=lambda c: answer if c.role == "aggregator" else None)) as host:
        app = await open_app(page, installed, host.client, "plan")
        await call(page, host.client, "plan", goal="job")
        await expect(app.locator("html")).to_have_attribute("data-theme", "dark")
        await app.get_by_label("Goal of a").fill("edited")
        await app.get_by_role("button", name="Approve with edits").click()
        await expect(app.locator(".answer")).to_contain_text("See the page. <img src=x>")
        assert "used approve" in (await heard(page, "updatemodelcontext"))["content"][0]["text"]

        await app.get_by_role("link", name="the page").click()
        assert await heard(page, "openlink") == {"url": "https://example.org/a"}
        await app.get_by_role("button", name="answer.md").click()
        await app.get_by_role("button", name="Download").click()
        [link] = (await heard(page, "downloadfile"))["contents"]
        assert (await host.client.read_resource(link["uri"])).contents[0].text.startswith(answer)
        await app.get_by_role("button", name="Full screen").click()
        assert await heard(page, "requestdisplaymode") == {"mode": "fullscreen"}

        await app.get_by_role("tab", name="Tree").click()
        await app.get_by_role("treeitem", name="edited").click()
        await app.get_by_text("Executor").click()
        await expect(app.get_by_role("complementary")).to_contain_text("<task>edited</task>")
        await app.get_by_role("button", name="Rerun").click()
        await app.get_by_role("dialog").get_by_role("button", name="Rerun").click()
        await app.get_by_role("link", name="job").click()
        await expect(app.locator(".source")).to_have_count(0)
        assert await heard(page, "openlink") == {"url": "https://example.org/a"}
        await page.evaluate("bridge.setHostContext({ theme: 'light' })")
        await expect(app.locator("html")).to_have_attribute("data-theme", "light")
        assert await page.evaluate("bridge.teardownResource({})") == {}
    assert not page.requested


async def test_the_tree_is_live_before_the_call_has_returned(page, installed):
    release = anyio.Event()

    async def hold(call):
        await release.wait()

    async with inside(splitting("job", "a", "b", then=hold)) as host:
        app = await open_app(page, installed, host.client, "solve")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: call(page, host.client, "solve", goal="job"))
            await expect(app.get_by_role("treeitem")).to_have_count(3)
            release.set()
        await expect(app.locator(".answer")).to_contain_text("result of job")
        await page.evaluate("bridge.teardownResource({})")


async def test_with_tools_alone_and_a_confirmation_that_is_first_declined(page, installed):
    replies = [ElicitResult(action="decline"), ElicitResult(action="accept", content={"confirm": True})]

    async def confirm(context, params):
        return replies.pop(0)

    async with inside(splitting("job", "a", "b"), elicitation_callback=confirm) as host:
        app = await open_app(page, installed, host.client, "plan", {"serverTools": {}})
        await call(page, host.client, "plan", goal="")
        await expect(app.locator("main")).to_contain_text("must not be empty")
        await call(page, host.client, "plan", goal="job")
        await app.get_by_role("button", name="Approve").click()
        await expect(app.get_by_role("alert")).to_contain_text("not confirmed")
        await app.get_by_role("button", name="Approve").click()
        await expect(app.get_by_role("status")).to_have_text("Completed")
        await expect(app.locator(".answer")).to_contain_text("result of job")
        await page.evaluate("bridge.teardownResource({})")


async def test_rows_are_shown_and_downloaded_and_a_follow_up_starts_inside_the_host(page, installed, home):
    write_contracts(home, 2)
    async with inside(reading()) as host:
        app = await open_app(page, installed, host.client, "solve")
        await call(page, host.client, "solve", goal="job", files=["contracts"], subtasks=[listing("."), each()])
        await app.get_by_role("tab", name="Rows").click()
        await expect(app.get_by_role("gridcell", name="V2")).to_be_visible()
        await app.get_by_role("button", name="every row as CSV").click()
        [file] = (await heard(page, "downloadfile"))["contents"]
        assert b"V2,2.1" in b64decode(file["resource"]["blob"])

        await app.get_by_role("button", name="Follow up").click()
        await app.get_by_label("Goal").fill("and then")
        await expect(app.get_by_role("button", name="Add files")).to_have_count(0)
        await app.get_by_role("button", name="Start").click()
        await expect(app.locator(".answer")).to_contain_text("result of and then")
        await page.evaluate("bridge.teardownResource({})")
    assert not page.requested
