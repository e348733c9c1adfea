// A result as prose, with its sources.
import { h, section } from "./dom.js";
import { inPageWords } from "./errors.js";

const PROSE_TAGS = /^(p|h[1-6]|[uo]l|li|blockquote|pre|code|em|strong|s|hr|br|table|thead|tbody|t[rhd])$/;

function outLink(href, attributes, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return h("span", attributes, children);
  return h("a", { href, target: "_blank", rel: "noopener noreferrer", title: href, ...attributes }, children);
}

function withCitations(text, sources) {
  return text.split(/(\[\d+\])/).map((piece, index) => {
    const source = index % 2 && sources[piece.slice(1, -1) - 1];
    return source ? outLink(source.uri, { class: "citation", title: source.title || source.uri }, piece) : piece;
  });
}

/** `rendered` is the server's tree of elements. Without one, the text is shown as it is. */
export function prose(rendered, text, sources) {
  function build(item, cites) {
    if (typeof item === "string") return withCitations(item, cites);
    const [tag, { href, start, class: alignment }, ...inner] = item;
    const children = inner.map((child) => build(child, /^(a|pre|code)$/.test(tag) ? [] : cites));
    if (tag === "a") return outLink(href, {}, children);
    return h(PROSE_TAGS.test(tag) ? tag : "span", { start, class: alignment }, children);
  }
  return rendered
    ? h(
        ".prose",
        {},
        rendered.map((item) => build(item, sources)),
      )
    : h("pre", { tabindex: 0 }, text);
}

export function sourceList(sources) {
  const entry = ({ uri, title, origin }) =>
    h(
      "li",
      {},
      outLink(uri, {}, title || uri),
      h("small", {}, title && uri, origin === "host" && " (the host's word)"),
    );
  return sources.length > 0 && section("Sources", h("ol.sources", {}, sources.map(entry)));
}

export function gapList(gaps, select) {
  const entry = ({ node_id, goal, reason }) =>
    h("li", {}, nodeLink(node_id, select), " ", h("b", {}, goal.slice(0, 300)), h("p", {}, inPageWords(reason)));
  return gaps.length > 0 && section("What is missing", h("ul.gaps", {}, gaps.slice(0, 200).map(entry)));
}

export const nodeLink = (id, select) => h("button.chip", { title: `Open node ${id}`, onclick: () => select(id) }, id);
