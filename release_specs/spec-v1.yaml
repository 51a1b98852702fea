# yaml-language-server: $schema=spec.schema.json
# May a candidate replace Mailwoman's published model? These thresholds are pytest-mailwoman's, not Mailwoman's.
#
# Each minimum comes from the published model's score on the selection split, which its reason quotes. A
# country's is 8 points lower and a task's 12, rounded down to a multiple of 5. That leaves room for the sampling
# error of both splits, so that a model as good as the published one can establish it.
# Each `max_loss` is about the smallest that its groups can establish: 5 points on a country's 725, 8 on a task's
# 350, and 4 on a relation's 1,000. If a model loses 5% of the groups and wins more, then on a first look it passes
# everything 76% of the time when it is truly 1 point better, and 96% when it is 1.5 (`mw-eval plan --gain`).
format: 1
name: mailwoman
version: v2
confidence: 0.95

baseline:
  model: npm:@mailwoman/neural-weights-en-us@10.0.0
  sha256: 8fdf4a679084fcad0bd65bf5614c15f068e3172d5a1cb959adcb3faefa170dec
collection:
  path: ../golden/v1
  sha256: cb5d9a4935869a1e2d0ae0af19585aa204e080fb601c3ce2aaf153225b032a7e
selection:
  path: ../golden/v1/selection
  sha256: 52e8bb9ca22704fc8eb80ab9e82df4db554db65fc17db3a00afca764b42293f3

overall:
  countries: [AU, DE, ES, FR, GB, IT, NL, NO, PL, US]
  improvement: 0
  reason: A release must be shown to be better, by however little.

countries:
  AU: {minimum: 0.80, max_loss: 0.05, reason: The published model scores 91.2%.}
  DE: {minimum: 0.85, max_loss: 0.05, reason: The published model scores 94.1%.}
  ES: {minimum: 0.60, max_loss: 0.05, reason: The published model scores 68.7%. It joins provinces to towns.}
  FR: {minimum: 0.85, max_loss: 0.05, reason: The published model scores 93.7%.}
  GB: {minimum: 0.85, max_loss: 0.05, reason: The published model scores 96.9%.}
  IT: {minimum: 0.35, max_loss: 0.05, reason: The published model scores 44.6%. It joins provinces to towns.}
  NL: {minimum: 0.80, max_loss: 0.05, reason: The published model scores 92.0%.}
  NO: {minimum: 0.70, max_loss: 0.05, reason: The published model scores 80.2%.}
  PL: {minimum: 0.70, max_loss: 0.05, reason: The published model scores 80.5%.}
  US: {minimum: 0.65, max_loss: 0.05, reason: The published model scores 73.9%.}

tasks:
  po_box: {minimum: 0.45, max_loss: 0.08, reason: The published model scores 57.9%.}
  unit: {minimum: 0.20, max_loss: 0.08, reason: The published model scores 33.2%.}
  intersection: {minimum: 0.60, max_loss: 0.08, reason: The published model scores 74.7%.}
  place_named_street: {minimum: 0.70, max_loss: 0.08, reason: The published model scores 85.4%.}

# The published model breaks most relations somewhere, so those that decide only forbid getting worse.
metamorphic:
  lowercase: {max_loss: 0.04, sample: 1000, reason: Search boxes get addresses in small letters.}
  drop_commas: {max_loss: 0.04, sample: 1000, reason: They get them without commas too.}
  drop_postcode: {max_loss: 0.04, sample: 1000, reason: Many people do not know the postcode.}
  change_house_number: {max_loss: 0.04, sample: 1000, reason: A parse must not hang on a remembered number.}
  uppercase:
  double_spaces:
  tight_commas:
  line_breaks:
  trailing_dot:
  quotes:
  aside:
  abbreviate:
  nfd:
  drop_accents:
  typo:
  add_unit:
  add_country:

regressions: ../golden/regressions.yaml
