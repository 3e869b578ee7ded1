// Turns the Markdown that models write into elements. It makes no HTML from text, and loads no image.

const INLINE = /`([^`\n]+)`|\*\*([^\n]{1,2000}?)\*\*|(?<![\w*])\*([^\s*][^*\n]{0,2000})\*|\[([^\]\n]{1,500})\]\((https?:\/\/[^\s)]+)\)/g;
const ITEM = /^\s*(?:[-*+]|(\d+)[.)])\s+(.*)/;

function inline(text) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    const [whole, code, strong, emphasis, label, href] = match;
    nodes.push(text.slice(done, match.index));
    if (code) nodes.push(make("code", {}, code));
    if (strong) nodes.push(make("strong", {}, ...inline(strong)));
    if (emphasis) nodes.push(make("em", {}, emphasis));
    if (href) nodes.push(make("a", {href, target: "_blank", rel: "noopener noreferrer"}, label));
    done = match.index + whole.length;
  }
  return [...nodes, text.slice(done)];
}

function tableOf(lines) {
  const cells = line => line.trim().replace(/^\||\|$/g, "").split("|");
  const tr = (line, i) => make("tr", {}, ...cells(line).map(cell => make(i ? "td" : "th", {}, ...inline(cell.trim()))));
  return make("table", {}, ...lines.filter(line => !/^[\s|:-]+$/.test(line)).map(tr));
}

function listOf(lines) {
  const start = ITEM.exec(lines[0])[1];
  const item = line => make("li", {style: `margin-left: ${line.search(/\S/)}ex`}, ...inline(ITEM.exec(line)[2]));
  return make(start ? "ol" : "ul", start ? {start} : {}, ...lines.map(item));
}

// Each kind of block has a test for its lines, and a maker for a run of them. The first that fits is taken.
const BLOCKS = [
  [/^\s*$/, () => ""],
  [/^#{1,6}\s/, lines => make("h3", {}, ...inline(lines.join(" ").replace(/(^| )#{1,6}\s/g, "$1")))],
  [/^\s*\|/, tableOf],
  [/^>/, lines => make("blockquote", {}, ...inline(lines.map(line => line.replace(/^> ?/, "")).join("\n")))],
  [ITEM, listOf],
  [/^/, lines => make("p", {}, ...inline(lines.join("\n")))],
];

function markdown(text) {
  const lines = text.split("\n");
  const isFence = line => /^\s*```/.test(line);
  const kindOf = line => BLOCKS.find(([test]) => test.test(line));
  const nodes = [];
  for (let first = 0, end; first < lines.length; first = end) {
    end = first + 1;
    if (isFence(lines[first])) {
      while (end < lines.length && !isFence(lines[end])) end++;
      nodes.push(make("pre", {}, make("code", {}, lines.slice(first + 1, end++).join("\n"))));
    } else {
      const kind = kindOf(lines[first]);
      while (end < lines.length && !isFence(lines[end]) && kindOf(lines[end]) == kind) end++;
      nodes.push(kind[1](lines.slice(first, end)));
    }
  }
  return nodes;
}
