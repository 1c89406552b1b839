const episodes = new Map(run.episodes.map((each) => [each.id, each]));
const MARKS = { won: "✓", lost: "✗", error: "!", unjudged: "?" };
const MAX_USES = 200;
const here = { episode: run.episodes[0], page: 1, prompt: false, listed: run.episodes };

// Halves round as they do in the terminal.
const percent = new Intl.NumberFormat("en", { style: "percent", roundingMode: "halfEven" }).format;

function draw(tag, attributes, text = "", parent = byId("curve")) {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function showCurve({ title, unit, shares }) {
  const last = shares.length - 1;
  const x = (index) => (last > 0 ? 62 + (index / last) * 470 : 297);
  const y = (share) => 216 - share * 190;
  byId("curve-title").textContent = title;
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    draw("line", { x1: 46, x2: 548, y1: y(share), y2: y(share) });
    draw("text", { x: 40, y: y(share) + 4, "text-anchor": "end" }, percent(share));
  }
  draw("text", { x: 297, y: 256, "text-anchor": "middle" }, unit);
  draw("polyline", { points: shares.map((share, index) => `${x(index)},${y(share)}`).join(" ") });
  const every = Math.ceil(shares.length / 12);
  shares.forEach((share, index) => {
    if ((last - index) % every) return;
    draw("circle", { cx: x(index), cy: y(share), r: 4 });
    draw("text", { x: x(index), y: y(share) - 9, "text-anchor": "middle" }, percent(share));
    draw("text", { x: x(index), y: 236, "text-anchor": "middle" }, index + 1);
  });
}

function showOverview() {
  showCurve(run.curve);
  const groups = run.groups.map(([name, won, total]) => {
    const bar = make("div", "");
    bar.style.width = percent(won / total);
    const score = make("span", "dim", `${won} of ${total}`);
    return make("div", "group", make("span", "", name), score, make("div", "track", bar));
  });
  fill("groups", groups.length ? groups : [make("p", "dim", "These tasks have no types.")]);
  fill("facts", sections(run.facts));
  byId("rounds").hidden = !run.rounds.length;
  byId("rounds").lastElementChild.append(...sections(run.rounds));
}

function listEpisodes() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  here.listed = run.episodes.filter((each) => {
    const text = `${each.id} ${each.task} ${each.goal} ${each.ending}`.toLowerCase();
    return each.filters.includes(byId("filter").value) && words.every((w) => text.includes(w));
  });
  const tasks = new Map();
  for (const each of here.listed) {
    if (!tasks.has(each.task)) tasks.set(each.task, make("div", "task", make("p", "", each.goal)));
    const label = `${each.attempt} ${MARKS[each.outcome]}`;
    const chip = link(address("episodes", each.id), each.outcome, label);
    chip.title = `${each.ending} · ${each.task}`;
    tasks.get(each.task).append(chip);
  }
  fill("tasks", tasks.values());
  const trials = run.trials ? ` ${run.trials} trial episodes are left out.` : "";
  byId("listed").textContent = `${here.listed.length} of ${run.episodes.length} attempts.${trials}`;
  if (here.episode) mark(byId("tasks"), address("episodes", here.episode.id));
}

const troubles = () =>
  here.episode.pages.flatMap(([, entry], index) => (run.lines[entry][0] ? [index + 1] : []));

function showEpisode(id, page) {
  const episode = (here.episode = episodes.get(id) ?? here.episode);
  if (!episode) {
    byId("goal").textContent = "No attempt has finished yet.";
    for (const button of document.querySelectorAll("button")) button.disabled = true;
    return;
  }
  const pages = episode.pages;
  if (id) here.page = Math.min(Math.max(parseInt(page, 10) || 1, 1), pages.length);
  fill("steps", pages.map(([, entry], index) => {
    const [trouble, text, tone] = run.lines[entry];
    const number = make("span", "dim", index + 1 === pages.length ? "end" : String(index + 1));
    const parts = [number, make("span", tone, text), make("small", "warn", trouble)];
    return link(address("episodes", episode.id, index + 1), "row", ...parts);
  }));
  const [title, , details, prompts] = pages[here.page - 1];
  const prompting = here.prompt && prompts.length > 0;
  byId("goal").textContent = episode.goal;
  byId("about").textContent = [title, episode.ending, `attempt ${episode.attempt}`, episode.id].join(" · ");
  fill("page", sections(prompting ? prompts : details));
  byId("page").scrollTop = prompting ? byId("page").scrollHeight : 0;
  byId("previous").disabled = here.page === 1;
  byId("next").disabled = here.page === pages.length;
  byId("trouble").disabled = !troubles().length;
  byId("prompt").disabled = !prompts.length;
  byId("prompt").setAttribute("aria-pressed", prompting);
  mark(byId("steps"), address("episodes", episode.id, here.page));
  mark(byId("tasks"), address("episodes", episode.id));
}

function listRules() {
  fill("rule-list", run.rules.map((each) => {
    const parts = [make("span", each.status, each.status), make("span", "", each.text)];
    return link(address("rules", each.id), "row", ...parts, make("small", "dim", each.confidence.toFixed(2)));
  }));
}

function showRule(id) {
  const rule = rules.get(id) ?? run.rules[0];
  if (!rule) return fill("rule", ["This run had no rules."]);
  const places = make("dl", "");
  for (const [episode, how, step] of rule.uses.slice(0, MAX_USES)) {
    const text = `${episode} (${episodes.get(episode).outcome}), from step ${step}`;
    places.append(make("dt", "", how), make("dd", "", link(address("episodes", episode, step), "", text)));
  }
  const title = rule.uses.length > MAX_USES ? `Where (the first ${MAX_USES})` : "Where";
  fill("rule", [...sections(rule.sections), ...(rule.uses.length ? [make("h3", "", title), places] : [])]);
  mark(byId("rule-list"), address("rules", rule.id));
}

// Stepping replaces the address, so that Back leaves the episode at once.
function go(episode, page) {
  if (!episode) return;
  showEpisode(episode.id, page);
  location.replace(address("episodes", episode.id, here.page));
}

const neighbour = (by) => go(here.listed[here.listed.indexOf(here.episode) + by], 1);
const ACTIONS = {
  previous: () => go(here.episode, here.page - 1),
  next: () => go(here.episode, here.page + 1),
  trouble: () => go(here.episode, troubles().find((n) => n > here.page) ?? troubles()[0] ?? here.page),
  why: () => go(here.episode, here.episode.pages.length),
  prompt: () => {
    here.prompt = !here.prompt;
    showEpisode();
  },
};
const KEYS = {
  ArrowLeft: ACTIONS.previous, h: ACTIONS.previous, ArrowRight: ACTIONS.next, l: ACTIONS.next,
  n: ACTIONS.trouble, w: ACTIONS.why, p: ACTIONS.prompt, H: () => neighbour(-1), L: () => neighbour(1),
};

for (const [id, action] of Object.entries(ACTIONS)) byId(id).addEventListener("click", action);
for (const id of ["search", "filter"]) byId(id).addEventListener("input", listEpisodes);
byId("filter").append(...run.filters.map((name) => make("option", "", name)));
document.addEventListener("keydown", (event) => {
  const busy = event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey;
  if (!busy && here.episode && !byId("episodes-tab").hidden) KEYS[event.key]?.();
});
showOverview();
listEpisodes();
listRules();
start({ overview: () => {}, episodes: showEpisode, rules: showRule });
