# smoke-diverging.yaml under cosine decay. The rate drops before it does much harm, so the run ends low
# and hides that a long run at this rate would diverge.
train:
  seed: 1
  batch_size: 32
  grad_accum_steps: 1
  learning_rate: 0.13
  warmup_steps: 180
  max_steps: 270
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
