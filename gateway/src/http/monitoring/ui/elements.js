// Makes elements. Text only ever becomes text nodes, since clients and models choose some of it.

const $ = id => document.getElementById(id);
const DRAWN = ["svg", "line", "circle", "polyline", "text", "title"];

function make(tag, attributes = {}, ...children) {
  const node = DRAWN.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  node.append(...children);
  return node;
}

const row = (cells, attributes) => make("tr", attributes, ...cells.map(cell => make("td", {}, cell)));
const titles = (...names) => make("tr", {}, ...names.map(name => make("th", {}, name)));
const legend = (name, colour) => make("span", {class: "key", style: `color: var(--${colour})`}, name);
const short = value => typeof value == "number" ? String(value >= 100 ? Math.round(value) : +value.toPrecision(2)) : value;
const clock = time => new Date(time).toLocaleTimeString();
const sum = (list, value) => list.reduce((total, item) => total + value(item), 0);

// Each part is a share of the width, a colour and a title. One without a colour is a gap.
function bar(parts) {
  const span = ([share, colour, title = ""]) =>
    make("span", {style: `width: ${100 * share}%; background: ${colour == null ? "none" : `var(--${colour})`}`, title});
  return make("div", {class: "bar"}, ...parts.map(span));
}

function offer(select, values) {
  const known = new Set([...select.options].map(option => option.value));
  const fresh = [...new Set(values)].filter(value => value && !known.has(value));
  select.append(...fresh.sort().map(value => make("option", {value}, value)));
}
