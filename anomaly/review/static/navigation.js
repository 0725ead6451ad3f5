// Navigation state: the active view, its selection, and the browser's history.
//
// A view is {list, isDetail, parent}. It shows the list's selected object if `isDetail`, and
// otherwise the grid page that contains it. Only a child view has a `parent`.
// A list is {kind, title, rows, index, isDeselected}. Lists of kind "queue" and "grid" are extended
// from the candidate queue. `isDeselected` means that the cursor has moved past the page's last tile.

import { filterUnanswered } from "./answer-store.js";
import { fetchCandidates, skippedRows } from "./candidate-queue.js";

export const PAGE_SIZE = 24;

export let view;
const viewsByHistoryKey = new Map();

export function getSelectedRow() {
  const { rows, index, isDeselected } = view.list;
  return isDeselected ? undefined : rows[index];
}

export function selectIndex(index) {
  Object.assign(view.list, { index, isDeselected: false });
}

export const getPageStart = () => view.list.index - (view.list.index % PAGE_SIZE);
export const getPageRows = () => view.list.rows.slice(getPageStart(), getPageStart() + PAGE_SIZE);
export const isQueueBacked = () => ["queue", "grid"].includes(view.list.kind);

export function openView(nextView) {
  const historyKey = Math.random();
  viewsByHistoryKey.set(historyKey, nextView);
  history[view ? "pushState" : "replaceState"](historyKey, "");
  view = nextView;
}

export const openChildView = (list, isDetail) => openView({ list, isDetail, parent: view });

export function closeChildView() {
  view = view.parent; // set here, because history.back() is asynchronous
  history.back();
}

/** Activate the view of a history entry. Return whether the active view changed. */
export function restoreHistoryEntry(historyKey) {
  const previousView = view;
  view = viewsByHistoryKey.get(historyKey) ?? view;
  if (view?.isDetail) selectIndex(view.list.index);
  return view !== previousView;
}

/** Return a snapshot of the view and its selection, for `restoreLocation`. */
export function getLocation() {
  return { view, index: view.list.index, isDeselected: view.list.isDeselected };
}

export function restoreLocation({ view: targetView, index, isDeselected }) {
  if (view !== targetView) openView(targetView);
  Object.assign(view.list, { index, isDeselected });
}

export async function openQueueView(kind, rowCount, title) {
  const list = { kind, title, rows: await fetchCandidates(rowCount), index: 0 };
  openView({ list, isDetail: kind === "queue" });
}

/** Select `index`. Past the end, close a child detail view or append `fetchCount` candidates. */
export async function moveToIndex(index, fetchCount) {
  const { list } = view;
  if (index < list.rows.length) {
    selectIndex(Math.max(index, 0));
  } else if (view.isDetail && view.parent) {
    closeChildView();
  } else if (isQueueBacked()) {
    for (const row of filterUnanswered(list.rows)) skippedRows.add(row);
    const newRows = await fetchCandidates(fetchCount);
    selectIndex(list.rows.push(...newRows) - newRows.length);
  }
}

/** Move the selection by `offset` objects. In a grid, stay on the current page. */
export async function moveSelection(offset) {
  const index = view.list.index + (view.list.isDeselected ? 0 : offset);
  if (view.isDetail) await moveToIndex(index, 1);
  else if (index >= getPageStart() && index < getPageStart() + getPageRows().length)
    selectIndex(index);
}

/** Move the selection off the current object, so that the next key cannot replace its answer. */
export async function advanceSelection() {
  const row = getSelectedRow();
  await moveSelection(1);
  if (!view.isDetail && getSelectedRow() === row) view.list.isDeselected = true;
}
