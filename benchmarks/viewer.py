"""How the viewer's drawing, and a watched run, scale from 50 nodes to 5,000.

Run from the repository's root, with Chromium on PATH: python -m benchmarks.viewer
"""

import os
import shutil
import tempfile
import time

import anyio
from playwright.async_api import async_playwright

from tests.served import served

FRAMES = 200
SCROLL = """async (frames) => {
  const tree = document.querySelector("[role=tree]");
  for (let frame = 0; frame < frames; frame++) {
    tree.scrollTop = (frame * 170) % (tree.scrollHeight - tree.clientHeight);
    await new Promise(requestAnimationFrame);
  }
}"""


async def scroll(page):
    """Milliseconds a frame: by the clock, and of the page's own thread, which other programs cannot inflate."""
    session = await page.context.new_cdp_session(page)
    await session.send("Performance.enable", {"timeDomain": "threadTicks"})
    started = time.perf_counter()
    await page.evaluate(SCROLL, FRAMES)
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


async def main():
    async with served(lambda call: None) as host, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = await browser.new_page(viewport={"width": 1440, "height": 900})
        for size, watched in ((50, True), (5000, False), (5000, True)):
            await measure(host, page, size, watched=watched)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(ROMA_HOME=home, ROMA_LIMITS__MAX_NODES="5000", ROMA_LIMITS__MAX_TOKENS="1000000000")
        anyio.run(main)
