// Rendering of the header, the alerts and the side panel.

import { ANSWER_CHOICES, getRecord, recordsByRow } from "./answer-store.js";
import { getThumbnailUrl, objectsByRow } from "./api.js";
import { createElement, getButton, getElement } from "./dom.js";

const KEY_LABELS = {
  ArrowLeft: "←",
  ArrowRight: "→",
  Escape: "Esc",
  PageUp: "PgUp",
  PageDown: "PgDn",
  Enter: "Enter",
};

let runInfo; // {name, count, classes, legend, stretches}

/** Render the content that is constant for a run, from the response of the `run` route. */
export function renderRunInfo(info) {
  runInfo = info;
  document.title = `Review: ${info.name}`;
  getElement("run-name").textContent = info.name;
  getElement("legend").textContent = info.legend;
  getElement("stretch").textContent = info.stretches[0];
  for (const control of document.querySelectorAll("[data-key]")) {
    const { key } = control.dataset;
    control.prepend(createElement("kbd", {}, KEY_LABELS[key] ?? key.toUpperCase()));
  }
}

export const getStretch = () => getElement("stretch").textContent;

export function cycleStretch() {
  const { stretches } = runInfo;
  const nextIndex = (stretches.indexOf(getStretch()) + 1) % stretches.length;
  getElement("stretch").textContent = stretches[nextIndex];
}

function countValues(field) {
  const counts = new Map();
  for (const { [field]: value } of recordsByRow.values())
    if (value) counts.set(value, (counts.get(value) ?? 0) + 1);
  return counts;
}

export function renderAnswerCounts() {
  const counts = countValues("answer");
  const createCount = (answer) => {
    const text = `${(counts.get(answer) ?? 0).toLocaleString("en")} ${answer}`;
    return createElement("span", { className: answer }, text);
  };
  const total = createElement("span", {}, `of ${runInfo.count.toLocaleString("en")}`);
  getElement("answer-counts").replaceChildren(...ANSWER_CHOICES.map(createCount), total);
}

/** Suggest the classes in use, most frequent first, and then the run's defaults. */
export function renderClassSuggestions() {
  const usedClasses = [...countValues("kind")].sort((a, b) => b[1] - a[1]).map(([name]) => name);
  const classes = [...new Set([...usedClasses, ...runInfo.classes])];
  const datalist = getElement("class-suggestions");
  const renderedClasses = [...datalist.options].map((option) => option.value);
  if (renderedClasses.join("\n") !== classes.join("\n"))
    datalist.replaceChildren(...classes.map((name) => new Option("", name)));
}

/** Show `text` in the status line, in the colour of `answer`. */
export function renderStatus(text, answer = "") {
  Object.assign(getElement("status"), { textContent: text, className: answer });
}

function renderAlert(id, text) {
  Object.assign(getElement(id), { textContent: text, hidden: !text });
}

export const showError = (error) => renderAlert("error", error.message);
export const showWarning = (text) => renderAlert("warning", text);

export function clearAlerts() {
  for (const id of ["error", "warning"]) renderAlert(id, "");
}

export function renderUndoButton(isEnabled) {
  getButton("undo").disabled = !isEnabled;
}

export function renderFailedDrafts(drafts) {
  const createMessage = ({ label, text, id, errorMessage, isUnconfirmed }) => {
    const outcome = isUnconfirmed ? "Possibly not saved" : "Not saved";
    return createElement("p", {}, `${outcome}: the ${label} “${text}” of ${id}. ${errorMessage}`);
  };
  getElement("failed-draft-messages").replaceChildren(...drafts.map(createMessage));
  getElement("failed-drafts").hidden = !drafts.length;
}

/** Render the id and the answer buttons of `row`, or `placeholder` if `row` is undefined. */
export function renderAnswerControls(row, placeholder) {
  const heading = objectsByRow.get(row)?.id ?? placeholder;
  const { answer } = getRecord(row);
  if (getElement("object-id").textContent !== heading) getElement("object-details").hidden = true;
  getElement("object-id").textContent = heading;
  for (const choice of ANSWER_CHOICES) {
    const button = document.querySelector(`[data-action=setAnswer][value=${choice}]`);
    Object.assign(button, { ariaPressed: String(choice === answer), disabled: row === undefined });
  }
  getButton("showSimilar").disabled = getButton("openDetail").disabled = row === undefined;
  getButton("clearAnswer").disabled = !answer;
}

/** Show that C and N edit `row`, the last answered object. If undefined, they edit the selection. */
export function renderLastAnswered(row) {
  getElement("last-answered").hidden = row === undefined;
  for (const label of document.querySelectorAll("label[data-key]")) {
    const modifier = row === undefined ? "" : "Shift+";
    label.querySelector("kbd").textContent = modifier + label.dataset.key.toUpperCase();
  }
  if (row === undefined) return;
  const { id } = objectsByRow.get(row);
  Object.assign(getElement("last-answered"), { className: getRecord(row).answer, title: id });
  getElement("last-answered-id").textContent = id;
  getElement("last-answered-image").src = getThumbnailUrl(row, getStretch());
}

export function renderObjectDetails({ reasons, facts, record, links }) {
  const createLink = ([name, href]) =>
    createElement("a", { href, target: "_blank", rel: "noopener noreferrer" }, name);
  const createEntry = ([name, value]) => [
    createElement("dt", {}, name),
    createElement("dd", {}, value),
  ];
  const sentences = reasons.length ? reasons : ["No single feature stands out."];
  getElement("reasons").replaceChildren(...sentences.map((text) => createElement("li", {}, text)));
  getElement("object-summary").replaceChildren(...facts.flatMap(createEntry));
  getElement("object-columns").replaceChildren(...record.flatMap(createEntry));
  getElement("links").replaceChildren(...links.map(createLink));
  getElement("object-details").hidden = false;
}
