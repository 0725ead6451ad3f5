// Abbreviation of object ids that are too long for a tile's caption.

const MAX_LENGTH = 18;
const TOKEN_PATTERN = /[\p{L}\p{M}\p{N}]{1,10}|./gsu;

/** Shorten each long id to the tokens at which it first differs from each of the other `ids`. */
export function abbreviateIds(ids) {
  const tokenLists = ids.map((id) => id.match(TOKEN_PATTERN) ?? []);
  return tokenLists.map((tokens, idIndex) => {
    if (ids[idIndex].length <= MAX_LENGTH) return ids[idIndex];
    const differingIndices = tokenLists
      .map((otherTokens) => tokens.findIndex((token, index) => token !== otherTokens[index]))
      .filter((index) => index >= 0);
    const selected = new Set(differingIndices.length ? differingIndices : [tokens.length - 1]);
    let length = [...selected].reduce((sum, index) => sum + tokens[index].length, 0);
    // Fill the remaining length with the tokens that follow.
    for (let index = Math.min(...selected); index < tokens.length; index++) {
      if (!selected.has(index)) length += tokens[index].length;
      if (length <= MAX_LENGTH) selected.add(index);
    }
    const elided = tokens.map((token, index) => (selected.has(index) ? token : "…"));
    return elided.join("").replace(/…+/g, "…");
  });
}
