// Lists the workers of each model that has several. A name leads to that worker's requests.

function workerRow(model, worker) {
  const {name, state, devices, requests, requests_completed, decode_step_ms, condition} = worker;
  const trouble = condition ? make("span", {class: "cause"}, `${condition.kind}: ${condition.finding}`) : "";
  const itsRequests = link({model: model.id, worker: name}, name);
  return row([model.id, itsRequests, state, devices.join(", "), requests, requests_completed, short(decode_step_ms), trouble]);
}

function drawWorkers({models}) {
  const shown = models.filter(model => model.workers.length > 1);
  $("several-workers").hidden = !shown.length;
  $("workers").replaceChildren(
    titles("Model", "Worker", "State", "Devices", "Holds", "Completed", "Step, ms", ""),
    ...shown.flatMap(model => model.workers.map(worker => workerRow(model, worker))));
}
