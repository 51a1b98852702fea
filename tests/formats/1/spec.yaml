format: 1
name: stored
version: v1
confidence: 0.95
baseline: old.jsonl
collection: {path: rows, audit: audit.json}
overall: {countries: [US], improvement: 0}
countries:
  US: {minimum: 0.7, max_loss: 0.02}
tasks:
  postcode: {select: {has: [postcode]}, minimum: 0.7}
regressions: examples.yaml
geocoding:
  resolver: gazetteer.sqlite
  min_rows: 10
  claims:
    stowe: {select: {country: US}, within_km: 1, minimum: 0.7}
evidence: {require_audit: true, max_candidates: 1}
