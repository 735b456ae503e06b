# The config of `make demo`. Override any key: make demo ARGS="training.max_updates=200"

optimizer:
  type: AdamW
  params:
    lr: 1e-3
    betas: [0.9, 0.95]
    weight_decay: 0.1
    # The sharded optimizer's default, set here so that the unsharded run has it too.
    fused: true
  enable_state_sharding: True

scheduler:
  type: warmup_cosine
  params:
    num_warmup_steps: 5
    num_training_steps: ${training.max_updates}

training:
  seed: 0
  max_updates: 40
  batch_size: 12  # sequences a step, over all ranks
  lr_scheduler: true
  clip_gradients: true
  max_grad_l2_norm: 1.0
  checkpoint_interval: 10  # with --checkpoint

model_config:
  gpt:
    layers: 4
    width: 512
    heads: 8
    context: 16
