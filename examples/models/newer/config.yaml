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
    plain: 48.0
    no_commas: 22.0
    unit: 10.0
    po_box: 8.0
    intersection: 7.0
    adversarial: 2.0
    town_first: 0.3
