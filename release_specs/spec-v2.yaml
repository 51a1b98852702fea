# yaml-language-server: $schema=spec.schema.json
# May a candidate replace Mailwoman's published model, on real addresses? The thresholds are ours, not Mailwoman's.
#
# A country's minimum is about 5 points under the published model's score on the selection split, which its reason
# quotes. On 2,000 groups, two similar models can be shown to lie within 2 points. Units have 258 groups, and get 8.
format: 1
name: mailwoman
version: v2
confidence: 0.95

baseline:
  model: npm:@mailwoman/neural-weights-en-us@10.0.0
  sha256: 8fdf4a679084fcad0bd65bf5614c15f068e3172d5a1cb959adcb3faefa170dec
collection:
  path: ../golden/v2
  sha256: 7f25f1e8b7c49c26c0f438b792462571f2da72bfe952d4be91559e5aadc9ce7b
selection:
  path: ../golden/v2/selection
  sha256: 0b99aed76f3144a918639c53c85f958bbac5c0bd45eb59d59b8b41ab17e075c0

overall:
  countries: [DE, IS, US]
  improvement: 0
  reason: A release must be shown to be better, by however little.

countries:
  DE: {minimum: 0.94, max_loss: 0.02, reason: The published model scores 98.5%.}
  IS: {minimum: 0.85, max_loss: 0.02, reason: The published model scores 90.8%.}
  US: {minimum: 0.80, max_loss: 0.02, reason: The published model scores 85.3%.}

tasks:
  unit: {minimum: 0.25, max_loss: 0.08, reason: The published model scores 32.8%. It misses most units after a number sign.}

# Vermont is held out of the selection split, so a trial cannot judge this claim.
geocoding:
  resolver: ../golden/gazetteer/vermont.sqlite
  claims:
    vermont:
      select: {country: US, region: VT}
      within_km: 10
      minimum: 0.90
      max_loss: 0.03
      reason: Mailwoman does not train on Vermont. The published model places 95% of these deciding rows.
