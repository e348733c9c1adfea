// Who the page acts as. One page load serves one identity, so nothing of one person's is shown to or sent as another.
import { openDialog } from "../common/dialog.js";
import { field, h } from "../common/dom.js";
import { discardAllDrafts } from "../common/drafts.js";
import { FieldError } from "../common/errors.js";

const TOKEN_KEY = "roma-token";
const NAME_KEY = "roma-identity";
export const session = { token: "", name: null };
let askingForToken = null;

/** The token travels only in the Authorization header. */
export async function authorized(path, options = {}, token = session.token) {
  const headers = { "Content-Type": "application/json", ...options.headers };
  if (token) headers.Authorization = `Bearer ${token.replace(/[^ -~]/g, "?")}`;
  try {
    return await fetch(path, { ...options, headers });
  } catch {
    throw new Error("The server cannot be reached. Is roma-mcp still running?");
  }
}

/** Load the page anew at this fragment. It never resolves, so whatever waits for it is never sent. */
function startAfresh(fragment) {
  discardAllDrafts();
  document.body.replaceChildren();
  document.title = "ROMA";
  history.replaceState(null, "", fragment);
  location.reload();
  return new Promise(() => {});
}

/** Go on with this token, if the server accepts it. Another identity starts afresh, at `fragment`. */
async function adoptToken(token, fragment) {
  const response = await authorized("viewer/caller", {}, token);
  if (response.status === 401) return false;
  const { name, error } = await response.json();
  if (error) throw new Error(error);
  const earlierName = sessionStorage.getItem(NAME_KEY) ?? name;
  sessionStorage.setItem(TOKEN_KEY, token);
  sessionStorage.setItem(NAME_KEY, name);
  if (name !== earlierName) await startAfresh(fragment);
  Object.assign(session, { token, name });
  return true;
}

export function askForToken() {
  const input = h("input", { type: "password", autocomplete: "off" });
  async function action() {
    const isAccepted = await adoptToken(input.value.trim(), "#");
    if (!isAccepted) throw new FieldError(input, "The server does not accept that token.");
  }
  const body = field("Token", input, "Kept in this tab only");
  askingForToken ??= openDialog({
    title: "This server needs a token",
    body,
    confirm: "Sign in",
    action,
    look: "token",
  });
  return askingForToken.finally(() => (askingForToken = null));
}

/** With the token that the address gave, or else the one that this tab has kept. */
export async function signIn(givenToken) {
  const token = givenToken?.trim() ?? sessionStorage.getItem(TOKEN_KEY) ?? "";
  if (await adoptToken(token, location.hash || "#")) {
    document.querySelector("dialog.token")?.close();
    return;
  }
  do await askForToken();
  while (session.name === null);
}

export function signOut() {
  sessionStorage.removeItem(TOKEN_KEY);
  sessionStorage.removeItem(NAME_KEY);
  startAfresh("#");
}
