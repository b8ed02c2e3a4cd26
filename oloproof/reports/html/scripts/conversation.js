// Draws one conversation as a chat, with its verdicts first. It needs nothing else on the page.
//
// Call drawConversation(play, style). `play` is what cases.py made. `style` is optional:
// `judges` are the criteria that a model decided, `inMessages` is a pattern to highlight in what
// was said, `inCalls` one for tool calls, and `elsewhere` one for everything else.
// `layOut` and `preview` may replace the way in which data is shown, whole and on one line.
// A user's text only ever enters the page as text nodes.
"use strict";

const LONG_TEXT = 200;
const UNANSWERED = {
  unsent: "never sent",
  unknown: "not recorded as sent",
  "cut off": "sent, but the conversation ended with no reply",
  "no reply": "no reply was recorded",
  error: "the error came before any reply",
};
const CALL_TONES = { error: "fail", "approved, error": "fail", denied: "open", "waits for approval": "open" };

const stepsOf = (turn) => turn.steps ?? [];
const shortened = (text, limit) => (text.length > limit ? `${text.slice(0, limit)}…` : text);

function make(name, className, ...children) {
  const element = document.createElement(name);
  if (className) element.className = className;
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

function button(className, onClick, ...children) {
  const element = make("button", className, children);
  element.type = "button";
  element.addEventListener("click", onClick);
  return element;
}

// A user's text, which sets its own direction and cannot reorder what is around it.
// Whatever `pattern` matches is highlighted.
function words(name, className, text, pattern) {
  const pieces = pattern ? text.split(pattern) : [text];
  const marked = pieces.map((piece, index) => (index % 2 ? make("mark", "", piece) : piece));
  const element = make(name, className, marked);
  element.dir = "auto";
  return element;
}

// Scrolls to an element and takes the focus along, so that a keyboard goes on from there.
function goTo(element, block = "start") {
  element.scrollIntoView({ block });
  if (element.tabIndex < 0) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

// Lays out JSON. Its numbers stay as they were written, since a long id would be rounded.
function indented(text) {
  if (!/^\s*[[{]/.test(text)) return text;
  try {
    return JSON.stringify(JSON.parse(text, keepNumber), null, 2);
  } catch {
    return text;
  }
}

function keepNumber(_, value, context) {
  if (typeof value !== "number") return value;
  if (!JSON.rawJSON) throw new Error("This browser cannot keep a number as it was written.");
  return JSON.rawJSON(context.source);
}

// One line that opens to the whole. It starts open if the search has a match inside.
function fold(className, label, preview, parts, pattern) {
  const summary = make("summary", "", label, words("span", "hint", shortened(preview, LONG_TEXT)));
  const element = make("details", `fold ${className}`, summary, parts);
  element.open = Boolean(pattern && element.querySelector("mark"));
  return element;
}

// How data is shown, unless a page says otherwise: as the JSON that a programmer would expect.
const AS_JSON = {
  layOut: (text, pattern) => words("pre", "", indented(text), pattern),
  preview: (text) => text,
};

function labelled(label, text, style, pattern = style.elsewhere, className = "") {
  if (!text) return null;
  const name = words("b", "", label);
  const line = style.preview(text);
  if (text.length <= LONG_TEXT) {
    return make("div", `aside ${className}`, name, words("span", "", line, pattern));
  }
  const size = make("small", "", count(text.length, "character"));
  return fold(className, [name, size], line, style.layOut(text, pattern), pattern);
}

function step([kind, title, text, result, status], style) {
  if (kind === "said" && text === "data") {
    return make("div", "bubble assistant", style.layOut(title, style.inMessages));
  }
  if (kind === "said") return words("p", "bubble assistant", title, style.inMessages);
  const pattern = style.inCalls;
  const label = [
    make("small", "", kind),
    words("b", "", title, pattern),
    status && make("span", `badge ${CALL_TONES[status] ?? "plain"}`, status),
  ];
  const parts = [style.layOut(text, pattern)];
  const hasResult = typeof result === "string";
  if (hasResult) parts.push(make("small", "", "result"), style.layOut(result, pattern));
  const line = (hasResult ? [text, result] : [text]).map(style.preview).join(" → ");
  return fold("step", label, line, parts, pattern);
}

function verdict([criterion, , outcome, word, reason], style, where) {
  const isJudges = reason && outcome !== "missing" && style.judges?.includes(criterion);
  return make(
    "div",
    `verdict ${outcome === "missing" ? "open" : outcome || "plain"}`,
    words("span", "badge", word),
    words("span", "criterion", criterion, style.elsewhere),
    where,
    reason && words("span", "reason", reason, style.elsewhere),
    isJudges && make("small", "", "the judge's words, not verified"),
  );
}

function exchange(play, turn, number, style) {
  const own = (play.verdicts ?? []).filter(([, at]) => at === number);
  const who = `${turn.simulated ? "simulated user" : "user"}, turn ${number}`;
  const element = make("div", "turn", make("small", "who", who));
  const bubble = turn.approval ? "bubble user approval" : "bubble user";
  element.append(words("p", bubble, turn.asked ?? "(not recorded)", style.inMessages));
  if (turn.fate === "unsent" || turn.fate === "unknown") {
    element.classList.add("unsent");
    element.firstChild.textContent = `turn ${number}, ${UNANSWERED[turn.fate]}`;
    return element;
  }
  element.append(...stepsOf(turn).map((one) => step(one, style)));
  const remarks = turn.remarks ?? [];
  element.append(...remarks.map((text) => words("p", "remark", text, style.inMessages)));
  const explains = ([kind, , , , status]) => kind === "said" || status === "waits for approval";
  if (!stepsOf(turn).some(explains) && !remarks.length) {
    element.append(make("p", "bubble assistant absent", UNANSWERED[turn.fate] ?? "no answer"));
  }
  element.append(...own.map((one) => verdict(one, style)));
  element.classList.toggle("failed", own.some(([, , outcome]) => outcome === "fail"));
  return element;
}

function earlier({ role, text: said, steps = [] }, style) {
  const calls = steps.map((one) => step(one, style));
  if (role !== "user" && role !== "assistant") return [labelled(role, said, style), calls];
  return [said && words("p", `bubble ${role}`, said, style.inMessages), calls];
}

// All that came before the first turn.
function preamble(play, style) {
  const history = (play.history ?? []).map((message) => earlier(message, style));
  return make(
    "div",
    "preamble",
    labelled("input", play.input, style, style.inMessages),
    (play.about ?? []).map(([label, text]) => labelled(label, text, style)),
    history.length > 0 && make("div", "history", make("small", "", "before the first turn"), history),
  );
}

// The verdicts on the whole case, and those on turns that need a look, each with a way there.
function outcome(play, style, turns) {
  const telling = [...(play.preferences ?? []), ...(play.verdicts ?? [])].filter(
    ([, turn, result]) => !turn || result === "fail" || result === "missing",
  );
  const order = ["fail", "missing", "", "pass"];
  telling.sort((one, other) => order.indexOf(one[2]) - order.indexOf(other[2]));
  const wayTo = (number) => {
    const go = () => goTo(turns[number - 1], "center");
    return turns[number - 1] && button("jump", go, `turn ${number} ↓`);
  };
  const isPlain = play.tags?.[0] === "failing" || play.error;
  return make(
    "div",
    "outcome",
    !isPlain && play.trouble && words("p", "note", play.trouble),
    labelled("error", play.error, style, style.elsewhere, "problem"),
    labelled("traceback", play.traceback, style, style.elsewhere, "problem"),
    telling.map((one) => verdict(one, style, wayTo(one[1]))),
  );
}

function drawConversation(play, options = {}) {
  const style = { ...AS_JSON, ...options };
  const turns = (play.turns ?? []).map((turn, index) => exchange(play, turn, index + 1, style));
  const ending = make(
    "div",
    "ending",
    labelled("ended", play.ended, style),
    labelled("output", play.output, style, style.inMessages),
    labelled("end state", play.state, style),
  );
  return make("div", "chat", outcome(play, style, turns), preamble(play, style), turns, ending);
}
