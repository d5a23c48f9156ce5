# For one GPU: 0.6 billion parameters, of which 0.1 billion are active. Set data.path for more than a trial.
model:
  layers: 12
  hidden_size: 768
  heads: 12
  sequence_length: 1024
  qk_norm: true
moe:
  num_experts: 32
  top_k: 4
  expert_width: 640
  shared_width: 320
  score: softmax
  merge: olmo
  z_loss_coeff: 1.0e-3
  balance: {scope: local, coeff: 0.01}
train:
  steps: 500
  global_batch: 16
  micro_batch: 8
  precision: bf16
  lr: 6.0e-4
  validate_every: 100
  validation_batches: 4
  checkpoint_every: 250
