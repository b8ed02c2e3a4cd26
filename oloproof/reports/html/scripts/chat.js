// Draws one trial as a chat, with its verdicts first.
//
// `style` says how to draw: `judges` are the criteria that a model decided, `inMessages` is the
// pattern to highlight in what was said, and `elsewhere` the pattern for everything else.

const LONG_TEXT = 200;
const UNANSWERED = {
  unsent: "never sent",
  unknown: "not recorded as sent",
  "cut off": "sent, but the conversation ended with no reply",
  error: "the error came before any reply",
};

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
  const summary = make("summary", "", label, words("span", "hint", preview.slice(0, LONG_TEXT)));
  const element = make("details", `fold ${className}`, summary, parts);
  element.open = Boolean(pattern && element.querySelector("mark"));
  return element;
}

function labelled(label, text, pattern, className = "") {
  if (!text) return null;
  const name = words("b", "", label);
  if (text.length <= LONG_TEXT) {
    return make("div", `aside ${className}`, name, words("span", "", text, pattern));
  }
  const size = make("small", "", count(text.length, "character"));
  return fold(className, [name, size], text, words("pre", "", indented(text), pattern), pattern);
}

function step([kind, title, text, result], style) {
  if (kind === "said") return words("p", "bubble assistant", title, style.inMessages);
  const { elsewhere } = style;
  const label = [make("small", "", kind), words("b", "", title, elsewhere)];
  const parts = [words("pre", "", indented(text), elsewhere)];
  if (result !== undefined) {
    parts.push(make("small", "", "result"), words("pre", "", indented(result), elsewhere));
  }
  const preview = result === undefined ? text : `${text} → ${result}`;
  return fold("step", label, preview, parts, elsewhere);
}

function verdict([criterion, , outcome, word, reason], style, where) {
  const isJudges = reason && outcome !== "missing" && style.judges.includes(criterion);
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
  element.append(words("p", "bubble user", turn.asked ?? "(not recorded)", style.inMessages));
  if (turn.fate === "unsent" || turn.fate === "unknown") {
    element.classList.add("unsent");
    element.firstChild.textContent = `turn ${number}, ${UNANSWERED[turn.fate]}`;
    return element;
  }
  element.append(...stepsOf(turn).map((one) => step(one, style)));
  if (!stepsOf(turn).some(([kind]) => kind === "said")) {
    element.append(make("p", "bubble assistant absent", UNANSWERED[turn.fate] ?? "no answer"));
  }
  element.append(...own.map((one) => verdict(one, style)));
  element.classList.toggle("failed", own.some(([, , outcome]) => outcome === "fail"));
  return element;
}

function earlier({ role, text, steps = [] }, style) {
  const said = report.shared[text];
  const calls = steps.map((one) => step(one, style));
  if (role !== "user" && role !== "assistant") return [labelled(role, said, style.elsewhere), calls];
  return [said && words("p", `bubble ${role}`, said, style.inMessages), calls];
}

// All that came before the first turn.
function preamble(play, style) {
  const history = (play.history ?? []).map((message) => earlier(message, style));
  return make(
    "div",
    "preamble",
    labelled("input", play.input, style.inMessages),
    (play.about ?? []).map(([label, text]) => labelled(label, report.shared[text], style.elsewhere)),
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
    const go = () => turns[number - 1].scrollIntoView({ block: "center" });
    return turns[number - 1] && button("jump", go, `turn ${number} ↓`);
  };
  const isPlain = play.tags[0] === "failing" || play.error;
  return make(
    "div",
    "outcome",
    !isPlain && play.trouble && words("p", "note", play.trouble),
    labelled("error", play.error, style.elsewhere, "problem"),
    labelled("traceback", play.traceback, style.elsewhere, "problem"),
    telling.map((one) => verdict(one, style, wayTo(one[1]))),
  );
}

// Chats share the rows of one grid, so that a turn stands beside the same turn.
function chat(play, heading, style, nTurns) {
  const turns = (play.turns ?? []).map((turn, index) => exchange(play, turn, index + 1, style));
  const ending = make(
    "div",
    "ending",
    labelled("ended", play.ended, style.elsewhere),
    labelled("output", play.output, style.inMessages),
    labelled("end state", play.state, style.elsewhere),
  );
  const parts = [heading, outcome(play, style, turns), preamble(play, style), turns, ending];
  const element = make("div", "chat", parts);
  element.style.gridRowEnd = `span ${nTurns + 4}`;
  return element;
}
