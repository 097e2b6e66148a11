# stepscope run -- axolotl train axolotl.yaml
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true
datasets:
  - path: chats.jsonl
    type: chat_template
sequence_len: 256
optimizer: adamw_torch
learning_rate: 0.0001
micro_batch_size: 2
gradient_accumulation_steps: 2
num_epochs: 2
logging_steps: 1
output_dir: out
# For a CPU. Leave these four out on a GPU.
bf16: false
lora_mlp_kernel: false
lora_qkv_kernel: false
lora_o_kernel: false
