// Shows the verdict, whose causes lead to their requests, and then the evidence.

function causeLine({cause, share, scope}, {causes}) {
  const names = Object.entries(scope).map(pair => pair.join(" ")).join(", ") || "the whole server";
  const percentage = causes.length > 1 ? ` (${Math.round(100 * share)}%)` : "";
  const itsRequests = link({...scope, sort: "slowest", request: "", at: ""}, names);
  return make("div", {}, make("span", {class: "cause"}, cause), `${percentage} in `, itsRequests);
}

function verdictLines(diagnosis) {
  const {symptom, rise, split, onset, model, affected_keys, causes, next} = diagnosis;
  if (!causes.length) return {now: [next]};
  return {
    symptom: [`${symptom}: ${rise}`],
    since: [`${new Date(split).toLocaleString()}, ${onset == "gradual" ? "gradually" : "at once"}`],
    for: [`${affected_keys.join(", ") || "all clients"} of model ${model}`],
    cause: causes.map(cause => causeLine(cause, diagnosis)),
    next: [next],
  };
}

function evidenceRows({evidence, recovery}) {
  if (recovery) {
    const state = one => row([one.signal, ...[one.baseline, one.incident, one.now].map(short), one.recovered ? "recovered" : "not recovered"]);
    return [titles("Signal", "Baseline", "Incident", "Now", ""), ...recovery.signals.map(state)];
  }
  const moved = evidence.filter(one => one.role != "ruled_out").sort((a, b) => a.role.localeCompare(b.role));
  if (!moved.length) return [];
  const cleared = evidence.filter(one => one.role == "ruled_out").map(one => one.signal);
  const folded = make("details", {}, make("summary", {}, `${cleared.length} signals are ruled out`), cleared.join("; "));
  return [
    titles("Signal", "Before", "After", ""),
    ...moved.map(one => row([one.signal, short(one.before), short(one.after), one.role], {class: one.role})),
    make("tr", {class: "ruled_out"}, make("td", {colspan: 4}, folded)),
  ];
}

function drawDiagnosis(diagnosis) {
  const lines = Object.entries(verdictLines(diagnosis));
  $("verdict").replaceChildren(...lines.flatMap(([name, parts]) => [make("dt", {}, name), make("dd", {}, ...parts)]));
  $("evidence").replaceChildren(...evidenceRows(diagnosis));
}

// A selected range is compared with the time before it. The server looks further back than the usual hour by itself.
function diagnosisPeriod() {
  const {start, end, isSelected} = period();
  if (isSelected) return {since: iso(start - Math.max(end - start, 3600e3)), split: iso(start), until: iso(end)};
  return view().span ? {since: iso(start)} : {};
}
