# The candidate: a longer run, with more units, boxes, intersections and rows without commas.
# Their share came out of `town_first`, so this model is worse where the town comes before the street.
train:
  seed: 1
  batch_size: 32
  grad_accum_steps: 1
  learning_rate: 0.008
  warmup_steps: 30
  max_steps: 3300
  lr_schedule: cosine
data:
  source_weights:
    plain: 48
    no_commas: 22
    unit: 10
    po_box: 8
    intersection: 7
    adversarial: 2
    town_first: 0.3
