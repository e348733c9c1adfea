// What to tell a person whose server has no model.
import { h } from "./dom.js";

const EXAMPLE_SETTINGS = '[models.default]\nmodel = "anthropic/claude-sonnet-5-5"\napi_key = "YOUR KEY"';

/** `setup` is the server's view of that name. Only an admin is told where the settings are. */
export function modelAdvice(setup) {
  if (setup.has_model) return null;
  const howTo = [
    h("p", {}, "Put any LiteLLM model in ", h("code", {}, setup.settings_file), ". It needs no restart."),
    h("pre", {}, EXAMPLE_SETTINGS),
    h("p", {}, "Or start roma-mcp with ROMA_MODEL and your provider's key set. roma-mcp doctor tries them."),
  ];
  return h(
    ".notice.advice",
    {},
    h(
      "p",
      {},
      h("b", {}, "No model is set. "),
      "So a run waits until you, or the MCP host that started it, reply in a model's place.",
    ),
    setup.settings_file ? howTo : h("p", {}, "Ask this server's operator to set a model in roma.toml."),
  );
}
