# Could usaddress replace the published model on US addresses?
#
#     pytest --mw-spec usaddress.yaml --mw-candidate python:pytest_mailwoman.parsers.usaddress:parse
format: 1
name: usaddress
version: v1
confidence: 0.95
baseline: npm:@mailwoman/neural-weights-en-us@10.0.0
collection:
  path: ../../golden/v1/us.jsonl
  street_convention: split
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
