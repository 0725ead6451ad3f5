// The handler of each `data-action`. Each runs as a queued task and receives its button.

import {
  externallyChangedRows,
  fetchUpdates,
  filterUnanswered,
  getRecord,
} from "./answer-store.js";
import { fetchObjects, objectsByRow, sendRequest } from "./api.js";
import { refreshRanking, skippedRows } from "./candidate-queue.js";
import { displayed, prefetchImages } from "./display.js";
import { getElement } from "./dom.js";
import { discardFailedDrafts, reconcileDrafts, saveDrafts } from "./drafts.js";
import {
  confirmLastRequest,
  getUndoDepth,
  saveChange,
  UnconfirmedError,
  undoLastChange,
} from "./mutations.js";
import {
  advanceSelection,
  closeChildView,
  getPageRows,
  getPageStart,
  getSelectedRow,
  isQueueBacked,
  moveSelection,
  moveToIndex,
  openChildView,
  openQueueView,
  openView,
  PAGE_SIZE,
  view,
} from "./navigation.js";
import { cycleStretch, renderStatus, showWarning } from "./render.js";

/** Rerank without waiting. A failure is reported when a task next needs a ranking. */
function rerankInBackground() {
  refreshRanking().then(prefetchImages, () => {});
}

/** Return a rejection handler that prefixes the error with whether it was `participle`. */
function createErrorHandler(participle) {
  return (error) => {
    const negation = error instanceof UnconfirmedError ? "Possibly not" : "Not";
    throw new Error(`${negation} ${participle}. ${error.message}`);
  };
}

/** Apply the outcome of any request whose response was lost. */
export async function recoverLostResponse() {
  if (!(await confirmLastRequest())) return;
  reconcileDrafts();
  rerankInBackground();
}

/** Bring this tab's copy of the answers up to date. */
export async function synchronizeAnswers() {
  await recoverLostResponse();
  await fetchUpdates();
}

async function saveAnswers(change) {
  const changedRows = await saveChange({ ...change, field: "answer" }).catch(
    createErrorHandler("saved"),
  );
  rerankInBackground();
  return changedRows;
}

async function setAnswer(answer) {
  const row = getSelectedRow();
  const isOverwritingUnseen = externallyChangedRows.has(row);
  if (!isOverwritingUnseen) {
    const formatDescription = () => `${answer || "no answer"}: ${objectsByRow.get(row).id}`;
    const expectedText = getRecord(row).answer;
    await saveAnswers({ rows: [row], text: answer, expectedText, formatDescription });
    await saveDrafts(); // the server is reachable, so retry any that failed
  }
  if (getRecord(row).answer !== answer)
    throw new Error("Not saved. Answer again to replace the other answer.");
  if (answer) await advanceSelection();
}

async function markRemainingOrdinary() {
  const isEligible = (row) => row !== view.list.queryRow && !displayed.failedRows.includes(row);
  const rows = filterUnanswered(getPageRows()).filter(isEligible);
  const formatDescription = (rowCount) => `${rowCount} as ordinary`;
  const change = { rows, text: "ordinary", expectedText: "", formatDescription };
  const changedRows = rows.length ? await saveAnswers(change) : [];
  if (!changedRows.length) renderStatus("That page had nothing left to answer.");
  await saveDrafts();
  await showNextPage();
}

async function showNextPage() {
  if (isQueueBacked()) await refreshRanking(); // so that it reflects all answers on this page
  await moveToIndex(getPageStart() + PAGE_SIZE, PAGE_SIZE);
}

async function undo() {
  const previousDepth = getUndoDepth();
  await recoverLostResponse().catch((error) => {
    throw new Error(`Undo must wait for the outcome of the last change. ${error.message}`);
  });
  // If the lost response was that of an undo, this call is the user's retry of it.
  if (getUndoDepth() < previousDepth) return;
  await undoLastChange().catch(createErrorHandler("undone"));
  rerankInBackground();
}

async function downloadExport({ value: format }) {
  const response = await sendRequest(`accepted.${format}`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await response.blob());
  link.download = `accepted.${format}`;
  link.click();
  renderStatus(`Exported ${link.download} to your downloads.`);
  showWarning(response.headers.get("Remark") ?? "");
}

async function showAnswered({ value: filter }) {
  const { rows } = await fetchObjects(`answered?answer=${filter}`);
  const list = { kind: "answered", title: "Answered, newest first", rows, index: 0, filter };
  openView({ list, isDetail: false });
}

async function showSimilar() {
  const { rows } = await fetchObjects(`objects/${getSelectedRow()}/similar`);
  const index = Math.min(1, rows.length - 1);
  const title = "Most like the first tile";
  openChildView({ kind: "similar", title, rows, index, queryRow: rows[0] }, false);
}

const showQueue = () => openQueueView("queue", 1, "Is this interesting?");
const showGrid = () => openQueueView("grid", PAGE_SIZE, "Mark what stands out");

export const actions = {
  showQueue,
  showGrid,
  showAnswered,
  showSimilar,
  openDetail: () => openChildView(view.list, true),
  closeChildView,
  setAnswer: ({ value }) => setAnswer(value),
  clearAnswer: () => setAnswer(""),
  markRemainingOrdinary,
  undo,
  selectPrevious: () => moveSelection(-1),
  selectNext: () => moveSelection(1),
  showPreviousPage: () => moveToIndex(getPageStart() - PAGE_SIZE),
  showNextPage,
  requeueSkipped() {
    skippedRows.clear();
    return view.list.kind === "queue" ? showQueue() : showGrid();
  },
  reloadImages() {}, // the render that follows every task requests the failed images again
  cycleStretch,
  saveFailedDrafts: () => saveDrafts({ overwrite: true }),
  discardFailedDrafts,
  downloadExport,
  showHelp: () => getElement("help").showModal(),
};
