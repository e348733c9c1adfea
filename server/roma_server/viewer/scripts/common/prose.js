// A result as prose, with its sources.
import { h, section } from "./dom.js";
import { inPageWords } from "./errors.js";

const PROSE_TAGS = /^(p|h[1-6]|[uo]l|li|blockquote|pre|code|em|strong|s|hr|br|table|thead|tbody|t[rhd]|div|su[bp])$/;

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
    const [tag, { href, src, alt, start, colspan, rowspan, class: alignment }, ...inner] = item;
    if (tag === "img") return src.startsWith("data:image/") && h("img", { src, alt });
    const children = inner.map((child) => build(child, /^(a|pre|code)$/.test(tag) ? [] : cites));
    if (tag === "a") return outLink(href, {}, children);
    return h(PROSE_TAGS.test(tag) ? tag : "span", { start, colspan, rowspan, class: alignment }, children);
  }
  return rendered
    ? h(
        ".prose",
        {},
        rendered.map((item) => build(item, sources)),
      )
    : h("pre", { tabindex: 0 }, text);
}

/** What was cited apart from what was only found. Each keeps its number, which the text's marks refer to. */
export function sourceList(sources) {
  const numbered = sources.map((source, index) => ({ ...source, number: index + 1 }));
  const entry = ({ uri, title, origin, number }) =>
    h(
      "li",
      { value: number },
      outLink(uri, {}, title || uri),
      h("small", {}, title && uri, origin === "host" && " (the host's word)"),
    );
  const list = (title, listed) => listed.length > 0 && section(title, h("ol.sources", {}, listed.map(entry)));
  const cited = numbered.filter(({ cited }) => cited !== false); // A node's sources do not say.
  const found = numbered.filter(({ cited }) => cited === false);
  return [list("Sources", cited), list("Found, but not cited", found)];
}

export function gapList(gaps, select) {
  const entry = ({ node_id, goal, reason }) =>
    h("li", {}, nodeLink(node_id, select), " ", h("b", {}, goal.slice(0, 300)), h("p", {}, inPageWords(reason)));
  return gaps.length > 0 && section("What is missing", h("ul.gaps", {}, gaps.slice(0, 200).map(entry)));
}

export const nodeLink = (id, select) => h("button.chip", { title: `Open node ${id}`, onclick: () => select(id) }, id);
