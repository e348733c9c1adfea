// The tabs that a run has besides its tree and its answer. Each reads from the server only while it is in front.
import { changesPane } from "./changes.js";
import { inputsPane } from "./inputs.js";
import { rowsPane } from "./rows.js";

export function jobPanes(runId, select) {
  const panes = { Rows: rowsPane(runId, select), Changes: changesPane(runId), Inputs: inputsPane(runId) };
  return {
    elements: Object.fromEntries(Object.entries(panes).map(([name, { element }]) => [name, element])),

    /** The table, if it is in front. A node that is opened from it leaves it there. */
    tableInFront: () => (panes.Rows.element.hidden ? null : panes.Rows),

    /** Call this when the run or the chosen tab has changed. It hides the tabs that the run has nothing for. */
    update(run, tabs) {
      for (const tab of tabs) {
        const pane = panes[tab.textContent];
        if (!pane) continue;
        tab.hidden = !run || !pane.appliesTo(run);
        if (!tab.hidden && !pane.element.hidden) pane.show(run);
      }
    },
  };
}
