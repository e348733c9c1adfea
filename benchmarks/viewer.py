"""How the viewer's drawing, and a watched run, scale from 50 nodes to 5,000.

Run from the repository's root, with Chromium on PATH: python -m benchmarks.viewer
"""

import os
import shutil
import statistics
import tempfile
import time

import anyio
from playwright.async_api import async_playwright

from tests.served import served

SCROLL = """async () => {
  const tree = document.querySelector("[role=tree]"), gaps = [];
  for (let frame = 0, last = performance.now(); frame < 200; frame++) {
    tree.scrollTop = (frame * 170) % (tree.scrollHeight - tree.clientHeight);
    await new Promise(requestAnimationFrame);
    gaps.push(performance.now() - last);
    last = performance.now();
  }
  return gaps;
}"""


async def measure(host, page, size, *, watched):
    subtasks = [
        {"id": f"s{n}", "goal": f"Item {n}", "atomic": True, "depends_on": [f"s{n // 4}"] * (n > 3)}
        for n in range(1, size)
    ]
    await page.goto("about:blank")
    started = time.perf_counter()
    run_id = (await host.solve(goal="job", subtasks=subtasks, wait_seconds=0))["run_id"]
    if watched:
        await page.goto(f"{host.url}/#run={run_id}&node=0.1")
    assert (await host.solve(run_id=run_id, wait_seconds=900))["status"] == "completed"
    ran = time.perf_counter() - started

    await page.goto("about:blank")
    started = time.perf_counter()
    await page.goto(f"{host.url}/#run={run_id}&node=0.1")
    await page.locator(f'[aria-setsize="{size - 1}"]').first.wait_for()
    opened = time.perf_counter() - started
    gaps = await page.evaluate(SCROLL)
    print(
        f"{size:>5} nodes, watched={watched}: ran in {ran:.1f} s, opened in {opened:.2f} s, a frame while scrolling "
        f"{statistics.median(gaps):.1f} ms (median), {statistics.quantiles(gaps, n=20)[-1]:.1f} ms (95th percentile)"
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
