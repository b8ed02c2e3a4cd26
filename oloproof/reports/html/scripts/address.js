// The view lives in the address, after the #, so that it survives a reload, Back and a link.
//
//   q           the search                      case    the id of the open case
//   everywhere  set to search beyond messages   arm     its system, where there are several
//   show        a filter's tag                  trial   the trial on view, such as t0
//   only        a rule's or a cause's set       beside  the one next to it, such as b0, or none

const FIELDS = ["q", "everywhere", "show", "only", "case", "arm", "trial", "beside"];
const NO_CASE = { case: null, arm: null, trial: null, beside: null };

function viewIn(hash) {
  const given = new URLSearchParams(hash.slice(1));
  return Object.fromEntries(FIELDS.map((name) => [name, given.get(name)]));
}

function addressOf(view) {
  const given = FIELDS.filter((name) => view[name]).map((name) => [name, view[name]]);
  return `#${new URLSearchParams(given)}`;
}

let view = viewIn(location.hash);

// `replace` leaves no step for Back, as when a search grows by one letter.
function remember(changes, replace = false) {
  view = { ...view, ...changes };
  try {
    history[replace ? "replaceState" : "pushState"](null, "", addressOf(view));
  } catch {
    // A sandboxed frame may not change its address. The page works without.
  }
}

function placeOf(item) {
  return { ...NO_CASE, case: item.id, arm: item.arm ? String(item.arm) : null };
}

function isOpen(item) {
  return item.id === view.case && item.arm === Number(view.arm);
}
