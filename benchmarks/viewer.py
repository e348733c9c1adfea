"""How the viewer's drawing, and a watched run, scale from 50 nodes to 5,000, and from 100 rows to 10,000.

Run from the repository's root, with Chromium on PATH: python -m benchmarks.viewer [tree|table]
"""

import os
import re
import shutil
import sys
import tempfile
import time

import anyio
from playwright.async_api import async_playwright

from tests.items import each, listing, reading
from tests.served import served

FRAMES = 200
SCROLL = """async ([role, frames]) => {
  const list = document.querySelector(`[role=${role}]`);
  for (let frame = 0; frame < frames; frame++) {
    list.scrollTop = (frame * 170) % (list.scrollHeight - list.clientHeight);
    await new Promise(requestAnimationFrame);
  }
}"""
PRESS = """(button) => {
  const started = performance.now();
  button.click();
  return performance.now() - started;
}"""


async def scroll(page, role="tree"):
    """Milliseconds a frame: by the clock, and of the page's own thread, which other programs cannot inflate."""
    session = await page.context.new_cdp_session(page)
    await session.send("Performance.enable", {"timeDomain": "threadTicks"})
    started = time.perf_counter()
    await page.evaluate(SCROLL, [role, FRAMES])
    metrics = {entry["name"]: entry["value"] for entry in (await session.send("Performance.getMetrics"))["metrics"]}
    return (time.perf_counter() - started) * 1000 / FRAMES, metrics["TaskDuration"] * 1000 / FRAMES


async def measure(host, page, size, *, watched):
    subtasks = [
        {"id": f"s{n}", "goal": f"Item {n}", "atomic": True, "depends_on": [f"s{n // 4}"] * (n > 3)}
        for n in range(1, size)
    ]
    await page.goto("about:blank")
    started = time.process_time()
    run_id = (await host.solve(goal="job", subtasks=subtasks, wait_seconds=0))["run_id"]
    if watched:
        await page.goto(f"{host.url}/#run={run_id}&node=0.1")
    assert (await host.solve(run_id=run_id, wait_seconds=900))["status"] == "completed"
    ran = time.process_time() - started

    await page.goto("about:blank")
    started = time.perf_counter()
    await page.goto(f"{host.url}/#run={run_id}&node=0.1")
    await page.locator(f'[aria-setsize="{size - 1}"]').first.wait_for()
    opened = time.perf_counter() - started
    clock, thread = await scroll(page)
    print(
        f"{size:>5} nodes, watched={watched}: {ran:.1f} s of the server's CPU; opened in {opened:.2f} s; "
        f"a frame while scrolling takes {clock:.1f} ms, and {thread:.1f} ms of the page's thread"
    )


def read_row(content):
    number = int(re.search(r"\d+", content)[0])
    return {"vendor": f"Vendor {number * 7919 % 10_007}", "amount": number * 1.25}


async def measure_table(host, page, size):
    lines = "number,note\n" + "".join(f"{number},text\n" for number in range(size))
    await host.http.put(f"/api/v1/uploads/rows/{size}.csv", content=lines)
    subtasks = [listing(f"{size}.csv", by="row"), each(batch=100)]
    result = await host.solve(goal="job", files=[f"upload:rows/{size}.csv"], subtasks=subtasks, wait_seconds=900)
    assert result["status"] == "completed"

    await page.goto("about:blank")
    await page.goto(f"{host.url}/#run={result['run_id']}")
    await page.get_by_role("tab", name="Rows").click()
    await page.locator(f'[role=grid][aria-rowcount="{size + 1}"]').wait_for()
    clock, thread = await scroll(page, "grid")
    sorting = await page.get_by_role("button", name="vendor").evaluate(PRESS)
    started = time.process_time()
    await host.http.get("/viewer/rows", params={"run_id": result["run_id"], "node_id": "0.2"})
    reading_seconds = time.process_time() - started
    print(
        f"{size:>5} rows: a frame while scrolling takes {clock:.1f} ms, and {thread:.1f} ms of the page's thread; "
        f"sorting by text takes {sorting:.0f} ms; a reading takes {reading_seconds * 1000:.0f} ms of the server's CPU"
    )


async def main(parts):
    async with served(reading(read_row)) as host, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = await browser.new_page(viewport={"width": 1440, "height": 900})
        if "tree" in parts:
            for size, watched in ((50, True), (5000, False), (5000, True)):
                await measure(host, page, size, watched=watched)
        if "table" in parts:
            for size in (100, 10_000):
                await measure_table(host, page, size)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(ROMA_HOME=home, ROMA_LIMITS__MAX_NODES="5000", ROMA_LIMITS__MAX_TOKENS="1000000000")
        os.environ.update(ROMA_LIMITS__MAX_ITEMS="10000")
        anyio.run(main, sys.argv[1:] or ["tree", "table"])
