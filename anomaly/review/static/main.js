// Entry point and event handlers. An answer applies only to what was displayed at its event.

import { actions, recoverLostResponse, synchronizeAnswers } from "./actions.js";
import { fetchJson } from "./api.js";
import { displayed } from "./display.js";
import { getElement } from "./dom.js";
import { hasDrafts, restoreDrafts, saveDrafts } from "./drafts.js";
import * as editor from "./editor.js";
import { clearLastAnswered, getLastAnswered, lastAnswered } from "./last-answered.js";
import {
  getSelectedRow,
  moveSelection,
  openChildView,
  restoreHistoryEntry,
  selectIndex,
  view,
} from "./navigation.js";
import { clearAlerts, renderRunInfo, renderStatus, showError, showWarning } from "./render.js";
import { getTileColumnCount, layOutDetailImages } from "./render-images.js";
import { enqueueTask, isStalled } from "./task-queue.js";

const DOUBLE_TAP_MS = 350; // some touch screens do not set `event.detail`
const ANSWER_ACTIONS = ["setAnswer", "clearAnswer", "markRemainingOrdinary"];
const NON_NAVIGATING_ACTIONS = [
  "cycleStretch",
  "discardFailedDrafts",
  "downloadExport",
  "reloadImages",
  "saveFailedDrafts",
  "showHelp",
];

let lastClick = {};

const isAvailable = (control) => !control.disabled && control.checkVisibility();

/** Enqueue `task` for a user's event, unless the queue is stalled. Return whether it was queued. */
function enqueueUserTask(task) {
  if (isStalled()) {
    showWarning("Not counted, as the page is still waiting.");
    return false;
  }
  clearAlerts();
  enqueueTask(task);
  return true;
}

/** Enqueue a `task` that moves the selection. The C and N keys then edit the selected object. */
function enqueueNavigation(task) {
  const isQueued = enqueueUserTask(() => {
    lastAnswered.accepted = null;
    editor.clearResumePoint();
    return task();
  });
  if (isQueued) clearLastAnswered();
}

function enqueueAnswer(control, timeStamp) {
  const { action } = control.dataset;
  const { row, location } = displayed;
  const target = action === "setAnswer" && row !== undefined ? { row, location } : null;
  const isQueued = enqueueUserTask(async () => {
    if (lastAnswered.pending === target) lastAnswered.pending = null;
    const wasDisplayed = () => row === getSelectedRow() || action === "markRemainingOrdinary";
    if (timeStamp < displayed.answerableAt || !wasDisplayed())
      return showWarning("Not counted, as it came before you could see what it would answer.");
    if (view.list.isDeselected && action !== "markRemainingOrdinary")
      return showWarning("Not counted, as this page has ended. Select a tile or turn the page.");
    if (!isAvailable(control)) return;
    lastAnswered.accepted = target;
    editor.clearResumePoint();
    await recoverLostResponse().catch((error) => {
      throw new Error(`Not counted, as the last change is unconfirmed. ${error.message}`);
    });
    if (wasDisplayed()) await actions[action](control); // a recovered undo moves the selection
  });
  if (isQueued && timeStamp >= displayed.answerableAt) lastAnswered.pending = target;
}

function activateControl(control, timeStamp) {
  const { action } = control.dataset;
  if (ANSWER_ACTIONS.includes(action)) return enqueueAnswer(control, timeStamp);
  const enqueue = NON_NAVIGATING_ACTIONS.includes(action) ? enqueueUserTask : enqueueNavigation;
  enqueue(async () => {
    if (action !== "undo") await synchronizeAnswers().catch(showError);
    if (isAvailable(control)) await actions[action](control);
  });
}

function handleKeyDown(event) {
  const { ctrlKey, metaKey, altKey, shiftKey, isComposing } = event;
  if (!view || ctrlKey || metaKey || altKey || isComposing || getElement("help").open) return;
  editor.finishEditing(); // a key that immediately follows Enter is a shortcut, not text
  const focused = document.activeElement;
  if (focused.matches("input")) return editor.handleInputKey(event);
  if (focused.matches("button, a, summary") && event.key === "Enter") return;
  const key = event.key?.length === 1 ? event.key.toLowerCase() : event.key;
  const columnCount = getTileColumnCount();
  const offsets = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount };
  const control = [...document.querySelectorAll("[data-key]")].find(
    (element) => element.dataset.key === key,
  );
  if (key in offsets && !view.isDetail) {
    enqueueNavigation(() => moveSelection(offsets[key]));
  } else if (!control) {
    return;
  } else if (control.dataset.field) {
    editor.startEditing(control.dataset.field, (!shiftKey && getLastAnswered()) || displayed);
  } else if (!event.repeat) {
    activateControl(control, event.timeStamp); // a held key must not answer successive objects
  }
  event.preventDefault();
}

function handleButtonClick(control, { detail: clickCount, timeStamp }) {
  if (clickCount) control.blur(); // otherwise Enter would activate it again
  const isDoubleTap =
    control === lastClick.control && timeStamp - lastClick.timeStamp < DOUBLE_TAP_MS;
  lastClick = { control, timeStamp };
  const isMutation = [...ANSWER_ACTIONS, "undo"].includes(control.dataset.action);
  if (isMutation && (clickCount > 1 || isDoubleTap)) showWarning("A double click counts once.");
  else activateControl(control, timeStamp);
}

function handleTileClick(tile, { detail: clickCount }) {
  const row = Number(tile.dataset.row);
  if (tile.parentNode === getElement("neighbors")) {
    const rows = [...tile.parentNode.children].map((sibling) => Number(sibling.dataset.row));
    const title = getElement("neighbors-title").textContent;
    const list = { kind: "neighbors", title, rows, index: rows.indexOf(row) };
    if (clickCount < 2) enqueueNavigation(() => openChildView(list, true));
  } else {
    const { list } = view;
    enqueueNavigation(() => {
      if (list !== view.list) return;
      selectIndex(list.rows.lastIndexOf(row));
      if (clickCount === 2) actions.openDetail();
    });
  }
}

function handleClick(event) {
  const control = event.target.closest("[data-action]");
  const editButton = event.target.closest("button[data-field]");
  const tile = event.target.closest(".tile");
  if (control && view) handleButtonClick(control, event);
  else if (editButton)
    editor.startEditing(editButton.dataset.field, getLastAnswered() ?? displayed);
  else if (tile) handleTileClick(tile, event);
}

function handlePopState({ state: historyKey }) {
  document.activeElement.blur();
  enqueueTask(() => restoreHistoryEntry(historyKey) && clearLastAnswered());
}

editor.addInputListeners();
addEventListener("keydown", handleKeyDown);
addEventListener("click", handleClick);
addEventListener("resize", layOutDetailImages);
addEventListener("popstate", handlePopState);
addEventListener("focus", () => view && enqueueTask(synchronizeAnswers));
addEventListener("beforeunload", (event) => hasDrafts() && event.preventDefault());
getElement("close-help").addEventListener("click", () => getElement("help").close());
getElement("help").addEventListener("close", () => document.activeElement.blur());

enqueueTask(async () => {
  const runInfo = await fetchJson("run");
  renderRunInfo(runInfo);
  renderStatus("Choose an answer. Each is saved at once.");
  restoreDrafts(runInfo.key);
  await synchronizeAnswers();
  await actions.showQueue();
  await saveDrafts();
});
