// The review page. It shows one conversation at a time, and takes a label and a note for each.
//
// Every change is first written to the browser's storage as an edit. With a server, an edit is
// dropped once the server has stored it. In a page that was sent as a file, edits stay, and are
// what the person downloads.

const task = JSON.parse(document.getElementById("data").textContent);
const isFile = Boolean(task.questions);
const byId = (id) => document.getElementById(id);
const NOUN = { pair: "pair", turn: "reply" }[task.scope] ?? "conversation";
const counted = (number) => count(number, NOUN).replace("replys", "replies");
const READ_AHEAD = 3;
const MOST_UNDONE = 100;
const PATIENCE = 10_000; // milliseconds
const EDIT_KEY = `oloproof-edit/${encodeURIComponent(task.by)}/`;

let { ids, labels: stored } = task;
const edits = new Map();
const questions = new Map(Object.entries(task.questions ?? {}));
let position = 0; // In `ids`. One past the last is the end screen.
let shown = null; // The id of what is on the screen, and so can be labelled.
let undoable = [];
let hasFailed = false;

// ---- Labels, and keeping them

const saidOf = (id) => ({ ...stored[id], ...edits.get(id) });
const isLabelled = (id) => Boolean(saidOf(id).label);
// A note alone is a draft, which waits for its label.
const unsaved = () => [...edits.keys()].filter((id) => isLabelled(id) || "label" in edits.get(id));
const choiceOf = (label) => task.choices.find((one) => one.label === label) ?? { text: label, tone: "plain" };

// Returns whether the browser kept it. Each edit has a key of its own, so tabs cannot undo each other.
function keep(id, edit) {
  if (edit) edits.set(id, edit);
  else edits.delete(id);
  try {
    if (edit) localStorage.setItem(EDIT_KEY + id, JSON.stringify(edit));
    else localStorage.removeItem(EDIT_KEY + id);
    return true;
  } catch {
    return false;
  }
}

function readEdits() {
  try {
    const known = new Set(ids);
    for (const [key, text] of Object.entries(localStorage)) {
      const id = key.slice(EDIT_KEY.length);
      if (key.startsWith(EDIT_KEY) && known.has(id)) edits.set(id, JSON.parse(text));
    }
  } catch {
    // A browser that keeps nothing is reported at the first change.
  }
}

function change(id, fields) {
  if (!keep(id, { ...edits.get(id), ...fields }) && isFile) {
    warn("Not saved.", "This browser is not keeping your work. Download it before you close the page.");
  }
}

async function ask(path, { query = {}, body } = {}) {
  const address = new URL(path, location.href);
  address.search = new URLSearchParams({ ...query, token: new URLSearchParams(location.search).get("token") });
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const reply = await fetch(address, { ...post, signal: AbortSignal.timeout(PATIENCE) }).catch(() => {
    throw new Error("The server does not answer. If it has stopped, run the same command again and open the new address.");
  });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

// Requests that give the labels go one at a time, so that an old answer never replaces a newer.
let lastRequest = Promise.resolve();
function inTurn(work) {
  lastRequest = lastRequest.then(work).catch(fail).finally(drawProgress);
  return lastRequest;
}

function learn(progress) {
  const wasAtEnd = position === ids.length;
  ({ ids, labels: stored } = progress);
  if (wasAtEnd && position < ids.length) show(nextUnlabelled(position - 1));
}

async function sendEdits() {
  for (let id; (id = unsaved()[0]); ) {
    const edit = edits.get(id);
    const body = { id, label: saidOf(id).label ?? null, note: edit.note ?? null, turn: edit.turn ?? null };
    learn(await ask("label", { body }));
    if (edits.get(id) !== edit) continue; // It was changed on the way, and goes again.
    const draft = !body.label && body.note && { note: body.note, turn: body.turn };
    keep(id, draft);
  }
}

function save(report) {
  if (isFile) return setStatus(byId("failure").hidden ? report : "Not saved");
  setStatus("Saving…");
  return inTurn(async () => {
    await sendEdits();
    hasFailed = false;
    byId("failure").hidden = true;
    setStatus(report);
  });
}

function fail(error) {
  hasFailed = true;
  const lost = unsaved().length;
  setStatus(lost ? "Not saved" : "");
  warn(lost ? `${count(lost, "label")} not saved.` : "That did not work.", error.message);
}

function warn(what, why) {
  byId("what-failed").textContent = what;
  byId("why-failed").textContent = why;
  byId("failure").hidden = false;
  byId("retry").hidden = isFile;
  byId("rescue").hidden = !unsaved().length;
}

async function retry() {
  await save("Saved");
  if (!hasFailed && !shown) show(position);
}

// A cell that no spreadsheet takes for a formula, whichever separator it guesses.
function cell(value) {
  const inert = String(value ?? "").trim().replace(/(^|[;\t\n]"*)(?='*[=+\-@＝＋－＠])/g, "$1'");
  return `"${inert.replaceAll('"', '""')}"`;
}

function download() {
  const rows = [["label_id", "case_id", "label", "note", "note_turn"]];
  for (const id of ids.filter((one) => edits.has(one))) {
    const { note, turn } = edits.get(id);
    rows.push([id, questions.get(id)?.case, saidOf(id).label, note, turn]);
  }
  const text = rows.map((row) => `${row.map(cell).join(",")}\r\n`).join("");
  const link = make("a");
  link.href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  link.download = `labels-${task.by}.csv`;
  link.click();
}

// ---- What the person can do

function nextUnlabelled(after) {
  const index = ids.findIndex((id, at) => at > after && !isLabelled(id));
  return index < 0 ? ids.length : index;
}

function give(label) {
  if (hasFailed) return retry(); // Work that cannot be saved must not pile up.
  if (!shown) return;
  undoable.push([shown, saidOf(shown).label ?? null]);
  change(shown, { label });
  save(`No. ${position + 1} saved as ${choiceOf(label).text}`);
  show(nextUnlabelled(position));
}

function undo() {
  if (!undoable.length) return;
  const [id, label] = undoable.pop();
  const { note = "", turn = null } = saidOf(id);
  change(id, label ? { label } : { label, note, turn });
  save("Undone");
  show(ids.indexOf(id));
}

function move(by) {
  if (position + by >= 0 && position + by <= ids.length) show(position + by);
}

let pause;
function takeNote() {
  if (!shown) return;
  change(shown, { note: byId("note").value, turn: Number(byId("note-turn").value) || null });
  clearTimeout(pause);
  if (isLabelled(shown)) pause = setTimeout(save, 300, "Note saved");
}

// Turn 0 is the whole conversation.
function chooseTurn(number) {
  const choice = byId("note-turn");
  if (!shown || choice.hidden || number < 0 || number >= choice.length) return;
  choice.value = number;
  markTurn(number)?.scrollIntoView({ block: "nearest" });
  if (byId("note").value) takeNote();
}

// ---- Drawing

function setStatus(text) {
  byId("status").textContent = text;
}

// Data for someone who does not read JSON. Returns null where the text is not a list or a record.
function parsed(text) {
  try {
    return /^\s*[[{]/.test(text) ? JSON.parse(text, numberAsWritten) : null;
  } catch {
    return null;
  }
}

function numberAsWritten(_, value, context) {
  return typeof value === "number" ? (context?.source ?? value) : value;
}

const isPlain = (value) => value === null || typeof value !== "object" || !Object.keys(value).length;
const fieldName = (key) => key.replaceAll("_", " ");

function plain(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  return value === null || value === "" || typeof value === "object" ? "none" : String(value);
}

// A tool's result often has JSON inside one of its strings.
const unpacked = (value) => (typeof value === "string" && parsed(value)) || value;

function inOneLine(given) {
  const value = unpacked(given);
  if (isPlain(value)) return plain(value);
  if (Array.isArray(value)) return value.map(inOneLine).join("; ");
  return Object.entries(value).map(([key, one]) => `${fieldName(key)}: ${inOneLine(one)}`).join(", ");
}

function fields(given) {
  const value = unpacked(given);
  if (isPlain(value)) return words("span", "text", plain(value));
  if (Array.isArray(value)) return make("ol", "fields", value.map((one) => make("li", "", fields(one))));
  const field = ([key, one]) => make("div", "", words("dt", "", fieldName(key)), make("dd", "", fields(one)));
  return make("dl", "fields", Object.entries(value).map(field));
}

const AS_FIELDS = {
  layOut: (text) => (isPlain(unpacked(text)) ? words("p", "text", inOneLine(text)) : fields(text)),
  preview: inOneLine,
};

// Shows Markdown's bold text and headings as bold. Every character stays, the marks in a fainter colour.
function withEmphasis(element) {
  const pieces = element.textContent.split(/(\*\*[^*\n]+\*\*|^#{1,6} .+$)/m);
  const mark = (piece, index) => (index % 2 ? make("span", "marker", piece) : piece);
  const bold = (piece, index) => (index % 2 ? make("b", "", piece.split(/(\*\*|^#+)/).map(mark)) : piece);
  element.replaceChildren(...pieces.map(bold));
  return element;
}

const isWide = () => matchMedia("(min-width: 52.01rem)").matches;
const opened = new Map(); // Which of the guide's cards the person has opened or closed, by title.

function card(title, content, isOpen, className = "") {
  if (!content) return null;
  const element = make("details", `card ${className}`, make("summary", "", title), content);
  element.open = opened.get(title) ?? isOpen;
  element.firstChild.addEventListener("click", () => opened.set(title, !element.open));
  return element;
}

function keyGuide() {
  const row = (keys, meaning) => [make("span", "", keys.map((key) => make("kbd", "", key))), make("span", "", meaning)];
  return make(
    "div",
    "keys",
    row(["N"], "write a note; Enter ends it"),
    !byId("note-turn").hidden && row(["J", "K"], "choose the turn that it is about"),
    row(["↓", "↑"], "scroll"),
  );
}

function drawGuide(question) {
  const text = (content) => content && withEmphasis(words("p", "text", content));
  const cards = [
    card("What to look for", text(task.rubric), isWide() || position === 0),
    card("What was expected", question.expected && AS_FIELDS.layOut(question.expected), true),
    card("Keys", keyGuide(), position === 0, "with-keys"),
    card("Background", text(task.context), isWide()),
    card("The assistant's instructions", text(question.instructions), isWide() && !task.context),
  ];
  const { scrollTop } = byId("guide");
  byId("guide").replaceChildren(...cards.filter(Boolean));
  byId("guide").scrollTop = scrollTop;
}

const turnElements = () => [...byId("question").querySelectorAll(".turn")];

function markTurn(number) {
  const turns = turnElements();
  turns.forEach((turn, index) => turn.classList.toggle("chosen", index + 1 === number));
  return turns[number - 1];
}

function drawNote(id) {
  const { note = "", turn } = saidOf(id);
  byId("note").value = note;
  if (byId("note-turn").hidden) return;
  byId("note-turn").value = turn < byId("note-turn").length ? (turn ?? 0) : 0;
  markTurn(turn);
}

function offerTurns() {
  const turns = task.scope === "case" ? turnElements() : [];
  const options = turns.map((_, index) => new Option(`on turn ${index + 1}`, index + 1));
  byId("note-turn").replaceChildren(new Option("on all of it", 0), ...options);
  byId("note-turn").hidden = turns.length < 2;
  if (turns.length < 2) return;
  turns.forEach((turn, index) => {
    const choose = () => {
      chooseTurn(index + 1);
      byId("note").focus();
    };
    const link = button("jump", choose, "✎ Note on this turn");
    link.tabIndex = -1; // J and K, and the list beside the note, do this without a stop at each turn.
    turn.append(link);
  });
}

function drawQuestion(id) {
  const question = questions.get(id);
  const plays = question.plays.map((play, index) => {
    const name = task.scope === "pair" && make("h3", "", `Conversation ${"AB"[index]}`);
    return make("section", "", name, drawConversation(play, AS_FIELDS));
  });
  const heading = make("h2", "", `No. ${position + 1}`, words("small", "", `case ${question.case}`));
  byId("question").replaceChildren(heading, make("div", "plays", plays));
  byId("question").querySelectorAll("p.assistant").forEach(withEmphasis);
  offerTurns();
  drawNote(id);
  drawGuide(question);
  scrollTo(0, 0);
  if (question.turn) {
    const turn = markTurn(question.turn);
    turn.prepend(make("span", "", make("span", "badge plain", "Label this reply")));
    turn.scrollIntoView({ block: "nearest" });
  }
  byId("question").focus({ preventScroll: true });
  shown = id;
}

function drawProgress() {
  const done = ids.filter(hasFailed ? (id) => stored[id] : isLabelled).length;
  const label = saidOf(shown).label;
  byId("count").textContent = `${done.toLocaleString("en")} of ${ids.length.toLocaleString("en")} labelled`;
  Object.assign(byId("progress"), { max: ids.length, value: done });
  byId("back").disabled = position === 0;
  byId("undo").disabled = !undoable.length;
  byId("skip").firstChild.textContent = label ? "Next" : "Skip";
  task.choices.forEach((choice, index) => {
    byId("choices").children[index].setAttribute("aria-pressed", choice.label === label);
  });
}

function tally() {
  const given = ids.map((id) => saidOf(id).label).filter(Boolean);
  const labels = new Set([...task.choices.map((choice) => choice.label), ...given]);
  const tile = (label) => {
    const { text, tone } = choiceOf(label);
    return make("div", tone, make("b", "", String(given.filter((one) => one === label).length)), words("span", "", text));
  };
  return make("div", "tally", [...labels].map(tile));
}

function noteList() {
  const entry = (id, index) => {
    const { label, note, turn } = saidOf(id);
    if (!note) return null;
    const { text, tone } = choiceOf(label ?? "no label");
    const place = button("jump", () => show(index), `No. ${index + 1}${turn ? `, turn ${turn}` : ""}`);
    return make("li", "", place, words("span", `badge ${tone}`, text), words("span", "text", note));
  };
  const entries = ids.map(entry).filter(Boolean);
  return entries.length > 0 && [make("h3", "", "Your notes"), make("ul", "notes", entries)];
}

function whatNext({ advice, more, settled, commands }) {
  const grow = () => inTurn(async () => learn(await ask("more", { body: {} })));
  return [
    advice && words("p", "advice", advice),
    more > 0 && button(settled ? "" : "main", grow, `Label ${more.toLocaleString("en")} more`),
    make("h3", "", "Next, in the terminal"),
    commands.map(([purpose, command]) => make("div", "", make("small", "", purpose), words("pre", "", command))),
  ];
}

function drawEnd() {
  const left = ids.filter((id) => !isLabelled(id)).length;
  const done = ids.length - left;
  const drawn = task.drawn_from > ids.length ? `, drawn at random from ${task.drawn_from.toLocaleString("en")}` : "";
  const next = make("div", "next");
  const content = [
    words("h2", "", left ? "Nearly there" : `Thank you, ${task.by}`),
    make("p", "", `You labelled ${left ? `${done} of ` : ""}${counted(ids.length)}${drawn}.`),
    tally(),
    left > 0 && button("main", () => show(nextUnlabelled(-1)), `Go to the ${left} that you skipped`),
    isFile && make("p", "", "Last step: download your labels, and send that file to the person who sent you this page."),
    isFile && button(left ? "" : "main", download, "Download labels"),
    next,
    noteList(),
  ];
  byId("end").replaceChildren(...content.flat().filter(Boolean));
  scrollTo(0, 0);
  byId("end").focus({ preventScroll: true });
  if (isFile || left) return;
  inTurn(async () => {
    await sendEdits();
    next.append(...whatNext(await ask("ending")).flat().filter(Boolean));
  });
}

const fetching = new Map();
function fetchQuestion(id) {
  if (!fetching.has(id)) {
    const request = ask("question", { query: { id } }).then((question) => questions.set(id, question));
    fetching.set(id, request.finally(() => fetching.delete(id)));
  }
  return fetching.get(id);
}

function readAhead() {
  for (let ahead = 0, at = position; ahead < READ_AHEAD; ahead++) {
    at = nextUnlabelled(at);
    // If this fails, it is tried again and reported when its turn comes.
    if (at < ids.length && !questions.has(ids[at])) fetchQuestion(ids[at]).catch(() => {});
  }
}

function show(index) {
  position = index;
  shown = null;
  const id = ids[index];
  byId("end").hidden = Boolean(id);
  for (const part of ["work", "noting", "choices", "skip"]) byId(part).hidden = !id;
  byId("score").hidden = !id || !task.range;
  byId("score").value = "";
  if (!id) {
    drawEnd();
  } else if (questions.has(id)) {
    drawQuestion(id);
  } else {
    byId("question").replaceChildren();
    fetchQuestion(id).then(() => ids[position] === id && !shown && show(position), fail);
  }
  readAhead();
  drawProgress();
  // A reload then comes back to this place, and can still undo.
  history.replaceState({ id, undoable: undoable.slice(-MOST_UNDONE) }, "");
}

// ---- Keys, and starting

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target.matches("textarea, input")) {
    const isDone = event.key === "Escape" || (event.key === "Enter" && !event.shiftKey);
    if (!isDone) return;
    event.preventDefault();
    const score = byId("score");
    if (event.target !== score || event.key === "Escape") byId("question").focus({ preventScroll: true });
    else if (score.value && score.reportValidity()) give(String(score.valueAsNumber));
    return;
  }
  const turn = Number(byId("note-turn").value);
  const actions = {
    n: () => byId("note").focus(),
    u: undo,
    j: () => chooseTurn(turn + 1),
    k: () => chooseTurn(turn - 1),
    s: () => move(1),
    arrowright: () => move(1),
    arrowleft: () => move(-1),
    ...Object.fromEntries(task.choices.map(({ key, label }) => [key, () => give(label)])),
  };
  // On a keyboard with another alphabet, a key goes by its place.
  const key = /^[ -~]+$/.test(event.key) ? event.key : event.code.replace(/^(Key|Digit)/, "");
  const action = key && actions[key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  if (!event.repeat) action(); // A key that is held down must not label what nobody has read.
}

// Takes in what another tab has done.
async function catchUp() {
  if (!isFile) await inTurn(async () => learn(await ask("progress")));
  if (saidOf(shown).note && document.activeElement !== byId("note")) drawNote(shown);
  drawProgress();
}

function onStorage({ key, newValue }) {
  const id = key?.slice(EDIT_KEY.length);
  if (!key?.startsWith(EDIT_KEY) || !ids.includes(id)) return;
  if (newValue) edits.set(id, JSON.parse(newValue));
  else edits.delete(id);
  if (isFile || !newValue) catchUp();
}

function choiceButton({ label, text, tone, key }) {
  const hint = key && make("kbd", "", key);
  // The second click of a double click would label a conversation that nobody has read.
  const element = button(tone, ({ detail }) => detail < 2 && give(label), text, key && key !== text && [" ", hint]);
  if (key) {
    hint.setAttribute("aria-hidden", true);
    element.setAttribute("aria-keyshortcuts", key);
  }
  return element;
}

function start() {
  document.documentElement.classList.add("scripted");
  byId("title").textContent = task.criterion ? fieldName(task.criterion) : "Good or bad?";
  byId("choices").append(...task.choices.map(choiceButton));
  if (task.range) [byId("score").min, byId("score").max] = task.range;
  byId("download").hidden = !isFile;
  const clicks = { back: () => move(-1), skip: () => move(1), undo, retry, download, rescue: download };
  for (const [id, action] of Object.entries(clicks)) byId(id).addEventListener("click", () => action());
  byId("note").addEventListener("input", takeNote);
  byId("note-turn").addEventListener("change", (event) => chooseTurn(Number(event.target.value)));
  addEventListener("keydown", onKey);
  addEventListener("storage", onStorage);
  addEventListener("focus", catchUp);
  addEventListener("beforeunload", (event) => {
    if (isFile ? !byId("failure").hidden : hasFailed && unsaved().length) event.preventDefault();
  });
  history.scrollRestoration = "manual";

  readEdits();
  undoable = (history.state?.undoable ?? []).filter(([id]) => ids.includes(id));
  const before = ids.indexOf(history.state?.id);
  show(before < 0 ? nextUnlabelled(-1) : before);
  if (!isFile && unsaved().length) save("Saved");
  else setStatus(`Labelling as ${task.by}`);
}

start();
