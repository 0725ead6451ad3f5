"use strict";
const PAGE_SIZE = 24;
const queryElement = (selector) => document.querySelector(selector);
const cards = [...document.querySelectorAll(".card")];
const filterMenus = [...document.querySelectorAll(".controls select")];
const searchInput = queryElement(".controls input");
const filterControls = [searchInput, ...filterMenus];
const dialog = queryElement("dialog");
const tagsByCard = new Map(cards.map((card) => [card, card.dataset.tags.split(" ")]));
let matchingCards = cards;
let visibleLimit = PAGE_SIZE;
let activeCard = null; // remains set while the dialog shows one of the card's neighbours
let isBackPending = false; // true between history.back() and its popstate event

const formatCount = (count) => count.toLocaleString("en");

// Return the card of `row`, or the <template> of a neighbour that has no card.
const getSampleElement = (row) => document.getElementById(`sample-${row}`);
const getImageContainer = (sample) => (sample.content ?? sample).querySelector(".pictures");

// Copy each neighbour's image source into `card`. The page stores each image only once.
function loadNeighborImages(card) {
  for (const image of card.querySelectorAll("img[data-sample]:not([src])")) {
    image.src = getImageContainer(getSampleElement(image.dataset.sample)).querySelector("img").src;
  }
}

// Return a predicate that tests a card's text, id and catalogue match for every term of `query`.
// A term that starts with a letter matches only a word's prefix: "ring" does not match "string".
function createSearchPredicate(query) {
  const patterns = query
    .split(/\s+/)
    .filter(Boolean)
    .map((term) => {
      const escaped = term.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
      return new RegExp(/^\p{L}/u.test(term) ? `(?<!\\p{L})${escaped}` : escaped, "iu");
    });
  return (card) => {
    const labels = [...card.querySelectorAll(".name, .reason, .tags")];
    const text = [card.dataset.keywords, ...labels.map((label) => label.textContent)].join(" ");
    return patterns.every((pattern) => pattern.test(text));
  };
}

// Return the `inputCards` that have all `requiredTags`. An empty tag matches every card.
function filterByTags(inputCards, requiredTags) {
  const hasTag = (card, tag) => !tag || tagsByCard.get(card).includes(tag);
  return inputCards.filter((card) => requiredTags.every((tag) => hasTag(card, tag)));
}

// Update `matchingCards` and each menu option's count from the controls.
function applyFilters() {
  const searchResults = cards.filter(createSearchPredicate(searchInput.value));
  const selectedTags = filterMenus.map((menu) => menu.value);
  matchingCards = filterByTags(searchResults, selectedTags);
  filterMenus.forEach((menu, index) => {
    for (const option of menu.options) {
      const count = filterByTags(searchResults, selectedTags.with(index, option.value)).length;
      option.textContent = option.dataset.title + (option.value ? ` (${formatCount(count)})` : "");
    }
  });
  renderGallery();
}

function renderGallery() {
  const visibleCards = new Set(matchingCards.slice(0, visibleLimit));
  for (const card of cards) card.hidden = !visibleCards.has(card);
  visibleCards.forEach(loadNeighborImages);
  const counts = [visibleCards.size, matchingCards.length].map(formatCount);
  queryElement("#shown").value = `Showing ${counts.join(" of ")}`;
  queryElement("#more").hidden = visibleCards.size === matchingCards.length;
}

// Store the filters in the history entry: browsers restore controls without an input event.
// An open dialog has its own entry, identified by `cardId`, so that Back closes the dialog.
function saveState() {
  if (isBackPending) return; // the popstate handler saves the state
  const cardId = dialog.open ? activeCard.id : null;
  const filterValues = filterControls.map((control) => control.value);
  const state = { filterValues, visibleLimit, cardId };
  if (cardId && !history.state?.cardId) history.pushState(state, "");
  else history.replaceState(state, "");
}

function restoreFilters() {
  filterControls.forEach((control, index) => {
    control.value = history.state?.filterValues?.[index] ?? "";
    if (control.selectedIndex < 0) control.value = ""; // a regenerated report may lack the option
  });
  visibleLimit = history.state?.visibleLimit ?? PAGE_SIZE;
  applyFilters();
}

// Open or close the dialog according to the current history entry.
function restoreDialog() {
  const card = cards.find(({ id }) => id === history.state?.cardId);
  if (card) openCard(card);
  else dialog.close();
}

// Show `sample`, a card or a neighbour's <template>, in the dialog.
function openSample(sample) {
  loadNeighborImages(sample);
  const detail = queryElement(".detail");
  detail.replaceChildren((sample.querySelector("template") ?? sample).content.cloneNode(true));
  if (!sample.content) detail.prepend(getImageContainer(sample).cloneNode(true));
  for (const image of detail.querySelectorAll("img[data-sample]")) {
    const button = document.createElement("button");
    button.title = `Open ${image.alt.toLowerCase()}`;
    button.addEventListener("click", () => openSample(getSampleElement(image.dataset.sample)));
    image.replaceWith(button);
    button.append(image);
  }
  queryElement("#back").hidden = sample === activeCard;
  if (!dialog.open) dialog.showModal();
  if (!dialog.contains(document.activeElement) || document.activeElement.hidden) dialog.focus();
  dialog.scrollTop = 0;
}

function openCard(card) {
  if (!card) return;
  activeCard = card;
  openSample(card);
  saveState();
}

function openAdjacentCard(offset) {
  openCard(matchingCards[matchingCards.indexOf(activeCard) + offset]);
}

queryElement(".controls").addEventListener("input", () => {
  visibleLimit = PAGE_SIZE;
  applyFilters();
  saveState();
});
queryElement("#more").addEventListener("click", () => {
  visibleLimit *= 4;
  renderGallery();
  saveState();
});
queryElement(".gallery").addEventListener("click", ({ target }) => {
  openCard(target.closest(".card"));
});
queryElement("#back").addEventListener("click", () => openCard(activeCard));
dialog.addEventListener("click", ({ target }) => {
  if (target === dialog) dialog.close();
  else if (target.dataset.offset) openAdjacentCard(Number(target.dataset.offset));
});
dialog.addEventListener("keydown", (event) => {
  if (event.altKey || event.metaKey) return; // the browser's shortcuts for Back and Forward
  if (event.key === "ArrowLeft") openAdjacentCard(-1);
  if (event.key === "ArrowRight") openAdjacentCard(1);
});
dialog.addEventListener("close", () => {
  if (dialog.open || isBackPending || !history.state?.cardId) return;
  isBackPending = true;
  history.back(); // leave the dialog's history entry
});
// popstate also fires when a link to a section creates an entry.
window.addEventListener("popstate", () => {
  if (!isBackPending) restoreDialog();
  isBackPending = false;
  saveState();
});
restoreFilters();
restoreDialog();
