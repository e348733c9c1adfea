// Buttons that act, and that take only the presses which were meant for them.
import { h } from "./dom.js";
import { clearError, showError } from "./errors.js";

const SETTLE_MILLISECONDS = 600; // Longer than a double click.
const DECIDING_BUTTONS = ".pending button, .buttons button";
const reasonsToHold = new WeakMap();

addEventListener(
  "click",
  (event) => {
    if (event.target.closest("button[aria-disabled]")) event.stopPropagation();
  },
  { capture: true },
);

/** Disable a button without taking the focus from it. Returns the function that ends this. */
function holdButton(button) {
  function count(change) {
    const reasons = (reasonsToHold.get(button) ?? 0) + change;
    reasonsToHold.set(button, reasons);
    button.ariaDisabled = reasons ? "true" : null;
  }
  count(1);
  return () => count(-1);
}

/** Let buttons that have just come under the pointer ignore the press that was on its way to something else. */
export function settle(buttons = document.querySelectorAll(DECIDING_BUTTONS)) {
  for (const button of buttons) setTimeout(holdButton(button), SETTLE_MILLISECONDS);
}

/** Change the page, and settle each deciding button that this adds or moves. */
export function steadily(change) {
  function places() {
    const buttons = [...document.querySelectorAll(DECIDING_BUTTONS)];
    return new Map(buttons.map((button) => [button, button.getBoundingClientRect()]));
  }
  const before = places();
  change();
  for (const [button, { top, right }] of places()) {
    const earlier = before.get(button);
    if (earlier?.top !== top || earlier.right !== right) settle([button]);
  }
}

/** A button that cannot be pressed twice at once, and shows in `alert`, or at a field, why its action failed. */
export function actionButton(selector, label, alert, action) {
  const button = h(`button${selector}`, { onclick }, label);
  async function onclick() {
    const release = holdButton(button);
    clearError(alert);
    try {
      await action();
    } catch (error) {
      showError(error, alert);
    }
    release();
  }
  return button;
}
