# The baseline: a short run that sees many rows with the town first,
# few units or boxes, and no row without commas.
train:
  seed: 1
  batch_size: 32
  grad_accum_steps: 1
  learning_rate: 0.008
  warmup_steps: 30
  max_steps: 300
  lr_schedule: cosine
data:
  source_weights:
    plain: 50
    unit: 2
    po_box: 2
    intersection: 1
    town_first: 45
