# Written by moe-plugin convert. Set data.path, the layout and the schedule for your job.
# ${recipe_folder} is the folder of this file. In a copy elsewhere, put the import's path in its place.
version: 1
run_dir: ${recipe_folder}/run
model:
  layers: 2
  hidden_size: 8
  heads: 4
  vocab_size: 384
  kv_heads: 2
  head_dim: 4
  sequence_length: 64
  max_positions: 64
  qk_norm: true
  qkv_bias: false
  norm_eps: 0.001
  rope_base: 300.0
  tie_embeddings: true
  dense_layers: 1
  dense_width: 8
moe:
  preset: qwen3_moe
  num_experts: 4
  top_k: 2
  expert_width: 4
  activation: swiglu
  normalize: true
  balance:
    scope: local
    coeff: 0.002
data:
  tokenizer: ${recipe_folder}/tokenizer
train:
  init_from: ${recipe_folder}
  precision: fp32
  lr: 1.0e-05
  micro_batch: 1
