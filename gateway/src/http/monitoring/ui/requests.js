// Lists requests, and shows one as a waterfall of its stages.

const STAGES = {upload: 5, load: 4, tokenize: 3, queued: 2, image: 6, prefill: 1, decode: 0};
const WAITS = {paging: "the disk", kv_wait: "KV", interference: "other prompts", other_model: "other models", cpu_wait: "a CPU", client_stall: "its client"};
const LISTED = 20;
// A request that began longer ago than this before another is not looked for beside it.
const LONGEST_MS = 600e3;

const arrival = r => Date.parse(r.received_at);
const stageMs = (r, stage) => r[stage + "_ms"] ?? 0;
const tokens = r => `${r.prompt_tokens} + ${r.generated_tokens}`;
const opener = r => link({request: r.request_id, at: r.received_at}, clock(r.received_at));

// The parts of a bar that is `length` milliseconds long, and that starts `lead` before the request.
function stageParts(r, length, lead = 0) {
  const parts = [[Math.max(lead, 0) / length]];
  let at = lead;
  for (const [stage, colour] of Object.entries(STAGES)) {
    const ms = stageMs(r, stage);
    const shown = Math.min(at + ms, length) - Math.max(at, 0);
    parts.push([Math.max(shown, 0) / length, colour, `${stage} ${short(ms)} ms`]);
    at += ms;
  }
  return parts;
}

function drawRequests(requests) {
  const {sort, request} = view();
  const order = {slowest: r => r.total_ms, ttft: r => r.ttft_ms}[sort] ?? arrival;
  const listed = requests.toSorted((a, b) => order(b) - order(a)).slice(0, LISTED);
  const longest = Math.max(...listed.map(r => r.total_ms));
  const sorter = (name, by) => (sort ?? "") == by ? `${name} ↓` : link({sort: by}, name);
  $("requests").replaceChildren(
    titles(sorter("Time", ""), "Key", "Outcome", "Tokens", sorter("First, ms", "ttft"), sorter("Total, ms", "slowest"), "Stages"),
    ...listed.map(r => row(
      [opener(r), r.key ?? "", r.code || r.outcome, tokens(r), short(r.ttft_ms), short(r.total_ms), bar(stageParts(r, longest))],
      {title: r.request_id, class: r.request_id == request ? "open" : ""})));
}

function factsOf(r) {
  const cache = r.prefix_cache;
  const waits = Object.entries(WAITS).filter(([name]) => stageMs(r, name) >= 1);
  return [
    `${r.code || r.outcome}: ${[r.key, r.model, r.route, r.worker].filter(Boolean).join(", ")}.`,
    r.prefill_worker ? `${r.prefill_worker} computed its prompt, and the hand-over took ${short(r.handover_ms)} ms.` : "",
    `${r.prompt_tokens} prompt tokens, ${r.restored_tokens} of them reused, and ${r.generated_tokens} generated.`,
    cache ? `Reuse ended at token ${cache.at_token} in ${cache.in} (${cache.ended}), with ${cache.repeated_tokens} repeated after it.` : "",
    ...waits.map(([name, what]) => `It waited ${short(stageMs(r, name))} ms for ${what}.`),
  ].join(" ");
}

const wide = tr => (tr.lastChild.className = "wide", tr);

function drawDetail({own, beside}) {
  $("detail").hidden = !view().request;
  $("detail-title").replaceChildren(`Request ${view().request} `, link({request: "", at: ""}, "close"));
  $("facts").textContent = own ? factsOf(own) : "It is no longer in the log.";
  let at = 0;
  const step = ([stage, colour]) => {
    const ms = stageMs(own, stage);
    const parts = [[at / own.total_ms], [ms / own.total_ms, colour]];
    at += ms;
    return wide(row([stage, `${short(ms)} ms`, bar(parts)]));
  };
  $("waterfall").replaceChildren(...own ? Object.entries(STAGES).map(step) : []);
  const other = r => wide(row([opener(r), r.key ?? "", r.model, tokens(r), bar(stageParts(r, own.total_ms, arrival(r) - arrival(own)))]));
  const more = beside.length > LISTED ? [row([`and ${beside.length - LISTED} more`])] : [];
  $("beside").replaceChildren(...beside.length ? beside.slice(0, LISTED).map(other) : [row(["Nothing."])], ...more);
}

async function fetchDetail() {
  const {request, at} = view();
  const found = request && at ? (await control("history", {since: at, until: at})).requests : [];
  const own = found.find(r => r.request_id == request);
  if (!own) return {beside: []};
  const near = await control("history", {since: iso(arrival(own) - LONGEST_MS), until: iso(arrival(own) + own.total_ms)});
  const overlaps = r => arrival(r) + r.total_ms > arrival(own) && (r.request_id != request || r.received_at != at);
  return {own, beside: near.requests.filter(overlaps)};
}

$("stages").append(...Object.entries(STAGES).map(([stage, colour]) => legend(stage, colour)));
