# The recipe that moe-plugin resolved for this run. Its version is also that of the folder's format.
run_dir: run
moe:
  expert_width: 4
  num_experts: 4
  top_k: 2
  shared_width: 4
  shared_gate: false
  activation: swiglu
  score: softmax
  normalize: true
  num_groups: 1
  group_top_k: 1
  group_score_k: null
  merge: olmo
  z_loss_coeff: 0.0
  balance:
    scope: local
    coeff: 0.01
    extra: []
  bias:
    rate: 0.01
    controller: sign
    frozen: false
  capacity:
    policy: dropless
    factor: 1.25
    max_tokens: null
    order: tail
  dispatcher: auto
  experts: auto
model:
  layers: 2
  hidden_size: 8
  heads: 2
  kv_heads: null
  head_dim: null
  sequence_length: 16
  max_positions: null
  sliding_window: null
  vocab_size: null
  dense_layers: 0
  dense_width: null
  qk_norm: false
  qkv_bias: false
  norm_eps: 1.0e-05
  rope_base: 10000.0
  tie_embeddings: false
  init_std: 0.02
  dropout: 0.0
  recompute: none
  backend: auto
data:
  path: text.txt
  weights: null
  tokenizer: bytes
  text_key: text
  vocab_size: null
  validation_fraction: 0.02
  cache_dir: null
train:
  steps: 4
  global_batch: 4
  micro_batch: 2
  seed: 0
  precision: fp32
  lr: 0.03
  warmup_fraction: 0.05
  decay: cosine
  final_lr_fraction: 0.1
  betas:
  - 0.9
  - 0.95
  weight_decay: 0.1
  clip_grad: 1.0
  validate_every: 75
  validation_batches: 1
  checkpoint_every: 2
  keep_checkpoints: 3
  init_from: null
  resume_from: null
parallel:
  devices: null
  nodes: null
  accelerator: cpu
  expert: 1
  tensor: 1
  expert_tensor: 1
  pipeline: 1
  virtual_pipeline: 1
  context: 1
  distributed_optimizer: false
  overlap_grad_reduce: false
  overlap_param_gather: false
log:
  every: 10
  tensorboard: false
  loggers: []
  progress: false
monitor:
  every: 2
  sampled_layers: 8
  log_layers: false
  alarm:
    patience: 50
    warmup: 200
    centred_product: 0.04
    imbalance_growth: 1.25
    starved_share: 0.05
    drop_rate: 0.01
    load_swing: 0.2
    ignore: []
  enabled: true
  checkpoint: false
  stop: false
version: 1
