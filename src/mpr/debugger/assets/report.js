"use strict";
// The source's text reaches the page only through `append` and `textContent`, never as HTML.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const LIST = `${data.noun}s`;
const documents = new Map(data.documents.flatMap((each) => [each.id, ...each.aliases].map((id) => [id, each])));
const here = { document: data.documents[0], page: 1, prompt: false, listed: data.documents };
const rules = new Map(data.rules.map((each) => [each.id, each]));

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
    for (const [label, text, tone, rule, fold] of numbers.map((number) => data.lines[number])) {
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

// Halves round as they do in the terminal.
const percent = new Intl.NumberFormat("en", { style: "percent", roundingMode: "halfEven" }).format;

function lineChart({ title, points }) {
  const svg = byId("plot").content.firstChild.cloneNode();
  svg.setAttribute("aria-label", title);
  function draw(tag, attributes, text = "") {
    const element = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
  }
  const last = points.length - 1;
  const x = (index) => (last > 0 ? 82 + (index / last) * 440 : 297);
  const y = (share) => 216 - share * 190;
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    draw("line", { x1: 46, x2: 548, y1: y(share), y2: y(share) });
    draw("text", { x: 40, y: y(share) + 4, "text-anchor": "end" }, percent(share));
  }
  draw("polyline", { points: points.map(([, part, whole], n) => `${x(n)},${y(part / whole)}`).join(" ") });
  const every = Math.ceil(points.length / (points[last][0].length > 5 ? 5 : 12));
  points.forEach(([label, part, whole], index) => {
    if ((last - index) % every) return;
    draw("circle", { cx: x(index), cy: y(part / whole), r: 4 });
    draw("text", { x: x(index), y: y(part / whole) - 9, "text-anchor": "middle" }, percent(part / whole));
    draw("text", { x: x(index), y: 236, "text-anchor": "middle" }, label);
  });
  return [svg];
}

function barChart({ points }) {
  return points.map(([label, part, whole]) => {
    const bar = make("div", "");
    bar.style.width = percent(part / whole);
    const score = make("span", "dim", `${part} of ${whole}`);
    return make("div", "group", make("span", "", label), score, make("div", "track", bar));
  });
}

// What a search reads. A system prompt is in every conversation, and would match all of them.
function textOf(each) {
  const parts = each.continuous ? each.pages.flatMap((page) => page[2]) : [];
  const lines = parts.flatMap(([, numbers]) => numbers.map((number) => data.lines[number]));
  const texts = lines.flatMap(([label, text]) => (label === "system" ? [] : [text]));
  return [each.id, each.title, each.note, each.aside, ...texts].join(" ").replace(/\s+/g, " ").toLowerCase();
}

function list() {
  const [search, only, tool, rule, since, until] = [...byId("filters").querySelectorAll("input, select")].map((e) => e.value);
  const terms = [...search.toLowerCase().matchAll(/"([^"]*)"?|(\S+)/g)].map((found) => found[1] ?? found[2]);
  here.listed = data.documents.filter((each) =>
    each.filters.includes(only) && (!tool || each.tools.includes(tool)) && (!rule || each.rules.includes(rule))
    && (!(since || until) || each.days.some((day) => since <= day && day <= (until || day)))
    && terms.every((term) => (each.text ??= textOf(each)).includes(term)));
  const groups = new Map();
  for (const each of here.listed) {
    if (!groups.has(each.group)) groups.set(each.group, make("div", "task", make("p", "", each.title)));
    const chip = link(address(LIST, each.id), each.outcome, `${each.mark} ${each.note}`);
    chip.title = `${each.about} · ${each.aside}`;
    groups.get(each.group).append(chip);
  }
  fill("rows", groups.values());
  byId("listed").textContent = `${here.listed.length} of ${data.documents.length} listed. ${data.note}`;
  if (here.document) mark(byId("rows"), address(LIST, here.document.id));
}

const troubles = () => here.document.pages.flatMap(([, entry], index) => (data.lines[entry][0] ? [index + 1] : []));

function read(id, page) {
  const shown = (here.document = documents.get(id) ?? here.document);
  if (!shown) {
    byId("title").textContent = `There is no ${data.noun} to show.`;
    for (const id of Object.keys(ACTIONS)) byId(id).disabled = true;
    return;
  }
  const pages = shown.pages;
  if (id) here.page = Math.min(Math.max(parseInt(page, 10) || 1, 1), pages.length);
  fill("steps", pages.map(([, entry], index) => {
    const [trouble, text, tone] = data.lines[entry];
    const number = index + 1 === pages.length && !shown.continuous ? "end" : String(index + 1);
    const parts = [make("span", "dim", number), make("span", tone, text), make("small", "warn", trouble)];
    return link(address(LIST, shown.id, index + 1), "row", ...parts);
  }));
  const [heading, , details, prompts] = pages[here.page - 1];
  const prompting = here.prompt && prompts.length > 0;
  byId("title").textContent = shown.title;
  byId("about").textContent = [heading, shown.about, shown.id].filter(Boolean).join(" · ");
  if (shown.continuous) {
    const parts = pages.map((each, index) => make("div", index + 1 === here.page ? "part here" : "part", ...sections(each[2])));
    fill("page", parts);
    parts[here.page - 1].scrollIntoView({ block: here.page > 1 ? "center" : "nearest" });
  } else {
    fill("page", sections(prompting ? prompts : details));
    byId("page").scrollTop = prompting ? byId("page").scrollHeight : 0;
  }
  byId("previous").disabled = here.page === 1;
  byId("next").disabled = here.page === pages.length;
  byId("trouble").disabled = !troubles().length;
  byId("why").hidden = byId("prompt").hidden = Boolean(shown.continuous);
  byId("prompt").disabled = !prompts.length;
  byId("prompt").setAttribute("aria-pressed", prompting);
  mark(byId("steps"), address(LIST, shown.id, here.page));
  mark(byId("rows"), address(LIST, shown.id));
}

function showRule(id) {
  const rule = rules.get(id) ?? data.rules[0];
  if (!rule) return fill("rule", [data.rulesHeading]);
  const places = make("dl", "");
  for (const [number, place] of rule.places) {
    const [label, text, tone] = data.lines[number];
    places.append(make("dt", "", label), make("dd", tone, place ? link(address(LIST, ...place), "", text) : text));
  }
  if (rule.more) places.append(make("dt", ""), make("dd", "dim", `And ${rule.more} more.`));
  fill("rule", [...sections(rule.sections), ...(rule.places.length ? [make("h3", "", rule.title), places] : [])]);
  mark(byId("rule-list"), address("rules", rule.id));
}

// Stepping replaces the address, so that Back leaves the reader at once.
function go(shown, page) {
  if (!shown) return;
  read(shown.id, page);
  location.replace(address(LIST, shown.id, here.page));
}

const neighbour = (by) => go(here.listed[here.listed.indexOf(here.document) + by], 1);
const ACTIONS = {
  previous: () => go(here.document, here.page - 1),
  next: () => go(here.document, here.page + 1),
  trouble: () => go(here.document, troubles().find((n) => n > here.page) ?? troubles()[0] ?? here.page),
  why: () => go(here.document, here.document.pages.length),
  prompt: () => {
    here.prompt = !here.prompt;
    read();
  },
};
const KEYS = {
  ArrowLeft: ACTIONS.previous, h: ACTIONS.previous, ArrowRight: ACTIONS.next, l: ACTIONS.next,
  n: ACTIONS.trouble, w: ACTIONS.why, p: ACTIONS.prompt, H: () => neighbour(-1), L: () => neighbour(1),
};
const TABS = { overview: ["overview-tab", () => {}], [LIST]: ["list-tab", read], rules: ["rules-tab", showRule] };

function route() {
  let parts = [];
  try {
    parts = location.hash.slice(1).split("/").map(decodeURIComponent);
  } catch {
    // A mistyped address opens the overview.
  }
  const tab = Object.hasOwn(TABS, parts[0]) ? parts[0] : "overview";
  for (const each of document.querySelectorAll("main")) each.hidden = each.id !== TABS[tab][0];
  mark(document.querySelector("nav"), `#${tab}`);
  shutLists();
  if (narrow.matches) scrollTo(0, 0);
  TABS[tab][1](...parts.slice(1));
}

document.title = `${data.name} · mpr report`;
const listName = LIST[0].toUpperCase() + LIST.slice(1);
const TEXTS = { name: data.name, headline: data.headline, "list-link": listName, "list-name": listName, "rules-heading": data.rulesHeading };
for (const [id, text] of Object.entries(TEXTS)) byId(id).textContent = text;
byId("list-link").href = `#${LIST}`;
byId("facts").append(...sections(data.facts));
byId("facts").before(...data.charts.map((chart) =>
  make("section", "card", make("h2", "", chart.title), ...(chart.kind === "line" ? lineChart : barChart)(chart))));
const valuesOf = (name) => [...new Set(data.documents.flatMap((each) => each[name]))].sort();
for (const [id, values] of Object.entries({ only: data.filters, tools: valuesOf("tools"), "rules-filter": valuesOf("rules") })) {
  byId(id).append(...values.map((value) => new Option(value, value)));
  byId(id).hidden = !values.length;
}
for (const label of byId("filters").querySelectorAll("label")) label.hidden = !valuesOf("days").length;
fill("rule-list", data.rules.map((each) => {
  const [label, text, tone] = data.lines[each.entry];
  return link(address("rules", each.id), "row", make("span", tone || "dim", label), make("span", "", text));
}));
byId("filters").addEventListener("input", list);
for (const [id, action] of Object.entries(ACTIONS)) byId(id).addEventListener("click", action);
document.addEventListener("keydown", (event) => {
  const busy = event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey;
  if (!busy && here.document && !byId("list-tab").hidden) KEYS[event.key]?.();
});
window.addEventListener("hashchange", route);
narrow.addEventListener("change", shutLists);
list();
route();
