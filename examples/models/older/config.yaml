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
    plain: 50.0
    unit: 2.0
    po_box: 2.0
    intersection: 1.0
    town_first: 45.0
