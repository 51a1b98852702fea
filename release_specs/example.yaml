# yaml-language-server: $schema=spec.schema.json
# The offline example: may the newer of two toy models replace the older?
#
#     pytest --mw-candidate examples/models/newer --mw-spec example.yaml
#
# Its minimums lie well above the older model, so a model passes only if it is about as good as the newer one.
# One that is truly 4 points better everywhere establishes each `max_loss`, and the improvement, over 95% of the time.
format: 1
name: example
version: v2
confidence: 0.95

baseline: ../examples/models/older
collection:
  path: ../golden/v1
  audit: ../examples/audit.json
selection: ../golden/v1/selection

overall:
  improvement: 0.02

countries:
  US: {minimum: 0.85}
  FR: {minimum: 0.90, max_loss: 0.04}
  DE: {minimum: 0.90, max_loss: 0.04}
  GB: {minimum: 0.90}
  NO: {minimum: 0.85}

tasks:
  po_box: {select: {has: [po_box]}, minimum: 0.90}
  unit: {minimum: 0.85}

metamorphic:
  lowercase: {max_loss: 0.05, sample: 500}
  change_house_number: {minimum: 0.90, sample: 500}
  drop_commas:

regressions: ../golden/regressions.yaml

geocoding:
  min_rows: 800  # the selection split has fewer than the usual 1,000
  claims:
    us: {select: {country: US}, within_km: 25, minimum: 0.85}
  presets:
    - {raw: "350 Fifth Avenue, New York, NY 10118", country: US, lat: 40.7484, lon: -73.9857}

evidence:
  require_audit: true
  smoke:
    log: ../examples/smoke/train_log.csv
    config: ../examples/configs/smoke-healthy.yaml
    full_config: ../examples/configs/newer.yaml
