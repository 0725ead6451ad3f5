// Rendering and layout of the thumbnail tiles and the detail view's images.

import { getRecord } from "./answer-store.js";
import { getThumbnailUrl, objectsByRow } from "./api.js";
import { abbreviateIds } from "./captions.js";
import { createElement, getElement } from "./dom.js";
import { getStretch } from "./render.js";

const CAPTION_LINE_HEIGHT_PX = 16;
const MAX_SINGLE_LINE_LENGTH = 14; // characters that always fit on one caption line
const GAP_PX = 6;

/** Wrap `image` in a frame, with a marker at `peak` ([x, y] as fractions of its size) if given. */
function createImageFrame(image, peak) {
  const frame = createElement("div", { className: "image-frame" }, image);
  if (peak) {
    frame.append(getElement("peak-marker").content.cloneNode(true));
    frame.querySelector("path").setAttribute("transform", `translate(${peak.join(" ")})`);
  }
  return frame;
}

function createTile(row) {
  const frame = createImageFrame(createElement("img", { alt: "" }), objectsByRow.get(row).peak);
  const tile = createElement("div", {}, frame, createElement("b"), createElement("span"));
  tile.dataset.row = row;
  return tile;
}

/** Render `rows` in `container`. Reuse its tiles, which prevents flicker and allows double clicks. */
export function renderTiles(container, rows, selectedRow, failedRows = []) {
  const { children } = container;
  const existingTiles = new Map([...children].map((tile) => [Number(tile.dataset.row), tile]));
  const ids = rows.map((row) => objectsByRow.get(row).id);
  const captions = abbreviateIds(ids);
  const tiles = rows.map((row, index) => {
    const { answer, kind, note } = getRecord(row);
    const tile = existingTiles.get(row) ?? createTile(row);
    const image = tile.querySelector("img");
    const url = getThumbnailUrl(row, getStretch());
    if (failedRows.includes(row)) image.removeAttribute("src");
    else if (image.getAttribute("src") !== url) image.src = url;
    const [, badge, caption] = tile.children;
    badge.textContent = [answer, kind, note && "✎"].filter(Boolean).join(" · ");
    caption.textContent = captions[index];
    return Object.assign(tile, {
      className: `tile ${answer}`,
      title: `${ids[index]}\n${note}`.trim(),
      ariaCurrent: String(row === selectedRow),
    });
  });
  if (tiles.length !== children.length || tiles.some((tile, index) => tile !== children[index]))
    container.replaceChildren(...tiles);
}

/** Scroll the selected tile into the viewport, which on a phone holds only part of a page. */
export function scrollToSelection(isNewPage) {
  if (isNewPage) scrollTo(0, 0);
  document.querySelector("#tiles [aria-current=true]")?.scrollIntoView({ block: "nearest" });
}

export function getTileColumnCount() {
  return Number(getComputedStyle(getElement("tiles")).getPropertyValue("--column-count"));
}

/** Render the `images` of `row`, with the titles and layout in its `details`. */
export function renderDetailImages(row, details, images) {
  const { titles, columns: columnCount, leads: hasPrimaryImage } = details;
  const createFigure = ([panel, band], index) => {
    const title = band ? `${panel}: ${band}` : panel;
    // In a table, the first row names the bands, and each later row is labelled once.
    const rowLabel = index % columnCount ? "" : panel;
    const caption = !columnCount || index < columnCount ? title : rowLabel;
    const image = Object.assign(images[index], { alt: title });
    const frame = createImageFrame(image, objectsByRow.get(row).peak);
    return createElement("figure", { title }, createElement("figcaption", {}, caption), frame);
  };
  const container = getElement("detail-images");
  container.replaceChildren(...titles.map(createFigure));
  container.classList.toggle("has-primary", hasPrimaryImage);
  const hasLongTitle = titles.some((title) => title.join(": ").length > MAX_SINGLE_LINE_LENGTH);
  container.dataset.captionLines = hasLongTitle && !columnCount ? 2 : 1;
  container.dataset.fixedColumns = columnCount ?? "";
  layOutDetailImages();
}

/** Size the detail images. Unless the column count is fixed, choose it to maximise their size. */
export function layOutDetailImages() {
  const container = getElement("detail-images");
  const { clientWidth, clientHeight, children, classList, dataset, style } = container;
  const primarySpan = classList.contains("has-primary") ? 2 : 1; // in cells, on both axes
  const cellCount = children.length - 1 + primarySpan ** 2;
  const captionHeight = CAPTION_LINE_HEIGHT_PX * dataset.captionLines + 2;
  const computeCellSize = (columnCount) => {
    const rowCount = Math.max(primarySpan, Math.ceil(cellCount / columnCount));
    return Math.min(clientWidth / columnCount, clientHeight / rowCount - captionHeight) - GAP_PX;
  };
  const [bestColumnCount] = [...children]
    .map((_, index) => index + primarySpan)
    .sort((a, b) => computeCellSize(b) - computeCellSize(a));
  const columnCount = Number(dataset.fixedColumns) || bestColumnCount;
  style.setProperty("--caption-height", `${captionHeight}px`);
  style.setProperty("--column-count", columnCount);
  style.setProperty("--cell-size", `${Math.floor(computeCellSize(columnCount))}px`);
}
