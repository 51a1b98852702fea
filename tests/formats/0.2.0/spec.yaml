format: 1
name: stored
version: v1
confidence: 0.95
baseline: old.jsonl
ledger: looks.jsonl
collection:
  - {path: rows}
  - {path: no.jsonl, complete: true, street_convention: {"source:probes": folded}}
selection: selection.jsonl
overall: {countries: [US, NO], improvement: 0, select: {not: {source: probes}}}
countries:
  US: {minimum: 0.7, max_loss: 0.02}
tasks:
  postcode: {select: {last: postcode}, tags: [postcode], minimum: 0.7}
