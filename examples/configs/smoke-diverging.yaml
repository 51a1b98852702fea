# A smoke of newer.yaml at 16 times its rate. The loss falls, then climbs back as the rate warms up.
train:
  seed: 1
  batch_size: 32
  grad_accum_steps: 1
  learning_rate: 0.13
  warmup_steps: 180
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
