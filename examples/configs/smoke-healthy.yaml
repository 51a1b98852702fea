# A smoke of newer.yaml: the same batch and peak rate, held constant. The loss falls and stays down.
train:
  seed: 1
  batch_size: 32
  grad_accum_steps: 1
  learning_rate: 0.008
  warmup_steps: 30
  max_steps: 270
  lr_schedule: constant
data:
  source_weights:
    plain: 48
    no_commas: 22
    unit: 10
    po_box: 8
    intersection: 7
    adversarial: 2
    town_first: 0.3
