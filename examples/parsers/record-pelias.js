// Wraps pelias-parser. It prints one prediction per input line, so it works as a `command:` model or as a recorder:
//
//     npm install pelias-parser lodash
//     pytest --mw-spec pelias.yaml --mw-candidate "command:node record-pelias.js"
//     mw-eval inputs pelias.yaml | node record-pelias.js > pelias.jsonl

const readline = require("node:readline");
const AddressParser = require("pelias-parser/parser/AddressParser");
const Tokenizer = require("pelias-parser/tokenization/Tokenizer");

// pelias-parser's other labels equal Mailwoman's tags.
const TAG_BY_LABEL = { housenumber: "house_number", unit_type: "unit", dependency: "region" };

const parser = new AddressParser();

function findBestSolution(raw) {
  const tokenizer = new Tokenizer(raw);
  parser.classify(tokenizer);
  parser.solve(tokenizer);
  return (tokenizer.solution[0]?.pair ?? []).sort((left, right) => left.span.start - right.span.start);
}

function parseSpans(raw) {
  const spans = [];
  for (const { classification: { label }, span: { start, end } } of findBestSolution(raw)) {
    const tag = TAG_BY_LABEL[label] ?? label;
    if (tag === "unit" && spans.at(-1)?.tag === "unit") spans.at(-1).end = end; // "Apt" and "4" are one span
    else spans.push({ tag, start, end });
  }
  const streets = spans.filter((span) => span.tag === "street");
  if (streets.length === 2) [streets[0].tag, streets[1].tag] = ["intersection_a", "intersection_b"];

  // JavaScript offsets are in UTF-16 code units, and a prediction's offsets are in code points.
  const countCodePoints = (offset) => [...raw.slice(0, offset)].length;
  return spans.map(({ tag, start, end }) => ({ tag, start: countCodePoints(start), end: countCodePoints(end) }));
}

readline.createInterface({ input: process.stdin }).on("line", (line) => {
  if (!line.trim()) return;
  const { raw } = JSON.parse(line);
  console.log(JSON.stringify({ raw, spans: parseSpans(raw) }));
});
