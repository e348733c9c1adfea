import { alertLine, h, iconButton } from "./dom.js";
import { actionButton, settle } from "./buttons.js";

/** A modal dialog. It holds no form, since a host's sandbox may forbid submitting one. Resolves when it closes. */
export function openDialog({ title, body, confirm, action, danger = false, wide = false, look = "" }) {
  const alert = alertLine();
  const dialog = h(wide ? "dialog.wide" : "dialog", { class: look, "aria-label": title, onkeydown });
  const button = actionButton(danger ? ".danger" : ".primary", confirm, alert, async () => {
    await action();
    close();
  });
  function close() {
    dialog.close();
    settle(); // A double click must not reach what lay under the dialog.
  }
  function onkeydown(event) {
    if (confirm && event.key === "Enter" && (event.ctrlKey || event.metaKey || event.target.matches("input"))) {
      event.preventDefault();
      button.click();
    }
  }
  dialog.append(
    h("header", {}, h("h2", {}, title), iconButton("close", "Close", close)),
    h(".body", {}, body, alert),
    h("footer", {}, confirm && button),
  );
  document.body.append(dialog);
  dialog.showModal();
  dialog.querySelector("textarea, input")?.focus();
  if (danger) settle([button]);
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.remove())));
}
