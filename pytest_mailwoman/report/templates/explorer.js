
// Render each list of addresses from the payload that explorer.py encodes. The URL is the only state:
// `#addresses?outcome=lost&country=DE&q=berlin&page=2`. All text is inserted as text nodes, never as markup.
const ROWS_PER_PAGE = 20;
const MAX_PRINTED_ROWS = 2000;

const formatNumber = (number) => number.toLocaleString("en-GB");
const formatRowCount = (count) => `${formatNumber(count)} ${count === 1 ? "row" : "rows"}`;

function buildElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

// Return space-delimited words, such as " 12 rue de l eglise ". In scripts without spaces, each character is a word.
function normalizeWords(text) {
  const folded = text.replaceAll("\\n", " ").normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  const spaced = folded.replaceAll("ß", "ss").replace(/[\p{sc=Han}\p{sc=Hira}\p{sc=Kana}\p{sc=Thai}]/gu, " $& ");
  return ` ${spaced} `.replace(/[^\p{L}\p{N}]+/gu, " ");
}

// Return a row predicate for each term. A term matches whole words, unless it starts or ends with *.
// A term that has only punctuation matches literally.
function parseQuery(query) {
  return (query.match(/"[^"]+"|\S+/g) ?? []).map((term) => {
    let substring = normalizeWords(term);
    if (substring === " ") return (row) => row.text.includes(term);
    if (term.startsWith("*")) substring = substring.trimStart();
    if (term.endsWith("*")) substring = substring.trimEnd();
    return (row) => row.words.includes(substring);
  });
}

// Render a serialized `AnnotatedParse`. Its text is empty if it equals `rowText`.
function renderParse([name, text, spans, unalignedValues, highlightedIndices, style, note], rowText) {
  const codePoints = [...(text || rowText)]; // offsets are in code points
  const sliceText = (start, end) => codePoints.slice(start, end).join("");
  const address = buildElement("span", "address");
  const renderMark = (index, tag, value) => {
    const mark = buildElement("mark", highlightedIndices.includes(index) ? style : "", value);
    mark.dataset.tag = tag;
    return mark;
  };
  let offset = 0;
  address.dir = "auto";
  spans.forEach(([tag, start, end], index) => {
    address.append(sliceText(offset, start), renderMark(index, tag, sliceText(start, end)));
    offset = end;
  });
  const unalignedMarks = unalignedValues.flatMap((pair, index) => [" + ", renderMark(spans.length + index, ...pair)]);
  address.append(sliceText(offset), ...unalignedMarks);
  return [buildElement("dt", "", name), buildElement("dd", "", address, note && buildElement("bdi", "remark", note))];
}

class Explorer {
  static async fromElement(root) {
    const binary = atob(root.dataset.rows);
    const bytes = new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    delete root.dataset.rows;
    return new Explorer(root, await new Response(stream).json());
  }

  constructor(root, { size: rowCount, tones: classByOutcome, facets, cases: embeddedRows }) {
    Object.assign(this, { root, rowCount, classByOutcome, id: root.dataset.id, rows: new Array(rowCount) });
    this.findElement = (selector) => root.querySelector(selector);
    for (const [index, outcome, text, id, caption, lines] of embeddedRows) {
      const texts = new Set([text, id, ...lines.map((line) => line[1])]);
      this.rows[index] = { outcome, text, id, caption, lines, words: normalizeWords([...texts].join(" ")) };
    }
    this.filters = Object.entries(facets).map(([key, values]) => ({
      key,
      select: this.findElement(`select[name="${key}"]`),
      values: values.map(([value, label, deltas]) => {
        let index = 0;
        return { value, label, rows: Int32Array.from(deltas, (delta) => (index += delta)) };
      }),
    }));
    this.addListeners();
    this.findElement(".waiting").remove();
    this.findElement(".ready").hidden = false;
  }

  addListeners() {
    for (const { key, select } of this.filters) {
      select.addEventListener("change", () => this.updateParams({ [key]: select.value }));
    }
    const input = this.findElement("input");
    // A search adds one history entry, not one for each keystroke.
    input.addEventListener("input", () => this.updateParams({ q: input.value }, this.params.has("q")));
    this.findElement(".clear-all").addEventListener("click", () => {
      this.updateParams(Object.fromEntries([...this.params.keys()].map((key) => [key, ""])));
      this.findElement(".tally").focus();
    });
    for (const [selector, step] of [[".previous", -1], [".next", 1]]) {
      this.findElement(selector).addEventListener("click", () => {
        this.updateParams({ page: this.page + step > 1 ? this.page + step : "" });
        this.scrollIntoView();
      });
    }
    this.findElement(".print").addEventListener("click", () => {
      this.root.classList.add("alone");
      print();
    });
    addEventListener("beforeprint", () => {
      if (this.isUrlTarget || this.root.matches(".alone")) this.renderRows(0, MAX_PRINTED_ROWS);
    });
    addEventListener("afterprint", () => {
      this.root.classList.remove("alone");
      this.renderPage();
    });
  }

  get isUrlTarget() {
    return location.hash.startsWith(`#${this.id}?`);
  }

  updateParams(changes, shouldReplaceHistory = false) {
    const params = new URLSearchParams(this.params);
    for (const [key, value] of Object.entries({ page: "", ...changes })) {
      if (value) params.set(key, value);
      else params.delete(key);
    }
    location[shouldReplaceHistory ? "replace" : "assign"](`#${this.id}?${params}`.replaceAll("%3A", ":"));
    this.syncWithUrl();
  }

  syncWithUrl() {
    const params = new URLSearchParams(this.isUrlTarget ? location.hash.slice(this.id.length + 2) : "");
    if (this.isUrlTarget) this.root.closest("details")?.setAttribute("open", "");
    if (`${params}` === `${this.params}`) return;
    this.params = params;
    const query = params.get("q") ?? "";
    if (this.findElement("input").value !== query) this.findElement("input").value = query;
    this.findElement(".clear-all").disabled = !params.size;
    this.applyFilters(parseQuery(query));
    this.renderPage();
  }

  // Each option shows the row count that selecting it would give, so its count ignores its filter's current value.
  applyFilters(predicates) {
    const { params, rowCount } = this;
    const matchCounts = new Uint8Array(rowCount); // the number of active filters that each row matches
    const activeFilters = this.filters.filter(({ key }) => params.has(key));
    const getSelected = ({ key, values }) => values.find(({ value }) => value === params.get(key));
    for (const filter of activeFilters) for (const index of getSelected(filter)?.rows ?? []) matchCounts[index]++;
    const matchesQuery = new Uint8Array(rowCount).fill(predicates.length ? 0 : 1);
    if (predicates.length) this.rows.forEach((row, index) => (matchesQuery[index] = predicates.every((test) => test(row))));

    for (const filter of this.filters) {
      const { key, select, values } = filter;
      const matchesFilter = new Uint8Array(rowCount);
      for (const index of getSelected(filter)?.rows ?? []) matchesFilter[index] = 1;
      const otherCount = activeFilters.length - params.has(key);
      const options = [new Option("All", "")];
      for (const { value, label, rows } of values) {
        let count = 0;
        for (const index of rows) if (matchesQuery[index] && matchCounts[index] - matchesFilter[index] === otherCount) count++;
        if (count || value === params.get(key)) options.push(new Option(`${label} (${formatNumber(count)})`, value));
      }
      if (params.has(key) && !getSelected(filter)) options.push(new Option(`${params.get(key)} (0)`, params.get(key)));
      select.replaceChildren(...options);
      select.value = params.get(key) ?? "";
      select.parentNode.classList.toggle("active", params.has(key));
      select.parentNode.hidden = !params.has(key) && values.every(({ rows }) => rows.length % rowCount === 0);
    }

    this.matches = [];
    let omittedCount = 0;
    for (let index = 0; index < rowCount; index++) {
      if (!matchesQuery[index] || matchCounts[index] < activeFilters.length) continue;
      if (this.rows[index]) this.matches.push(this.rows[index]);
      else omittedCount++;
    }
    const total = this.matches.length + omittedCount;
    const terms = activeFilters.map((filter) => getSelected(filter)?.label ?? params.get(filter.key));
    if (predicates.length) terms.push(`“${params.get("q")}”`);
    this.findElement(".tally").replaceChildren(
      buildElement("b", "", terms.length ? `${formatNumber(total)} of ${formatRowCount(rowCount)}` : formatRowCount(total)),
      buildElement("bdi", "", terms.map((term) => ` · ${term}`).join("")),
      omittedCount ? ` · the page has no room for ${formatNumber(omittedCount)} of them` : "",
    );
  }

  renderPage() {
    const pageCount = Math.ceil(this.matches.length / ROWS_PER_PAGE);
    this.page = Math.max(1, Math.min(parseInt(this.params.get("page")) || 1, pageCount));
    this.findElement(".previous").disabled = this.page === 1;
    this.findElement(".next").disabled = this.page >= pageCount;
    this.renderRows((this.page - 1) * ROWS_PER_PAGE, ROWS_PER_PAGE);
  }

  renderRows(start, maxCount) {
    const rows = this.matches.slice(start, start + maxCount);
    const items = rows.map(({ outcome, text, id, caption, lines }) => {
      const label = buildElement("span", `label ${this.classByOutcome[outcome]}`, outcome.toUpperCase());
      const heading = buildElement("p", "muted", label, " ", buildElement("bdi", "", caption), " ", buildElement("bdi", "id", id));
      return buildElement("li", "", heading, buildElement("dl", "parses", ...lines.flatMap((line) => renderParse(line, text))));
    });
    this.findElement(".cases").replaceChildren(...items);
    this.findElement(".range").textContent = rows.length
      ? `${formatNumber(start + 1)} to ${formatNumber(start + rows.length)} of ${formatNumber(this.matches.length)}`
      : "No row to show.";
  }

  scrollIntoView() {
    this.findElement(".tally").focus({ preventScroll: true });
    (this.root.closest("details") ?? this.root).scrollIntoView();
  }
}

const explorers = Promise.all([...document.querySelectorAll(".explorer")].map(Explorer.fromElement)).then((instances) => {
  const syncAll = () => instances.forEach((explorer) => explorer.syncWithUrl());
  const scrollToTarget = () => instances.find((explorer) => explorer.isUrlTarget)?.scrollIntoView();
  syncAll();
  scrollToTarget();
  addEventListener("hashchange", syncAll); // on Back, the browser restores the scroll position
  addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#'][href*='?']");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    location.assign(link.href);
    syncAll();
    scrollToTarget();
  });
  return instances;
});
