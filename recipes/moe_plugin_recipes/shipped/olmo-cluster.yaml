# The layer shape of Section 21 of the Olmo-core 3 report. Start it with srun or torchrun.
# With 80 GiB GPUs it needs at least two nodes of eight: `moe-plugin plan` gives 92 GiB a rank on one node, and 70 on two.
# Depth, batch and rates are a starting point, not that report's.
model:
  layers: 32
  hidden_size: 2560
  heads: 20
  kv_heads: 4
  sequence_length: 4096
  dense_layers: 1
  qk_norm: true
  rope_base: 500000
moe:
  num_experts: 48
  top_k: 4
  expert_width: 2560
  shared_width: 1280
  score: softmax
  merge: olmo
  z_loss_coeff: 1.0e-3
  balance: {scope: online_global, coeff: 0.005}
  capacity: {policy: rank, factor: 1.25}
data:
  path: ???
  tokenizer: ???
  validation_fraction: 1.0e-4
train:
  steps: 100000
  global_batch: 1024
  micro_batch: 1
  precision: bf16
  lr: 3.0e-4
  warmup_fraction: 0.02
  validate_every: 1000
  validation_batches: 2
  checkpoint_every: 500
monitor:
  every: 50
  alarm: {warmup: 2000, patience: 250}  # Quiet through the learning rate's warm-up.
parallel:
  expert: 8
  distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true
