import { host } from "./host.js";
import { web } from "./web.js";

export const inHost = document.documentElement.dataset.face === "app";
export const server = inHost ? host : web;

/** Call a verb without waiting for the run, which the page follows anyway. */
export const act = (verb, given) => server.act(verb, verb === "cancel" ? given : { ...given, wait_seconds: 0 });
