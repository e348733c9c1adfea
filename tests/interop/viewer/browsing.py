"""What the viewer's tests share."""

import json
from contextlib import asynccontextmanager

from playwright.async_api import expect

from roma_engine import Tool, Toolkit

PHONE = {"width": 390, "height": 720}
# Press whatever lies at this place as soon as the element has left it, as the second half of a double click does.
CLICK_TWICE = """async (element) => {
  const { x, y, width, height } = element.getBoundingClientRect();
  const gone = new Promise((resolve) => {
    const observer = new MutationObserver(() => element.isConnected || resolve(observer.disconnect()));
    observer.observe(document.body, { childList: true, subtree: true });
  });
  element.click();
  await gone;
  const second = document.elementFromPoint(x + width / 2, y + height / 2).closest("button");
  second?.click();
  return second?.ariaLabel ?? second?.textContent;
}"""


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def leaf(key, **fields):
    return {"id": key, "goal": key, "atomic": True, **fields}


def letter(to, **fields):
    return leaf(to, executors=["post__send"], arguments={"to": to}, **fields)


def post_office(sent):
    async def send(to: str):
        """Send a letter."""
        sent.append(to)
        return "sent"

    return [Toolkit("post", "Letters", [Tool.of(send, effects="outside", needs_approval=True)])]


async def show(page, host, result):
    await page.goto(f"{host.url}/#run={result['run_id']}")


async def click_twice(control):
    await expect(control).to_be_enabled()
    return await control.evaluate(CLICK_TWICE)


async def expect_error_at(control, words):
    await expect(control).to_have_accessible_description(words)
    await expect(control).to_be_focused()


@asynccontextmanager
async def replies_dropped(page, pattern):
    """The server gets each call and acts on it, but the page never hears."""

    async def drop(route):
        await route.fetch()
        await route.abort()

    await page.route(pattern, drop)
    yield
    await page.unroute(pattern)


async def expect_accessible(page, installed):
    if not await page.evaluate("'axe' in window"):
        await page.evaluate(installed("node_modules/axe-core/axe.min.js"))
    found = (await page.evaluate("axe.run({ resultTypes: ['violations'] })"))["violations"]
    assert not found, json.dumps([(v["id"], [n["html"] + n["failureSummary"] for n in v["nodes"]]) for v in found])
