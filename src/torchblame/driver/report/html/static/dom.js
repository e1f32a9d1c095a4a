// Building blocks. A string child always becomes a text node, so nothing from a trace is ever parsed as markup.

const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const baseName = (path) => path.slice(path.lastIndexOf("/") + 1);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(3)) if (child) element.append(child);
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function refill(element, ...children) {
  element.replaceChildren();
  return filled(element, {}, children);
}

const coloured = (tokens) => tokens.map(([style, text]) => (style ? html("span", { class: style }, text) : text));
const empty = (text) => html("p", { class: "empty" }, text);
const button = (text, label, click) => html("button", { type: "button", "aria-label": label, click }, text);

function offer(select, choices, wanted) {
  refill(select, choices.map(([value, text]) => html("option", { value }, text)));
  if (choices.some(([value]) => value === wanted)) select.value = wanted;
  select.hidden = !choices.length;
}

function opText(op) {
  const call = op.kind ? `${op.kind} ${op.kind === "output" ? op.arguments : op.target}` : `${op.target}(${op.arguments ?? ""})`;
  return html("span", {}, op.kind !== "output" && `${op.name} = `, op.kind ? html("span", { class: "c" }, call) : call,
    op.value && html("span", { class: "c" }, `  ${op.value}`));
}
