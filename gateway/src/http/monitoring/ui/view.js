// What is shown. It lives in the address, so that it can be shared, and so that Back works.

const FILTERS = ["model", "key", "route", "revision", "worker"];
const view = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function addressWith(changes) {
  const entries = Object.entries({...view(), ...changes}).filter(([, value]) => value);
  return "#" + new URLSearchParams(entries);
}

const link = (changes, ...children) => make("a", {href: addressWith(changes)}, ...children);
const iso = ms => new Date(ms).toISOString();

// In milliseconds. Without a selected range, it ends now.
function period() {
  const {from, to, span} = view();
  const selected = {start: Date.parse(from), end: Date.parse(to), isSelected: true};
  const seconds = Number(span) > 0 ? Number(span) : 3600;
  return selected.start < selected.end ? selected : {start: Date.now() - 1e3 * seconds, end: Date.now()};
}

const filters = () => Object.fromEntries(Object.entries(view()).filter(([name]) => FILTERS.includes(name)));

async function call(path, options = {}) {
  const headers = $("secret").value ? {authorization: `Bearer ${$("secret").value}`} : {};
  const reply = await fetch(path, {headers, ...options});
  if (reply.status == 401) $("locked").hidden = false;
  if (!reply.ok) throw (await reply.json()).error;
  return reply;
}

const control = async (name, query = {}) => (await call(`jitllm/v1/${name}?${new URLSearchParams(query)}`)).json();
