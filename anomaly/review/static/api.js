// HTTP client and response caches. URLs are relative, which preserves the token and a tunnel's port.

const DETAILS_CACHE_SIZE = 100;
const IMAGE_CACHE_SIZE = 300;

export const objectsByRow = new Map(); // row -> {row, id, peak}

/** No complete response arrived, so the server may or may not have processed the request. */
export class ConnectionError extends Error {
  message = "The server did not reply. Check that anomaly-review and your tunnel are running.";
}

function throwConnectionError(cause) {
  throw new ConnectionError(undefined, { cause });
}

/** GET `path`, or POST `body` to it as JSON. Reject with the server's message on an HTTP error. */
export async function sendRequest(path, body) {
  const postOptions = {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`api/${path}`, body && postOptions).catch(throwConnectionError);
  if (response.status > 500) throw new ConnectionError(); // a proxy's gateway error
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export async function fetchJson(path, body) {
  const response = await sendRequest(path, body);
  return response.json().catch(throwConnectionError);
}

/** Call a route that returns `objects`, register them, and add their `rows` to the response. */
export async function fetchObjects(path, body) {
  const response = await fetchJson(path, body);
  for (const object of response.objects) objectsByRow.set(object.row, object);
  return { ...response, rows: response.objects.map((object) => object.row) };
}

/** Wrap the async function `load` in an LRU cache of `maxSize` promises. Evict rejected ones. */
function memoizeAsync(maxSize, load) {
  const cache = new Map();
  return (key) => {
    const promise = cache.get(key) ?? load(key);
    cache.delete(key);
    cache.set(key, promise);
    promise.catch(() => cache.delete(key));
    if (cache.size > maxSize) cache.delete(cache.keys().next().value);
    return promise;
  };
}

export const fetchDetails = memoizeAsync(DETAILS_CACHE_SIZE, (row) =>
  fetchObjects(`objects/${row}`),
);

function getImageUrl(row, imageName, stretch) {
  return `api/objects/${row}/${imageName}.png?stretch=${encodeURIComponent(stretch)}`;
}

export const getThumbnailUrl = (row, stretch) => getImageUrl(row, "thumbnail", stretch);

const loadImage = memoizeAsync(IMAGE_CACHE_SIZE, async (url) => {
  const image = new Image();
  image.src = url;
  await image.decode().catch(() => {
    throw new Error("An image did not load. Check that anomaly-review is running.");
  });
  return image;
});

/** Load the thumbnails of `rows`, and return the rows that failed. */
export async function loadThumbnails(rows, stretch) {
  const promises = rows.map((row) => loadImage(getThumbnailUrl(row, stretch)));
  const results = await Promise.allSettled(promises);
  return rows.filter((_, index) => results[index].status === "rejected");
}

/** Return the decoded images of the detail view of `row`. */
export async function loadDetailImages(row, stretch) {
  const { titles } = await fetchDetails(row);
  return Promise.all(titles.map((_, index) => loadImage(getImageUrl(row, index, stretch))));
}
