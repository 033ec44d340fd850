"""Models with random weights, which take as long to run as trained ones."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, processors

_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
# Each is a text tower's and an image tower's departures from transformers' default, CLIP ViT-B/32.
SHAPES = {
    "random-clip-b32": ({}, {}),
    "random-clip-b16": ({}, {"patch_size": 16}),
    "random-tiny": (_TINY, _TINY),
}


def random_checkpoint(name: str, work: Path) -> Path:
    folder = work / name
    if (folder / "model.safetensors").exists():
        return folder
    # GPT-2's vocabulary is the size of CLIP's, and cuts English into about as many tokens.
    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    end, end_id = "<|endoftext|>", tokenizer.get_vocab_size() - 1
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"a $A {end}", special_tokens=[("a", 64), (end, end_id)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=end, eos_token=end
    ).save_pretrained(folder)
    transformers.CLIPImageProcessorPil().save_pretrained(folder)
    text, vision = SHAPES[name]
    text = {**text, "vocab_size": end_id + 1, "eos_token_id": end_id}
    torch.manual_seed(0)
    transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision)).save_pretrained(
        folder
    )
    return folder
