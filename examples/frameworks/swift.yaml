# stepscope run -- swift sft swift.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
use_hf: true
check_model: false
model_type: llama
template: chatml
tuner_type: lora
dataset: chats.jsonl
max_length: 256
torch_dtype: float32
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
num_train_epochs: 2
logging_steps: 1
output_dir: out
add_version: false
report_to: none
