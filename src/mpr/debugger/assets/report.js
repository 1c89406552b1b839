"use strict";
// The run's text reaches the page only through `append` and `textContent`, never as HTML.
const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);
const rules = new Map(run.rules.map((each) => [each.id, each]));

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  for (const child of children) element.append(child);
  return element;
}

const address = (...parts) => "#" + parts.map(encodeURIComponent).join("/");
const fill = (id, children) => byId(id).replaceChildren(make("div", "", ...children));

function link(href, className, ...children) {
  return Object.assign(make("a", className, ...children), { href });
}

function sections(packed) {
  return packed.flatMap(([title, numbers]) => {
    const list = make("dl", "");
    for (const [label, text, tone, rule, fold] of numbers.map((number) => run.lines[number])) {
      let value = rules.has(rule) ? link(address("rules", rule), "", text) : text;
      if (fold === "stand-in") {
        const more = make("button", "unfold", label === "folded" ? text : "more");
        more.addEventListener("click", () => list.classList.add("unfolded"));
        value = label === "folded" ? more : make("span", "", text, " ", more);
      }
      list.append(make("dt", fold, label), make("dd", `${tone} ${fold}`, value));
    }
    return title ? [make("h3", "", title), list] : [list];
  });
}

// On a narrow screen the lists stay shut until they are wanted, so that what was chosen is in view.
const narrow = matchMedia("(max-width: 900px)");
function shutLists() {
  for (const each of document.querySelectorAll(".chooser")) each.open = !narrow.matches;
}

// Marks the link to `href` in a list, and scrolls that list alone to it.
function mark(list, href) {
  for (const each of list.querySelectorAll("a")) {
    const current = each.getAttribute("href") === href;
    each.setAttribute("aria-current", current);
    if (!current) continue;
    const box = each.getBoundingClientRect(), frame = list.getBoundingClientRect();
    if (box.top < frame.top || box.bottom > frame.bottom) {
      list.scrollTop += box.top - frame.top - frame.height / 2;
    }
  }
}

// `tabs` has a function for each tab, which takes the rest of the address. The first is the default.
function start(tabs) {
  function route() {
    let parts = [];
    try {
      parts = location.hash.slice(1).split("/").map(decodeURIComponent);
    } catch {
      // A mistyped address opens the first tab.
    }
    const tab = Object.hasOwn(tabs, parts[0]) ? parts[0] : Object.keys(tabs)[0];
    for (const each of document.querySelectorAll("main")) each.hidden = each.id !== `${tab}-tab`;
    mark(document.querySelector("nav"), `#${tab}`);
    shutLists();
    if (narrow.matches) scrollTo(0, 0);
    tabs[tab](...parts.slice(1));
  }
  document.title = `${run.name} · mpr report`;
  byId("name").textContent = run.name;
  byId("headline").textContent = run.headline;
  window.addEventListener("hashchange", route);
  narrow.addEventListener("change", shutLists);
  route();
}
