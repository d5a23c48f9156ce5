# DeepSeek-V3's layer at laptop size: sigmoid scores, fine-grained experts in groups, a shared expert, and balancing by
# the bias controller with a tiny instance loss.
model:
  layers: 4
  hidden_size: 96
  heads: 4
  sequence_length: 128
  dense_layers: 1
moe:
  num_experts: 16
  top_k: 4
  expert_width: 48
  shared_width: 48
  score: sigmoid
  num_groups: 4
  group_top_k: 2
  merge: {routed: 2.5, shared: 1.0}
  bias: {rate: 3.0e-3}
  balance: {scope: instance, coeff: 1.0e-4}
train:
  steps: 150
  global_batch: 16
  micro_batch: 4
  lr: 4.0e-3
  validate_every: 75
  checkpoint_every: 75
