// A conversation with a model. It is kept for as long as the tab is open.

const STORED = "jitllm-chat";
const MOST_TOKENS = 4096;
// Each has a role and content. A reply may also have reasoning_content, timing and an error.
let turns = JSON.parse(sessionStorage.getItem(STORED) ?? "[]");
let stopper = null;

function turnNode({role, content, reasoning_content, timing, error}, isLive) {
  if (role == "user") return make("div", {class: "turn user"}, content);
  const isThinking = isLive && !content;
  const reasoning = make("details", {class: "reasoning", ...isThinking && {open: ""}},
    make("summary", {}, "Reasoning"), make("div", {}, reasoning_content ?? ""));
  return make("div", {class: "turn reply"},
    reasoning_content ? reasoning : "",
    ...markdown(content),
    make("div", {class: "cause"}, error ?? ""),
    make("div", {class: "timing"}, timing ?? ""));
}

function drawConversation() {
  $("conversation").replaceChildren(...turns.map(turn => turnNode(turn)));
  sessionStorage.setItem(STORED, JSON.stringify(turns));
}

function describeTiming({ttft_ms, queued_ms, decode_tokens_per_second, restored_tokens}, usage) {
  return `first token after ${short(ttft_ms)} ms (${short(queued_ms)} queued), then ${short(decode_tokens_per_second)} tokens/s; ` +
    `${usage.prompt_tokens} prompt tokens (${restored_tokens} reused), ${usage.completion_tokens} generated`;
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let read, rest = ""; !(read = await reader.read()).done;) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    yield* whole.filter(one => one.startsWith("data: {")).map(one => JSON.parse(one.slice(6)));
  }
}

// A base model has no chat template, and just goes on with the text.
function ask(messages) {
  const common = {model: $("chat-model").value, max_tokens: MOST_TOKENS, stream: true, stream_options: {include_usage: true}};
  const post = (path, body) => call(path, {method: "POST", body: JSON.stringify({...common, ...body}), signal: stopper.signal});
  const complete = () => post("v1/completions", {prompt: messages.map(message => message.content).join("")});
  return post("v1/chat/completions", {messages}).catch(error => error.code == "no_chat_template" ? complete() : Promise.reject(error));
}

async function fill(turn, messages) {
  let usage, timings;
  let isDrawDue = false;
  const draw = () => {
    isDrawDue = false;
    if (stopper) $("conversation").lastChild.replaceWith(turnNode(turn, true));
  };
  for await (const event of events(await ask(messages))) {
    if (event.error) throw event.error;
    const {text, delta = {}} = event.choices[0] ?? {};
    turn.content += text ?? delta.content ?? "";
    turn.reasoning_content += delta.reasoning_content ?? "";
    usage = event.usage ?? usage;
    timings = event.jitllm ?? timings;
    if (!isDrawDue) requestAnimationFrame(draw);
    isDrawDue = true;
  }
  turn.timing = describeTiming(timings, usage);
}

function setBusy(isBusy) {
  stopper = isBusy ? new AbortController() : null;
  $("send").disabled = $("forget").disabled = isBusy;
  $("stop").hidden = !isBusy;
}

$("chat").onsubmit = async event => {
  event.preventDefault();
  if (stopper) return;
  const prompt = $("prompt").value;
  // A question that got no answer goes, or two user turns would follow each other.
  if (turns.length && !turns.at(-1).content) turns.splice(-2);
  turns.push({role: "user", content: prompt});
  const messages = turns.map(({role, content, reasoning_content}) => ({role, content, ...reasoning_content && {reasoning_content}}));
  const turn = {role: "assistant", content: "", reasoning_content: ""};
  turns.push(turn);
  $("prompt").value = "";
  setBusy(true);
  drawConversation();
  try {
    await fill(turn, messages);
  } catch (error) {
    turn.error = error.name == "AbortError" ? "Stopped." : error.message;
    if (!turn.content) $("prompt").value ||= prompt;
  }
  setBusy(false);
  drawConversation();
  refresh();
};

$("prompt").onkeydown = event => {
  if (event.key != "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("chat").requestSubmit();
};
$("stop").onclick = () => stopper?.abort();
$("forget").onclick = () => {
  turns = [];
  drawConversation();
};
drawConversation();
