# Olmo's layer at laptop size: softmax scores, the K·p merge, a shared expert and a rank-local balance loss.
model:
  layers: 4
  hidden_size: 96
  heads: 4
  sequence_length: 128
moe:
  num_experts: 8
  top_k: 2
  expert_width: 96
  shared_width: 48
  score: softmax
  merge: olmo
  balance: {scope: local, coeff: 0.01}
train:
  steps: 150
  global_batch: 16
  micro_batch: 4
  lr: 4.0e-3
  validate_every: 75
  checkpoint_every: 75
