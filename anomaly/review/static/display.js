// Synchronises the DOM with the navigation state, and records what is displayed and since when.

import { externallyChangedRows, filterUnanswered, getRecord } from "./answer-store.js";
import { fetchDetails, loadDetailImages, loadThumbnails } from "./api.js";
import { peekCandidates, skippedRows } from "./candidate-queue.js";
import { getButton, getElement } from "./dom.js";
import { bindInputs } from "./drafts.js";
import { getLastAnswered } from "./last-answered.js";
import {
  getLocation,
  getPageRows,
  getPageStart,
  getSelectedRow,
  isQueueBacked,
  PAGE_SIZE,
  view,
} from "./navigation.js";
import * as render from "./render.js";
import { renderDetailImages, renderTiles, scrollToSelection } from "./render-images.js";

const NEW_CONTENT_DELAY_MS = 150; // an earlier answer cannot be a reaction to the new content
const EXTERNAL_CHANGE_DELAY_MS = 600; // the same, for a change that the user does not expect
const PREFETCH_COUNT = 2;
const VIEW_ACTIONS = { queue: "showQueue", grid: "showGrid", answered: "showAnswered" };

export const displayed = {
  row: undefined, // the object that an answer applies to
  location: undefined,
  failedRows: [], // objects whose images did not load
  contentKey: "", // identifies the set of visible images
  answerableAt: 0, // earliest accepted `timeStamp` of an answer's event
};

export function blockAnswers(durationMs = NEW_CONTENT_DELAY_MS) {
  displayed.answerableAt = Math.max(displayed.answerableAt, performance.now() + durationMs);
}

/** Load the images of the active view, and then render the whole page. */
export async function updateDisplay() {
  const row = getSelectedRow();
  const hasSelectionMoved = row !== displayed.row;
  const isEmpty = view.list.index >= view.list.rows.length;
  const { details, images, failedRows } = isEmpty ? { failedRows: [] } : await loadContent(row);
  const answerableRow = failedRows.includes(row) ? undefined : row;
  Object.assign(displayed, { row: answerableRow, failedRows, location: getLocation() });
  renderNavigation(isEmpty);
  renderSidePanel();
  if (details) {
    renderDetailView(row, details, images);
  } else if (!view.isDetail && !isEmpty) {
    renderGridView(row, failedRows);
  }

  const contentKey = JSON.stringify([view.isDetail ? row : getPageRows(), failedRows]);
  const isNewContent = contentKey !== displayed.contentKey;
  if (hasSelectionMoved || isNewContent) scrollToSelection(isNewContent);
  if (isNewContent) {
    blockAnswers();
  } else if (externallyChangedRows.has(row)) {
    blockAnswers(EXTERNAL_CHANGE_DELAY_MS);
    const { answer } = getRecord(row);
    render.showWarning(`Elsewhere, this object was ${answer ? `called ${answer}` : "cleared"}.`);
  }
  displayed.contentKey = contentKey;
  externallyChangedRows.clear();
  prefetchImages();
}

async function loadContent(row) {
  const stretch = render.getStretch();
  if (!view.isDetail) return { failedRows: await loadThumbnails(getPageRows(), stretch) };
  try {
    const images = await loadDetailImages(row, stretch);
    return { details: await fetchDetails(row), images, failedRows: [] };
  } catch (error) {
    render.showError(error);
    return { failedRows: [row] };
  }
}

function renderSidePanel() {
  render.renderAnswerCounts();
  render.renderClassSuggestions();
  render.renderAnswerControls(displayed.row, view.list.isDeselected ? "End of this page" : "");
  const lastAnsweredRow = getLastAnswered()?.row;
  render.renderLastAnswered(lastAnsweredRow === displayed.row ? undefined : lastAnsweredRow);
  bindInputs(displayed.row);
}

function renderDetailView(row, details, images) {
  render.renderObjectDetails(details);
  getElement("neighbors-title").textContent = details.neighbors_title;
  renderTiles(getElement("neighbors"), details.rows);
  renderDetailImages(row, details, images);
}

function renderGridView(row, failedRows) {
  renderTiles(getElement("tiles"), getPageRows(), row, failedRows);
  if (row === undefined) return;
  fetchDetails(row).then(
    (details) => row === displayed.row && render.renderObjectDetails(details),
    render.showError,
  );
}

function renderNavigation(isEmpty) {
  const { list, isDetail, parent } = view;
  for (const [kind, action] of Object.entries(VIEW_ACTIONS))
    getButton(action).ariaCurrent = String(kind === list.kind);
  for (const button of getElement("answer-filter").children)
    button.ariaCurrent = String(button.value === list.filter);
  getElement("title").textContent = formatTitle();
  getElement("answer-filter").hidden = list.kind !== "answered" || isDetail;
  getElement("step-controls").hidden = !isDetail;
  getElement("detail-view").hidden = !isDetail || displayed.row === undefined;
  getElement("grid-view").hidden = isDetail || isEmpty;
  getElement("empty-view").hidden = !isEmpty;
  getElement("image-error").hidden = !displayed.failedRows.length;
  getElement("empty-message").textContent = isQueueBacked()
    ? "Nothing is left in the queue."
    : "No such answers yet.";
  getButton("closeChildView").hidden = !parent;
  getButton("markRemainingOrdinary").hidden = list.kind === "answered";
  getButton("requeueSkipped").hidden =
    !isQueueBacked() || !filterUnanswered([...skippedRows]).length;
  getButton("selectPrevious").disabled = list.index === 0;
  getButton("selectNext").disabled = isEmpty;
  getButton("showPreviousPage").disabled = getPageStart() === 0;
  getButton("showNextPage").disabled =
    !isQueueBacked() && getPageStart() + PAGE_SIZE >= list.rows.length;
  const isAnswered = Boolean(getRecord(getSelectedRow()).answer);
  getButton("selectNext").lastChild.textContent = isAnswered ? "Next" : "Skip";
}

function formatTitle() {
  const { kind, title, rows, index } = view.list;
  if (kind === "queue" || index >= rows.length) return title;
  const [pageStart, pageLength] = [getPageStart(), getPageRows().length];
  if (view.isDetail) {
    return isQueueBacked()
      ? `This page: ${index - pageStart + 1} of ${pageLength}`
      : `${title}: ${index + 1} of ${rows.length}`;
  }
  const range = `${pageStart + 1}–${pageStart + pageLength}`;
  return `${title}: ${range}${isQueueBacked() ? "" : ` of ${rows.length}`}`;
}

/** Load the images that are likely to be displayed next. A failure is reported on display. */
export function prefetchImages() {
  const { kind, rows, index } = view.list;
  if (view.isDetail) {
    const queuedRows = kind === "queue" ? peekCandidates(PREFETCH_COUNT, rows.slice(index)) : [];
    for (const row of [...rows.slice(index + 1), ...queuedRows].slice(0, PREFETCH_COUNT))
      loadDetailImages(row, render.getStretch()).catch(() => {});
  } else if (kind === "grid") {
    loadThumbnails(peekCandidates(PAGE_SIZE, getPageRows()), render.getStretch());
  }
}
