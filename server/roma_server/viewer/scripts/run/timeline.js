// The arithmetic of the timeline. Nodes have `start` and `end` in seconds, and `children`.

/** Working seconds since `origin`: the clock stands still in each pause. */
export function workingClock(origin, pauses) {
  const paused = (time) => pauses.reduce((sum, [from, to]) => sum + Math.max(Math.min(time, to) - from, 0), 0);
  return (time) => Math.max(time - origin - paused(time) + paused(origin), 0);
}

/** The ids of the nodes that set the run's length: the last child to end, and back through what each waited for. */
export function criticalPath(root, nodes) {
  const path = new Set();
  const endOf = (node) => node.end ?? Number.MAX_VALUE;
  const latestFirst = (list) => list.filter((node) => node?.start).sort((a, b) => endOf(b) - endOf(a));
  function mark(node) {
    path.add(node.id);
    const children = latestFirst(node.children);
    for (let index = 0, child = children[0]; child;) {
      mark(child);
      // With no dependency, a late start waited for a free slot or an earlier round.
      while (children[index] && (path.has(children[index].id) || endOf(children[index]) > child.start)) index++;
      child = latestFirst(child.depends_on.map((id) => nodes.get(id)))[0] ?? children[index];
      if (child && path.has(child.id)) break;
    }
  }
  if (root.children.length) mark(root);
  return path;
}

/** The most spans that are open at once, in each of `columns` equal parts of `seconds`. */
export function parallelism(spans, seconds, columns) {
  const changes = spans.flatMap(([from, to]) =>
    to > from
      ? [
          [from, 1],
          [to, -1],
        ]
      : [],
  );
  changes.sort((a, b) => a[0] - b[0] || a[1] - b[1]);
  let open = 0;
  let next = 0;
  return Array.from({ length: columns }, (_, column) => {
    let most = open;
    while (changes[next]?.[0] <= ((column + 1) * seconds) / columns)
      most = Math.max(most, (open += changes[next++][1]));
    return most;
  });
}

/** Round times for an axis of this many seconds, at most `most` of them. */
export function ticks(seconds, most) {
  const steps = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600];
  const step = steps.find((step) => seconds / step <= most) ?? Math.ceil(seconds / most / 3600) * 3600;
  return Array.from({ length: Math.ceil((seconds * 0.9) / step) }, (_, index) => index * step);
}
