# Could pelias-parser replace the published model on US addresses?
#
#     pytest --mw-spec pelias.yaml --mw-candidate "command:node record-pelias.js"
format: 1
name: pelias-parser
version: v1
confidence: 0.95
baseline: npm:@mailwoman/neural-weights-en-us@10.0.0
collection:
  path: ../../golden/v1/us.jsonl
  street_convention: folded  # it gives a street whole, so both models are scored that way
overall:
  countries: [US]
  improvement: -0.02
  reason: A replacement need not be better, only nearly as good.
tasks:
  real_addresses:
    select: {source: us-register}
    minimum: 0.80
    max_loss: 0.02
    reason: These rows come from address registers. The others are composed.
