// Fetches what the address asks for, and does so again every ten seconds.

const SELECTS = ["model", "key", "route", "span"];
// A slow answer to an earlier view must not replace a later one.
let latestRefresh = 0;

function drawModels({loaded, on_disk}) {
  for (const models of [loaded, on_disk]) {
    for (const select of ["model", "chat-model"]) offer($(select), models.map(model => model.id));
  }
  $("blocks").replaceChildren(...loaded.map(model => {
    const places = [{id: "cpu", blocks: model.host_blocks}, ...model.devices];
    const all = sum(places, place => place.blocks);
    const text = places.filter(place => place.blocks).map(place => `${place.blocks} on ${place.id}`).join(", ");
    return row([model.id, bar(places.map((place, i) => [place.blocks / all, i % 5, place.id])), text, model.problem || model.placement_note || ""]);
  }));
}

function drawControls(requests = []) {
  const now = view();
  for (const name of SELECTS) {
    offer($(name), [now[name], ...requests.map(r => r[name])]);
    $(name).value = now[name] ?? "";
  }
  const {start, end, isSelected} = period();
  const clearer = (text, changes) => make("span", {}, `${text} `, link(changes, "clear"), " ");
  $("range").replaceChildren(
    isSelected ? clearer(`${clock(start)} to ${clock(end)}`, {from: "", to: ""}) : "",
    ...["revision", "worker"].map(name => now[name] ? clearer(`${name} ${now[name]}`, {[name]: ""}) : ""));
}

async function refresh() {
  const own = ++latestRefresh;
  drawControls();
  try {
    drawModels(await control("models"));
    const {start, end, isSelected} = period();
    const query = {...filters(), since: iso(start), ...isSelected && {until: iso(end)}};
    const [sample, listed, diagnosis, detail, stats] = await Promise.all([
      control("history", {...query, pick: "even"}),
      control("history", {...query, pick: {slowest: "slowest", ttft: "slowest_start"}[view().sort] ?? "latest"}),
      control("diagnose", {...filters(), ...diagnosisPeriod()}),
      fetchDetail(),
      // They need the pager, and the rest of the page is still of use without it.
      control("stats").catch(() => ({models: []})),
    ]);
    if (own != latestRefresh) return;
    const changes = sample.changes.filter(change => !query.model || ["", query.model].includes(change.model));
    drawControls(sample.requests);
    drawDiagnosis(diagnosis);
    drawWorkers(stats);
    drawDetail(detail);
    drawRequests(listed.requests);
    drawCharts({...sample, changes});
    $("changes").replaceChildren(...changes.slice(-8).reverse().map(change => row([clock(change.at), describe(change)])));
    $("problem").textContent = "";
  } catch (error) {
    $("problem").textContent = `Not up to date: ${error.message}`;
  }
}

for (const name of SELECTS) {
  const also = name == "span" ? {from: "", to: ""} : {};
  $(name).onchange = () => location.hash = addressWith({[name]: $(name).value, ...also});
}
window.onhashchange = $("secret").onchange = refresh;
(async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, 10000);
})();
