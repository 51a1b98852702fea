# Mailwoman's promotion gate v9.0.0-base, kept in force beside a release spec.
#
# The paths are those of a checkout of github.com/sister-software/mailwoman, so copy this file to the root of
# one. Copy v9.0.0-base.json there too, or correct `gate`. Then:
#
#   pytest --mw-spec earlier-checks.yaml --mw-candidate CANDIDATE
#
# docs/how-to/migrate-earlier-checks.md takes it from there.
format: 1
name: mailwoman
version: earlier-checks
confidence: 0.95
baseline: npm:@mailwoman/neural-weights-en-us@10.0.0
collection: data/eval/golden/v0.1.3/dev
overall: {countries: [US, FR], improvement: 0}

earlier_checks:
  gate: v9.0.0-base.json
  # The gate caps the gap to the fp32 export at 1.5 points. Name the export of the candidate's checkpoint:
  # fp32: exports/model-fp32.onnx

  metrics:
    # The golden set's manifest says that US streets are split and all others folded.
    us.micro: {tag: micro, data: &us data/eval/golden/v0.1.3/dev/us.jsonl}
    us.postcode: {tag: postcode, data: *us}
    us.locality: {tag: locality, data: *us}
    us.region: {tag: region, data: *us}
    us.street: {tag: street, data: *us}
    fr.postcode: {tag: postcode, data: &fr data/eval/golden/v0.1.3/dev/fr.jsonl}
    fr.house_number: {tag: house_number, data: *fr}
    fr.region: {tag: region, data: *fr}

    # Mailwoman scores the task files with a plainer decoder, and never folds their streets.
    us.street_prefix:
      tag: street_prefix
      data: &affixes
        <<: &task {decoder: affix, street_convention: split, country: US}
        path: data/eval/external/street-affix-real.jsonl
    us.street_suffix: {tag: street_suffix, data: *affixes}
    us.unit_real:
      tag: unit
      data: {<<: *task, path: data/eval/external/unit-real-designators.jsonl}
    us.po_box_real:
      tag: po_box
      data: &boxes {<<: *task, path: data/eval/external/po-box-cedex-val.jsonl}
    fr.cedex_real: {tag: cedex, data: *boxes}
    us.intersection_real:
      tag: [intersection_a, intersection_b]
      data: {<<: *task, path: data/eval/external/intersection-real.jsonl}
    us.country_homograph_f1:
      tag: country
      data: {<<: *task, path: data/eval/external/country-homograph-real.jsonl}

  # These three are not component F1, so they are reported as not measurable, and prevent a pass until the
  # spec replaces or retires them.
  migration:
    de.native_locality: {reason: "The share of rows that Mailwoman's resolver puts in the right locality."}
    arena.perturb: {reason: "A lenient pass rate on cases that Mailwoman's perturbation arena generates."}
    fr.bare_street_intact: {reason: "The share of 40 French streets without a postcode that stay whole."}
